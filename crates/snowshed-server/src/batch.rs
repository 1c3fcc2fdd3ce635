//! Keys of any caches, gathered so that each cache gets one call and all the calls run at once.

use futures_util::future::join_all;
use snowshed::{Answer, Error};

use crate::body::Body;
use crate::callers::Identity;
use crate::limits::{MISS_BYTES, MISSES};
use crate::routes::{Key, Route};

#[derive(Default)]
pub struct Batch<'a> {
    groups: Vec<(&'a Route, Vec<Key>)>,
    len: usize,
    expected_bytes: usize,
}

/// Where one key's outcome will be.
#[derive(Clone, Copy)]
pub struct Ticket {
    group: usize,
    index: usize,
}

impl<'a> Batch<'a> {
    pub fn push(&mut self, route: &'a Route, key: Key) -> Ticket {
        let known = self.groups.iter().position(|(other, _)| std::ptr::eq(*other, route));
        let group = known.unwrap_or_else(|| {
            self.groups.push((route, Vec::new()));
            self.groups.len() - 1
        });
        let keys = &mut self.groups[group].1;
        keys.push(key);
        self.len += 1;
        self.expected_bytes += route.expected_bytes();
        Ticket { group, index: keys.len() - 1 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether this is as much as one connection may load at a time.
    pub fn is_full(&self) -> bool {
        self.len >= MISSES || self.expected_bytes >= MISS_BYTES
    }

    pub async fn load(self, identity: &Identity) -> Answers {
        let allowance = identity.allowance();
        let loads = self.groups.iter().map(|(route, keys)| route.load(keys, allowance.as_ref()));
        Answers(join_all(loads).await)
    }

    pub async fn apply(self, action: Action) -> Outcomes {
        Outcomes(join_all(self.groups.iter().map(|(route, keys)| action.apply(route, keys))).await)
    }
}

pub struct Answers(Vec<Vec<Result<Answer<Body>, Error>>>);

impl Answers {
    pub fn value(&self, ticket: Ticket) -> Result<Option<&Body>, &Error> {
        self.0[ticket.group][ticket.index].as_ref().map(|answer| answer.value.as_deref())
    }

    /// How many of `tickets` have a value, or the first of their errors.
    pub fn count(&self, tickets: &[Ticket]) -> Result<usize, Error> {
        let found = |&ticket| self.value(ticket).map(|value| usize::from(value.is_some()));
        tickets.iter().map(found).sum::<Result<_, _>>().map_err(Error::clone)
    }
}

pub struct Outcomes(Vec<Result<(), Error>>);

impl Outcomes {
    /// The first error that any of `tickets` met.
    pub fn of(&self, tickets: &[Ticket]) -> Result<(), Error> {
        tickets.iter().try_for_each(|ticket| self.0[ticket.group].clone())
    }
}

/// What can be done to a list of keys, other than reading them.
#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Invalidate,
    Warm,
    Pin,
    Unpin,
    Remove,
}

impl Action {
    pub async fn apply(self, route: &Route, keys: &[Key]) -> Result<(), Error> {
        let cache = route.cache();
        match self {
            _ if keys.is_empty() => Ok(()),
            Self::Invalidate => cache.invalidate_many(&route.with_row_spellings(keys)).await,
            Self::Warm => cache.warm(keys.to_vec()).await,
            Self::Pin => cache.pin(keys).await,
            Self::Unpin => cache.unpin(keys).await,
            Self::Remove => cache.remove(&route.with_row_spellings(keys)).await,
        }
    }
}

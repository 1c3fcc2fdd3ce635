//! Keys of any caches, gathered so that each cache gets one call and all the calls run at once.

use futures_util::future::join_all;
use snowshed::{Answer, Error};
use tokio::sync::MutexGuard;
use tokio::time::timeout;

use crate::body::Body;
use crate::buffers::{Account, NoMemory, Reservation};
use crate::callers::Identity;
use crate::limits::{
    FEW_MISSES, FIRST_LOAD_WAIT, FIRST_MISSES, FREE_BUFFER_BYTES, LOADING_BYTES, MISS_BYTES,
    MISSES, MOST_MISS_BYTES,
};
use crate::routes::{Key, Route};

#[derive(Default)]
pub struct Batch<'a> {
    groups: Vec<(&'a Route, Vec<Key>)>,
    len: usize,
    expected_bytes: usize,
}

/// A key's place in a batch, and so in the batch's outcome.
#[derive(Clone, Copy)]
pub struct BatchIndex {
    group: usize,
    key: usize,
}

impl<'a> Batch<'a> {
    pub fn push(&mut self, route: &'a Route, key: Key) -> BatchIndex {
        let known = self.groups.iter().position(|(other, _)| std::ptr::eq(*other, route));
        let group = known.unwrap_or_else(|| {
            self.groups.push((route, Vec::new()));
            self.groups.len() - 1
        });
        let keys = &mut self.groups[group].1;
        keys.push(key);
        self.len += 1;
        let at_least = if route.knows_sizes() { 0 } else { MISS_BYTES / FIRST_MISSES };
        self.expected_bytes += route.expected_bytes().max(at_least);
        BatchIndex { group, key: keys.len() - 1 }
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether this is as much as one connection may load at a time.
    pub fn is_full(&self) -> bool {
        self.len >= MISSES || self.expected_bytes >= MISS_BYTES
    }

    pub async fn load(self, identity: &Identity, account: &Account) -> Answers {
        let loads = self.groups.iter().map(|(route, keys)| async move {
            let mut reservation = account.reservation();
            let answers = load_reserved(route, keys, identity, &mut reservation).await;
            let refuse = |NoMemory| keys.iter().map(|_| Err(Error::Overloaded)).collect();
            (answers.unwrap_or_else(refuse), reservation)
        });
        let (groups, _reservations) = join_all(loads).await.into_iter().unzip();
        Answers { groups, _reservations }
    }

    pub async fn apply(self, action: Action, by: &Identity) -> Outcomes {
        let actions = self.groups.iter().map(|(route, keys)| action.apply(route, keys, by));
        Outcomes(join_all(actions).await)
    }
}

type Loaded = Vec<Result<Answer<Body>, Error>>;

/// Loads `keys`, and leaves `reservation` covering their values.
async fn load_reserved(
    route: &Route,
    keys: &[Key],
    identity: &Identity,
    reservation: &mut Reservation,
) -> Result<Loaded, NoMemory> {
    let _first_load = wait_for_first_load(route, keys).await;
    let expected = keys.len() * route.expected_bytes();
    let (answers, size) = load_expecting(expected, route, keys, identity, reservation).await?;
    if size == reservation.bytes() {
        return Ok(answers);
    }
    // They are larger than expected, and there was no room to keep them. Most will still be cached
    // by the time that there is.
    drop(answers);
    reservation.record(0);
    Ok(load_expecting(size.min(MOST_MISS_BYTES), route, keys, identity, reservation).await?.0)
}

/// Until a cache has shown how large its values are, one connection at a time loads many of them.
/// Large ones would otherwise all wait for the node's memory at once, and many would wait too long.
async fn wait_for_first_load<'a>(route: &'a Route, keys: &[Key]) -> Option<MutexGuard<'a, ()>> {
    if route.knows_sizes() || keys.len() <= FEW_MISSES {
        return None;
    }
    timeout(FIRST_LOAD_WAIT, route.loads.first_load.lock())
        .await
        .ok()
        .filter(|_| !route.knows_sizes())
}

/// Keeps the values that fit in `bytes`, or in memory that is free. Also returns the size of them all.
async fn load_expecting(
    bytes: usize,
    route: &Route,
    keys: &[Key],
    identity: &Identity,
    reservation: &mut Reservation,
) -> Result<(Loaded, usize), NoMemory> {
    let mut _share_of_cache = None;
    if bytes > FREE_BUFFER_BYTES {
        let share = route.loads.loading.acquire_many(bytes.min(LOADING_BYTES) as u32);
        let max_wait = reservation.account().max_wait();
        _share_of_cache = Some(timeout(max_wait, share).await.map_err(|_| NoMemory)?);
    }
    reservation.resize(bytes).await?;
    let (mut kept, mut all) = (0, 0);
    let keep = |size| {
        all += size;
        let fits = kept + size <= bytes || reservation.try_resize(kept + size).is_ok();
        kept += if fits { size } else { 0 };
        fits
    };
    let answers = route.load(keys, identity, keep).await;
    reservation.record(kept);
    Ok((answers, all))
}

/// What a batch loaded. Its memory stays reserved until this is dropped.
pub struct Answers {
    groups: Vec<Loaded>,
    _reservations: Vec<Reservation>,
}

impl Answers {
    pub fn get(&self, index: BatchIndex) -> Result<&Answer<Body>, Error> {
        self.groups[index.group][index.key].as_ref().map_err(Error::clone)
    }

    /// A key that no client has filled yet has no value.
    pub fn value(&self, index: BatchIndex) -> Result<Option<&Body>, Error> {
        match self.get(index) {
            Err(Error::NotCached) => Ok(None),
            answer => Ok(answer?.value.as_deref()),
        }
    }

    /// How many of these keys have a value, or the first of their errors.
    pub fn count(&self, keys: &[BatchIndex]) -> Result<usize, Error> {
        keys.iter().map(|&index| Ok(usize::from(self.value(index)?.is_some()))).sum()
    }
}

/// How an action ended for each cache of a batch.
pub struct Outcomes(Vec<Result<(), Error>>);

impl Outcomes {
    /// The first error that any of these keys met.
    pub fn of(&self, keys: &[BatchIndex]) -> Result<(), Error> {
        keys.iter().try_for_each(|index| self.0[index.group].clone())
    }
}

/// What can be done to a list of keys, other than reading or invalidating them.
#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Warm,
    Pin,
    Unpin,
    Remove,
}

impl Action {
    pub async fn apply(self, route: &Route, keys: &[Key], by: &Identity) -> Result<(), Error> {
        let cache = route.cache();
        let outcome = match self {
            _ if keys.is_empty() => Ok(()),
            Self::Warm => cache.warm(keys.to_vec()).await,
            Self::Pin => cache.pin(keys).await,
            Self::Unpin => cache.unpin(keys).await,
            Self::Remove => cache.remove(keys).await,
        };
        outcome.map_err(|error| by.view_of(error))
    }
}

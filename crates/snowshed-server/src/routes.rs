//! The caches that the server offers, and the way from a client's key to one of them.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use foldhash::HashMap;
use snowshed::{Answer, Cache, Error, Inspection, KeyRule, Source};
use snowshed_origins::TagTemplates;
use tokio::sync::Semaphore;

use crate::body::Body;
use crate::callers::{HIDDEN_CAUSE, Identity, Permission};
use crate::histogram::Histogram;
use crate::limits::{FIRST_MISSES, LOADING_BYTES};

/// A key as a client spelt it.
pub type Key = Vec<u8>;

/// Where a cache's values come from.
#[derive(Clone)]
pub enum LoadedBy {
    Sql,
    Http,
    /// Clients claim keys and fill them. The templates add tags to what they fill.
    Client(Arc<TagTemplates>),
}

/// A cache, as one config has it.
#[derive(Clone)]
pub struct Route {
    /// The cache's place in the config.
    index: usize,
    cache: Cache<Key, Body>,
    rule: KeyRule,
    loaded_by: LoadedBy,
    /// Whether every key that starts with this cache's name and a colon is its own.
    has_prefix_alone: bool,
    pub loads: Arc<RouteLoads>,
}

/// What is known of a cache's loads, for as long as the cache lasts.
pub struct RouteLoads {
    /// The largest of the values loaded lately, or zero before the first.
    expected_bytes: AtomicUsize,
    /// The keys that have been loaded.
    answered: AtomicUsize,
    pub waits: Histogram,
    /// A permit for each byte that large loads are expected to bring. It keeps a cache whose origin
    /// hangs from reserving all the memory for replies.
    pub loading: Semaphore,
    /// Held by a load of many keys until the cache [knows sizes](Route::knows_sizes).
    pub first_load: tokio::sync::Mutex<()>,
}

impl Route {
    pub fn new(index: usize, cache: Cache<Key, Body>, rule: KeyRule, loaded_by: LoadedBy) -> Self {
        let (expected_bytes, answered, waits, first_load) = Default::default();
        let loading = Semaphore::new(LOADING_BYTES);
        let loads = Arc::new(RouteLoads { expected_bytes, answered, waits, loading, first_load });
        Self { index, cache, rule, loaded_by, has_prefix_alone: false, loads }
    }

    /// The same cache, at this place in another config.
    pub fn moved_to(&self, index: usize) -> Self {
        Self { index, ..self.clone() }
    }

    pub fn index(&self) -> usize {
        self.index
    }

    pub fn name(&self) -> &str {
        self.cache.name()
    }

    /// The key in `CACHE:KEY`, if that is plainly this cache's. It spares a search of all the routes.
    #[inline]
    pub fn own_key<'k>(&self, full: &'k [u8]) -> Option<&'k [u8]> {
        let name = self.name().as_bytes();
        let (start, rest) = full.split_at_checked(name.len())?;
        // Names are too short for a call to `memcmp` to pay.
        let is_own =
            self.has_prefix_alone && start.iter().zip(name).all(|(one, other)| one == other);
        rest.strip_prefix(b":").filter(|_| is_own)
    }

    pub fn cache(&self) -> &Cache<Key, Body> {
        &self.cache
    }

    /// Whether the cache has one value, whose key is empty.
    pub fn is_keyless(&self) -> bool {
        self.rule.is_keyless()
    }

    pub fn is_json(&self, body: &Body) -> bool {
        matches!(self.loaded_by, LoadedBy::Sql) || body.is_json()
    }

    pub fn is_loaded_by_clients(&self) -> bool {
        matches!(self.loaded_by, LoadedBy::Client(_))
    }

    /// The tags that the config gives whatever a client fills this key with.
    pub fn tags_of_key(&self, key: &[u8]) -> Result<Vec<Vec<u8>>, snowshed_origins::Error> {
        match (&self.loaded_by, self.rule.canonical(key)) {
            (LoadedBy::Client(templates), Some(key)) => templates.of_key(&key),
            _ => Ok(Vec::new()),
        }
    }

    pub fn expected_bytes(&self) -> usize {
        self.loads.expected_bytes.load(Relaxed)
    }

    /// Whether the key keeps this node's rule.
    pub fn takes(&self, key: &[u8]) -> bool {
        self.rule.canonical(key).is_some()
    }

    /// Whether the caller has `permission` on this key.
    #[inline]
    pub fn permits(&self, identity: &Identity, permission: Permission, key: &[u8]) -> bool {
        identity.may_on_own_keys(permission, self.index) && self.is_key_of(identity, key)
    }

    /// Whether each part that the caller is bound to has the value in its token, in any spelling.
    #[inline]
    pub fn is_key_of(&self, identity: &Identity, key: &[u8]) -> bool {
        identity.bound_parts().all(|(name, value)| self.has_part(key, name, value))
    }

    fn has_part(&self, key: &[u8], name: &str, value: &str) -> bool {
        let mut parts = self.rule.names().iter().zip(self.rule.parts()).zip(self.rule.split(key));
        parts.find(|((own, _), _)| own.as_deref() == Some(name)).is_some_and(
            |((_, rule), given)| {
                rule.canonical(given)
                    .is_some_and(|given| Some(given) == rule.canonical(value.as_bytes()))
            },
        )
    }

    /// Answers from memory if it can.
    #[inline]
    pub fn peek<R>(
        &self,
        key: &[u8],
        answer: impl FnOnce(Option<&Body>, Source) -> R,
    ) -> Option<R> {
        self.cache.peek(key, answer)
    }

    /// Gives `answer` each key with its value or absence, or with `None` if memory has no answer. The
    /// values are fetched from memory together.
    #[inline]
    pub fn peek_many(&self, keys: &[&[u8]], mut answer: impl FnMut(&[u8], Option<Option<&Body>>)) {
        let mut rest = keys.iter();
        self.cache.peek_many(keys, |found| {
            found.iter().flatten().filter_map(|(value, _)| *value).for_each(Body::prefetch);
            for (found, key) in found.iter().zip(&mut rest) {
                answer(key, found.map(|(value, _)| value));
            }
        });
    }

    /// `keep` is given each value's size as it arrives. If it refuses, that key is overloaded.
    pub async fn load(
        &self,
        keys: &[Key],
        by: &Identity,
        mut keep: impl FnMut(usize) -> bool,
    ) -> Vec<Result<Answer<Body>, Error>> {
        let (started, mut largest, mut answered) = (Instant::now(), None, 0);
        let weigh = |answer: Result<Answer<Body>, Error>| {
            let answer = answer.map_err(|error| by.view_of(error))?;
            let size = answer.value.as_ref().map(|body| body.plain().len());
            largest = largest.max(size);
            answered += 1;
            if size.is_none_or(&mut keep) { Ok(answer) } else { Err(Error::Overloaded) }
        };
        let answers = self.cache.get_each_with(keys, by.allowance().as_ref(), weigh).await;
        self.loads.waits.record(started.elapsed(), keys.len());
        if let Some(largest) = largest {
            self.loads.expected_bytes.store(largest.max(self.expected_bytes() / 2), Relaxed);
        }
        self.loads.answered.fetch_add(answered, Relaxed);
        answers
    }

    /// Whether enough keys have been loaded to go by [`Route::expected_bytes`].
    pub fn knows_sizes(&self) -> bool {
        self.loads.answered.load(Relaxed) >= FIRST_MISSES
    }

    /// A bound caller gets none of the origin's words, since they may quote any key.
    pub async fn inspect(&self, by: &Identity, key: &[u8]) -> Result<Inspection, Error> {
        let mut inspection = self.cache.inspect(key).await?;
        if by.is_bound() {
            inspection.last_error.iter_mut().for_each(|error| *error = HIDDEN_CAUSE.into());
            inspection.changes_error = None;
            inspection.following.iter_mut().for_each(|following| following.error = None);
        }
        Ok(inspection)
    }

    pub async fn cutover(&self, by: &Identity) -> Result<(), Error> {
        tracing::info!(cache = self.name(), caller = by.name(), "cutover of a whole cache");
        self.cache.cutover().await
    }
}

type Name = Box<[u8]>;

pub struct Routes {
    all: Vec<Arc<Route>>,
    /// By the name's part before any colon: each whole name and its index, the longest first.
    by_stem: HashMap<Name, Vec<(Name, usize)>>,
}

impl Routes {
    pub fn new(mut all: Vec<Route>) -> Self {
        let mut by_stem = HashMap::<_, Vec<(Name, _)>>::default();
        for route in &all {
            let name = route.name().as_bytes();
            let names = by_stem.entry(stem(name).into()).or_default();
            names.push((name.into(), route.index));
            names.sort_by_key(|(name, _)| Reverse(name.len()));
        }
        for route in &mut all {
            route.has_prefix_alone = by_stem[stem(route.name().as_bytes())].len() == 1;
        }
        Self { all: all.into_iter().map(Arc::new).collect(), by_stem }
    }

    pub fn all(&self) -> &[Arc<Route>] {
        &self.all
    }

    /// One of these routes, for what may outlast this config.
    pub fn keep(&self, route: &Route) -> Arc<Route> {
        self.all[route.index].clone()
    }

    pub fn named(&self, name: &[u8]) -> Option<&Route> {
        let (_, index) =
            self.by_stem.get(stem(name))?.iter().find(|(known, _)| **known == *name)?;
        Some(&self.all[*index])
    }

    /// Splits `CACHE:KEY` at the longest cache name that fits. A keyless cache's name is enough.
    #[inline]
    pub fn split<'k>(&self, full: &'k [u8]) -> Option<(&Route, &'k [u8])> {
        let stem = stem(full);
        self.by_stem.get(stem)?.iter().find_map(|(name, index)| {
            let route = &*self.all[*index];
            let key = match full.get(name.len()..)? {
                [b':', key @ ..] => key,
                none @ [] if route.is_keyless() => none,
                _ => return None,
            };
            (name.len() == stem.len() || full.starts_with(name)).then_some((route, key))
        })
    }
}

#[inline]
fn stem(text: &[u8]) -> &[u8] {
    &text[..text.iter().position(|&byte| byte == b':').unwrap_or(text.len())]
}

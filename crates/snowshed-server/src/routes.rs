//! The caches that the server offers, and the way from a client's key to one of them.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use foldhash::HashMap;
use snowshed::{Allowance, Answer, Cache, Error, Source};
use snowshed_origins::{KeyRule, Source as Rows};
use tokio::sync::Semaphore;

use crate::body::Body;
use crate::callers::Identity;
use crate::histogram::Histogram;
use crate::limits::LOADING_BYTES;

/// A canonical key.
pub type Key = Vec<u8>;

pub enum Peek<R> {
    /// Answered from memory.
    Hit(R),
    Miss(Key),
}

pub struct Route {
    /// The cache's place in the config.
    index: usize,
    cache: Cache<Key, Body>,
    rows: Rows,
    rule: KeyRule,
    is_sql: bool,
    /// Whether every key that starts with this cache's name and a colon is its own.
    has_prefix_alone: bool,
    /// The largest of the values loaded lately, or zero before the first.
    expected_bytes: AtomicUsize,
    /// Reads that broke the key rules. The library's own count also has those that were only respelt.
    refused: AtomicU64,
    pub waits: Histogram,
    /// A permit for each byte that large loads are expected to bring. It keeps a cache whose origin
    /// hangs from reserving all the memory for replies.
    pub loading: Semaphore,
}

impl Route {
    pub fn new(
        index: usize,
        cache: Cache<Key, Body>,
        rows: Rows,
        rule: KeyRule,
        is_sql: bool,
    ) -> Self {
        let (expected_bytes, refused, waits) = Default::default();
        Self {
            index,
            cache,
            rows,
            rule,
            is_sql,
            has_prefix_alone: false,
            expected_bytes,
            refused,
            waits,
            loading: Semaphore::new(LOADING_BYTES),
        }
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
        self.is_sql || body.is_json()
    }

    pub fn expected_bytes(&self) -> usize {
        self.expected_bytes.load(Relaxed)
    }

    pub fn refused(&self) -> u64 {
        self.refused.load(Relaxed)
    }

    /// The key as the cache spells it, or `None` if it breaks the rules.
    pub fn canonical(&self, key: &[u8]) -> Option<Key> {
        self.rule.canonical(key).map(Into::into)
    }

    /// These keys, and any others under which their rows may be cached.
    pub fn with_row_spellings<'k>(&self, keys: &'k [Key]) -> Cow<'k, [Key]> {
        let others: Vec<_> = keys.iter().filter_map(|key| self.rows.row_spelling(key)).collect();
        if others.is_empty() { keys.into() } else { [keys, &others].concat().into() }
    }

    /// Answers from memory if it can, without allocating. Only canonical keys are held, so a key is
    /// tried as it was sent, and a hit needs no look at the rules.
    #[inline]
    pub fn peek<R>(
        &self,
        key: &[u8],
        mut answer: impl FnMut(Option<&Body>, Source) -> R,
    ) -> Peek<R> {
        let as_sent = |value: Option<&Body>, source| {
            (source != Source::KeyRule).then(|| answer(value, source))
        };
        match self.cache.peek(key, as_sent) {
            Some(Some(answered)) => Peek::Hit(answered),
            Some(None) => self.peek_respelt(key, answer),
            None => Peek::Miss(key.into()),
        }
    }

    /// As [`Route::peek`] for each of `keys`, in order. The values are fetched from memory together.
    #[inline]
    pub fn peek_many(&self, keys: &[&[u8]], mut answer: impl FnMut(Peek<Option<&Body>>)) {
        let mut rest = keys.iter();
        self.cache.peek_many(keys, |found| {
            found.iter().flatten().filter_map(|(value, _)| *value).for_each(Body::prefetch);
            for (found, key) in found.iter().zip(&mut rest) {
                match *found {
                    Some((_, Source::KeyRule)) => {
                        let respelt = self.peek_respelt(key, |value, _| answer(Peek::Hit(value)));
                        if let Peek::Miss(key) = respelt {
                            answer(Peek::Miss(key));
                        }
                    }
                    Some((value, _)) => answer(Peek::Hit(value)),
                    None => answer(Peek::Miss(key.to_vec())),
                }
            }
        });
    }

    /// For a key that is not canonical.
    #[inline(never)]
    fn peek_respelt<R>(
        &self,
        key: &[u8],
        answer: impl FnOnce(Option<&Body>, Source) -> R,
    ) -> Peek<R> {
        let Some(key) = self.canonical(key) else {
            self.refused.fetch_add(1, Relaxed);
            return Peek::Hit(answer(None, Source::KeyRule));
        };
        self.cache.peek(&key, answer).map_or(Peek::Miss(key), Peek::Hit)
    }

    pub async fn load(
        &self,
        keys: &[Key],
        allowance: Option<&Allowance>,
    ) -> Vec<Result<Answer<Body>, Error>> {
        let started = Instant::now();
        let answers = self.cache.get_each(keys, allowance).await;
        self.waits.record(started.elapsed(), keys.len());
        let values = answers.iter().flatten().filter_map(|answer| answer.value.as_ref());
        if let Some(largest) = values.map(|body| body.plain().len()).max() {
            self.expected_bytes.store(largest.max(self.expected_bytes() / 2), Relaxed);
        }
        answers
    }

    pub async fn cutover(&self, by: &Identity) -> Result<(), Error> {
        tracing::info!(cache = self.name(), caller = by.name(), "cutover");
        self.cache.cutover().await
    }
}

type Name = Box<[u8]>;

pub struct Routes {
    all: Vec<Route>,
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
        Self { all, by_stem }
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
            let route = &self.all[*index];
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

//! Invalidates keys as clients name them. Nodes differ in every rollout, so a key is taken to be of any
//! cache that a node of the fleet has, and the library spells it under each node's rule.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use futures_util::future::join_all;
use snowshed::{Error, FleetCaches};

use crate::app::App;
use crate::callers::{Identity, Permission};
use crate::histogram::Histogram;
use crate::routes::Key;

/// No cache has a longer name.
const NAME_BYTES: usize = 128;

/// A key to invalidate.
pub enum NamedKey<'a> {
    /// `CACHE:KEY`, or the name of a cache that has no key.
    Joined(Vec<u8>),
    Split {
        cache: &'a str,
        key: &'a [u8],
    },
}

#[derive(Clone)]
pub enum Invalidation {
    /// The whole fleet has it.
    Done,
    /// No node's rule takes the key, so none can have cached it.
    BreaksKeyRules,
    /// No node has such a cache.
    UnknownCache,
    /// The caller may not invalidate in this cache.
    Forbidden(String),
    Failed(Error),
}

#[derive(Default)]
pub struct InvalidationCounters {
    /// How long the fleet took to confirm, for each key or tag.
    pub waits: Histogram,
    /// Keys that no rule took.
    pub refused: AtomicU64,
    /// Tags whose purge the fleet confirmed.
    pub purged: AtomicU64,
}

impl NamedKey<'_> {
    pub fn as_given(&self) -> &[u8] {
        match self {
            Self::Joined(whole) => whole,
            Self::Split { key, .. } => key,
        }
    }

    /// Each cache and key that this may mean on some node, the longest name last. A name may contain `:`.
    fn meanings(&self, caches: &FleetCaches<'_>) -> Vec<(&str, &[u8])> {
        let whole = match self {
            Self::Split { cache, key } => {
                return Vec::from_iter(caches.has(cache).then_some((*cache, *key)));
            }
            Self::Joined(whole) => whole,
        };
        let meaning = |end: usize| {
            let cache = str::from_utf8(whole.get(..end)?).ok()?;
            match &whole[end..] {
                [b':', key @ ..] => caches.has(cache).then_some((cache, key)),
                none => caches.is_keyless(cache).then_some((cache, none)),
            }
        };
        let ends = (1..=whole.len().min(NAME_BYTES))
            .filter(|&end| matches!(whole.get(end), None | Some(b':')));
        ends.filter_map(meaning).collect()
    }
}

/// One outcome for each key. A key that can't be invalidated holds up no other.
pub async fn invalidate(
    app: &App,
    identity: &Identity,
    keys: &[NamedKey<'_>],
) -> Vec<Invalidation> {
    if keys.is_empty() {
        return Vec::new();
    }
    let (caches, started) = (app.shed.fleet_caches(), Instant::now());
    let meanings = || keys.iter().map(|key| key.meanings(&caches)).collect::<Vec<_>>();
    loop {
        let (revision, known) = (caches.revision(), meanings());
        let outcomes = invalidate_in_known_caches(app, identity, &known).await;
        // Go round again only if the node has just heard of another cache that these keys may be of.
        if caches.revision() == revision || meanings() == known {
            app.invalidations.waits.record(started.elapsed(), keys.len());
            count_refusals(app, identity, &outcomes);
            return outcomes;
        }
    }
}

async fn invalidate_in_known_caches(
    app: &App,
    identity: &Identity,
    meanings: &[Vec<(&str, &[u8])>],
) -> Vec<Invalidation> {
    let caches = app.shed.fleet_caches();
    let may = |cache: &str, key: &[u8]| match app.routes.named(cache.as_bytes()) {
        Some(route) => route.permits(identity, Permission::Invalidate, key),
        None => identity.may_on_every_cache(Permission::Invalidate),
    };
    let mut by_cache = BTreeMap::<&str, Vec<Key>>::new();
    for &(cache, key) in meanings.iter().flatten().filter(|(cache, key)| may(cache, key)) {
        by_cache.entry(cache).or_default().push(key.into());
    }
    let invalidate = async |(&cache, keys): (&&str, &Vec<Key>)| {
        (cache.to_owned(), app.shed.invalidate(cache, keys).await)
    };
    let results = BTreeMap::from_iter(join_all(by_cache.iter().map(invalidate)).await);
    // "No node has that cache" needs the fleet's word too, which any success has brought.
    let has_success = results.values().any(Result::is_ok);
    let needs_word = !has_success && meanings.iter().any(Vec::is_empty);
    let word = if needs_word { caches.refresh().await } else { Ok(()) };

    let outcome = |meanings: &Vec<(&str, &[u8])>| {
        let failure = meanings.iter().find_map(|(cache, _)| results.get(*cache)?.clone().err());
        match (failure, meanings.last()) {
            (Some(error), _) => Invalidation::Failed(error),
            (_, None) => {
                word.clone().map_or_else(Invalidation::Failed, |()| Invalidation::UnknownCache)
            }
            (_, Some((cache, key))) if !may(cache, key) => Invalidation::Forbidden((*cache).into()),
            _ if meanings.iter().any(|(cache, key)| caches.takes(cache, key)) => Invalidation::Done,
            _ => Invalidation::BreaksKeyRules,
        }
    };
    meanings.iter().map(outcome).collect()
}

fn count_refusals(app: &App, identity: &Identity, outcomes: &[Invalidation]) {
    let refused = outcomes.iter().filter(|it| matches!(it, Invalidation::BreaksKeyRules)).count();
    if refused > 0 {
        app.invalidations.refused.fetch_add(refused as u64, Relaxed);
        tracing::warn!(
            caller = identity.name(),
            "was asked to invalidate a key that no node's key rule takes, so nothing was dropped; \
             a key has no wildcards, and a cutover invalidates a whole cache"
        );
    }
}

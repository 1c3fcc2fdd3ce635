//! A cache's settings, and how its parts are put together.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::cache::RunningCache;
use super::{Cache, Origin, Shed};
use crate::base::{Cutover, Error, Key, KeyRule, Loader, Value, check_name};
use crate::engine::{
    AnyLoader, ByClaimers, Contents, Counters, Expiry, Gate, Hits, KeySpelling, Lifetimes,
    MissesSetup, Periods, Pins, RefreshQueue, Schedule, TagsOf, TypedLoader, ValidUntil,
};
use crate::filter::{Filter, KeyFilter};
use crate::local::LocalTier;
use crate::origin::Lane;
use crate::tasks::{CacheParts, Changes, Tasks};

const MAX_CACHES: usize = 10_000;

/// A cache's settings. One of the `build` methods gives it its loader.
#[must_use]
pub struct CacheBuilder<K: Key, V> {
    shed: Shed,
    name: String,
    origin: Option<Origin>,
    lifetimes: Lifetimes,
    max_wait: Option<Duration>,
    version: String,
    pub(super) spelling: KeySpelling<K>,
    valid_until: Option<ValidUntil<V>>,
    tags: Option<TagsOf<K, V>>,
    filter: Option<Filter<K>>,
    cutover: Option<Cutover>,
    changes: Option<Changes<K>>,
}

impl<K: Key, V: Value> CacheBuilder<K, V> {
    pub(super) fn new(shed: &Shed, name: &str) -> Self {
        let (ttl, absent_ttl) = (Duration::from_secs(300), Duration::from_secs(30));
        Self {
            shed: shed.clone(),
            name: name.into(),
            origin: None,
            lifetimes: Lifetimes { ttl, jitter: 0.1, absent_ttl, stale_for: None },
            max_wait: None,
            version: String::new(),
            spelling: KeySpelling { rule: None, check: None },
            valid_until: None,
            tags: None,
            filter: None,
            cutover: None,
            changes: None,
        }
    }

    /// The budget that loads draw on. Without one, the cache has a budget of its own name.
    pub fn origin(mut self, origin: &Origin) -> Self {
        self.origin = Some(origin.clone());
        self
    }

    /// The longest that a value lives after its load (5 minutes).
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.lifetimes.ttl = ttl;
        self
    }

    /// The most by which chance shortens a life, as a fraction (0.1).
    pub fn jitter(mut self, fraction: f64) -> Self {
        self.lifetimes.jitter = fraction;
        self
    }

    /// The longest that an absence lives (30 s).
    pub fn absent_ttl(mut self, ttl: Duration) -> Self {
        self.lifetimes.absent_ttl = ttl;
        self
    }

    /// When Redis or the origin fails, or a load takes over 100 ms, serves what the node holds for this
    /// long past its expiry. This waives the promise of no stale read, for invalidations that the node
    /// hasn't heard of.
    pub fn stale_for(mut self, span: Duration) -> Self {
        self.lifetimes.stale_for = Some(span);
        self
    }

    /// How long a caller waits before it gets [`Error::Timeout`]. The load goes on.
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.max_wait = Some(wait);
        self
    }

    /// Stands for the query and the value's type. Change it when they change: each version then has
    /// its own values, and invalidations reach them all.
    pub fn version(mut self, version: impl ToString) -> Self {
        self.version = version.to_string();
        self
    }

    /// Which keys exist, and how each is spelt. A key that breaks the rule is absent, at no cost to Redis
    /// or the origin. Any other is made canonical first, so `Bob` and `bob` can be one key, and the loader
    /// gets that form. The whole fleet learns the rule, so any node's invalidation reaches every spelling.
    pub fn key(mut self, rule: KeyRule) -> Self {
        self.spelling.rule = Some(Arc::new(rule));
        self
    }

    /// Keys for which `rule` is false are absent, at no cost to Redis or the origin.
    pub fn key_rule(mut self, rule: impl Fn(&K::Ref) -> bool + Send + Sync + 'static) -> Self {
        self.spelling.check = Some(Arc::new(rule));
        self
    }

    /// Ends each value at the instant that its row gives, if that is before its expiry.
    pub fn valid_until(
        mut self,
        of: impl Fn(&V) -> Option<Timestamp> + Send + Sync + 'static,
    ) -> Self {
        self.valid_until = Some(Box::new(of));
        self
    }

    /// Gives each value, and each absence, tags by which it can be [purged](Shed::purge). A tag that is a
    /// key's full name, `CACHE:KEY`, also ends it when that key is invalidated.
    pub fn tags<T: IntoIterator<Item: Into<Vec<u8>>>>(
        mut self,
        of: impl Fn(&K, Option<&V>) -> T + Send + Sync + 'static,
    ) -> Self {
        self.tags =
            Some(Box::new(move |key, row| of(key, row).into_iter().map(Into::into).collect()));
        self
    }

    /// Turns away keys that the origin is known not to have.
    pub fn filter(mut self, filter: Filter<K>) -> Self {
        self.filter = Some(filter);
        self
    }

    /// Ends every value at the instants of a schedule.
    pub fn cutover(mut self, cutover: Cutover) -> Self {
        self.cutover = Some(cutover);
        self
    }

    /// Polls for rows that other programs changed, and invalidates them.
    pub fn changes(mut self, changes: Changes<K>) -> Self {
        self.changes = Some(changes);
        self
    }

    /// Builds the cache on any loader.
    ///
    /// # Panics
    /// If a setting is wrong, as do all the `build` methods but those that start with `try`.
    #[track_caller]
    pub fn build_with(self, loader: impl Loader<K, V>) -> Cache<K, V> {
        match self.try_build_with(loader) {
            Ok(cache) => cache,
            Err(error) => panic!("{error}"),
        }
    }

    /// Builds the cache on any loader, or says which setting is wrong.
    pub fn try_build_with(self, loader: impl Loader<K, V>) -> Result<Cache<K, V>, Error> {
        self.assemble(loader, true)
    }

    /// Builds a cache whose callers load its values, with [`Cache::get_with`] or [`Cache::claim`].
    #[track_caller]
    pub fn build_without_loader(self) -> Cache<K, V> {
        match self.try_build_without_loader() {
            Ok(cache) => cache,
            Err(error) => panic!("{error}"),
        }
    }

    /// The same, or says which setting is wrong.
    pub fn try_build_without_loader(self) -> Result<Cache<K, V>, Error> {
        self.assemble(ByClaimers(PhantomData), false)
    }

    fn assemble(self, loader: impl Loader<K, V>, has_loader: bool) -> Result<Cache<K, V>, Error> {
        self.check()?;
        let Self { shed, name, version, spelling, valid_until, tags, .. } = self;
        // Until a rule is declared, invalidating `Bob` leaves `bob`. A node with that rule must not find it.
        let version =
            version + &spelling.rule.as_ref().map(|it| it.name_of_spelling()).unwrap_or_default();
        let (node, fleet) = (shed.node(), &shed.node().fleet);
        let Origin { budget, identity } = self.origin.unwrap_or_else(|| shed.origin(&name).build());
        let lane = Lane::new(&budget, identity.clone(), &name);
        let schedule = |cutover| Schedule::new(cutover, loader.takes_as_of(), budget);
        let schedule = self.cutover.map(schedule).transpose()?;
        let loader = TypedLoader { loader, valid_until, tags };
        let loader: Arc<dyn AnyLoader> = Arc::new(loader);

        let filter = self.filter.map(|filter| {
            Arc::new(KeyFilter::new(filter.settings.with_key_rule(spelling.rule.clone())))
        });
        let local = Arc::new(LocalTier::new(&node.memory, fleet.host.random.next()));
        let pin_spelling = spelling.clone();
        let contents = Arc::new(Contents::new(
            &name,
            (spelling.rule.as_deref(), Pins::new(move |pin| pin_spelling.pinned_key(pin))),
            (&version, identity),
            (local.clone(), node.memory.clone(), fleet.purges.clone()),
            filter.clone(),
            schedule.as_ref().map(|schedule| &schedule.cutover),
            fleet.host.random.next(),
        ));
        let periods = Arc::new(Periods::new(schedule, fleet, contents.clone()));
        let expiry = Arc::new(Expiry::new(self.lifetimes));
        let (counters, refreshes) =
            (Arc::new(Counters::new(fleet.host.clock)), Arc::<RefreshQueue>::default());
        let hits = Arc::new(Hits {
            clock: fleet.host.clock,
            gate: Gate::new(fleet, contents.clone(), periods.clone()),
            local,
            expiry: expiry.clone(),
            counters: counters.clone(),
            spelling,
            filter,
            refreshes: has_loader.then(|| refreshes.clone()),
        });
        let misses = MissesSetup {
            fleet,
            has_peers: node.has_peers,
            has_loader,
            load_memory: &node.load_memory,
            lane: &lane,
            loader: &loader,
            contents: &contents,
            periods: &periods,
            expiry: &expiry,
            counters: &counters,
            max_wait: self.max_wait,
        }
        .build();

        fleet.subscribe(contents.clone());
        let fleet = fleet.clone();
        let parts = CacheParts {
            fleet,
            version,
            lane,
            loader,
            contents,
            periods,
            expiry,
            misses,
            refreshes,
            patrol: node.patrol.clone(),
        };
        let tasks = Tasks::start(&parts, self.changes.map(|changes| changes.poll));
        let running = Arc::new(RunningCache {
            parts,
            counters,
            tasks,
            succession: Default::default(),
            shed: shed.clone(),
        });
        node.caches.add(&name, &running);
        Ok(Cache { hits, running })
    }

    /// Says which setting is wrong, if any, without building the cache.
    pub fn check(&self) -> Result<(), Error> {
        check_name("cache name", &self.name)?;
        self.filter.iter().try_for_each(|filter| filter.settings.check())?;
        let node = self.shed.node();
        let rules = [
            (self.lifetimes.ttl >= Duration::from_millis(1), "ttl must be at least 1 ms"),
            ((0.0..=1.0).contains(&self.lifetimes.jitter), "jitter must be from 0 to 1"),
            (
                self.origin.as_ref().is_none_or(|origin| node.budgets.contains(&origin.budget)),
                "the origin was built on another node",
            ),
            (
                self.changes.as_ref().is_none_or(|changes| !changes.poll.every.is_zero()),
                "the time between polls for changes must be above zero",
            ),
            (node.caches.all().len() < MAX_CACHES, "a node can have at most 10,000 caches"),
        ];
        rules
            .into_iter()
            .find(|(kept, _)| !kept)
            .map_or(Ok(()), |(_, rule)| Err(Error::invalid(rule)))
    }
}

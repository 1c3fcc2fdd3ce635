//! A cache's settings, and the tasks that it starts with.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::rows::{Rows, Rule, Typed, ValidUntil};
use super::{Cache, Core, Owner};
use crate::background::Background;
use crate::counters::Counters;
use crate::expiry::{Expiry, Lives};
use crate::filter::Membership;
use crate::flight::Flights;
use crate::local::Local;
use crate::merge::Queue;
use crate::period::Periods;
use crate::shed::check_name;
use crate::stamp::View;
use crate::{Changes, Cutover, Error, Filter, Key, Loader, Origin, Shed, Value};

const MAX_CACHES: usize = 10_000;

/// A cache's settings. One of the `build` methods gives it its loader.
#[must_use]
pub struct CacheBuilder<K: Key, V> {
    shed: Shed,
    name: String,
    origin: Option<Origin>,
    lives: Lives,
    max_wait: Option<Duration>,
    version: String,
    rule: Option<Rule<K>>,
    valid_until: Option<ValidUntil<V>>,
    filter: Option<Filter<K>>,
    cutover: Option<Cutover>,
    changes: Option<Changes<K>>,
}

impl<K: Key, V: Value> CacheBuilder<K, V> {
    pub(crate) fn new(shed: &Shed, name: &str) -> Self {
        let (ttl, absent_ttl) = (Duration::from_secs(300), Duration::from_secs(30));
        Self {
            shed: shed.clone(),
            name: name.into(),
            origin: None,
            lives: Lives { ttl, jitter: 0.1, absent_ttl, stale_for: None },
            max_wait: None,
            version: String::new(),
            rule: None,
            valid_until: None,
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
        self.lives.ttl = ttl;
        self
    }

    /// The most by which chance shortens a life, as a fraction (0.1).
    pub fn jitter(mut self, fraction: f64) -> Self {
        self.lives.jitter = fraction;
        self
    }

    /// The longest that an absence lives (30 s).
    pub fn absent_ttl(mut self, ttl: Duration) -> Self {
        self.lives.absent_ttl = ttl;
        self
    }

    /// When Redis or the origin fails, serves what the node holds for this long past its expiry. This
    /// waives the promise of no stale read, for invalidations that the node hasn't heard of.
    pub fn stale_for(mut self, span: Duration) -> Self {
        self.lives.stale_for = Some(span);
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

    /// Keys for which `rule` is false are absent, at no cost to Redis or the origin.
    pub fn key_rule(mut self, rule: impl Fn(&K::Ref) -> bool + Send + Sync + 'static) -> Self {
        self.rule = Some(Arc::new(rule));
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
    /// If a setting is wrong, as do all the `build` methods but [`CacheBuilder::try_build_with`].
    #[track_caller]
    pub fn build_with(self, loader: impl Loader<K, V>) -> Cache<K, V> {
        match self.try_build_with(loader) {
            Ok(cache) => cache,
            Err(error) => panic!("{error}"),
        }
    }

    /// Builds the cache on any loader, or says which setting is wrong.
    pub fn try_build_with(self, loader: impl Loader<K, V>) -> Result<Cache<K, V>, Error> {
        self.check()?;
        let Self { shed, name, rule, valid_until, .. } = self;
        let node = shed.node();
        let rows = Typed { loader, rule: rule.clone(), valid_until, types: PhantomData };
        let periods =
            self.cutover.map(|cutover| Periods::new(cutover, rows.takes_as_of())).transpose()?;
        let filter = self
            .filter
            .map(|filter| Membership::new(filter.settings, &self.version))
            .transpose()?;
        let budget = self.origin.unwrap_or_else(|| shed.origin(&name).build()).0;
        let local = Arc::new(Local::new(&node.memory, node.random.next()));
        let core = Arc::new(Core {
            tag: Default::default(),
            open_until: AtomicU64::new(if periods.is_some() { 0 } else { u64::MAX }),
            expiry: Expiry::new(self.lives),
            counters: Counters::new(),
            node: node.clone(),
            name,
            max_wait: self.max_wait,
            rows: Box::new(rows),
            tier: local.clone(),
            flights: Mutex::new(Flights::new(View::new(&self.version), node.random.next())),
            claims: Queue::new(),
            boarding: Mutex::default(),
            value_size: Default::default(),
            background: Background::new(budget.limits.max_concurrency),
            budget,
            breaker: Default::default(),
            pins: Default::default(),
            periods,
            filter,
            dropped: SetOnce::new(),
        });
        node.enrol(&core);
        start_tasks(&core);
        if let Some(changes) = self.changes {
            core.spawn(|core| core.follow_changes(changes.poll));
        }
        Ok(Cache { owner: Arc::new(Owner { core: core.clone(), shed }), core, local, rule })
    }

    fn check(&self) -> Result<(), Error> {
        check_name("cache name", &self.name)?;
        let node = self.shed.node();
        let rules = [
            (self.lives.ttl >= Duration::from_millis(1), "ttl must be at least 1 ms"),
            ((0.0..=1.0).contains(&self.lives.jitter), "jitter must be from 0 to 1"),
            (
                self.origin.as_ref().is_none_or(|origin| origin.0.is_on(node)),
                "the origin is another node's",
            ),
            (
                self.changes.as_ref().is_none_or(|changes| !changes.poll.every.is_zero()),
                "every must be above zero",
            ),
            (node.caches.all().len() < MAX_CACHES, "a node can have 10,000 caches"),
        ];
        rules
            .into_iter()
            .find(|(kept, _)| !kept)
            .map_or(Ok(()), |(_, rule)| Err(Error::invalid(rule)))
    }
}

fn start_tasks(core: &Arc<Core>) {
    core.spawn(async |core| core.extend_leases().await);
    core.spawn(Core::keep_refreshing);
    core.spawn(Core::keep_sweeping);
    core.spawn(Core::keep_pins_loaded);
    core.spawn(Core::keep_pins_stored);
    if core.periods.is_some() {
        core.spawn(Core::keep_periods);
        core.spawn(Core::keep_staging);
    }
    if core.filter.is_some() {
        core.spawn(Core::keep_filter);
    }
}

//! The origin: a table of versions whose loads are slow, fail and hang, and which records every call.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use snowshed::{BoxError, Call, Loaded, Loader, Scan};
use testkit::history::Action;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::link::Network;
use crate::plan::{HOLD, PERIOD, Plan, Schedule};
use crate::pool::Pool;
use crate::spelling;

/// A version and a period.
pub type Row = (u64, u64);

pub struct Origin {
    pub network: Arc<Network>,
    plan: Plan,
    rows: Mutex<BTreeMap<u64, u64>>,
    versions: AtomicU64,
    /// The keys that have been written, in order.
    log: Mutex<Vec<u64>>,
    written: Notify,
    healed: AtomicBool,
    /// How long before and after each cutover the data changes; one of them is zero.
    early: Duration,
    late: Duration,
}

impl Origin {
    pub fn new(network: Arc<Network>, plan: Plan) -> Self {
        let dice = &network.dice;
        let rows: BTreeMap<_, _> =
            (0..plan.keys).filter(|_| dice.chance(0.7)).map(|key| (key, 0)).collect();
        rows.keys().for_each(|&key| network.history.record(Action::Existing { key, version: 0 }));
        let (early, late) = match plan.schedule {
            Some(Schedule::Ready) => (Duration::ZERO, dice.up_to(PERIOD / 2)),
            _ if dice.chance(0.5) => (dice.up_to(HOLD), Duration::ZERO),
            _ => (Duration::ZERO, dice.up_to(HOLD)),
        };
        let (versions, log, written, healed) = Default::default();
        Self { network, plan, rows: Mutex::new(rows), versions, log, written, healed, early, late }
    }

    /// Inserts, updates or deletes a row.
    pub fn write(&self, key: u64, exists: bool) {
        let version = exists.then(|| self.versions.fetch_add(1, Relaxed) + 1);
        self.network.history.record(Action::Write { key, version });
        match version {
            Some(version) => self.rows.lock().insert(key, version),
            None => self.rows.lock().remove(&key),
        };
        self.log.lock().push(key);
        self.written.notify_waiters();
    }

    pub fn writes_after(&self, position: usize) -> Vec<u64> {
        self.log.lock()[position..].into()
    }

    /// Ends once there is one.
    pub async fn write_after(&self, position: usize) {
        while self.log.lock().len() <= position {
            self.written.notified().await;
        }
    }

    pub fn is_healed(&self) -> bool {
        self.healed.load(Relaxed)
    }

    /// Calls are quick and succeed from now on.
    pub fn heal(&self) {
        self.healed.store(true, Relaxed);
    }

    /// The period whose data the table holds.
    fn period(&self) -> u64 {
        self.plan.period_at(self.network.store.time() + self.early - self.late)
    }

    /// Runs `look` at some point of a call.
    async fn call<T>(
        &self,
        Connection { node, pool, .. }: &Connection,
        keys: &[u64],
        call: &Call,
        look: impl FnOnce() -> T,
    ) -> Result<T, BoxError> {
        let Network { dice, history, presences, .. } = &*self.network;
        presences.record();
        let period = self.plan.period_at(call.as_of());
        let span = history.begin(Action::Call { node: *node, keys: keys.into(), period });
        let connection = pool.take(call);
        let healed = self.is_healed();
        let time = dice.up_to(if healed { Duration::from_millis(5) } else { self.plan.load_time });
        let before = dice.pick(&[Duration::ZERO, time / 2, time]);
        sleep(before).await;
        let seen = look();
        sleep(time - before).await;
        if !healed && dice.chance(self.plan.bad_loads) {
            return if dice.chance(0.1) { pending().await } else { Err("it is down".into()) };
        }
        span.succeed();
        pool.put_back(connection);
        Ok(seen)
    }
}

/// One node's way to the origin.
#[derive(Clone)]
pub struct Connection {
    pub origin: Arc<Origin>,
    pub node: usize,
    pub pool: Arc<Pool>,
}

impl Connection {
    pub async fn scan(self, scan: Scan<String>, call: Call) -> Result<(), BoxError> {
        let look = || {
            let keys: Vec<_> = self.origin.rows.lock().keys().copied().collect();
            spelling::spell(&keys).iter().for_each(|key| scan.add(key));
        };
        self.origin.call(&self, &[], &call, look).await
    }

    pub async fn readiness(self, call: Call) -> Result<bool, BoxError> {
        let look = || self.origin.period() >= self.origin.plan.period_at(call.as_of());
        self.origin.call(&self, &[], &call, look).await
    }
}

impl Loader<String, Row> for Connection {
    async fn load(&self, keys: &[String], call: &Call) -> Result<Vec<Loaded<Row>>, BoxError> {
        let (origin, keys) = (&self.origin, &spelling::read(keys));
        let look = || {
            let period = if self.takes_as_of() {
                origin.plan.period_at(call.as_of())
            } else {
                origin.period()
            };
            let rows = origin.rows.lock();
            keys.iter().map(|key| rows.get(key).map(|&version| (version, period)).into()).collect()
        };
        origin.call(self, keys, call, look).await
    }

    fn batch_size(&self) -> usize {
        self.origin.plan.batch_size
    }

    fn takes_as_of(&self) -> bool {
        self.origin.plan.schedule == Some(Schedule::AsOf)
    }
}

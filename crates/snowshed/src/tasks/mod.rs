//! What a cache does without being asked. Each task runs until its cache is dropped or its node closes.

mod background;
mod changes;
mod filter;
mod follow;
mod identity;
mod patrol;
mod pins;
mod refresh;
mod schedule;
mod sweep;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use self::background::Background;
use self::changes::PollHealth;
pub(crate) use self::changes::PollSettings;
pub use self::changes::{Changes, ChangesStatus};
use self::filter::FilterKeeper;
pub(crate) use self::filter::remove;
pub use self::follow::{FollowStatus, Follower, Lead, Start, SyncPoint};
pub(crate) use self::follow::{FollowedCache, Followers, Member, MemberHandle, Succession};
pub(crate) use self::patrol::Patrol;
use self::pins::PinKeeper;
use crate::base::{Host, Latch, until};
use crate::engine::{AnyLoader, Contents, Expiry, Misses, Periods, RefreshQueue};
use crate::fleet::{Fleet, Subscriber};
use crate::origin::Lane;

/// The parts of a cache from which its tasks take what they need.
pub(crate) struct CacheParts {
    pub fleet: Fleet,
    pub version: String,
    pub lane: Arc<Lane>,
    pub loader: Arc<dyn AnyLoader>,
    pub contents: Arc<Contents>,
    pub periods: Arc<Periods>,
    pub expiry: Arc<Expiry>,
    pub misses: Arc<Misses>,
    pub refreshes: Arc<RefreshQueue>,
    pub patrol: Arc<Patrol>,
}

/// One cache's running tasks. Dropping this ends them.
pub(crate) struct Tasks {
    host: Arc<Host>,
    dropped: Arc<Latch>,
    contents: Arc<Contents>,
    pub background: Arc<Background>,
    pub pins: Arc<PinKeeper>,
    pub filter: Option<Arc<FilterKeeper>>,
    pub changes: Option<Arc<PollHealth>>,
}

impl Tasks {
    pub fn start(parts: &CacheParts, poll: Option<PollSettings>) -> Self {
        let background = Arc::new(Background::new(parts));
        let pins = Arc::new(PinKeeper::new(parts, background.clone()));
        let filter = FilterKeeper::new(parts).map(Arc::new);
        let (host, contents) = (parts.fleet.host.clone(), parts.contents.clone());
        let changes = poll.as_ref().map(|_| Arc::new(PollHealth::new(contents.origin.clone())));
        let tasks =
            Self { host, dropped: Arc::default(), contents, background, pins, filter, changes };

        tasks.spawn_until(tasks.last_load(), watchdog::extend_leases(parts));
        tasks.spawn(refresh::keep_refreshing(parts, tasks.background.clone()));
        tasks.spawn(sweep::keep_sweeping(parts, tasks.background.clone()));
        tasks.spawn(tasks.pins.clone().keep_loaded());
        tasks.spawn(tasks.pins.clone().keep_stored());
        if parts.contents.origin.has_question() {
            tasks.spawn(identity::keep_identified(parts));
        }
        if parts.periods.schedule().is_some() {
            tasks.spawn(schedule::keep_periods(parts));
            tasks.spawn(schedule::keep_staging(parts, tasks.background.clone()));
        }
        if let Some(filter) = &tasks.filter {
            tasks.spawn(filter.clone().run());
        }
        if let Some((poll, health)) = poll.zip(tasks.changes.clone()) {
            tasks.spawn(changes::keep_polling(parts, poll, health));
        }
        tasks
    }

    fn spawn(&self, task: impl Future + Send + 'static) {
        let dropped = self.dropped.clone();
        self.spawn_until(async move { drop(dropped.wait().await) }, task);
    }

    fn spawn_until(&self, end: impl Future + Send + 'static, task: impl Future + Send + 'static) {
        let host = self.host.clone();
        self.host.spawn(async move {
            until(until(host.closing.wait(), end), task).await;
        });
    }

    /// Ends once the cache is dropped, and its loads have ended. Others may be waiting on their leases.
    fn last_load(&self) -> impl Future + use<> {
        let (dropped, contents) = (self.dropped.clone(), self.contents.clone());
        async move {
            dropped.wait().await;
            while !contents.is_idle() {
                sleep(Duration::from_millis(50)).await;
            }
        }
    }

    /// Ends once the origin has been asked what it is, and the cache has its pins, and has a filter or
    /// has failed to make one.
    pub async fn ready(&self) {
        if self.contents.origin.has_question() {
            self.contents.origin.asked.wait().await;
            self.contents.update_identity();
            self.contents.identified.wait().await;
        }
        self.pins.loaded.wait().await;
        if let Some(filter) = &self.filter {
            filter.settled.wait().await;
        }
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        self.dropped.set();
    }
}

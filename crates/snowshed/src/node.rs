//! What all the caches of one node share.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::SetOnce;

use crate::cache::Core;
use crate::clock::{Clock, Offset};
use crate::fleet::{Acknowledgements, Follower, Presence, Writer};
use crate::lease::Settler;
use crate::local::Memory;
use crate::origin::Budget;
use crate::random::Random;
use crate::store::Store;

/// Wraps every task that a node spawns. The simulation pauses nodes with it.
pub type TaskWrapper = Arc<dyn Fn(BoxFuture<'static, ()>) -> BoxFuture<'static, ()> + Send + Sync>;

pub(crate) struct Node {
    pub id: u64,
    pub clock: Clock,
    pub presence: Presence,
    pub store: Arc<dyn Store>,
    /// Whether other nodes may read the store. If not, a value there would only be a second copy.
    pub has_peers: bool,
    pub liveness: Duration,
    pub random: Random,
    pub memory: Memory,
    pub offset: Mutex<Option<Offset>>,
    pub follower: Follower,
    pub writer: Writer,
    pub acknowledgements: Acknowledgements,
    pub settler: Settler,
    pub caches: Registry<Core>,
    pub budgets: Registry<Budget>,
    /// Numbers requests for permits. The store remembers it for longer than a budget may live.
    pub permit_requests: AtomicU64,
    pub runtime: Handle,
    pub wrapper: Option<TaskWrapper>,
    /// Set to make the node leave the fleet, and then once it has.
    pub closing: SetOnce<()>,
    pub closed: SetOnce<()>,
}

impl Node {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        match &self.wrapper {
            Some(wrap) => self.runtime.spawn(wrap(Box::pin(task))),
            None => self.runtime.spawn(task),
        };
    }

    /// The offset of the store's clock or, before the store has ever answered, of the system's.
    pub fn offset(&self) -> Offset {
        self.offset.lock().unwrap_or_else(|| {
            let now = self.clock.now();
            Offset::measure(now, now, Timestamp::now())
        })
    }

    /// The time by the store's clock.
    pub fn time(&self) -> Timestamp {
        self.offset().earliest(self.clock.now())
    }

    /// Runs `visit` on each cache called `name`; several versions of one may be open.
    pub fn each_cache(&self, name: &[u8], mut visit: impl FnMut(&Arc<Core>)) {
        self.caches.all().iter().filter(|core| core.name.as_bytes() == name).for_each(&mut visit);
    }
}

/// The living ones of a node's caches or budgets, in the order of their making.
pub(crate) struct Registry<T>(Mutex<Vec<Weak<T>>>);

impl<T> Registry<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// Adds `new` and returns it, unless there is a member that `is_it`.
    pub fn add(&self, new: Arc<T>, is_it: impl Fn(&T) -> bool) -> Arc<T> {
        let mut members = self.0.lock();
        let living: Vec<_> = members.iter().filter_map(Weak::upgrade).collect();
        let known = living.iter().find(|member| is_it(member)).cloned();
        members.retain(|member| member.strong_count() > 0);
        members.extend(known.is_none().then(|| Arc::downgrade(&new)));
        drop(members);
        known.unwrap_or(new)
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

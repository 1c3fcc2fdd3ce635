//! All that a node takes from its process: time, chance and a place to run tasks. The simulation
//! replaces all three, which is why a seeded run repeats itself exactly.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;

use super::{Clock, Latch, Random};

/// Wraps every task that a node starts, for [`ShedBuilder::wrap_tasks`](crate::ShedBuilder::wrap_tasks).
pub type TaskWrapper = Arc<dyn Fn(BoxFuture<'static, ()>) -> BoxFuture<'static, ()> + Send + Sync>;

pub(crate) struct Host {
    pub clock: Clock,
    pub random: Random,
    /// Set to make the node leave the fleet.
    pub closing: Latch,
    /// Set once it has left.
    pub closed: Latch,
    runtime: Handle,
    wrapper: Option<TaskWrapper>,
}

impl Host {
    pub fn new(clock: Clock, seed: u64, runtime: Handle, wrapper: Option<TaskWrapper>) -> Self {
        let (closing, closed) = (Latch::default(), Latch::default());
        Self { clock, random: Random::new(seed), closing, closed, runtime, wrapper }
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        match &self.wrapper {
            Some(wrap) => self.runtime.spawn(wrap(Box::pin(task))),
            None => self.runtime.spawn(task),
        };
    }

    /// For a task that is not run by [`Host::spawn`].
    pub fn wrap(&self, task: BoxFuture<'static, ()>) -> BoxFuture<'static, ()> {
        match &self.wrapper {
            Some(wrap) => wrap(task),
            None => task,
        }
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(work)
    }
}

//! An origin's settings.

use std::sync::Arc;
use std::time::Duration;

use super::Shed;
use crate::base::{BoxError, Call};
use crate::origin::{Budget, IdentityQuestion, Limits, OriginIdentity};

/// An origin's budget, for [`CacheBuilder::origin`](crate::CacheBuilder::origin). Nodes that use one
/// name share one budget.
#[derive(Clone)]
pub struct Origin {
    pub(super) budget: Arc<Budget>,
    pub(super) identity: Arc<OriginIdentity>,
}

/// An origin's settings.
#[must_use]
pub struct OriginBuilder {
    shed: Shed,
    name: Arc<str>,
    limits: Limits,
    identity: String,
    question: Option<IdentityQuestion>,
}

impl OriginBuilder {
    pub(super) fn new(shed: &Shed, name: &str) -> Self {
        let (timeout, queue_wait) = (Duration::from_secs(10), Duration::from_secs(2));
        let limits = Limits { max_concurrency: 16, max_per_second: None, timeout, queue_wait };
        Self {
            shed: shed.clone(),
            name: name.into(),
            limits,
            identity: String::new(),
            question: None,
        }
    }

    /// The most calls that the fleet runs at once (16; from 1 to a million). A batch is one call.
    pub fn max_concurrency(mut self, calls: usize) -> Self {
        self.limits.max_concurrency = calls.clamp(1, 1_000_000);
        self
    }

    /// The most calls that the fleet starts in a second (no limit; at least 1).
    pub fn max_per_second(mut self, calls: u32) -> Self {
        self.limits.max_per_second = Some(calls.max(1));
        self
    }

    /// How long a call may take (10 s).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = timeout;
        self
    }

    /// How long a load may wait for a permit before it fails as overloaded (2 s).
    pub fn queue_wait(mut self, wait: Duration) -> Self {
        self.limits.queue_wait = wait;
        self
    }

    /// Says which origin this is, as its URL does. Nodes share a cache's values and filter only if
    /// its origin has the same identity on each. Invalidations, pins and the budget go by name alone.
    pub fn identity(mut self, identity: impl ToString) -> Self {
        self.identity = identity.to_string();
        self
    }

    /// Adds what the origin says of itself to its [`identity`](Self::identity), since one URL can lead
    /// to a different database on each machine. The node asks until it has an answer, which it then
    /// keeps; until then, an error from `ask` is also the error of every load.
    pub fn ask_identity<F, E>(mut self, ask: impl Fn(Call) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        self.question = Some(Box::new(move |call| {
            let answer = ask(call);
            Box::pin(async { answer.await.map_err(Into::into) })
        }));
        self
    }

    /// The budget. If the node already has one of this name, it is that one, with its settings.
    pub fn build(self) -> Origin {
        let Origin { budget, .. } = self.draw_on_budget();
        let identity = budget.last_identity.lock().clone();
        Origin { budget, identity }
    }

    /// For an origin that has moved. Caches that are given the result have this identity. They share one
    /// budget with those that the node has under this name already, which keep theirs.
    pub fn build_anew(self) -> Origin {
        let origin = self.draw_on_budget();
        *origin.budget.last_identity.lock() = origin.identity.clone();
        origin
    }

    /// Gives these limits to the budget that the node has under this name, and so to all of its caches.
    /// Calls that are running go on as they began.
    pub fn set_limits(self) {
        let limits = self.limits;
        self.draw_on_budget().budget.set_limits(limits);
    }

    fn draw_on_budget(self) -> Origin {
        let node = self.shed.node();
        let identity = Arc::new(OriginIdentity::new(&self.identity, self.question));
        let budget =
            node.budgets.get_or_add(&node.fleet, &self.name, self.limits, identity.clone());
        Origin { budget, identity }
    }
}

//! The library beside other crates. Nodes and callers share the client's core; Redis has the other.

pub mod binlog;
mod cache_aside;
mod callers;
pub mod cold;
pub mod cutover;
pub mod follow;
pub mod invalidate;
pub mod local;
pub mod memory;
pub mod origin;
pub mod purge;
pub mod shared;
pub mod stores;
pub mod trace;
pub mod waiter;
pub mod warm;

use snowshed::{Cache, CacheBuilder, CacheStatus, Shed, ShedBuilder};
use testkit::Redis;

pub use self::cache_aside::UNLOCK;
use self::origin::Origin;
use crate::item::Item;
use crate::machine::Core;

pub type Items = Cache<u64, Item>;

pub fn redis() -> Redis {
    Core::Server.start(Redis::start)
}

pub fn on(redis: &Redis) -> ShedBuilder {
    Shed::builder().redis(redis.url())
}

/// A node that is ready, with one cache.
pub struct Node {
    pub shed: Shed,
    pub items: Items,
}

impl Node {
    /// A node whose cache has the default settings, and loads in batches.
    pub async fn start(settings: ShedBuilder, origin: &Origin) -> Self {
        Self::with(settings, |cache| origin.in_batches(cache)).await
    }

    pub async fn with(
        settings: ShedBuilder,
        build: impl FnOnce(CacheBuilder<u64, Item>) -> Items,
    ) -> Self {
        let shed = settings.build().expect("valid settings");
        let items = build(shed.cache("item"));
        shed.ready().await.expect("the node attaches");
        Self { shed, items }
    }

    pub async fn fleet(nodes: usize, redis: &Redis, origin: &Origin) -> Vec<Self> {
        let starts = (0..nodes).map(|_| Self::start(on(redis), origin));
        futures_util::future::join_all(starts).await
    }

    pub fn status(&self) -> CacheStatus {
        self.shed.status().caches.swap_remove(0)
    }

    /// Waits until the fleet's epoch is old enough not to delay writers.
    pub async fn outwait_epoch(&self) {
        self.items.invalidate(&u64::MAX).await.expect("an invalidation");
    }

    /// The `memory` that holds this many entries like those from `origin`.
    pub async fn memory_for(entries: usize, origin: &Origin) -> usize {
        const SAMPLE: usize = 2 << 20;
        let node = Self::start(Shed::builder().memory(SAMPLE), origin).await;
        node.items.warm(0..30_000).await.expect("warming");
        origin.take_loads();
        SAMPLE * entries / node.status().entries
    }
}

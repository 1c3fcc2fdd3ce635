//! A node: waiting for it, writing through it, and closing it.

use std::sync::Arc;

use futures_util::future::join_all;

use super::cache::RunningCache;
use super::{CacheBuilder, FleetCaches, OriginBuilder, ShedBuilder, Status};
use crate::base::{
    Error, Key, KeyBuf, KeyBytes, LoadMemory, Registry, Value, check_name, check_tag, until,
};
use crate::fleet::{ALL_CACHES, Fleet};
use crate::local::Memory;
use crate::origin::Budgets;
use crate::tasks::{Followers, Patrol};

/// One node of a fleet. Clones are the same node, which leaves the fleet on [`Shed::close`], or in the
/// background once it and all its caches are dropped.
///
/// Its tasks run on the tokio runtime where it was made or, if there was none, on one of its own.
#[derive(Clone)]
pub struct Shed(Arc<Node>);

/// What all the caches of one node share.
pub(super) struct Node {
    pub fleet: Fleet,
    pub budgets: Arc<Budgets>,
    pub memory: Arc<Memory>,
    pub load_memory: Arc<LoadMemory>,
    pub patrol: Arc<Patrol>,
    pub followers: Arc<Followers>,
    /// Whether other nodes may read the store.
    pub has_peers: bool,
    pub caches: Registry<RunningCache>,
}

impl Drop for Node {
    fn drop(&mut self) {
        self.fleet.host.closing.set();
    }
}

impl Shed {
    pub(super) fn new(node: Node) -> Self {
        Self(Arc::new(node))
    }

    /// Starts on a node's settings. The store is the embedded one unless Redis is named.
    pub fn builder() -> ShedBuilder {
        ShedBuilder::new()
    }

    /// A node by itself, which needs no Redis. On a current-thread runtime it follows tokio's clock,
    /// also when that is paused.
    pub fn embedded() -> Self {
        Self::builder().build().expect("the default settings are valid")
    }

    /// A node of the fleet on this Redis. It fails on a wrong URL or password, or a Redis that can never
    /// serve it, but not because Redis is down: the node then starts detached.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        let shed = Self::builder().redis(url).build()?;
        shed.check().await.map(|()| shed)
    }

    /// What [`Shed::connect`] checks, for a node from [`Shed::builder`].
    pub async fn check(&self) -> Result<(), Error> {
        match self.0.fleet.presence.first_contact().await {
            Err(error @ Error::Invalid(_)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Starts on a cache. Every node that uses this name must mean the same rows by it.
    pub fn cache<K: Key, V: Value>(&self, name: &str) -> CacheBuilder<K, V> {
        CacheBuilder::new(self, name)
    }

    /// Starts on an origin's budget, which the caches given it share across the fleet.
    pub fn origin(&self, name: &str) -> OriginBuilder {
        OriginBuilder::new(self, name)
    }

    /// Waits until the node is attached, its origins have been asked what they are, following has begun, and its caches
    /// have their filters and pins. It gives up on Redis after twice `liveness`; the node then works
    /// detached, and goes on trying.
    pub async fn ready(&self) -> Result<(), Error> {
        let presence = &self.0.fleet.presence;
        presence.in_touch().await?;
        let (caches, members) = (self.0.caches.all(), self.0.followers.members());
        let ready = async {
            // A leader's first cutover would end the filters and pins that were loaded before it.
            join_all(members.iter().map(|member| member.settled())).await;
            join_all(caches.iter().map(|cache| cache.tasks.ready())).await
        };
        until(presence.detached(), ready).await.map(drop).ok_or_else(|| presence.failure())
    }

    /// Invalidates keys of a cache that this process need not have built, in every spelling that any node's
    /// [`KeyRule`](crate::KeyRule) gives them. A node with no cache takes no presence, so it never delays
    /// another's invalidations.
    pub async fn invalidate<K: Key>(&self, cache: &str, keys: &[K]) -> Result<(), Error> {
        check_name("cache name", cache)?;
        self.0.fleet.writer.invalidate(cache, keys.iter().map(KeyBuf::of)).await
    }

    /// Cuts over a cache that this process need not have built.
    pub async fn cutover(&self, cache: &str) -> Result<(), Error> {
        check_name("cache name", cache)?;
        self.0.fleet.writer.cutover(cache).await
    }

    /// Ends every value, in any cache, that has any of these tags or was built from one that has. A key's full
    /// name, `CACHE:KEY`, is one of its tags. As with an invalidation, no read that starts after this has
    /// returned `Ok` gets such a value, and after an error the node goes on retrying.
    pub fn purge<T: IntoIterator<Item: AsRef<[u8]>>>(
        &self,
        tags: T,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<'_, T> {
        let tags = checked_tags(tags);
        async { self.0.fleet.writer.purge(ALL_CACHES, tags?).await }
    }

    /// As [`Shed::purge`], but only for the values of these caches, and those built from them.
    pub fn purge_in<T: IntoIterator<Item: AsRef<[u8]>>>(
        &self,
        caches: &[&str],
        tags: T,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<'_, T> {
        let caches: Vec<_> = caches.iter().map(|cache| cache.to_string()).collect();
        let tags = checked_tags(tags);
        async move {
            let (writer, tags) = (&self.0.fleet.writer, tags?);
            caches.iter().try_for_each(|cache| check_name("cache name", cache))?;
            join_all(caches.iter().map(|cache| writer.purge(cache, tags.clone())))
                .await
                .into_iter()
                .collect()
        }
    }

    /// The caches that this node and the others have.
    pub fn fleet_caches(&self) -> FleetCaches<'_> {
        FleetCaches(self)
    }

    /// The state and counters of the node, its origins and its caches.
    pub fn status(&self) -> Status {
        Status::of(self.node())
    }

    /// Finishes the loads and invalidations under way, for `liveness` at most, and leaves the fleet.
    /// Later calls on this node fail with [`Error::Closed`].
    pub async fn close(&self) {
        let host = &self.0.fleet.host;
        host.closing.set();
        host.closed.wait().await;
    }

    /// Runs any call of this node or its caches from code without async. The node's runtime must be
    /// running, as a multi-thread one always is.
    ///
    /// # Panics
    /// If called from async code.
    pub fn block_on<T>(&self, call: impl Future<Output = T>) -> T {
        self.0.fleet.host.block_on(call)
    }

    pub(super) fn node(&self) -> &Node {
        &self.0
    }
}

fn checked_tags(tags: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<Vec<KeyBuf>, Error> {
    let checked = |tag: &[u8]| check_tag(tag).map(|()| KeyBytes::from(tag).into());
    tags.into_iter().map(|tag| checked(tag.as_ref())).collect()
}

impl std::fmt::Debug for Shed {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Shed({:016x})", self.0.fleet.node)
    }
}

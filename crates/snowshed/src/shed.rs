//! A node: making one, waiting for it, and closing it.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Handle, Runtime, RuntimeFlavor};
use tokio::sync::SetOnce;

use crate::clock::Clock;
use crate::fleet::{self, Acknowledgements, Follower, Presence, Writer};
use crate::key::name_of;
use crate::lease::Settler;
use crate::local::Memory;
use crate::node::{Node, Registry, TaskWrapper};
use crate::random::{self, Random};
use crate::signal::until;
use crate::store::embedded::Embedded;
use crate::store::{Store, redis};
use crate::{CacheBuilder, Error, Key, OriginBuilder, Status, Value};

/// One node of a fleet. Clones are the same node, which leaves the fleet on [`Shed::close`], or in the
/// background once it and all its caches are dropped.
///
/// Its tasks run on the tokio runtime where it was made or, if there was none, on one of its own.
#[derive(Clone)]
pub struct Shed(Arc<Owner>);

struct Owner(Arc<Node>);

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.0.closing.set(());
    }
}

impl Shed {
    /// Starts on a node's settings. The store is the embedded one unless Redis is named.
    pub fn builder() -> ShedBuilder {
        ShedBuilder {
            redis: redis::Settings::default(),
            uses_redis: false,
            namespace: "snowshed".into(),
            liveness: Duration::from_secs(3),
            memory: 256 << 20,
            simulation: None,
        }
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
        match shed.node().first_contact().await {
            Err(error @ Error::Invalid(_)) => Err(error),
            _ => Ok(shed),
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

    /// Waits until the node is attached, and its caches have their filters and pins. It gives up on
    /// Redis after twice `liveness`; the node then works detached, and goes on trying.
    pub async fn ready(&self) -> Result<(), Error> {
        let node = self.node();
        node.contact().await?;
        let loaded = async {
            for core in node.caches.all() {
                core.loaded().await;
            }
        };
        until(node.detachment(), loaded).await.ok_or_else(|| node.presence.failure())
    }

    /// Invalidates keys of a cache that this process need not have built. A node with no cache takes
    /// no presence, so it never delays another's invalidations.
    pub async fn invalidate<K: Key>(&self, cache: &str, keys: &[K]) -> Result<(), Error> {
        check_name("cache name", cache)?;
        self.node().invalidate(cache, keys.iter().map(name_of)).await
    }

    /// Cuts over a cache that this process need not have built.
    pub async fn cutover(&self, cache: &str) -> Result<(), Error> {
        check_name("cache name", cache)?;
        self.node().cutover(cache).await
    }

    /// The state and counters of the node, its origins and its caches.
    pub fn status(&self) -> Status {
        Status::of(self.node())
    }

    /// Finishes the loads and invalidations under way, for `liveness` at most, and leaves the fleet.
    /// Later calls on this node fail with [`Error::Closed`].
    pub async fn close(&self) {
        let node = self.node();
        let _ = node.closing.set(());
        node.closed.wait().await;
    }

    /// Runs any call of this node or its caches from code without async. The node's runtime must be
    /// running, as a multi-thread one always is.
    ///
    /// # Panics
    /// If called from async code.
    pub fn block_on<T>(&self, call: impl Future<Output = T>) -> T {
        self.node().runtime.block_on(call)
    }

    pub(crate) fn node(&self) -> &Arc<Node> {
        &self.0.0
    }
}

impl std::fmt::Debug for Shed {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Shed({:016x})", self.node().id)
    }
}

/// A node's settings.
#[must_use]
pub struct ShedBuilder {
    redis: redis::Settings,
    uses_redis: bool,
    namespace: String,
    liveness: Duration,
    memory: usize,
    simulation: Option<(Arc<dyn Store>, u64, TaskWrapper)>,
}

impl ShedBuilder {
    /// The fleet's Redis: `redis://[USER:PASSWORD@]HOST[:PORT][/DB]`, `rediss://` for TLS,
    /// `redis+sentinel://HOST,HOST/PRIMARY[/DB]` or `redis+cluster://HOST,HOST`. `valkey` can stand for `redis`.
    pub fn redis(mut self, url: impl Into<String>) -> Self {
        (self.redis.url, self.uses_redis) = (url.into(), true);
        self
    }

    /// The Redis ACL user, in place of the URL's.
    pub fn username(mut self, username: impl Into<String>) -> Self {
        self.redis.username = Some(username.into());
        self
    }

    /// The Redis password, in place of the URL's.
    pub fn password(mut self, password: impl Into<String>) -> Self {
        self.redis.password = Some(password.into());
        self
    }

    /// A PEM file of the certificates to trust for Redis, in place of the system's.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.redis.ca_file = Some(path.into());
        self
    }

    /// A PEM file of the certificate to show to a Redis that asks for one. It needs [`Self::key`].
    pub fn cert(mut self, path: impl Into<PathBuf>) -> Self {
        self.redis.cert = Some(path.into());
        self
    }

    /// A PEM file of the private key of [`Self::cert`].
    pub fn key(mut self, path: impl Into<PathBuf>) -> Self {
        self.redis.key = Some(path.into());
        self
    }

    /// The sentinels' password, if it is not the primary's.
    pub fn sentinel_password(mut self, password: impl Into<String>) -> Self {
        self.redis.sentinel_password = Some(password.into());
        self
    }

    /// What starts every Redis key and channel (`snowshed`). Each namespace is a fleet of its own.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = namespace.into();
        self
    }

    /// How long a lease or a node's presence lasts without renewal (3 s; from 200 ms to 5 minutes).
    /// Give every process of a fleet the same.
    pub fn liveness(mut self, liveness: Duration) -> Self {
        self.liveness = liveness;
        self
    }

    /// The size in bytes of the local tier of all caches together (256 MiB).
    pub fn memory(mut self, bytes: usize) -> Self {
        self.memory = bytes;
        self
    }

    /// Makes a node that repeats itself exactly, on tokio's clock and a store that others may share.
    #[doc(hidden)]
    pub fn simulated(mut self, store: Arc<dyn Store>, seed: u64, wrapper: TaskWrapper) -> Self {
        self.simulation = Some((store, seed, wrapper));
        self
    }

    /// Checks the settings and starts the node. It connects in the background.
    pub fn build(self) -> Result<Shed, Error> {
        let Self { liveness, uses_redis, .. } = self;
        check_name("namespace", &self.namespace)?;
        if !(Duration::from_millis(200)..=Duration::from_secs(300)).contains(&liveness) {
            return Err(Error::invalid("liveness must be from 200 ms to 5 minutes"));
        }
        let runtime = Handle::try_current().unwrap_or_else(|_| OWN_RUNTIME.handle().clone());
        // Only a current-thread runtime can pause its clock.
        let may_pause = !uses_redis && runtime.runtime_flavor() == RuntimeFlavor::CurrentThread;
        let clock = if may_pause { Clock::tokio() } else { Clock::kernel() };
        let has_peers = uses_redis || self.simulation.is_some();
        let (store, seed, wrapper): (Arc<dyn Store>, _, _) = match self.simulation {
            Some((store, seed, wrapper)) => (store, seed, Some(wrapper)),
            None if uses_redis => {
                let store = redis::Redis::new(&self.redis, &self.namespace, liveness)?;
                (Arc::new(store), random::seed(), None)
            }
            None => (Arc::new(Embedded::new(clock, random::seed())), random::seed(), None),
        };
        let random = Random::new(seed);
        let node = Arc::new(Node {
            id: random.next(),
            clock,
            presence: Presence::new(liveness),
            store,
            has_peers,
            liveness,
            memory: Memory::new(self.memory),
            random,
            offset: Mutex::new(None),
            follower: Follower::new(liveness),
            writer: Writer::new(),
            acknowledgements: Acknowledgements::default(),
            settler: Settler::new(),
            caches: Registry::new(),
            budgets: Registry::new(),
            permit_requests: Default::default(),
            runtime,
            wrapper,
            closing: SetOnce::new(),
            closed: SetOnce::new(),
        });
        if uses_redis {
            on_own_thread(fleet::keep(node.clone())).map_err(Error::store)?;
        } else {
            node.spawn(fleet::keep(node.clone()));
        }
        Ok(Shed(Arc::new(Owner(node))))
    }
}

static OWN_RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.thread_name("snowshed").enable_all().build().expect("a runtime can start")
});

/// A busy or blocked application must not cost the node its presence, nor keep writers waiting.
fn on_own_thread(task: impl Future<Output = ()> + Send + 'static) -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let thread = std::thread::Builder::new().name("snowshed-fleet".into());
    thread.spawn(move || runtime.block_on(task)).map(drop)
}

/// Names become parts of Redis keys, between slashes and outside any hash tag.
pub(crate) fn check_name(what: &str, name: &str) -> Result<(), Error> {
    let reserved = |c: char| "/{}".contains(c) || c.is_whitespace() || c.is_control();
    if name.is_empty() || name.len() > 128 || name.contains(reserved) {
        let rule = "must be 1 to 128 bytes long, with no slash, brace, space or control character";
        return Err(Error::invalid(format_args!("the {what} {name:.140?} {rule}")));
    }
    Ok(())
}

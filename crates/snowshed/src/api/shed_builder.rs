//! A node's settings, and its start.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::runtime::{Handle, Runtime, RuntimeFlavor};

use super::shed::{Node, Shed};
use crate::base::{Clock, Error, Host, TaskWrapper, check_name, random};
use crate::fleet::{Fleet, MARKS_KEPT, Purges, Session};
use crate::local::Memory;
use crate::origin::Budgets;
use crate::store::embedded::Embedded;
use crate::store::{Store, redis};
use crate::tasks::Followers;

/// A node's settings.
#[must_use]
pub struct ShedBuilder {
    redis: redis::Settings,
    uses_redis: bool,
    namespace: String,
    liveness: Duration,
    memory: usize,
    marks_kept: usize,
    wrapper: Option<TaskWrapper>,
    simulation: Option<(Arc<dyn Store>, u64)>,
}

impl ShedBuilder {
    pub(super) fn new() -> Self {
        Self {
            redis: redis::Settings::default(),
            uses_redis: false,
            namespace: "snowshed".into(),
            liveness: Duration::from_secs(3),
            memory: 256 << 20,
            marks_kept: MARKS_KEPT,
            wrapper: None,
            simulation: None,
        }
    }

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

    /// Passes each of the node's tasks through `wrapper` before it runs. A program that forks can use this
    /// to hold them all still meanwhile, so that the child inherits no lock that is held.
    pub fn wrap_tasks(mut self, wrapper: TaskWrapper) -> Self {
        self.wrapper = Some(wrapper);
        self
    }

    /// Makes a node that repeats itself exactly, on tokio's clock and a store that others may share.
    #[cfg(feature = "testing")]
    pub fn simulated(mut self, store: Arc<dyn Store>, seed: u64, wrapper: TaskWrapper) -> Self {
        self.simulation = Some((store, seed));
        self.wrap_tasks(wrapper)
    }

    /// Makes the node forget purges after only this many others.
    #[cfg(feature = "testing")]
    pub fn marks_kept(mut self, count: usize) -> Self {
        self.marks_kept = count;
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
        let (store, seed): (Arc<dyn Store>, _) = match self.simulation {
            Some(simulation) => simulation,
            None if uses_redis => {
                let store = redis::Redis::new(&self.redis, &self.namespace, liveness)?;
                (Arc::new(store), random::seed())
            }
            None => (Arc::new(Embedded::new(clock, random::seed())), random::seed()),
        };
        let host = Arc::new(Host::new(clock, seed, runtime, self.wrapper));
        let memory = Arc::new(Memory::new(self.memory));
        let fleet = Fleet::new(host, store, liveness, Purges::new(memory.clone(), self.marks_kept));
        let budgets = Arc::<Budgets>::default();
        let followers = Followers::new(&fleet);
        let session = Session::new(fleet.clone(), budgets.clone()).run();
        if uses_redis {
            on_own_thread(fleet.host.wrap(Box::pin(session))).map_err(Error::store)?;
        } else {
            fleet.host.spawn(session);
        }
        let (load_memory, patrol, caches) = Default::default();
        Ok(Shed::new(Node {
            fleet,
            budgets,
            memory,
            load_memory,
            patrol,
            followers,
            has_peers,
            caches,
        }))
    }
}

static OWN_RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.thread_name("snowshed").enable_all().build().expect("a runtime can start")
});

fn on_own_thread(task: impl Future<Output = ()> + Send + 'static) -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let thread = std::thread::Builder::new().name("snowshed-fleet".into());
    thread.spawn(move || runtime.block_on(task)).map(drop)
}

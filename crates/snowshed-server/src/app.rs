//! What every connection shares. An [`App`] is one config, and never changes: a reload makes another. What
//! lasts as long as the process is in the [`Node`], to which each of them dereferences.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use snowshed::{Shed, Timestamp};
use tokio::runtime::Handle;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::buffers::BufferBudget;
use crate::callers::Callers;
use crate::invalidation::InvalidationCounters;
use crate::load_tokens::LoadTokens;
use crate::reloads::Reloads;
use crate::routes::Routes;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The app that new requests get. Don't keep one for long, since it keeps its caches running.
pub type CurrentApp = ArcSwap<App>;

pub struct App {
    pub node: Arc<Node>,
    pub routes: Routes,
    pub callers: Callers,
    pub tls: Option<TlsAcceptor>,
    /// The setting that names each certificate that the node presents, and when that ends.
    pub certificates: Vec<(String, Timestamp)>,
    pub is_replaced: AtomicBool,
    /// Cancelled once this is replaced, or the node is `closing`.
    pub ended: CancellationToken,
}

impl App {
    #[inline]
    pub fn is_replaced(&self) -> bool {
        self.is_replaced.load(Acquire)
    }

    /// Tells its connections to move to the current app.
    pub fn retire(&self) {
        self.is_replaced.store(true, Release);
        self.ended.cancel();
    }
}

impl std::ops::Deref for App {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

pub struct Node {
    pub shed: Shed,
    pub buffers: Arc<BufferBudget>,
    pub invalidations: InvalidationCounters,
    pub load_tokens: Arc<LoadTokens>,
    pub reloads: Reloads,
    /// How many tokens have been refused.
    pub denied: Arc<AtomicU64>,
    pub resp: PortCounters,
    pub http: PortCounters,
    pub client_timeout: Duration,
    pub max_connections: usize,
    pub ready: AtomicBool,
    /// Set once it has been told to stop. It goes on serving until `closing`.
    pub is_leaving: AtomicBool,
    /// Cancelled to take no more connections. Each that is open then ends with its next reply.
    pub ports_closed: CancellationToken,
    /// Cancelled to end idle connections too.
    pub closing: CancellationToken,
    pub started: Instant,
    /// Every runtime of the process, for counting tasks.
    pub runtimes: Vec<Handle>,
}

impl Node {
    /// Waits until all earlier commits to `origin`, or to any followed origin, are invalidated on every node.
    pub async fn sync(&self, origin: Option<&[u8]>) -> Result<(), snowshed::Error> {
        match origin {
            Some(name) => self.shed.sync_origin(&String::from_utf8_lossy(name)).await,
            None => self.shed.sync().await,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Relaxed) && !self.is_leaving.load(Relaxed)
    }

    #[inline]
    pub fn has_closed_ports(&self) -> bool {
        // Asking the token takes a shared lock.
        self.is_leaving.load(Relaxed) && self.ports_closed.is_cancelled()
    }

    pub fn open_connections(&self) -> usize {
        self.resp.open.load(Relaxed) + self.http.open.load(Relaxed)
    }
}

/// The connections of one port.
#[derive(Default)]
pub struct PortCounters {
    pub open: AtomicUsize,
    pub accepted: AtomicU64,
    /// Turned away at `max_connections`.
    pub refused: AtomicU64,
    /// Ended by an error, such as a malformed frame or a client that stalled.
    pub dropped: AtomicU64,
}

//! What every connection shares.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use snowshed::Shed;
use tokio::runtime::Handle;

use crate::buffers::BufferBudget;
use crate::callers::Callers;
use crate::invalidation::InvalidationCounters;
use crate::load_tokens::LoadTokens;
use crate::routes::Routes;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct App {
    pub shed: Shed,
    pub routes: Routes,
    pub callers: Callers,
    pub buffers: Arc<BufferBudget>,
    pub invalidations: InvalidationCounters,
    pub load_tokens: Arc<LoadTokens>,
    pub resp: PortCounters,
    pub http: PortCounters,
    pub client_timeout: Duration,
    pub max_connections: usize,
    pub ready: AtomicBool,
    pub started: Instant,
    /// Every runtime of the process, for counting tasks.
    pub runtimes: Vec<Handle>,
}

impl App {
    /// Waits until all earlier commits to `origin`, or to any followed origin, are invalidated on every node.
    pub async fn sync(&self, origin: Option<&[u8]>) -> Result<(), snowshed::Error> {
        match origin {
            Some(name) => self.shed.sync_origin(&String::from_utf8_lossy(name)).await,
            None => self.shed.sync().await,
        }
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

//! Starting, reloading and stopping.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use snowshed::{Shed, Status};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::app::{CurrentApp, Node};
use crate::buffers::BufferBudget;
use crate::config::{Built, Config, ConfigError, NEEDS_CALLERS};
use crate::limits::{DRAIN, LAST_REQUEST};
use crate::loaded::Loaded;
use crate::port::{self, Port, Protocol};
use crate::reloads::{ReloadError, Reloaded, Reloads};
use crate::workers::Workers;

const UNREADY_AFTER_REFUSAL: Duration = Duration::from_secs(30);

/// Why the server could not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The library refused a setting.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// A port could not be opened.
    #[error("cannot listen on {0} for {1}: {2}")]
    Listen(SocketAddr, &'static str, io::Error),
    /// The threads could not be started.
    #[error("cannot start the server's threads: {0}")]
    Threads(io::Error),
}

/// A running node with both its ports. Dropping it stops it without leaving the fleet.
pub struct Server {
    node: Arc<Node>,
    shutdown_delay: Duration,
    _reloading: AbortOnDropHandle<()>,
    resp: SocketAddr,
    http: SocketAddr,
    workers: Arc<Workers>,
    connections: TaskTracker,
    stop: DropGuard,
}

impl Server {
    /// Opens the ports and serves at once, without waiting for Redis or the origins.
    ///
    /// Connections get threads of their own. The node's background work runs on the current runtime.
    pub async fn start(config: Config) -> Result<Self, StartError> {
        let (resp_listener, resp) = listen(&config, config.server.resp, "RESP")?;
        let (http_listener, http) = listen(&config, config.server.http, "HTTP")?;
        let workers = Arc::new(Workers::start(config.server.threads).map_err(StartError::Threads)?);
        let (server, (reloads, requests)) = (&config.server, Reloads::new());
        let closing = CancellationToken::new();
        let node = Arc::new(Node {
            shed: config.store.open_with(server.memory)?,
            buffers: BufferBudget::new(server.client_timeout),
            invalidations: Default::default(),
            load_tokens: Default::default(),
            reloads,
            denied: Default::default(),
            resp: Default::default(),
            http: Default::default(),
            client_timeout: server.client_timeout,
            max_connections: port::raise_file_limit(server.max_connections),
            ready: false.into(),
            is_leaving: false.into(),
            ports_closed: closing.child_token(),
            closing,
            started: Instant::now(),
            runtimes: workers.runtimes().chain([Handle::current()]).collect(),
        });
        let (threads, shutdown_delay) = (server.threads, server.shutdown_delay);
        let store = if config.store.is_embedded() { "embedded" } else { "redis" };
        let (loaded, app) = match Loaded::new(&node, config, &Built::default()) {
            Ok(loaded) => loaded,
            Err(error) => {
                node.shed.close().await;
                return Err(error.into());
            }
        };
        let (tls, caches) = (app.tls.is_some(), app.routes.all().len());
        let (current, connections) = (Arc::new(CurrentApp::from_pointee(app)), TaskTracker::new());
        for (protocol, listener) in
            [(Protocol::Resp, resp_listener), (Protocol::Http, http_listener)]
        {
            let port = Port {
                protocol,
                node: node.clone(),
                current: current.clone(),
                workers: workers.clone(),
                connections: connections.clone(),
            };
            connections.spawn(port.accept(listener));
        }
        tracing::info!(%resp, %http, tls, %store, caches, threads, "listening");
        tokio::spawn(node.closing.clone().run_until_cancelled_owned(become_ready(node.clone())));
        let _reloading =
            AbortOnDropHandle::new(tokio::spawn(loaded.keep_reloading(current, requests)));
        let stop = node.closing.clone().drop_guard();
        Ok(Self { node, shutdown_delay, _reloading, resp, http, workers, connections, stop })
    }

    /// Reads the config's file and its certificates again. What has not changed goes on as it is, and
    /// after an error that is everything.
    pub async fn reload(&self) -> Result<Reloaded, ReloadError> {
        self.node.reloads.run().await
    }

    /// The RESP port's address, with the port that the system chose for port 0.
    pub fn resp_addr(&self) -> SocketAddr {
        self.resp
    }

    /// The HTTP port's address.
    pub fn http_addr(&self) -> SocketAddr {
        self.http
    }

    /// The node behind the ports.
    pub fn shed(&self) -> &Shed {
        &self.node.shed
    }

    /// Stops being ready, and goes on serving for `shutdown_delay`, while load balancers turn to other nodes.
    pub async fn withdraw(&self) {
        tracing::info!(delay = ?self.shutdown_delay, "no longer ready; the ports close after shutdown_delay");
        self.node.is_leaving.store(true, Relaxed);
        sleep(self.shutdown_delay).await;
    }

    /// Closes the ports, lets requests under way finish for up to 15 s, and leaves the fleet.
    pub async fn shutdown(self) {
        tracing::info!("draining");
        self.node.is_leaving.store(true, Relaxed);
        self.node.ports_closed.cancel();
        self.connections.close();
        let _ = timeout(LAST_REQUEST, self.connections.wait()).await;
        drop(self.stop);
        if timeout(DRAIN, self.connections.wait()).await.is_err() {
            tracing::warn!(connections = self.connections.len(), "closing busy connections");
        }
        self.node.shed.close().await;
        self.workers.end();
        tracing::info!("stopped");
    }
}

fn listen(
    config: &Config,
    address: SocketAddr,
    protocol: &'static str,
) -> Result<(TcpListener, SocketAddr), StartError> {
    let bind = || {
        // Reading the config checks this too, but its addresses can be changed afterwards.
        if config.callers.is_empty() && !address.ip().is_loopback() {
            return Err(io::Error::other(NEEDS_CALLERS));
        }
        let listener = port::listen(address)?;
        listener.local_addr().map(|bound| (listener, bound))
    };
    bind().map_err(|error| StartError::Listen(address, protocol, error))
}

async fn become_ready(node: Arc<Node>) {
    match node.shed.ready().await {
        Ok(()) => tracing::info!("ready"),
        Err(error) => {
            tracing::warn!(%error, "ready, but reads go to the origins until Redis answers")
        }
    }
    // A node that has never seen its fleet has one permit for each origin. While that is too few, its
    // traffic is better sent to the others.
    let (mut refused, mut unready_until) = (0, Instant::now());
    while let status @ Status { nodes: 0, .. } = node.shed.status() {
        let total = status.origins.iter().map(|origin| origin.refused).sum();
        if std::mem::replace(&mut refused, total) < total {
            unready_until = Instant::now() + UNREADY_AFTER_REFUSAL;
        }
        node.ready.store(Instant::now() >= unready_until, Relaxed);
        sleep(Duration::from_millis(250)).await;
    }
    node.ready.store(true, Relaxed);
}

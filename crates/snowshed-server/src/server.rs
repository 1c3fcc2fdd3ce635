//! Starting and stopping.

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
use tokio_util::task::TaskTracker;

use crate::app::App;
use crate::buffers::BufferBudget;
use crate::callers::Callers;
use crate::config::{Config, ConfigError, NEEDS_CALLERS};
use crate::limits::DRAIN;
use crate::port::{self, Port, Protocol};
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
    app: Arc<App>,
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
        let shed = config.store.open_with(config.server.memory)?;
        let routes = match config.build_routes(&shed) {
            Ok(routes) => routes,
            Err(error) => {
                shed.close().await;
                return Err(error.into());
            }
        };
        let Config { server, store, caches, callers, .. } = config;
        let app = Arc::new(App {
            shed,
            routes,
            callers: Callers::new(callers),
            buffers: BufferBudget::new(server.client_timeout),
            invalidations: Default::default(),
            load_tokens: Default::default(),
            resp: Default::default(),
            http: Default::default(),
            client_timeout: server.client_timeout,
            max_connections: port::raise_file_limit(server.max_connections),
            ready: false.into(),
            started: Instant::now(),
            runtimes: workers.runtimes().chain([Handle::current()]).collect(),
        });

        let (connections, stop) = (TaskTracker::new(), CancellationToken::new());
        for (protocol, listener) in
            [(Protocol::Resp, resp_listener), (Protocol::Http, http_listener)]
        {
            let port = Port {
                protocol,
                app: app.clone(),
                tls: server.tls.clone(),
                workers: workers.clone(),
                connections: connections.clone(),
                stop: stop.clone(),
            };
            connections.spawn(port.accept(listener));
        }
        tracing::info!(
            %resp,
            %http,
            tls = server.has_tls(),
            store = %if store.is_embedded() { "embedded" } else { "redis" },
            caches = caches.len(),
            threads = server.threads,
            "listening"
        );
        tokio::spawn(stop.clone().run_until_cancelled_owned(become_ready(app.clone())));
        Ok(Self { app, resp, http, workers, connections, stop: stop.drop_guard() })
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
        &self.app.shed
    }

    /// Closes the ports, lets requests under way finish for up to 15 s, and leaves the fleet.
    pub async fn shutdown(self) {
        tracing::info!("draining");
        drop(self.stop);
        self.app.ready.store(false, Relaxed);
        self.connections.close();
        if timeout(DRAIN, self.connections.wait()).await.is_err() {
            tracing::warn!(connections = self.connections.len(), "closing busy connections");
        }
        self.app.shed.close().await;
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

async fn become_ready(app: Arc<App>) {
    match app.shed.ready().await {
        Ok(()) => tracing::info!("ready"),
        Err(error) => {
            tracing::warn!(%error, "ready, but reads go to the origins until Redis answers")
        }
    }
    // A node that has never seen its fleet has one permit for each origin. While that is too few, its
    // traffic is better sent to the others.
    let (mut refused, mut unready_until) = (0, Instant::now());
    while let status @ Status { nodes: 0, .. } = app.shed.status() {
        let total = status.origins.iter().map(|origin| origin.refused).sum();
        if std::mem::replace(&mut refused, total) < total {
            unready_until = Instant::now() + UNREADY_AFTER_REFUSAL;
        }
        app.ready.store(Instant::now() >= unready_until, Relaxed);
        sleep(Duration::from_millis(250)).await;
    }
    app.ready.store(true, Relaxed);
}

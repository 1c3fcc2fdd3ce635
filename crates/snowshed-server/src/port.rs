//! Accepts connections, within a limit, and hands each to a worker.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use crate::app::{CurrentApp, Node, PortCounters};
use crate::limits::{SPARE_CONNECTION_LIFE, SPARE_CONNECTIONS};
use crate::stream::Stream;
use crate::workers::Workers;
use crate::{http, resp};

/// File descriptors that clients leave for origins, Redis, the runtimes and spare connections.
const RESERVED_FILES: usize = 512;
const BACKLOG: u32 = 4096;

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Resp,
    Http,
}

/// Raises the limit on open files, and returns how many of `wanted` connections fit under it.
pub fn raise_file_limit(wanted: usize) -> usize {
    let limit = getrlimit(Resource::Nofile);
    let needed = (wanted + 8 * RESERVED_FILES) as u64;
    if limit.current.is_some_and(|current| current < needed) {
        let current = Some(limit.maximum.map_or(needed, |maximum| maximum.min(needed)));
        // What was granted is read back below.
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
    let files = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |files| files as usize);
    let room = files - RESERVED_FILES.min(files / 2);
    if room < wanted {
        tracing::warn!(files, connections = room, "the limit on open files lowers max_connections");
    }
    room.min(wanted)
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Gives the connections that were waiting to be accepted, which closing would otherwise reset.
fn close(listener: TcpListener) -> Vec<(std::net::TcpStream, SocketAddr)> {
    let Ok(listener) = listener.into_std() else { return Vec::new() };
    let waiting = (0..BACKLOG).map_while(|_| listener.accept().ok());
    waiting.filter(|(socket, _)| socket.set_nonblocking(true).is_ok()).collect()
}

/// One listening port.
#[derive(Clone)]
pub struct Port {
    pub protocol: Protocol,
    pub node: Arc<Node>,
    pub current: Arc<CurrentApp>,
    pub workers: Arc<Workers>,
    pub connections: TaskTracker,
}

impl Port {
    pub async fn accept(self, listener: TcpListener) {
        let spare = Arc::new(Semaphore::new(SPARE_CONNECTIONS));
        let take = |socket, peer| {
            if self.node.open_connections() < self.node.max_connections {
                self.admit(socket, peer);
            } else {
                self.refuse(socket, &spare);
            }
        };
        let closed = &self.node.ports_closed;
        while let Some(accepted) = closed.run_until_cancelled(listener.accept()).await {
            match accepted.and_then(|(socket, peer)| Ok((socket.into_std()?, peer))) {
                Ok((socket, peer)) => take(socket, peer),
                Err(error) => {
                    tracing::warn!(%error, protocol = ?self.protocol, "could not accept a connection");
                    sleep(Duration::from_millis(50)).await;
                }
            }
        }
        for (socket, peer) in close(listener) {
            take(socket, peer);
        }
    }

    fn counters(&self) -> &PortCounters {
        match self.protocol {
            Protocol::Resp => &self.node.resp,
            Protocol::Http => &self.node.http,
        }
    }

    /// Tells a client that `max_connections` is reached. An HTTP client is heard first, since a probe
    /// that failed would have a working node restarted.
    fn refuse(&self, mut socket: std::net::TcpStream, spare: &Arc<Semaphore>) {
        self.counters().refused.fetch_add(1, Relaxed);
        let limit = self.node.max_connections;
        tracing::warn!(limit, "refusing connections: max_connections is reached");
        let refusal = match (self.protocol, spare.clone().try_acquire_owned()) {
            (Protocol::Resp, _) => resp::BUSY,
            (Protocol::Http, Err(_)) => http::BUSY,
            (Protocol::Http, Ok(permit)) => {
                let port = self.clone();
                let serve = async move {
                    let _permit = permit;
                    let stream = port.handshake(socket).await?;
                    http::serve_probe(&port.current.load_full(), stream).await
                };
                return self.workers.spawn(async {
                    let _ = timeout(SPARE_CONNECTION_LIFE, serve).await;
                });
            }
        };
        if self.current.load().tls.is_none() {
            let _ = socket.write(refusal);
        }
    }

    fn admit(&self, socket: std::net::TcpStream, peer: SocketAddr) {
        self.counters().accepted.fetch_add(1, Relaxed);
        self.counters().open.fetch_add(1, Relaxed);
        let open = OpenConnection(self.clone());
        self.workers.spawn(self.connections.track_future(async move {
            let port = &open.0;
            if let Err(error) = port.serve(socket).await {
                port.counters().dropped.fetch_add(1, Relaxed);
                tracing::debug!(%peer, protocol = ?port.protocol, %error, "dropped a connection");
            }
        }));
    }

    async fn handshake(&self, socket: std::net::TcpStream) -> io::Result<Stream> {
        socket.set_nodelay(true)?;
        let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(120));
        SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
        let socket = TcpStream::from_std(socket)?;
        let Some(tls) = self.current.load().tls.clone() else { return Ok(Box::new(socket)) };
        Ok(Box::new(Box::pin(timeout(self.node.client_timeout, tls.accept(socket))).await??))
    }

    async fn serve(&self, socket: std::net::TcpStream) -> io::Result<()> {
        let stream = tokio::select! {
            biased;
            stream = self.handshake(socket) => stream?,
            () = self.node.closing.cancelled() => return Ok(()),
        };
        match self.protocol {
            Protocol::Resp => Box::pin(resp::serve(&self.current, stream)).await,
            Protocol::Http => Box::pin(http::serve(&self.node, &self.current, stream)).await,
        }
    }
}

/// Counts a connection as open until it is dropped.
struct OpenConnection(Port);

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.0.counters().open.fetch_sub(1, Relaxed);
    }
}

//! Accepts connections, within a limit, and hands each to a worker.

pub mod tls;
mod workers;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::app::{App, Traffic};
use crate::{http, resp};
pub use workers::Workers;

/// File descriptors that clients leave for origins, Redis and the runtimes.
const RESERVED_FILES: usize = 512;

pub trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Io for T {}

/// A client's socket, with or without TLS.
pub type Stream = Box<dyn Io>;

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Resp,
    Http,
}

/// Raises the limit on open files, and returns how many of `wanted` connections fit under it.
pub fn make_room_for(wanted: usize) -> usize {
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
    socket.listen(4096)
}

/// Closes after the client has had its last reply. Closing with unread input would reset the
/// connection, and the client could lose that reply.
pub async fn hang_up(mut stream: Stream) {
    let linger = async {
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _ = timeout(Duration::from_millis(250), linger).await;
}

/// One listening port.
#[derive(Clone)]
pub struct Port {
    pub protocol: Protocol,
    pub app: Arc<App>,
    pub tls: Option<TlsAcceptor>,
    pub workers: Arc<Workers>,
    pub connections: TaskTracker,
    pub stop: CancellationToken,
}

impl Port {
    pub async fn accept(self, listener: TcpListener) {
        while let Some(accepted) = self.stop.run_until_cancelled(listener.accept()).await {
            if let Err(error) = accepted.and_then(|(socket, peer)| self.admit(socket, peer)) {
                tracing::warn!(%error, protocol = ?self.protocol, "could not accept a connection");
                sleep(Duration::from_millis(50)).await;
            }
        }
    }

    fn traffic(&self) -> &Traffic {
        match self.protocol {
            Protocol::Resp => &self.app.resp,
            Protocol::Http => &self.app.http,
        }
    }

    fn admit(&self, socket: TcpStream, peer: SocketAddr) -> io::Result<()> {
        let mut socket = socket.into_std()?;
        let open = self.app.resp.open.load(Relaxed) + self.app.http.open.load(Relaxed);
        if open >= self.app.max_connections {
            if self.traffic().refused.fetch_add(1, Relaxed).is_multiple_of(1000) {
                tracing::warn!(open, "refusing connections: max_connections is reached");
            }
            if self.tls.is_none() {
                let _ = socket.write(match self.protocol {
                    Protocol::Resp => resp::BUSY,
                    Protocol::Http => http::BUSY,
                });
            }
            return Ok(());
        }
        self.traffic().accepted.fetch_add(1, Relaxed);
        self.traffic().open.fetch_add(1, Relaxed);
        let open = Open(self.clone());
        self.workers.spawn(self.connections.track_future(async move {
            let port = &open.0;
            if let Err(error) = port.serve(socket).await {
                port.traffic().dropped.fetch_add(1, Relaxed);
                tracing::debug!(%peer, protocol = ?port.protocol, %error, "dropped a connection");
            }
        }));
        Ok(())
    }

    async fn serve(&self, socket: std::net::TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(120));
        SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
        let socket = TcpStream::from_std(socket)?;
        let stream: Stream = match &self.tls {
            None => Box::new(socket),
            Some(tls) => {
                let handshake = Box::pin(timeout(self.app.client_timeout, tls.accept(socket)));
                let Some(done) = self.stop.run_until_cancelled(handshake).await else {
                    return Ok(());
                };
                Box::new(done??)
            }
        };
        // A token of its own, because polling a shared one would take a shared lock.
        let stop = self.stop.child_token();
        match self.protocol {
            Protocol::Resp => Box::pin(resp::serve(&self.app, stream, stop)).await,
            Protocol::Http => Box::pin(http::serve(&self.app, stream, stop)).await,
        }
    }
}

/// Counts a connection as open until it is dropped.
struct Open(Port);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.traffic().open.fetch_sub(1, Relaxed);
    }
}

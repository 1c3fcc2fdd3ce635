//! A client's connection, with or without TLS.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;

pub trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {
    /// Has the end of what is written share a packet with the close, if that comes within 200 ms.
    fn hold_back_until_closed(&self) -> io::Result<()>;
}

impl Io for TcpStream {
    fn hold_back_until_closed(&self) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(self).set_tcp_cork(true)?;
        Ok(())
    }
}

impl Io for TlsStream<TcpStream> {
    fn hold_back_until_closed(&self) -> io::Result<()> {
        self.get_ref().0.hold_back_until_closed()
    }
}

pub type Stream = Box<dyn Io>;

/// Closes after the client has had its last reply. Closing with unread input would reset the
/// connection, and the client could lose that reply.
pub async fn hang_up(mut stream: Stream) {
    let linger = async {
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _ = timeout(Duration::from_millis(250), linger).await;
}

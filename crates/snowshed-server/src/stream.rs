//! A client's connection, with or without TLS.

use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

pub trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Io for T {}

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

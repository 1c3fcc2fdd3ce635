//! A client's socket. A write that blocks keeps taking the client's commands, up to a limit,
//! because many clients send a whole pipeline before they read any of it.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::time::timeout;

use crate::buffers::{Account, Reservation};
use crate::limits::PIPELINE_BYTES;
use crate::stream::Stream;

pub const READ_BYTES: usize = 16 * 1024;

pub struct ClientSocket {
    pub stream: Stream,
    /// What was read while a write was blocked.
    ahead: VecDeque<u8>,
    reservation: Reservation,
    client_timeout: Duration,
}

impl ClientSocket {
    pub fn new(stream: Stream, account: &Account, client_timeout: Duration) -> Self {
        Self { stream, ahead: VecDeque::new(), reservation: account.reservation(), client_timeout }
    }

    /// Reads into the spare capacity of `input`. Dropping the future loses nothing.
    pub async fn read(&mut self, input: &mut Vec<u8>) -> io::Result<usize> {
        if self.ahead.is_empty() {
            return self.stream.read_buf(input).await;
        }
        let front = self.ahead.as_slices().0;
        let size = front.len().min(input.capacity() - input.len());
        input.extend_from_slice(&front[..size]);
        self.ahead.drain(..size);
        if self.ahead.len() <= self.ahead.capacity() / 4 {
            self.ahead.shrink_to_fit();
        }
        self.reservation.record(self.ahead.len());
        Ok(size)
    }

    /// Writes all of `slices`, and fails if the client takes nothing for `client_timeout`, or for less
    /// while others need the memory. With `read_on`, it takes more commands while it is blocked.
    pub async fn write(&mut self, mut slices: &mut [IoSlice<'_>], read_on: bool) -> io::Result<()> {
        let mut stall = None;
        poll_fn(|cx| {
            loop {
                let stream = Pin::new(&mut self.stream);
                let written = match &*slices {
                    [] => match stream.poll_flush(cx) {
                        Poll::Pending => break,
                        flushed => return flushed,
                    },
                    [only] => stream.poll_write(cx, only),
                    many => stream.poll_write_vectored(cx, many),
                };
                match written? {
                    Poll::Ready(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    Poll::Ready(size) => IoSlice::advance_slices(&mut slices, size),
                    Poll::Pending => break,
                }
                stall = None;
            }
            if read_on {
                self.read_ahead(cx)?;
            }
            ready!(stall.get_or_insert_with(|| Box::pin(self.stall())).as_mut().poll(cx));
            Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the client stopped reading")))
        })
        .await
    }

    /// Ends once a blocked write has waited for too long.
    fn stall(&self) -> impl Future<Output = ()> + use<> {
        let (account, client_timeout) = (self.reservation.account().clone(), self.client_timeout);
        async move {
            let _ = timeout(client_timeout, account.stalled_in_the_way()).await;
        }
    }

    #[cold]
    fn read_ahead(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        let mut chunk = [0; READ_BYTES];
        while self.ahead.len() + READ_BYTES <= PIPELINE_BYTES
            && self.reservation.try_resize(self.ahead.len() + READ_BYTES).is_ok()
        {
            let mut chunk = ReadBuf::new(&mut chunk);
            let _ = Pin::new(&mut self.stream).poll_read(cx, &mut chunk)?;
            if chunk.filled().is_empty() {
                break;
            }
            self.ahead.extend(chunk.filled());
        }
        self.reservation.record(self.ahead.len());
        Ok(())
    }
}

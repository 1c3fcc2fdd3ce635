//! Ends HTTP connections that trickle, stall or idle. Reads and writes only note a phase, and one
//! slow timer looks at it, so a request sets no timer.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::buffers::Account;
use crate::limits::{HTTP_IDLE, STALL};
use crate::stream::Stream;

const SMALL_RESPONSE: usize = 2048;

const IDLE: u8 = 0;
/// Part of a request has arrived, or a write is blocked.
const WAITING_FOR_CLIENT: u8 = 1;
const ANSWERING: u8 = 2;

/// Only its connection's task touches this. It is atomic so that the task is `Send`.
#[derive(Default)]
pub struct StallTimer {
    phase: AtomicU8,
    /// Rises with every change of phase, and every write.
    progress: AtomicU64,
    /// Wakes the timer, which must look more often while a large response is unsent.
    large_response: Notify,
}

impl StallTimer {
    pub fn watch<'a>(&'a self, stream: &'a mut Stream) -> WatchedStream<'a> {
        WatchedStream { timer: self, stream }
    }

    pub fn begin_answer(&self) {
        self.enter(ANSWERING);
    }

    pub fn end_answer(&self, account: &Account) {
        self.enter(IDLE);
        if account.draws_on_budget() {
            self.large_response.notify_one();
        }
    }

    /// Completes once the connection has stood still for too long: with an error, unless it is idle.
    pub async fn run_out(&self, client_timeout: Duration, account: &Account) -> io::Result<()> {
        let (mut seen, mut since) = (0, Instant::now());
        loop {
            if account.draws_on_budget() {
                sleep(STALL / 4).await;
            } else {
                let pause = (client_timeout / 4).min(HTTP_IDLE / 8);
                let _ = timeout(pause, self.large_response.notified()).await;
            }
            if seen != self.progress.load(Relaxed) {
                (seen, since) = (self.progress.load(Relaxed), Instant::now());
            }
            let patience = if account.is_in_the_way() { STALL } else { client_timeout };
            match self.phase.load(Relaxed) {
                IDLE if since.elapsed() >= HTTP_IDLE => return Ok(()),
                WAITING_FOR_CLIENT if since.elapsed() >= patience => {
                    return Err(io::Error::new(io::ErrorKind::TimedOut, "the client stalled"));
                }
                _ => {}
            }
        }
    }

    fn enter(&self, phase: u8) {
        self.phase.store(phase, Relaxed);
        self.progress.store(self.progress.load(Relaxed) + 1, Relaxed);
    }

    fn wait_for_client(&self) {
        if self.phase.load(Relaxed) == IDLE {
            self.enter(WAITING_FOR_CLIENT);
        }
    }

    fn wrote<T>(&self, outcome: Poll<T>) -> Poll<T> {
        match outcome {
            Poll::Pending => self.wait_for_client(),
            _ if self.phase.load(Relaxed) != ANSWERING => self.enter(IDLE),
            _ => {}
        }
        outcome
    }
}

pub struct WatchedStream<'a> {
    timer: &'a StallTimer,
    stream: &'a mut Stream,
}

impl AsyncRead for WatchedStream<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut *self.stream).poll_read(cx, buffer);
        if read.is_ready() {
            self.timer.wait_for_client();
        }
        read
    }
}

impl AsyncWrite for WatchedStream<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.timer.wrote(Pin::new(&mut *self.stream).poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // For a small response, a copy costs less than the kernel's vectored write.
        let size = slices.iter().map(|slice| slice.len()).sum();
        if size > SMALL_RESPONSE {
            return self.timer.wrote(Pin::new(&mut *self.stream).poll_write_vectored(cx, slices));
        }
        let mut whole = Vec::with_capacity(size);
        slices.iter().for_each(|slice| whole.extend_from_slice(slice));
        self.poll_write(cx, &whole)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(cx)
    }
}

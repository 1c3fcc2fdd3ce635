//! One proxied connection. Bytes arrive in order or not at all, and a close waits its turn as bytes do.

use std::io::{Error, ErrorKind, Result};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::watch;

pub(super) const LONGEST_PATTERN: usize = 256;
const BURST: usize = 64 * 1024;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    LoseRequest,
    HoldRequest,
    HoldReply,
}

pub(super) struct Rule {
    pub pattern: Vec<u8>,
    pub fault: Option<Fault>,
    pub hits: Arc<AtomicUsize>,
}

/// What all links obey. Links are numbered from 0 as they connect.
#[derive(Default)]
pub(super) struct State {
    /// The port that new links lead to.
    pub upstream: u16,
    pub connections: usize,
    pub requests: usize,
    pub cut_below: usize,
    pub stranded_below: usize,
    pub hold_requests: bool,
    pub hold_replies: bool,
    pub releases: usize,
    pub rules: Vec<Rule>,
}

impl State {
    /// Counts the patterns that end after the first `old` bytes of `sent`, and takes the first fault among them.
    fn inspect(&mut self, sent: &[u8], old: usize) -> Option<Fault> {
        self.requests += 1;
        let mut struck = None;
        self.rules.retain(|Rule { pattern, fault, hits }| {
            let unseen = &sent[old.saturating_sub(pattern.len() - 1)..];
            let found = unseen.windows(pattern.len()).filter(|window| window == pattern).count();
            let strikes = found > 0 && fault.is_some() && struck.is_none();
            if strikes {
                struck = *fault;
            }
            hits.fetch_add(if fault.is_none() { found } else { usize::from(strikes) }, SeqCst);
            !strikes
        });
        struck
    }
}

struct Link {
    number: usize,
    state: watch::Sender<State>,
    /// Replies wait until the proxy has been released this many times.
    replies_after: AtomicUsize,
}

pub(super) async fn relay(mut client: TcpStream, state: watch::Sender<State>) -> Result<()> {
    let (mut number, upstream) = (0, state.borrow().upstream);
    state.send_modify(|state| {
        (number, state.connections) = (state.connections, state.connections + 1)
    });
    let link = Link { number, state, replies_after: AtomicUsize::new(0) };
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, upstream)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let cut = link.wait_for(|_| false);
    let both = async {
        tokio::try_join!(
            link.requests(from_client, to_server),
            link.replies(from_server, to_client)
        )
    };
    tokio::select! {
        result = cut => result,
        result = both => result.map(drop),
    }
}

impl Link {
    async fn requests(&self, mut client: ReadHalf<'_>, mut server: WriteHalf<'_>) -> Result<()> {
        // Starts with the end of the last burst, so that a pattern is found across two.
        let mut sent = Vec::with_capacity(LONGEST_PATTERN + BURST);
        loop {
            sent.drain(..sent.len().saturating_sub(LONGEST_PATTERN));
            let old = sent.len();
            if client.read_buf(&mut sent).await.unwrap_or(0) == 0 {
                self.wait_for(|state| !state.hold_requests).await?;
                return server.shutdown().await;
            }
            let (mut fault, mut next_release) = (None, 0);
            self.state.send_if_modified(|state| {
                if self.number >= state.cut_below.max(state.stranded_below) {
                    (fault, next_release) = (state.inspect(&sent, old), state.releases + 1);
                }
                false
            });
            match fault {
                Some(Fault::LoseRequest) => return Err(cut()),
                Some(Fault::HoldRequest) => {
                    self.wait_for(|state| state.releases >= next_release).await?
                }
                Some(Fault::HoldReply) => self.replies_after.store(next_release, SeqCst),
                None => {}
            }
            self.wait_for(|state| !state.hold_requests).await?;
            server.write_all(&sent[old..]).await?;
        }
    }

    async fn replies(&self, mut server: ReadHalf<'_>, mut client: WriteHalf<'_>) -> Result<()> {
        let mut burst = Vec::with_capacity(BURST);
        loop {
            burst.clear();
            let length = server.read_buf(&mut burst).await.unwrap_or(0);
            self.wait_for(|state| {
                !state.hold_replies && state.releases >= self.replies_after.load(SeqCst)
            })
            .await?;
            if length == 0 {
                return Err(cut());
            }
            client.write_all(&burst).await?;
        }
    }

    /// Waits until the link may carry on, and fails if it is cut first.
    async fn wait_for(&self, open: impl Fn(&State) -> bool) -> Result<()> {
        let is_cut = |state: &State| self.number < state.cut_below;
        let mut changes = self.state.subscribe();
        let state = changes
            .wait_for(|state| is_cut(state) || (self.number >= state.stranded_below && open(state)))
            .await;
        if state.is_ok_and(|state| !is_cut(&state)) { Ok(()) } else { Err(cut()) }
    }
}

fn cut() -> Error {
    ErrorKind::ConnectionAborted.into()
}

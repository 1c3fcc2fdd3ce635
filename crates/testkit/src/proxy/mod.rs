//! A TCP proxy that injects faults. It knows no protocol: a request is what a client sends, a reply what it is sent.

mod link;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::listener::Listener;
use crate::port::Port;
use link::{Fault, LONGEST_PATTERN, Rule, State};

/// A proxy in front of a loopback port. Each fault applies to all that is sent after the call returns.
pub struct Proxy {
    listener: Mutex<Option<Listener>>,
    state: watch::Sender<State>,
    port: Port,
}

impl Proxy {
    /// Starts a proxy to `upstream`, a port on 127.0.0.1.
    pub fn to(upstream: u16) -> Self {
        let proxy = Self {
            listener: Mutex::new(None),
            state: watch::Sender::new(State { upstream, ..State::default() }),
            port: Port::claim(),
        };
        proxy.restore();
        proxy
    }

    /// The port that clients connect to.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// Leads new connections to another port.
    pub fn redirect(&self, upstream: u16) {
        self.state.send_modify(|state| state.upstream = upstream);
    }

    /// Closes every connection, losing what it held. New ones work.
    pub fn cut(&self) {
        self.state.send_modify(|state| state.cut_below = state.connections);
    }

    /// Closes every connection and refuses new ones, until [`restore`](Self::restore).
    pub fn refuse(&self) {
        *self.listener.lock() = None;
    }

    /// Keeps connections open and takes new ones, but passes nothing either way until [`release`](Self::release).
    pub fn silence(&self) {
        self.state.send_modify(|state| (state.hold_requests, state.hold_replies) = (true, true));
    }

    /// Silences the present connections for good, as a firewall that forgot them does. New ones work.
    pub fn strand(&self) {
        self.state.send_modify(|state| state.stranded_below = state.connections);
    }

    /// Keeps requests from the server until [`release`](Self::release).
    pub fn hold_requests(&self) {
        self.state.send_modify(|state| state.hold_requests = true);
    }

    /// Lets requests through, and keeps replies until [`release`](Self::release).
    pub fn hold_replies(&self) {
        self.state.send_modify(|state| state.hold_replies = true);
    }

    /// Delivers all that is held, in order, and stops holding.
    pub fn release(&self) {
        self.state.send_modify(|state| {
            (state.hold_requests, state.hold_replies) = (false, false);
            state.releases += 1;
        });
    }

    /// Releases what is held, and takes connections again.
    pub fn restore(&self) {
        self.release();
        let state = self.state.clone();
        let serve = move |client| link::relay(client, state.clone());
        self.listener.lock().get_or_insert_with(|| Listener::open(self.port(), serve));
    }

    /// Closes the next connection to send `pattern`, before the server sees it.
    pub fn fail_next(&self, pattern: impl AsRef<[u8]>) -> Tripwire {
        self.watch_for(pattern.as_ref(), Some(Fault::LoseRequest))
    }

    /// Holds the next request with `pattern`, and what follows on its connection, until [`release`](Self::release).
    pub fn hold_next(&self, pattern: impl AsRef<[u8]>) -> Tripwire {
        self.watch_for(pattern.as_ref(), Some(Fault::HoldRequest))
    }

    /// Delivers the next request with `pattern`, and holds its connection's replies until [`release`](Self::release).
    pub fn hold_next_reply(&self, pattern: impl AsRef<[u8]>) -> Tripwire {
        self.watch_for(pattern.as_ref(), Some(Fault::HoldReply))
    }

    /// Counts `pattern` in requests from now on.
    pub fn count(&self, pattern: impl AsRef<[u8]>) -> Tripwire {
        self.watch_for(pattern.as_ref(), None)
    }

    /// How many bursts of bytes clients have sent. A pipeline written at once is one, up to 64 KiB.
    pub fn requests(&self) -> usize {
        self.state.borrow().requests
    }

    /// How many connections it has taken.
    pub fn connections(&self) -> usize {
        self.state.borrow().connections
    }

    fn watch_for(&self, pattern: &[u8], fault: Option<Fault>) -> Tripwire {
        assert!(
            (1..=LONGEST_PATTERN).contains(&pattern.len()),
            "a pattern has 1 to {LONGEST_PATTERN} bytes"
        );
        let hits = Arc::default();
        let rule = Rule { pattern: pattern.to_vec(), fault, hits: Arc::clone(&hits) };
        self.state.send_modify(|state| state.rules.push(rule));
        Tripwire(hits)
    }
}

/// Tells whether a pattern has passed the proxy.
pub struct Tripwire(Arc<AtomicUsize>);

impl Tripwire {
    /// How many times it was seen. A fault strikes once.
    pub fn hits(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }

    /// Whether it was seen at all.
    pub fn tripped(&self) -> bool {
        self.hits() > 0
    }
}

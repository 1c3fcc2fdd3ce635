//! What snowshed needs of a Redis. No request is sent until the server has once met all of it, so a
//! node, a writer and `snowshed check` fail alike, at the start and with the cause.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::control::CONTROL_KEY;

pub struct Requirements {
    /// The key and the channel on which the user's rights are tested.
    pub key: Vec<u8>,
    pub channel: String,
    met: AtomicBool,
}

impl Requirements {
    pub fn new(prefix: &[u8], channel: &str) -> Self {
        Self { key: [prefix, CONTROL_KEY].concat(), channel: channel.into(), met: false.into() }
    }

    pub fn are_met(&self) -> bool {
        self.met.load(Relaxed)
    }

    pub fn mark_met(&self) {
        self.met.store(true, Relaxed);
    }
}

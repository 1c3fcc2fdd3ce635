//! A ticket is the duty to finish one flight. It is handed from step to step of a miss, and however it
//! is lost, even with the runtime, the flight's callers get an answer.

use std::sync::Arc;

use super::contents::Contents;
use super::flight::{Flight, NewFlight};
use super::stamp::Stamp;
use super::suspects::Suspicion;
use crate::base::Room;
use crate::store::Position;

pub(crate) struct Ticket {
    contents: Arc<Contents>,
    pub(super) flight: Arc<Flight>,
    /// `None` on a detached node, which uses neither tier.
    pub(super) stamp: Option<Stamp>,
    /// The last mark from before it started. A value that has every purge up to here will do for the
    /// caller who asked for it.
    pub(super) last_mark: Position,
    pub(super) claims: EarlierClaims,
    pub(super) suspicion: Suspicion,
    /// The most keys in its batch, after a larger one did not fit in memory.
    pub(super) most_keys: usize,
    /// Its batch's memory, once that has a permit.
    pub(super) room: Option<Arc<Room>>,
}

/// What a flight has met in the shared tier so far.
#[derive(Default)]
pub(super) struct EarlierClaims {
    /// The number of values that would not decode.
    pub undecodable: u8,
    /// The number of values that a purge had made void.
    pub void: u8,
    /// A value that was too old for this flight, by the token that filled it.
    pub rejected: Option<u64>,
    /// The number of other nodes' leases that it has waited for, and the last one's token.
    pub leases_met: u8,
    pub last_token: u64,
    /// How often the key's loads had failed in a row when it began to wait.
    pub failures_seen: Option<u8>,
    /// Whether the store failed the last claim.
    pub store_failed: bool,
}

impl Ticket {
    pub(super) fn new(contents: Arc<Contents>, NewFlight { flight, stamp }: NewFlight) -> Self {
        Self {
            last_mark: contents.purges.last(),
            contents,
            flight,
            stamp,
            claims: EarlierClaims::default(),
            suspicion: Suspicion::None,
            most_keys: usize::MAX,
            room: None,
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.flight.outcome.initialized() {
            self.contents.abandon(&self.flight);
        }
    }
}

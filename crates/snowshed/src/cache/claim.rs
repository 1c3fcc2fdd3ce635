//! A flight's way through the shared tier: it finds a value, takes the lease, or waits for the
//! lease's holder and looks again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::ticket::Ticket;
use super::{Core, entry_key, shared_error};
use crate::Source;
use crate::clock::{Time, micros};
use crate::flight::Purpose;
use crate::local::Row;
use crate::merge::{self, Merges, Queue};
use crate::name::Name;
use crate::node::Node;
use crate::signal::until;
use crate::store::{Claim, Claimed, Fill, Lease};

/// A void flight that meets this many leases in turn loads without one, so that it can't starve.
const MAX_LEASES_MET: u8 = 3;
/// How many kinds of value may share one stamp, when a type changes and its `version` doesn't.
const MAX_VARIANTS: u8 = 3;

/// What a flight has met so far.
#[derive(Default)]
pub(crate) struct Tries {
    /// Added to the stamp, once for each value that would not decode. Old and new code thus settle
    /// in a slot each, instead of overwriting one another.
    variant: u8,
    leases_met: u8,
    last_token: u64,
    failures_seen: Option<u8>,
    store_failed: bool,
}

enum Next {
    Land(Result<Row, crate::Error>),
    Load,
    Wait(Duration),
    Again,
}

impl Merges<Ticket> for Core {
    const WORKERS: usize = 3;

    fn queue(&self) -> &Queue<Ticket> {
        &self.claims
    }

    fn node(&self) -> &Node {
        &self.node
    }

    fn weight(&self, _: &Ticket) -> usize {
        merge::weight_of(self.value_size.load(Relaxed))
    }

    async fn send(self: &Arc<Self>, tickets: Vec<Ticket>) {
        let node = &self.node;
        node.fills_caught_up().await;
        // One token serves them all, since no two have the same key and stamp, and Redis's Lua
        // then keeps one copy of it.
        let token = node.random.next();
        let claims: Vec<_> = tickets.iter().map(|ticket| self.claim_for(ticket, token)).collect();
        let sent = node.clock.now();
        let answers = match node.standing() {
            crate::fleet::Standing::Detached => None,
            _ => until(node.detachment(), node.store.claim(&claims, node.liveness)).await,
        };
        let Some(answers) = answers else { return self.load(tickets) };

        let (mut landing, mut rows, mut loading, mut again) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for ((mut ticket, claim), answer) in tickets.into_iter().zip(claims).zip(answers) {
            match self.next_step(&mut ticket, claim.lease, answer, sent) {
                Next::Land(row) => {
                    landing.push(ticket);
                    rows.push(row);
                }
                Next::Load => loading.push(ticket),
                Next::Wait(remaining) => self.wait_for_holder(ticket, remaining),
                Next::Again => again.push(ticket),
            }
        }
        self.load(loading);
        self.land(&landing.iter().zip(rows).collect::<Vec<_>>(), Source::Shared);
        merge::submit(self, again);
    }
}

impl Core {
    fn claim_for(&self, ticket: &Ticket, token: u64) -> Claim {
        let stamp =
            ticket.stamp.map_or(0, |stamp| stamp.hash).wrapping_add(ticket.tries.variant.into());
        let key = entry_key(&self.name, &ticket.flight.name);
        let fresh_for = match ticket.flight.purpose {
            Purpose::Refresh { absence } => self.expiry.fresh_for(absence),
            _ => Duration::ZERO,
        };
        let lease = Lease { key, stamp, token };
        Claim { lease, fresh_for, failures_seen: ticket.tries.failures_seen }
    }

    fn next_step(
        &self,
        ticket: &mut Ticket,
        lease: Lease,
        answer: Result<Claimed, crate::Error>,
        sent: Time,
    ) -> Next {
        let tries = &mut ticket.tries;
        let failed_before = std::mem::replace(&mut tries.store_failed, answer.is_err());
        match answer {
            Ok(Claimed::Hit(fill)) => self
                .row_of(&ticket.flight.name, &fill, sent)
                .map(|row| Next::Land(Ok(row)))
                .unwrap_or_else(|| {
                    (tries.variant, tries.failures_seen) = (tries.variant + 1, None);
                    if tries.variant < MAX_VARIANTS { Next::Again } else { Next::Load }
                }),
            Ok(Claimed::Leased) => {
                let _ = ticket.flight.lease.set(lease);
                Next::Load
            }
            Ok(Claimed::Busy { token, remaining, failures }) => {
                let is_new = std::mem::replace(&mut tries.last_token, token) != token;
                tries.leases_met = tries.leases_met.saturating_add(is_new.into());
                tries.failures_seen = Some(failures);
                let starving = tries.leases_met >= MAX_LEASES_MET
                    && self.flights.lock().is_void(&ticket.flight);
                if starving { Next::Load } else { Next::Wait(remaining) }
            }
            Ok(Claimed::Failed(error)) => Next::Land(Err(shared_error::decode(&error))),
            Err(_) if !failed_before => Next::Again,
            Err(error) => {
                tracing::debug!(cache = self.name, %error, "loading without the shared tier");
                Next::Load
            }
        }
    }

    /// `None` if the value won't decode.
    fn row_of(&self, name: &Name, fill: &Fill, sent: Time) -> Option<Row> {
        let (object, size) = match &fill.value {
            Some(bytes) => (Some(self.rows.decode(name, bytes)?), bytes.len()),
            None => (None, 0),
        };
        Some(Row { object, size, expires: sent + micros(fill.life), firm: fill.firm })
    }

    fn wait_for_holder(self: &Arc<Self>, ticket: Ticket, remaining: Duration) {
        let core = self.clone();
        self.node.spawn(async move {
            let lease_end = tokio::time::sleep(remaining + Duration::from_millis(1));
            until(lease_end, ticket.flight.wake.notified()).await;
            merge::submit(&core, [ticket]);
        });
    }
}

//! One cache's part of the shared tier. A claim finds the key's value or takes its lease, so only one
//! node of the fleet loads it. A fill needs that lease, and an invalidation ends the lease, so a value
//! that was loaded before an invalidation is never stored after it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::SemaphorePermit;

use super::contents::Contents;
use super::expiry::Expiry;
use super::flight::Purpose;
use super::loads::LoadOutcome;
use super::periods::Periods;
use super::shared_error;
use super::shared_value::{self, ValueFacts};
use super::stamp::Stamp;
use super::tagging::Tagging;
use super::ticket::{EarlierClaims, Ticket};
use super::typed::{AnyLoader, FreshRow};
use crate::base::{Error, Host, LoadMemory, Time, micros};
use crate::fleet::{Leases, QueuedSettlement, StoreClock};
use crate::local::{Row, ValueTags};
use crate::store::{Claim, Claimed, Ending, Lease, Settlement, entry_key};

/// If a flight's key was invalidated and it meets a third lease of another node, it loads the key
/// itself, as it does after a third purged value. Otherwise constant writes could keep it waiting for ever.
const MAX_LEASES_MET: u8 = 3;
/// When a value's type changes and its `version` doesn't, old and new code can't decode each other's
/// values. Each then moves on to the next stamp until it has a slot of its own, up to this many.
pub(super) const MAX_UNDECODABLE: u8 = 3;
/// The most that one claim reads, unless a single entry is larger.
const CLAIM_BYTES: usize = 8 << 20;

pub(super) struct SharedTier {
    pub host: Arc<Host>,
    pub leases: Arc<Leases>,
    pub store_clock: Arc<StoreClock>,
    pub loader: Arc<dyn AnyLoader>,
    pub contents: Arc<Contents>,
    pub periods: Arc<Periods>,
    pub expiry: Arc<Expiry>,
    pub memory: Arc<LoadMemory>,
    pub tagging: Arc<Tagging>,
    /// Whether other nodes may read the store. If not, a value there would only be a second copy.
    pub has_peers: bool,
}

/// Flights, sorted by what the shared tier said of them.
#[derive(Default)]
pub(super) struct SortedTickets<'a> {
    /// It had the value, or the error of the load that the flight waited for.
    pub answered: Vec<(Ticket, Result<Row, Error>)>,
    /// Each should claim again when it is woken, or after this time.
    pub waiting: Vec<(Ticket, Duration)>,
    /// These are this node's to load, nearly always because it now has their leases.
    pub to_load: Vec<Ticket>,
    /// What was reserved for the values.
    pub memory: Option<SemaphorePermit<'a>>,
}

/// When a claim was sent, by this node's clock and by the store's.
#[derive(Clone, Copy)]
struct Sent {
    time: Time,
    store_millis: i64,
}

enum SharedValue {
    Usable(Row),
    /// It is older than this node's `ttl`, or too near its end to spare a refresh.
    TooOld,
    Purged,
    Undecodable,
}

enum NextStep {
    Answer(Result<Row, Error>),
    /// Claim again once the lease ends, or after this long.
    Wait(Duration),
    Load,
}

const CLAIM_AGAIN: NextStep = NextStep::Wait(Duration::ZERO);

impl SharedTier {
    /// Either all of these flights only read, or none does.
    pub async fn claim(&self, tickets: Vec<Ticket>) -> SortedTickets<'_> {
        let only_reads = tickets.first().is_some_and(|it| it.flight.purpose == Purpose::ReadOnly);
        let mut sorted = self.sort(tickets).await;
        if only_reads {
            let missing = sorted.to_load.drain(..).map(|ticket| (ticket, Err(Error::NotCached)));
            sorted.answered.extend(missing);
        }
        sorted
    }

    async fn sort(&self, mut tickets: Vec<Ticket>) -> SortedTickets<'_> {
        let detached = tickets.extract_if(.., |ticket| ticket.stamp.is_none()).collect();
        let mut sorted = SortedTickets { to_load: detached, ..SortedTickets::default() };
        if tickets.is_empty() {
            return sorted;
        }
        self.leases.fills_caught_up().await;
        let (count, bytes) = self.readable(&tickets).await;
        sorted.waiting.extend(tickets.drain(count..).map(|ticket| (ticket, Duration::ZERO)));
        sorted.memory = self.memory.for_read(bytes).await;
        // One token serves them all, since no two have the same key and stamp, and Redis's Lua
        // then keeps one copy of it.
        let token = self.host.random.next();
        let claim_for = |ticket: &Ticket| Some(self.claim_for(ticket, ticket.stamp?, token));
        let claims: Vec<_> = tickets.iter().filter_map(claim_for).collect();
        let sent = Sent {
            time: self.host.clock.now(),
            store_millis: self.store_clock.now().as_millisecond(),
        };
        let answers = match tickets[0].flight.purpose {
            Purpose::ReadOnly => self.leases.read(&claims).await,
            _ => self.leases.claim(&claims).await,
        };
        let Some(answers) = answers else {
            sorted.to_load.extend(tickets);
            return sorted;
        };
        for ((mut ticket, claim), answer) in tickets.into_iter().zip(claims).zip(answers) {
            match self.next_step(&mut ticket, claim.lease, answer, sent) {
                NextStep::Answer(found) => sorted.answered.push((ticket, found)),
                NextStep::Wait(time) => sorted.waiting.push((ticket, time)),
                NextStep::Load => sorted.to_load.push(ticket),
            }
        }
        sorted
    }

    /// How many of these keys one claim can read, and the most bytes that they may bring. If their values
    /// may be large, this first asks the store for their sizes.
    async fn readable(&self, tickets: &[Ticket]) -> (usize, usize) {
        let (count, sizes) = (tickets.len(), &self.contents.sizes);
        match sizes.largest() {
            Some(largest) if count * largest <= CLAIM_BYTES => return (count, count * largest),
            _ if count == 1 => return (1, sizes.mean()),
            _ => {}
        }
        let key = |ticket: &Ticket| entry_key(self.contents.name(), &ticket.flight.key);
        let keys: Vec<_> = tickets.iter().map(key).collect();
        let mut bytes = 0;
        for (index, size) in self.leases.sizes(&keys).await.into_iter().enumerate() {
            if bytes > 0 && bytes + size > CLAIM_BYTES {
                return (index, bytes);
            }
            bytes += size;
        }
        (count, bytes)
    }

    fn claim_for(&self, ticket: &Ticket, stamp: Stamp, token: u64) -> Claim {
        let stamp = stamp.hash.wrapping_add(ticket.claims.undecodable.into());
        let key = entry_key(self.contents.name(), &ticket.flight.key);
        let EarlierClaims { rejected, failures_seen, .. } = ticket.claims;
        Claim { lease: Lease { key, stamp, token }, rejected, failures_seen }
    }

    fn next_step(
        &self,
        ticket: &mut Ticket,
        lease: Lease,
        answer: Result<Claimed, Error>,
        sent: Sent,
    ) -> NextStep {
        let failed_before = std::mem::replace(&mut ticket.claims.store_failed, answer.is_err());
        let (purpose, is_claimed) = (ticket.flight.purpose, ticket.flight.handoff.is_some());
        match answer {
            Ok(Claimed::Hit { bytes, life, filled_by }) => {
                let value = self.read_value(ticket, &bytes, sent.time + micros(life), sent);
                let earlier = &mut ticket.claims;
                match value {
                    SharedValue::Usable(row) => return NextStep::Answer(Ok(row)),
                    SharedValue::TooOld => {
                        earlier.rejected = Some(filled_by);
                        return CLAIM_AGAIN;
                    }
                    SharedValue::Purged => {
                        (earlier.rejected, earlier.void) = (Some(filled_by), earlier.void + 1);
                        let starving = earlier.void >= MAX_LEASES_MET;
                        return if starving { NextStep::Load } else { CLAIM_AGAIN };
                    }
                    SharedValue::Undecodable => {}
                }
                earlier.undecodable += 1;
                earlier.failures_seen = None;
                if earlier.undecodable < MAX_UNDECODABLE { CLAIM_AGAIN } else { NextStep::Load }
            }
            Ok(_) if purpose == Purpose::ReadOnly => NextStep::Answer(Err(Error::NotCached)),
            // Another node is refreshing it, and this node's claimer still has a value to go on with.
            Ok(Claimed::Busy { .. }) if is_claimed && purpose != Purpose::Caller => {
                NextStep::Answer(Err(Error::NotCached))
            }
            Ok(Claimed::Leased) => {
                let _ = ticket.flight.lease.set(lease);
                NextStep::Load
            }
            Ok(Claimed::LeasedAfter(failure)) => {
                let _ = ticket.flight.lease.set(lease);
                ticket.suspicion = shared_error::suspicion(&failure);
                NextStep::Load
            }
            Ok(Claimed::Busy { token, remaining, failures }) => {
                let earlier = &mut ticket.claims;
                if earlier.last_token != token {
                    earlier.last_token = token;
                    earlier.leases_met = earlier.leases_met.saturating_add(1);
                }
                earlier.failures_seen = Some(failures);
                let starving = earlier.leases_met >= MAX_LEASES_MET
                    && self.contents.flights().is_outdated(&ticket.flight);
                // The store counts in whole milliseconds.
                let lease_end = remaining + Duration::from_millis(1);
                if starving { NextStep::Load } else { NextStep::Wait(lease_end) }
            }
            Ok(Claimed::Failed(error)) => match shared_error::decode(&error) {
                // The other node had no permit, perhaps because the loads that wait for this one have them all.
                Error::Overloaded if ticket.flight.has_lender() => {
                    ticket.claims.failures_seen = None;
                    NextStep::Wait(Duration::from_millis(20))
                }
                error => NextStep::Answer(Err(error)),
            },
            Err(_) if !failed_before => CLAIM_AGAIN,
            Err(error) => {
                let cache = self.contents.name();
                tracing::debug!(cache, %error, "loading without the shared tier");
                NextStep::Load
            }
        }
    }

    /// Judges what the shared tier had for a flight. The store keeps it until `expires` at least.
    fn read_value(&self, ticket: &Ticket, bytes: &[u8], expires: Time, sent: Sent) -> SharedValue {
        let (flight, epoch) = (&ticket.flight, ticket.stamp.map_or(0, |stamp| stamp.epoch));
        let Ok((encoding, facts, tags)) = shared_value::decode(bytes, epoch) else {
            return SharedValue::Undecodable;
        };
        self.tagging.note_value(tags.is_some());
        // A purge that came after this flight started doesn't matter to the caller who started it.
        let may_lack_a_purge = |tags: &&ValueTags| !tags.since.has_reached(ticket.last_mark);
        if self.tagging.is_void(tags.as_ref().filter(may_lack_a_purge)) {
            return SharedValue::Purged;
        }
        // The node that loaded it may have had a longer `ttl` than this one.
        let age = facts.age_at(sent.store_millis);
        let own_life = micros(self.expiry.lifetimes.of(facts.absent)).saturating_sub(age);
        let refresh_is_useless = facts.fixed_end && expires <= sent.time + own_life;
        let expires = expires.min(sent.time + own_life);
        let needed_for = match flight.purpose {
            Purpose::Refresh { absence } if !refresh_is_useless => {
                micros(self.expiry.fresh_for(absence))
            }
            _ => 0,
        };
        if expires <= sent.time + needed_for {
            return SharedValue::TooOld;
        }
        let value = if facts.absent {
            None
        } else {
            let Some(value) = self.loader.decode(&flight.key, encoding) else {
                return SharedValue::Undecodable;
            };
            Some(value)
        };
        SharedValue::Usable(Row {
            value,
            size: encoding.len(),
            expires,
            life: self.expiry.steps_of(age + (expires - sent.time), facts.absent),
            fixed_end: facts.fixed_end,
            tags: tags.map(Arc::new),
        })
    }

    /// Gives what was loaded its life, and ends the flights' leases with it, which wakes the nodes that
    /// wait. The store is written in the background. `tickets` are all of one period.
    pub fn settle(
        &self,
        tickets: Vec<Ticket>,
        outcomes: Vec<LoadOutcome>,
    ) -> Vec<(Ticket, Result<Row, Error>)> {
        let (now, offset) = (self.host.clock.now(), self.store_clock.offset());
        let period_end = tickets.first().and_then(|first| self.periods.end_of(first.flight.period));
        let period_end = period_end.map(|end| offset.window(end).last);
        let loaded_at = offset.earliest(now).as_millisecond();
        let mut settlements = Vec::with_capacity(tickets.len());
        let mut finished = Vec::with_capacity(tickets.len());
        for (mut ticket, outcome) in tickets.into_iter().zip(outcomes) {
            let (found, ending, keep) = match outcome {
                LoadOutcome::Loaded(fresh, tags) => {
                    let keep = self.has_peers
                        && !self.tagging.is_void(tags.as_deref())
                        && (fresh.value.is_some() || self.expiry.may_share_absence(now));
                    let valid_until = fresh.until.map(|until| offset.window(until).first);
                    let (row, ending) =
                        self.with_life((fresh, tags), now, loaded_at, valid_until, period_end);
                    (Ok(row), ending, keep)
                }
                LoadOutcome::Failed(Error::NotCached) => {
                    (Err(Error::NotCached), Ending::Release, false)
                }
                LoadOutcome::Failed(error) => {
                    let ending = Ending::Fail(shared_error::encode(&error, ticket.suspicion));
                    (Err(error), ending, self.expiry.may_share_failure(now))
                }
                LoadOutcome::TurnedAway(error) if ticket.flight.purpose == Purpose::Caller => {
                    let ending = Ending::Fail(shared_error::encode(&error, ticket.suspicion));
                    (Err(error), ending, false)
                }
                // A caller on another node has priority there, and may yet get a permit.
                LoadOutcome::TurnedAway(error) => (Err(error), Ending::Release, false),
            };
            let room = ticket.room.take();
            let listener = ticket.flight.handoff.as_ref().and_then(|it| it.take_listener());
            if let Some(lease) = ticket.flight.lease.get().cloned() {
                let for_waiters = !keep;
                // Under a guess, the stamp may be another database's.
                let is_own = ticket.stamp.is_some_and(|it| self.contents.origin.is(it.origin));
                let ending = if is_own { ending } else { Ending::Release };
                let settlement = Settlement { lease, ending, for_waiters };
                settlements.push(QueuedSettlement { settlement, room, listener });
            }
            finished.push((ticket, found));
        }
        self.leases.settle(settlements);
        finished
    }

    /// A fresh row as the local tier keeps it, and as the shared tier does.
    fn with_life(
        &self,
        (fresh, tags): (FreshRow, Option<Arc<ValueTags>>),
        now: Time,
        loaded_at: i64,
        valid_until: Option<Time>,
        period_end: Option<Time>,
    ) -> (Row, Ending) {
        let (value, bytes) = fresh.value.unzip();
        let (life, fixed_end) =
            self.expiry.life(value.is_some(), now, valid_until, period_end, &self.host.random);
        let size = bytes.as_ref().map_or(0, Vec::len);
        let facts = ValueFacts { loaded_at, absent: value.is_none(), fixed_end };
        let bytes = shared_value::encode(bytes.unwrap_or_default(), facts, tags.as_deref());
        // An end that has passed is kept as it is, for a value that is built from this one.
        let expires = (now + micros(life)).min(valid_until.unwrap_or(Time::MAX));
        let steps = self.expiry.steps_of(micros(life), value.is_none());
        let row = Row { value, size, expires, life: steps, fixed_end, tags };
        (row, Ending::Fill { bytes, life, ends: fresh.until })
    }
}

//! A flight is one node's attempt to get one key, and all who ask for that key meanwhile share it.
//! A caller never joins a flight that could give it a value from before an invalidation: it waits for
//! the next one instead. So for each key and period, at most one flight runs and one is queued.
//!
//! This module does no I/O.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::{Notify, SetOnce};

use super::answer::Found;
use super::handoff::{ClaimKind, Handoff};
use super::load_scope::LoadScope;
use super::stamp::{Stamp, Stamps};
use crate::base::{Error, KeyBuf, SecretHasher, Time};
use crate::origin::Loan;
use crate::store::{Lease, Position};

/// Keys of one cache that may be in flight on one node.
const MAX_FLIGHTS: usize = 200_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Caller,
    /// For a caller who only reads a cache that has no loader. It never shares a flight with a claim.
    ReadOnly,
    /// In the background, for a key that isn't held.
    Warm,
    /// In the background, for a value or an absence that is late in its life.
    Refresh {
        absence: bool,
    },
}

pub(crate) struct Flight {
    pub key: KeyBuf,
    pub period: Timestamp,
    pub purpose: Purpose,
    pub outcome: SetOnce<Found>,
    /// Tells it to look at the shared tier again. A wake-up that comes early is kept.
    pub(super) wake: Notify,
    pub(super) lease: OnceLock<Lease>,
    /// Whether it has kept a caller waiting for so long that `stale_for` should answer.
    pub(super) is_slow: AtomicBool,
    /// Whether it ended without having been invalidated or purged.
    pub(super) was_current: AtomicBool,
    pub(super) voided: OnceLock<Box<Voided>>,
    pub(super) lenders: Mutex<Lenders>,
    /// Only if its callers claim it.
    pub(super) handoff: Option<Box<Handoff>>,
    /// The load that started it.
    pub(super) parent: Option<Arc<LoadScope>>,
}

/// The loads that wait for a flight, and so lend it their permits.
#[derive(Default)]
pub(super) struct Lenders {
    pub loans: Vec<Arc<Loan>>,
    /// Tells the flight's batch of a new one.
    pub batch: Option<Arc<Notify>>,
}

/// When a caller came.
#[derive(Clone, Copy, Default)]
pub(crate) struct Arrival {
    /// The last record with a mark that the node had applied.
    pub last_mark: Position,
    pub time: Time,
}

/// How a tagged value has ended before its flight did. It is still good for the callers who came before that.
#[derive(Clone, Copy)]
pub(super) struct EarlyEnd {
    /// If it is void, the position up to which it has every purge.
    pub void_after: Option<Position>,
    /// It may have been built from a value that has expired, or whose period is over.
    pub expires: Time,
}

impl EarlyEnd {
    pub fn is_before(&self, arrival: Arrival) -> bool {
        self.void_after.is_some_and(|since| !since.has_reached(arrival.last_mark))
            || self.expires <= arrival.time
    }
}

pub(super) struct Voided {
    pub end: EarlyEnd,
    /// For the other callers, if there are any. Claimers start their own.
    pub next: Option<Arc<Flight>>,
}

impl Flight {
    fn new(key: &KeyBuf, request: &KeyRequest) -> Arc<Self> {
        Arc::new(Self {
            key: key.clone(),
            period: request.period,
            purpose: request.purpose,
            outcome: SetOnce::new(),
            wake: Notify::new(),
            lease: OnceLock::new(),
            is_slow: AtomicBool::new(false),
            was_current: AtomicBool::new(false),
            voided: OnceLock::new(),
            lenders: Mutex::default(),
            handoff: request.claim.map(|claim| Box::new(Handoff::new(claim))),
            parent: request.parent.clone(),
        })
    }

    fn lend(&self, loan: &Arc<Loan>) {
        let lenders = &mut *self.lenders.lock();
        lenders.loans.retain(|known| known.is_open() && !Arc::ptr_eq(known, loan));
        lenders.loans.push(loan.clone());
        lenders.batch.iter().for_each(|batch| batch.notify_one());
    }

    pub(super) fn has_lender(&self) -> bool {
        self.lenders.lock().loans.iter().any(|loan| loan.is_open())
    }

    /// Whether it gives way to callers' loads.
    pub(super) fn is_in_background(&self) -> bool {
        self.purpose != Purpose::Caller && self.handoff.is_none()
    }
}

/// Who asks for a key.
#[derive(Clone)]
pub(crate) struct KeyRequest {
    pub period: Timestamp,
    pub purpose: Purpose,
    pub attached: bool,
    /// `None` unless the caller would load the key itself.
    pub claim: Option<ClaimKind>,
    pub arrival: Arrival,
    pub parent: Option<Arc<LoadScope>>,
    /// That load's permit, if it is for the same origin.
    pub loan: Option<Arc<Loan>>,
}

impl KeyRequest {
    /// One that no caller makes.
    pub fn background(period: Timestamp, purpose: Purpose) -> Self {
        let (arrival, parent, loan) = Default::default();
        Self { period, purpose, attached: true, claim: None, arrival, parent, loan }
    }
}

/// A flight that is to start. It has no stamp if the node is detached.
pub(crate) struct NewFlight {
    pub flight: Arc<Flight>,
    pub stamp: Option<Stamp>,
}

/// How a request came by its flight.
pub(crate) enum Joined {
    /// None was running, so whoever asked must start this one.
    New(NewFlight),
    /// It is the first to wait for the flight after the running one.
    Queued(Arc<Flight>),
    /// It shares a flight that another request made.
    Shared(Arc<Flight>),
}

pub(super) struct Finished {
    /// Whether what the flight found may go into the local tier.
    pub may_store: bool,
    /// The flight that was queued behind it.
    pub next: Option<NewFlight>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// The node is detached, and the origin has not been asked yet. Anybody may join.
    NotLoading,
    /// Attached callers may join, since this node would have heard of any invalidation.
    Current,
    /// What it finds may be out of date. It takes no new callers, and stores nothing locally.
    Outdated,
}

/// The flights of one key and period.
struct KeyFlights {
    running: Arc<Flight>,
    phase: Phase,
    queued: Option<Arc<Flight>>,
    /// Whether a caller waits for the running flight although it is a background one.
    has_caller: bool,
    /// Whether [`Flights::old_leases`] has seen its lease before.
    lease_seen: bool,
    /// That of the latest caller who shares the running flight.
    last_arrival: Option<Arrival>,
}

impl KeyFlights {
    fn start(flight: Arc<Flight>, attached: bool, stamps: &Stamps) -> (Self, NewFlight) {
        let stamp = attached.then(|| stamps.of(flight.period));
        let phase = if attached { Phase::Current } else { Phase::NotLoading };
        let running = flight.clone();
        let line = Self {
            running,
            phase,
            queued: None,
            has_caller: false,
            lease_seen: false,
            last_arrival: None,
        };
        (line, NewFlight { flight, stamp })
    }

    fn outdate(&mut self) {
        if self.phase == Phase::Current {
            self.phase = Phase::Outdated;
        }
        // If it waits for another node's lease, that is gone too, and nobody else will wake it.
        self.running.wake.notify_one();
    }

    /// Notes that a caller waits here, and counts that if the running flight is a background one.
    fn add_caller(&mut self, awaited: &AtomicUsize) {
        if self.running.is_in_background() && !self.has_caller {
            self.has_caller = true;
            awaited.fetch_add(1, Relaxed);
        }
    }
}

/// All the flights of one cache.
pub(crate) struct Flights {
    /// What new flights load under.
    pub stamps: Stamps,
    lines: HashMap<KeyBuf, SmallVec<[KeyFlights; 1]>, SecretHasher>,
    /// The number of background flights that a caller waits for, which makes them urgent.
    awaited: Arc<AtomicUsize>,
}

impl Flights {
    pub(super) fn new(stamps: Stamps, seed: u64) -> Self {
        let lines = HashMap::with_hasher(SecretHasher::with_seed(seed));
        Self { stamps, lines, awaited: Arc::default() }
    }

    pub(super) fn awaited_in_background(&self) -> Arc<AtomicUsize> {
        self.awaited.clone()
    }

    pub fn join(&mut self, key: &KeyBuf, request: &KeyRequest) -> Result<Joined, Error> {
        let new_flight = || Flight::new(key, request);
        if self.lines.len() >= MAX_FLIGHTS && !self.lines.contains_key(key) {
            return Err(Error::Overloaded);
        }
        let lines = self.lines.entry(key.clone()).or_default();
        let kind = |period, purpose| (period, purpose == Purpose::ReadOnly);
        let is_same = |line: &&mut KeyFlights| {
            kind(line.running.period, line.running.purpose) == kind(request.period, request.purpose)
        };
        let Some(line) = lines.iter_mut().find(is_same) else {
            let (line, new) = KeyFlights::start(new_flight(), request.attached, &self.stamps);
            request.loan.iter().for_each(|loan| new.flight.lend(loan));
            lines.push(line);
            return Ok(Joined::New(new));
        };
        if request.parent.as_ref().is_some_and(|parent| parent.includes(&line.running)) {
            return Err(Error::Cycle);
        }
        if request.purpose == Purpose::Caller {
            line.add_caller(&self.awaited);
        }
        let joined = match (line.phase, &line.queued) {
            (Phase::NotLoading, _) => Joined::Shared(line.running.clone()),
            (Phase::Current, _) if request.attached => {
                line.last_arrival = Some(request.arrival);
                Joined::Shared(line.running.clone())
            }
            (_, Some(queued)) => Joined::Shared(queued.clone()),
            (_, None) => Joined::Queued(line.queued.insert(new_flight()).clone()),
        };
        if let Some(loan) = &request.loan {
            line.queued.iter().chain([&line.running]).for_each(|flight| flight.lend(loan));
        }
        Ok(joined)
    }

    /// Notes that a running flight's value has ended already.
    pub(super) fn void(&mut self, flight: &Flight, end: EarlyEnd) {
        let Some(line) = self.flights_of(flight) else { return };
        if end.void_after.is_some() {
            line.phase = Phase::Outdated;
        }
        let is_too_old = line.last_arrival.is_some_and(|last| end.is_before(last));
        let next = (is_too_old && flight.handoff.is_none()).then(|| {
            let request = KeyRequest::background(flight.period, flight.purpose);
            let next = line.queued.get_or_insert_with(|| Flight::new(&flight.key, &request));
            flight.lenders.lock().loans.iter().for_each(|loan| next.lend(loan));
            next.clone()
        });
        let _ = flight.voided.set(Box::new(Voided { end, next }));
    }

    /// Ends a running flight, and makes the one queued behind it the running one.
    pub(super) fn finish(&mut self, flight: &Flight, attached: bool) -> Finished {
        let (key, mut lines) =
            self.lines.remove_entry(&flight.key).expect("a running flight has a line");
        let index = lines.iter().position(|line| std::ptr::eq(&*line.running, flight));
        let ended = lines.swap_remove(index.expect("a running flight has a line"));
        if ended.has_caller {
            self.awaited.fetch_sub(1, Relaxed);
        }
        let next = ended.queued.map(|queued| {
            let (mut line, new) = KeyFlights::start(queued, attached, &self.stamps);
            if ended.has_caller {
                line.add_caller(&self.awaited);
            }
            lines.push(line);
            new
        });
        if !lines.is_empty() {
            self.lines.insert(key, lines);
        }
        let may_store = ended.phase == Phase::Current;
        flight.was_current.store(may_store, Relaxed);
        Finished { may_store, next }
    }

    fn flights_of(&mut self, flight: &Flight) -> Option<&mut KeyFlights> {
        let lines = self.lines.get_mut(&flight.key)?;
        lines.iter_mut().find(|line| std::ptr::eq(&*line.running, flight))
    }

    /// A detached node hears of no invalidation, so once it has asked the origin, later callers must
    /// wait for the next load.
    pub(super) fn begin_detached_load(&mut self, flight: &Flight) {
        if let Some(line) = self.flights_of(flight) {
            line.phase = Phase::Outdated;
        }
    }

    pub(super) fn is_outdated(&mut self, flight: &Flight) -> bool {
        self.flights_of(flight).is_some_and(|line| line.phase == Phase::Outdated)
    }

    pub(super) fn outdate(&mut self, key: &KeyBuf) {
        self.lines.get_mut(key).into_iter().flatten().for_each(KeyFlights::outdate);
    }

    pub(super) fn outdate_all(&mut self) {
        self.lines.values_mut().flatten().for_each(KeyFlights::outdate);
    }

    pub(super) fn wake(&self, key: &KeyBuf) {
        self.lines.get(key).into_iter().flatten().for_each(|line| line.running.wake.notify_one());
    }

    pub(super) fn wake_all(&self) {
        self.lines.values().flatten().for_each(|line| line.running.wake.notify_one());
    }

    pub(super) fn has(&self, key: &KeyBuf) -> bool {
        self.lines.contains_key(key)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// The leases that were already held at the last call. Most end sooner, and need no extension.
    pub fn old_leases(&mut self) -> Vec<Lease> {
        if self.lines.is_empty() {
            self.lines.shrink_to(4096);
        }
        let mut old = Vec::new();
        for line in self.lines.values_mut().flatten() {
            let Some(lease) = line.running.lease.get() else { continue };
            if line.lease_seen {
                old.push(lease.clone());
            }
            line.lease_seen = true;
        }
        old
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: KeyBuf = KeyBuf::Plus(1);

    fn join(flights: &mut Flights, attached: bool) -> Joined {
        let period = Timestamp::UNIX_EPOCH;
        let request = KeyRequest { attached, ..KeyRequest::background(period, Purpose::Caller) };
        flights.join(&KEY, &request).unwrap()
    }

    fn started(attached: bool) -> (Flights, Arc<Flight>) {
        let mut flights = Flights::new(Stamps::new("", 0), 0);
        let Joined::New(new) = join(&mut flights, attached) else { panic!("nothing was running") };
        (flights, new.flight)
    }

    #[test]
    fn any_number_of_invalidations_queues_one_flight() {
        let (mut flights, first) = started(true);
        flights.outdate(&KEY);
        let Joined::Queued(second) = join(&mut flights, true) else {
            panic!("an outdated flight was joined")
        };
        flights.outdate(&KEY);
        assert!(matches!(join(&mut flights, true), Joined::Shared(f) if Arc::ptr_eq(&f, &second)));
        let finished = flights.finish(&first, true);
        assert!(!finished.may_store && Arc::ptr_eq(&finished.next.unwrap().flight, &second));
        assert!(flights.finish(&second, true).may_store);
    }

    #[test]
    fn detached_callers_share_only_a_load_that_has_not_begun() {
        let (mut flights, first) = started(false);
        assert!(matches!(join(&mut flights, false), Joined::Shared(_)));
        flights.begin_detached_load(&first);
        assert!(matches!(join(&mut flights, false), Joined::Queued(_)));
        assert!(!flights.finish(&first, true).may_store);
    }

    #[test]
    fn a_detached_caller_does_not_join_a_flight_that_may_have_missed_an_invalidation() {
        let (mut flights, _) = started(true);
        assert!(matches!(join(&mut flights, false), Joined::Queued(_)));
    }
}

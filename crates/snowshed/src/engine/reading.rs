//! The steps that one caller takes in a miss: finding its key's flight, waiting for that, and making
//! an answer of what came.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::Either;

use super::answer::{Found, Outcome, Source};
use super::flight::{Arrival, Flight, Flights, Joined, KeyRequest, NewFlight, Purpose};
use super::handoff::{ClaimKind, Claimer};
use super::load_scope::LoadScope;
use super::miss::{Few, Misses};
use super::miss_budget::Allowance;
use crate::base::{Error, KeyBuf, Time, micros, until};
use crate::filter::Verdict;
use crate::fleet::Change;
use crate::local::{Row, StampId};

/// How long a read waits for a load, if `stale_for` has an answer for it.
const STALE_AFTER: u64 = 100_000;

/// One call's keys, and what held when it joined their flights.
pub(super) struct Reading {
    pub request: KeyRequest,
    stamp_id: StampId,
    /// The origin's identity in that stamp.
    origin: u64,
    /// When it gives up, and when it makes do with a stale value.
    deadline: Option<Time>,
    stale_at: Option<Time>,
}

pub(super) enum Intent {
    Read,
    /// The caller would load the key itself.
    Claim(ClaimKind),
}

/// How one key of a read will get its outcome.
pub(super) enum Pending {
    /// Boxed, since this is rare and every miss would otherwise carry its size.
    Known(Box<Found>),
    InFlight(PlaceInFlight),
}

/// A caller's place in a flight.
pub(super) struct PlaceInFlight {
    pub flight: Arc<Flight>,
    pub claimer: Option<Claimer>,
    /// What the node still holds, if this caller is to refresh it.
    pub held: Option<Box<Row>>,
    is_merged: bool,
    is_spot_check: bool,
}

impl PlaceInFlight {
    /// Whether the flight has ended with a value that ended before `reading` came.
    pub fn came_too_late(&self, reading: &Reading) -> bool {
        let voided = self.flight.voided.get().filter(|_| self.is_merged);
        voided.is_some_and(|voided| voided.end.is_before(reading.request.arrival))
    }
}

impl Misses {
    pub(super) fn begin_reading(&self, keys: usize, intent: Intent) -> Reading {
        let (claim, purpose) = match intent {
            Intent::Claim(kind) => (Some(kind), Purpose::Caller),
            Intent::Read if self.has_loader => (None, Purpose::Caller),
            Intent::Read => (None, Purpose::ReadOnly),
        };
        let from_now = |wait| self.host.clock.now() + wait;
        let parent = LoadScope::current();
        parent.iter().for_each(|parent| parent.begin_reads(keys));
        let loan = parent.as_ref().and_then(|parent| parent.loan_for(&self.loads.budget));
        let plain = KeyRequest::background(Default::default(), purpose);
        Reading {
            request: KeyRequest { claim, parent, loan, ..plain },
            stamp_id: self.contents.stamp_id(),
            origin: 0,
            deadline: self.max_wait.map(micros).map(from_now),
            stale_at: self.expiry.lifetimes.stale_for.map(|_| from_now(STALE_AFTER)),
        }
    }

    /// Waits at the gate, and says whether the node is then attached.
    pub(super) async fn pass_gate(&self, reading: &Reading) -> Result<bool, Error> {
        if self.gate.is_open() {
            return Ok(true);
        }
        // Boxed, so that this rare wait doesn't make every miss's future larger.
        let passed = Box::pin(until(self.timeout(reading.deadline), self.gate.pass())).await;
        passed.unwrap_or(Err(Error::Timeout))
    }

    pub(super) fn join_flights(
        self: &Arc<Self>,
        keys: &[KeyBuf],
        reading: &mut Reading,
        passed: Result<bool, Error>,
        allowance: Option<&Allowance>,
    ) -> Few<Pending> {
        let attached = match passed {
            Ok(attached) => attached,
            Err(error) => {
                return keys.iter().map(|_| Pending::Known(Err(error.clone()).into())).collect();
            }
        };
        let mut new_flights = Few::new();
        let mut flights = self.contents.flights();
        (reading.stamp_id, reading.origin) = (flights.stamps.id, flights.stamps.origin);
        reading.request.period = flights.stamps.period;
        reading.request.attached = attached;
        let (last_mark, time) = (self.contents.purges.last(), self.host.clock.upper_bound());
        reading.request.arrival = Arrival { last_mark, time };
        let join = |key| {
            self.join_flight(&mut flights, key, &reading.request, allowance, &mut new_flights)
                .unwrap_or_else(|error| Pending::Known(Err(error).into()))
        };
        let pending = keys.iter().map(join).collect();
        drop(flights);
        self.start(new_flights);
        pending
    }

    fn join_flight(
        &self,
        flights: &mut Flights,
        key: &KeyBuf,
        request: &KeyRequest,
        allowance: Option<&Allowance>,
        new_flights: &mut Few<NewFlight>,
    ) -> Result<Pending, Error> {
        if key.bytes().is_too_long() {
            return Err(Error::key_too_long());
        }
        let (clock, stamp_id) = (&self.host.clock, flights.stamps.id);
        let (mut verdict, mut held) = (Verdict::Passed, None);
        if request.attached {
            // A flight may have finished since the caller looked.
            held = self.held(key, stamp_id, request).filter(|row| clock.now() < row.expires);
            let must_refresh =
                |row: &mut Row| request.claim.is_some() && self.begin_refresh(key, stamp_id, row);
            if let Some(row) = held.take_if(|row| !must_refresh(row)) {
                return Ok(Pending::Known(Ok((row, Source::Local)).into()));
            }
            if let (None, Some(filter)) = (&held, &self.contents.filter) {
                verdict = filter.admit(key.bytes(), clock);
            }
            if verdict == Verdict::Refused {
                let expires = clock.now() + micros(self.expiry.lifetimes.absent_ttl);
                let absence = Row { expires, ..Row::default() };
                return Ok(Pending::Known(Ok((absence, Source::Filter)).into()));
            }
        } else if let Some(stale) = self.stale(key, stamp_id) {
            return Ok(Pending::Known(stale.into()));
        }
        let joined = match &held {
            Some(row) => {
                let purpose = Purpose::Refresh { absence: row.value.is_none() };
                flights.join(key, &KeyRequest { purpose, ..request.clone() })?
            }
            None if allowance.is_some_and(|allowance| !allowance.spend()) => {
                return Err(Error::Throttled);
            }
            None => flights.join(key, request)?,
        };
        let (flight, is_merged) = match joined {
            Joined::New(new) => {
                let flight = new.flight.clone();
                new_flights.push(new);
                (flight, false)
            }
            Joined::Queued(flight) => (flight, false),
            Joined::Shared(flight) => (flight, true),
        };
        let (claimer, is_spot_check) = (Claimer::of(&flight), verdict == Verdict::SpotCheck);
        Ok(Pending::InFlight(PlaceInFlight {
            flight,
            claimer,
            held: held.map(Box::new),
            is_merged,
            is_spot_check,
        }))
    }

    /// What the node holds for a key. Only a loader needs its tags, which take a lock.
    fn held(&self, key: &KeyBuf, stamp_id: StampId, request: &KeyRequest) -> Option<Row> {
        match request.parent {
            Some(_) => self.contents.local.get_with_tags(&self.contents.memory, key, stamp_id),
            None => self.contents.local.get(key, stamp_id).map(Row::held),
        }
    }

    /// True for the one claim that is to refresh a key which is late in its life.
    fn begin_refresh(&self, key: &KeyBuf, stamp_id: StampId, row: &Row) -> bool {
        let window = self.expiry.refresh_window(row.value.is_none());
        self.host.clock.now() + window >= row.expires
            && self.contents.local.begin_refresh(key, stamp_id)
    }

    /// Waits for a caller's flight and, if its value ended before the caller came, for the next.
    pub(super) async fn wait(&self, place: &PlaceInFlight, reading: &Reading) -> Found {
        let mut flight = &place.flight;
        let (row, source) = loop {
            let found = match (reading.deadline, reading.stale_at) {
                (None, None) => flight.outcome.wait().await.clone(),
                _ => Box::pin(self.wait_in_time(flight, reading)).await,
            };
            match flight.voided.get().and_then(|voided| voided.next.as_ref()) {
                Some(next)
                    if Arc::ptr_eq(flight, &place.flight) && place.came_too_late(reading) =>
                {
                    flight = next
                }
                _ => break found?,
            }
        };
        if source == Source::Stale {
            return Ok((row, source));
        }
        if place.is_spot_check && row.value.is_some() {
            self.announce_hidden_row(&place.flight.key);
        }
        Ok((row, if place.is_merged { Source::Merged } else { source }))
    }

    /// A flight's outcome, or else the key's stale value if the flight is slow, or a timeout.
    async fn wait_in_time(&self, flight: &Flight, reading: &Reading) -> Found {
        let outcome = async {
            // Once one caller has waited in vain, the others needn't.
            let stale_at =
                reading.stale_at.map(|at| if flight.is_slow.load(Relaxed) { 0 } else { at });
            if let Some(found) = until(self.timeout(stale_at), flight.outcome.wait()).await {
                return found.clone();
            }
            flight.is_slow.store(true, Relaxed);
            match self.stale(&flight.key, reading.stamp_id) {
                Some(stale) => stale,
                None => flight.outcome.wait().await.clone(),
            }
        };
        until(self.timeout(reading.deadline), outcome).await.unwrap_or(Err(Error::Timeout))
    }

    /// In place of a flight's error, gives what `stale_for` allows.
    pub(super) fn or_stale(&self, found: Found, key: &KeyBuf, reading: &Reading) -> Found {
        match found {
            Err(Error::NotCached) | Ok(_) => found,
            Err(error) => self.stale(key, reading.stamp_id).unwrap_or(Err(error)),
        }
    }

    /// What is held for a key under the stamp that the read began with, if `stale_for` allows it.
    pub(super) fn stale(&self, key: &KeyBuf, stamp_id: StampId) -> Option<Found> {
        if self.expiry.lifetimes.stale_for.is_none() || self.contents.stamp_id() != stamp_id {
            return None;
        }
        let (value, life) = self.contents.local.get(key, stamp_id)?;
        let allowed = self.expiry.may_serve_stale(life, self.host.clock.now());
        allowed.then(|| Ok((Row::held((value, life)), Source::Stale)))
    }

    /// Counts a key's outcome and, if a loader is reading, makes it a source of that loader's value.
    pub(super) fn end_reading(&self, key: &KeyBuf, found: Found, reading: &Reading) -> Outcome {
        if let (Some(parent), Ok((row, source))) = (&reading.request.parent, &found) {
            // Under a guess at the origin's identity, the row may be another database's.
            let can_be_kept = *source != Source::Stale && self.contents.origin.is(reading.origin);
            let expires =
                self.store_clock.offset().earliest(if can_be_kept { row.expires } else { 0 });
            let period_end = self.periods.end_of(reading.request.period);
            let end = period_end.map_or(expires, |end| end.min(expires));
            parent.add_source((self.contents.name(), key), row.tags.as_deref(), end);
        }
        let outcome = found.map(|(row, source)| (row.value, source));
        self.counters.count_outcome(&outcome, key, &*self.contents.local);
        outcome
    }

    /// The filter lets a few of the keys that it lacks through, and this one turned out to have a row.
    fn announce_hidden_row(&self, key: &KeyBuf) {
        let cache = self.contents.name();
        self.contents.filter.iter().for_each(|filter| filter.note_hidden_row(cache));
        // The write goes on in the background.
        drop(self.writer.write(cache, Change::Announce(vec![key.clone()])));
    }

    /// Ends at the deadline, if there is one.
    fn timeout(&self, deadline: Option<Time>) -> impl Future {
        match deadline {
            Some(deadline) => Either::Left(Box::pin(self.host.clock.sleep_until(deadline))),
            None => Either::Right(std::future::pending()),
        }
    }
}

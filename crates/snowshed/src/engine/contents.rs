//! All that this node holds of one cache: its values, its flights, its pins and its filter. A flight
//! stores its value under the same lock that an invalidation takes. So either the invalidation comes
//! first and the flight stores nothing, or it comes second and drops what was stored.
//!
//! Locks are taken in this order: the log's, the flights', the filter's or the pins', the marks', then memory's.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tokio::sync::Notify;

use super::answer::Source;
use super::flight::{EarlyEnd, Flight, Flights, NewFlight, Purpose};
use super::pins::Pins;
use super::stamp::{Stamp, Stamps};
use super::sweep_request::SweepRequest;
use super::value_sizes::ValueSizes;
use crate::base::{Clock, Cutover, Error, KeyBuf, KeyRule, Latch, Time};
use crate::filter::KeyFilter;
use crate::fleet::{Change, Declaration, PinMark, Purges, Subscriber};
use crate::local::{AnyLocalTier, Memory, Put, Row, StampId};
use crate::origin::OriginIdentity;

pub(crate) struct Contents {
    /// A copy of the current stamp's id, for hits. It changes only under the lock on `flights`.
    stamp_id: AtomicU32,
    /// The earlier of the next two, for hits. All three change only under the lock on `flights`.
    open_until: AtomicU64,
    /// When the current period may end. Reads after that wait for the next to open.
    period_ends: AtomicU64,
    /// If the cache is followed, when what it holds may lag by too much.
    lag_ends: AtomicU64,
    /// Says that `lag_ends` has moved on.
    pub(super) lag_extended: Notify,
    name: String,
    declaration: Declaration,
    has_schedule: bool,
    flights: Mutex<Flights>,
    pins: Mutex<Pins>,
    pub(super) memory: Arc<Memory>,
    pub(super) purges: Arc<Purges>,
    pub(super) sizes: ValueSizes,
    invalidations: AtomicU64,
    pub local: Arc<dyn AnyLocalTier>,
    pub filter: Option<Arc<KeyFilter>>,
    pub origin: Arc<OriginIdentity>,
    /// Set once the stamp has the origin's identity, or a guess at it.
    pub identified: Latch,
    pub sweep: SweepRequest,
    /// Says that the period was closed early, and must be worked out again.
    pub period_in_doubt: Notify,
    /// Says that the store's copy of the pins may differ from this node's.
    pub pins_in_doubt: Notify,
}

/// How one flight ended.
pub(super) struct FlightEnd<'a> {
    pub flight: &'a Flight,
    pub stamp: Option<Stamp>,
    pub found: &'a Result<Row, Error>,
}

impl Contents {
    pub fn new(
        name: &str,
        (key_rule, pins): (Option<&KeyRule>, Pins),
        (version, origin): (&str, Arc<OriginIdentity>),
        (local, memory, purges): (Arc<dyn AnyLocalTier>, Arc<Memory>, Arc<Purges>),
        filter: Option<Arc<KeyFilter>>,
        cutover: Option<&Cutover>,
        seed: u64,
    ) -> Self {
        let has_schedule = cutover.is_some();
        let (known, identified) = (origin.best_known(), Latch::default());
        if known.is_some() {
            identified.set();
        }
        let stamps = Stamps::new(version, known.unwrap_or_default());
        Self {
            stamp_id: AtomicU32::new(0),
            open_until: AtomicU64::new(if has_schedule { 0 } else { Time::MAX }),
            period_ends: AtomicU64::new(if has_schedule { 0 } else { Time::MAX }),
            lag_ends: AtomicU64::new(Time::MAX),
            lag_extended: Notify::new(),
            name: name.into(),
            declaration: Declaration::new(name, key_rule, cutover),
            has_schedule,
            flights: Mutex::new(Flights::new(stamps, seed)),
            pins: Mutex::new(pins),
            memory,
            purges,
            sizes: ValueSizes::default(),
            invalidations: AtomicU64::new(0),
            local,
            filter,
            origin,
            identified,
            sweep: SweepRequest::default(),
            period_in_doubt: Notify::new(),
            pins_in_doubt: Notify::new(),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    #[inline(always)]
    pub fn stamp_id(&self) -> StampId {
        self.stamp_id.load(Acquire)
    }

    #[inline(always)]
    pub fn open_until(&self) -> Time {
        self.open_until.load(Acquire)
    }

    pub fn period_ends(&self) -> Time {
        self.period_ends.load(Acquire)
    }

    pub fn lag_ends(&self) -> Time {
        self.lag_ends.load(Acquire)
    }

    fn set_end(&self, _locked: &mut Flights, end: &AtomicU64, time: Time) {
        end.store(time, Release);
        self.open_until.store(self.period_ends().min(self.lag_ends()), Release);
    }

    /// Lets a followed cache answer until `time`. In a `window` it serves only what was loaded in that window,
    /// and its filter turns nothing away.
    pub fn allow_until(&self, time: Time, window: Option<u64>) {
        let mut flights = self.flights.lock();
        if flights.stamps.window != window {
            flights.stamps.window = window;
            self.hide_all(&mut flights);
            self.filter.iter().for_each(|filter| filter.set_paused(window.is_some()));
        }
        self.set_end(&mut flights, &self.lag_ends, time);
        self.lag_extended.notify_waiters();
    }

    pub fn flights(&self) -> MutexGuard<'_, Flights> {
        self.flights.lock()
    }

    pub fn pins(&self) -> MutexGuard<'_, Pins> {
        self.pins.lock()
    }

    /// The number of keys whose invalidation has been applied.
    pub fn invalidations(&self) -> u64 {
        self.invalidations.load(Relaxed)
    }

    /// Keeps what flights found, unless it is outdated or purged, and answers their callers. Returns
    /// the flights that were queued behind them, which must now be started.
    pub(super) fn finish<'a>(
        &self,
        ends: &[FlightEnd<'a>],
        source: Source,
        attached: bool,
        clock: &Clock,
    ) -> Vec<NewFlight> {
        self.sizes.note(ends.iter().filter_map(|end| Some(end.found.as_ref().ok()?.size)));
        let mut next = Vec::new();
        {
            let (mut flights, pins) = (self.flights.lock(), self.pins.lock());
            let (marks, now) = (self.purges.marks(), clock.upper_bound());
            let end = |&FlightEnd { flight, stamp, found }: &FlightEnd<'a>| {
                if let (Some(_), Ok(Row { tags: Some(tags), expires, .. })) = (stamp, found) {
                    let void_after = marks.is_void(tags).then_some(tags.since);
                    if void_after.is_some() || *expires <= now {
                        flights.void(flight, EarlyEnd { void_after, expires: *expires });
                    }
                }
                let finished = flights.finish(flight, attached);
                next.extend(finished.next);
                let stamp_id = stamp?.id?;
                let current =
                    finished.may_store && flights.stamps.id_of(flight.period) == Some(stamp_id);
                Some(Put {
                    key: &flight.key,
                    stamp_id,
                    row: found.as_ref().ok().filter(|_| current)?,
                    pinned: pins.is_pinned(&flight.key),
                    hot: matches!(flight.purpose, Purpose::Refresh { .. }),
                })
            };
            let puts: SmallVec<[Put<'a>; 1]> = ends.iter().filter_map(end).collect();
            self.local.put(&self.memory, &mut puts.into_iter());
        }
        for FlightEnd { flight, found, .. } in ends {
            let outcome = found.as_ref().map(|row| (row.clone(), source));
            let _ = flight.outcome.set(outcome.map_err(Error::clone));
        }
        self.memory.free();
        next
    }

    /// Fails a flight whose task is gone, and any that is queued behind it.
    pub(super) fn abandon(&self, flight: &Flight) {
        let next = self.flights.lock().finish(flight, false).next;
        let _ = flight.outcome.set(Err(Error::Closed));
        if let Some(next) = next {
            self.abandon(&next.flight);
        }
    }

    pub fn merge_pins<'a>(&self, marks: impl IntoIterator<Item = (&'a KeyBuf, PinMark)>) {
        let mut pins = self.pins.lock();
        for (pin, mark) in marks {
            if let Some(key) = pins.merge(pin, mark) {
                self.local.set_pinned(&key, mark.pinned);
            }
        }
    }

    /// Puts the best that is now known of the origin's identity into the stamp.
    pub fn update_identity(&self) {
        let mut flights = self.flights.lock();
        let Some(identity) = self.origin.best_known() else { return };
        if flights.stamps.origin != identity {
            flights.stamps.origin = identity;
            self.hide_all(&mut flights);
            self.filter.iter().for_each(|filter| filter.switch_off());
        }
        self.identified.set();
    }

    /// Holds all reads until a period is opened.
    pub fn close_period(&self) {
        self.set_end(&mut self.flights.lock(), &self.period_ends, 0);
    }

    /// Opens the period from `start` to `end` until the node's clock reads `closes`. It does nothing
    /// if `epoch`, whose clock said that the time has come, is over.
    pub(super) fn open_period(&self, start: Timestamp, end: Timestamp, closes: Time, epoch: u64) {
        let mut flights = self.flights.lock();
        if flights.stamps.epoch != epoch {
            return;
        }
        if flights.stamps.period != start {
            // The new period may have rows that the last one's scan did not see.
            self.filter.iter().for_each(|filter| filter.switch_off());
            if flights.stamps.next_period == Some(start) {
                // What was loaded ahead for this period is now current.
                self.advance_stamp(&mut flights, 1);
            } else {
                self.hide_all(&mut flights);
            }
        }
        flights.stamps.period = start;
        flights.stamps.next_period = Some(end);
        self.set_end(&mut flights, &self.period_ends, closes);
    }

    /// Hides every value, also those loaded ahead for the next period, and outdates every flight.
    fn hide_all(&self, flights: &mut Flights) {
        flights.outdate_all();
        // The id after the current one is the next period's, so that is skipped too.
        self.advance_stamp(flights, 2);
    }

    fn advance_stamp(&self, flights: &mut Flights, steps: StampId) {
        self.sweep.ask(flights.stamps.id);
        flights.stamps.id = flights.stamps.id.wrapping_add(steps);
        self.stamp_id.store(flights.stamps.id, Release);
    }
}

/// The receiving end of an invalidation.
impl Subscriber for Contents {
    fn cache_name(&self) -> &str {
        &self.name
    }

    fn declaration(&self) -> &Declaration {
        &self.declaration
    }

    fn apply(&self, change: &Change) {
        if let Some(filter) = &self.filter {
            filter.apply(change);
        }
        if let Change::Pin(marks) = change {
            self.merge_pins(marks.iter().map(|(key, mark)| (key, *mark)));
            self.pins_in_doubt.notify_one();
        }
        let keys = change.dropped();
        if !keys.is_empty() {
            let mut flights = self.flights.lock();
            keys.iter().for_each(|key| flights.outdate(key));
            self.local.drop_keys(keys);
            self.invalidations.fetch_add(keys.len() as u64, Relaxed);
        }
    }

    fn reset(&self, epoch: u64, generation: u64) {
        let mut flights = self.flights.lock();
        if self.has_schedule && flights.stamps.epoch != epoch {
            // A new epoch may be on another machine's clock.
            self.set_end(&mut flights, &self.period_ends, 0);
            self.period_in_doubt.notify_one();
        }
        flights.stamps.epoch = epoch;
        flights.stamps.generation = generation;
        self.hide_all(&mut flights);
        drop(flights);
        self.pins_in_doubt.notify_one();
        self.filter.iter().for_each(|filter| filter.switch_off());
    }

    fn forget_all(&self) {
        self.hide_all(&mut self.flights.lock());
    }

    fn wake(&self, key: &KeyBuf) {
        self.flights.lock().wake(key);
    }

    fn wake_all(&self) {
        self.flights.lock().wake_all();
    }

    fn is_idle(&self) -> bool {
        self.flights.lock().is_empty()
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        self.local.release(&self.memory);
    }
}

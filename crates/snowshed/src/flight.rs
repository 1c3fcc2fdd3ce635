//! A cache's flights. For each key and period there is at most one running flight and one queued
//! behind it, and a caller joins only a flight that can't give it a value from before its own start.
//! This module does no I/O.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use smallvec::SmallVec;
use tokio::sync::{Notify, SetOnce};

use crate::local::Object;
use crate::name::Name;
use crate::random::SecretHasher;
use crate::stamp::{Stamp, View};
use crate::store::Lease;
use crate::{Error, Source};

/// Keys of one cache that may be in flight on one node.
const MAX_FLIGHTS: usize = 200_000;

/// A value or an absence, and where it came from.
pub(crate) type Outcome = Result<(Option<Object>, Source), Error>;

/// The flights of one call to a loader.
pub(crate) type Family = Arc<[Arc<Flight>]>;

tokio::task_local! {
    /// Set while a loader runs.
    pub(crate) static LOADING: Option<Family>;
}

pub(crate) fn current_family() -> Option<Family> {
    LOADING.try_with(Clone::clone).ok().flatten()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Caller,
    /// In the background, for a key that isn't held.
    Warm,
    /// In the background, for a key that is late in its life.
    Refresh {
        absence: bool,
    },
}

pub(crate) struct Flight {
    pub name: Name,
    pub period: Timestamp,
    pub purpose: Purpose,
    pub outcome: SetOnce<Outcome>,
    /// Tells it to look at the shared tier again. A wake-up that comes early is kept.
    pub wake: Notify,
    pub lease: OnceLock<Lease>,
    /// The loads whose loader started this flight.
    parents: Option<Family>,
}

impl Flight {
    /// Whether `family`, or any load that waits for it, includes this flight.
    fn is_among(&self, family: &Family) -> bool {
        let mut parents: Vec<_> =
            family.iter().filter_map(|flight| flight.parents.as_ref()).collect();
        parents.dedup_by(|one, other| Arc::ptr_eq(one, other));
        family.iter().any(|flight| std::ptr::eq(&**flight, self))
            || parents.into_iter().any(|family| self.is_among(family))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// Detached, and its load has not begun: anybody may join.
    Unread,
    /// Attached callers may join, since any invalidation would have voided it.
    Current,
    /// It takes no new callers, and stores nothing locally.
    Void,
}

struct Lane {
    running: Arc<Flight>,
    phase: Phase,
    queued: Option<Arc<Flight>>,
    /// Whether a caller waits for the running flight although it is a background one.
    joined: bool,
    /// Whether the watchdog has seen its lease before.
    watched: bool,
}

/// A flight that is to start. It has no stamp if the node is detached.
pub(crate) struct Start {
    pub flight: Arc<Flight>,
    pub stamp: Option<Stamp>,
}

/// Who asks for a key.
pub(crate) struct Asker {
    pub period: Timestamp,
    pub purpose: Purpose,
    pub attached: bool,
    pub family: Option<Family>,
}

pub(crate) enum Boarded {
    Started(Start),
    Queued(Arc<Flight>),
    Joined(Arc<Flight>),
}

pub(crate) struct Landed {
    /// Whether what it found may go into the local tier.
    pub current: bool,
    pub next: Option<Start>,
}

pub(crate) struct Flights {
    pub view: View,
    lanes: HashMap<Name, SmallVec<[Lane; 1]>, SecretHasher>,
    /// The number of background flights that a caller waits for.
    pub joined: usize,
}

impl Lane {
    fn start(flight: Arc<Flight>, attached: bool, view: &View) -> (Self, Start) {
        let stamp = attached.then(|| view.stamp(flight.period));
        let phase = if attached { Phase::Current } else { Phase::Unread };
        let lane =
            Self { running: flight.clone(), phase, queued: None, joined: false, watched: false };
        (lane, Start { flight, stamp })
    }

    fn void(&mut self) {
        if self.phase == Phase::Current {
            self.phase = Phase::Void;
        }
        // The lease that it waits for is gone, and with it the promise of a wake-up.
        self.running.wake.notify_one();
    }
}

impl Flights {
    pub fn new(view: View, seed: u64) -> Self {
        Self { view, lanes: HashMap::with_hasher(SecretHasher::with_seed(seed)), joined: 0 }
    }

    pub fn board(&mut self, name: &Name, asker: &Asker) -> Result<Boarded, Error> {
        let new_flight = || {
            Arc::new(Flight {
                name: name.clone(),
                period: asker.period,
                purpose: asker.purpose,
                outcome: SetOnce::new(),
                wake: Notify::new(),
                lease: OnceLock::new(),
                parents: asker.family.clone(),
            })
        };
        if self.lanes.len() >= MAX_FLIGHTS && !self.lanes.contains_key(name) {
            return Err(Error::Overloaded);
        }
        let lanes = self.lanes.entry(name.clone()).or_default();
        let Some(lane) = lanes.iter_mut().find(|lane| lane.running.period == asker.period) else {
            let (lane, start) = Lane::start(new_flight(), asker.attached, &self.view);
            lanes.push(lane);
            return Ok(Boarded::Started(start));
        };
        if asker.family.as_ref().is_some_and(|family| lane.running.is_among(family)) {
            return Err(Error::Cycle);
        }
        if asker.purpose == Purpose::Caller && lane.running.purpose != Purpose::Caller {
            self.joined += usize::from(!std::mem::replace(&mut lane.joined, true));
        }
        Ok(match (lane.phase, &lane.queued) {
            (Phase::Unread, _) => Boarded::Joined(lane.running.clone()),
            (Phase::Current, _) if asker.attached => Boarded::Joined(lane.running.clone()),
            (_, Some(queued)) => Boarded::Joined(queued.clone()),
            (_, None) => Boarded::Queued(lane.queued.insert(new_flight()).clone()),
        })
    }

    /// A detached flight's load begins, so later callers must wait for the next.
    pub fn begin_load(&mut self, flight: &Flight) {
        let lanes = self.lanes.get_mut(&flight.name).into_iter().flatten();
        lanes
            .filter(|lane| std::ptr::eq(&*lane.running, flight))
            .for_each(|lane| lane.phase = Phase::Void);
    }

    /// Ends a running flight, and starts the one queued behind it.
    pub fn land(&mut self, flight: &Flight, attached: bool) -> Landed {
        let (name, mut lanes) =
            self.lanes.remove_entry(&flight.name).expect("a running flight has a lane");
        let index = lanes.iter().position(|lane| std::ptr::eq(&*lane.running, flight));
        let ended = lanes.swap_remove(index.expect("a running flight has a lane"));
        self.joined -= usize::from(ended.joined);
        let next = ended.queued.map(|queued| {
            let (mut lane, start) = Lane::start(queued, attached, &self.view);
            lane.joined = ended.joined && lane.running.purpose != Purpose::Caller;
            self.joined += usize::from(lane.joined);
            lanes.push(lane);
            start
        });
        if !lanes.is_empty() {
            self.lanes.insert(name, lanes);
        }
        Landed { current: ended.phase == Phase::Current, next }
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub fn void(&mut self, name: &Name) {
        self.lanes.get_mut(name).into_iter().flatten().for_each(Lane::void);
    }

    pub fn is_void(&self, flight: &Flight) -> bool {
        let mut lanes = self.lanes.get(&flight.name).into_iter().flatten();
        lanes.any(|lane| std::ptr::eq(&*lane.running, flight) && lane.phase == Phase::Void)
    }

    pub fn void_all(&mut self) {
        self.lanes.values_mut().flatten().for_each(Lane::void);
    }

    pub fn wake(&self, name: &Name) {
        self.lanes.get(name).into_iter().flatten().for_each(|lane| lane.running.wake.notify_one());
    }

    pub fn wake_all(&self) {
        self.lanes.values().flatten().for_each(|lane| lane.running.wake.notify_one());
    }

    /// The leases to extend. Most end before they are asked about twice, and are spared the trip.
    pub fn leases_held_since_last_asked(&mut self) -> Vec<Lease> {
        if self.lanes.is_empty() {
            self.lanes.shrink_to(4096);
        }
        let old_lease = |lane: &mut Lane| {
            let lease = lane.running.lease.get()?;
            std::mem::replace(&mut lane.watched, true).then(|| lease.clone())
        };
        self.lanes.values_mut().flatten().filter_map(old_lease).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: Name = Name::Plus(1);

    fn board(flights: &mut Flights, attached: bool) -> Boarded {
        let asker = Asker {
            period: Timestamp::UNIX_EPOCH,
            purpose: Purpose::Caller,
            attached,
            family: None,
        };
        flights.board(&KEY, &asker).unwrap()
    }

    fn started(attached: bool) -> (Flights, Arc<Flight>) {
        let mut flights = Flights::new(View::new(""), 0);
        let Boarded::Started(start) = board(&mut flights, attached) else {
            panic!("nothing was running")
        };
        (flights, start.flight)
    }

    #[test]
    fn any_number_of_invalidations_queues_one_flight() {
        let (mut flights, first) = started(true);
        flights.void(&KEY);
        let Boarded::Queued(second) = board(&mut flights, true) else {
            panic!("a void flight was joined")
        };
        flights.void(&KEY);
        assert!(
            matches!(board(&mut flights, true), Boarded::Joined(f) if Arc::ptr_eq(&f, &second))
        );
        let landed = flights.land(&first, true);
        assert!(!landed.current && Arc::ptr_eq(&landed.next.unwrap().flight, &second));
        assert!(flights.land(&second, true).current);
    }

    #[test]
    fn detached_callers_share_only_a_load_that_has_not_begun() {
        let (mut flights, first) = started(false);
        assert!(matches!(board(&mut flights, false), Boarded::Joined(_)));
        flights.begin_load(&first);
        assert!(matches!(board(&mut flights, false), Boarded::Queued(_)));
        assert!(!flights.land(&first, true).current);
    }

    #[test]
    fn a_detached_caller_does_not_join_a_flight_that_may_have_missed_an_invalidation() {
        let (mut flights, _) = started(true);
        assert!(matches!(board(&mut flights, false), Boarded::Queued(_)));
    }
}

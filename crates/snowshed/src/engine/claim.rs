//! A read of a cache that has no loader, by a caller who would load the key. It ends with a value, or with
//! the [`Job`] of loading it, which only one caller in the fleet has at a time.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::{Either, select};

use super::answer::{Found, Outcome, Source};
use super::handoff::{ClaimKind, Job};
use super::miss::Misses;
use super::miss_budget::Allowance;
use super::reading::{Intent, Pending, PlaceInFlight, Reading};
use crate::base::{Error, KeyBuf};

pub(crate) enum ClaimEnd {
    Answered(Outcome),
    Job(Job, Box<ClaimInFlight>),
}

/// The claim of the caller who has the job.
pub(crate) struct ClaimInFlight {
    misses: Arc<Misses>,
    place: PlaceInFlight,
    reading: Reading,
}

impl Misses {
    pub async fn claim(
        self: &Arc<Self>,
        key: &KeyBuf,
        mut allowance: Option<&Allowance>,
    ) -> ClaimEnd {
        let mut reading = self.begin_reading(1, Intent::Claim(ClaimKind::OneKey));
        let mut is_first_flight = true;
        let found = loop {
            let passed = self.pass_gate(&reading).await;
            let keys = std::slice::from_ref(key);
            let place =
                match self.join_flights(keys, &mut reading, passed, allowance.take()).remove(0) {
                    Pending::Known(found) => break *found,
                    Pending::InFlight(place) => place,
                };
            let found = match self.answer_or_job(&place, &reading).await {
                Either::Left(found) => found,
                Either::Right(job) => {
                    let claim = ClaimInFlight { misses: self.clone(), place, reading };
                    return ClaimEnd::Job(job, Box::new(claim));
                }
            };
            if let Some(found) = self.claim_answer(found, &place, &reading, is_first_flight) {
                break found;
            }
            is_first_flight = false;
        };
        ClaimEnd::Answered(self.end_reading(key, found, &reading))
    }

    pub(super) async fn answer_or_job(
        &self,
        place: &PlaceInFlight,
        reading: &Reading,
    ) -> Either<Found, Job> {
        let claimer = place.claimer.as_ref().expect("a claim's flight has claimers");
        let (answer, job) = (pin!(self.wait(place, reading)), pin!(claimer.job()));
        // The job comes first, or with `stale_for` a slow key might never be loaded.
        match select(job, answer).await {
            Either::Left((job, _)) => Either::Right(job),
            Either::Right((found, _)) => Either::Left(found),
        }
    }

    /// What a flight's end gives a claim, or `None` if it must join another.
    pub(super) fn claim_answer(
        &self,
        found: Found,
        place: &PlaceInFlight,
        reading: &Reading,
        is_first_flight: bool,
    ) -> Option<Found> {
        // Any later flight started after this claim did, so no purge can make it too old.
        let is_too_old = is_first_flight && place.came_too_late(reading);
        match self.or_held(found, place, reading) {
            // The caller who had the job dropped it.
            Err(Error::NotCached) => None,
            Ok(_) if is_too_old => None,
            found => Some(found),
        }
    }

    /// A refresh that fails leaves its caller the value that it was to replace.
    fn or_held(&self, found: Found, place: &PlaceInFlight, reading: &Reading) -> Found {
        match (found, &place.held) {
            (Err(_), Some(held)) if self.host.clock.now() < held.expires => {
                Ok(((**held).clone(), Source::Local))
            }
            (found, _) => self.or_stale(found, &place.flight.key, reading),
        }
    }
}

impl ClaimInFlight {
    /// Waits for the end of the job's flight. Also says whether the key was neither invalidated nor purged
    /// before that.
    pub async fn end(self) -> (Outcome, bool) {
        let Self { misses, place, reading } = self;
        let found = misses.or_held(place.flight.outcome.wait().await.clone(), &place, &reading);
        let outcome = misses.end_reading(&place.flight.key, found, &reading);
        (outcome, place.flight.was_current.load(Relaxed))
    }
}

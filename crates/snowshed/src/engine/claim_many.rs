//! A claim of many keys by one caller, who loads them in batches. It goes in rounds: a round's keys join
//! their flights together, and those that end with no answer are left for a later round.
//!
//! While the caller is busy with one job, any other claimer of another job's keys may take that one. So two
//! callers whose keys overlap never wait for each other.

use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::{Either, select};
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::answer::{Found, Outcome};
use super::handoff::{ClaimKind, Job};
use super::miss::Misses;
use super::reading::{Intent, Pending, PlaceInFlight, Reading};
use crate::base::KeyBuf;

pub(crate) struct ClaimOfMany {
    misses: Arc<Misses>,
    reading: Reading,
    /// The keys of later rounds.
    queued: VecDeque<ClaimedKey>,
    /// The keys of this round. Each becomes `None` when its flight has ended.
    round: Vec<Option<KeyInRound>>,
    /// Each with its key's index.
    pub outcomes: Vec<(usize, Outcome)>,
}

struct ClaimedKey {
    index: usize,
    key: KeyBuf,
    is_first_flight: bool,
}

struct KeyInRound {
    claimed: ClaimedKey,
    place: PlaceInFlight,
    /// Whether this caller has had the job of loading it.
    is_own: bool,
}

pub(crate) struct JobOfMany {
    pub job: Job,
    /// For each of the job's flights, its key's index, if this caller asked for that key.
    pub indexes: Vec<Option<usize>>,
}

impl ClaimOfMany {
    pub fn new(misses: Arc<Misses>, keys: Vec<(usize, KeyBuf)>) -> Self {
        let kind = ClaimKind::ManyKeys(misses.host.random.next());
        let reading = misses.begin_reading(keys.len(), Intent::Claim(kind));
        let queued =
            keys.into_iter().map(|(index, key)| ClaimedKey { index, key, is_first_flight: true });
        Self { misses, reading, queued: queued.collect(), round: Vec::new(), outcomes: Vec::new() }
    }

    /// `None` once every key has its outcome.
    pub async fn next_job(&mut self) -> Option<JobOfMany> {
        loop {
            if let Some(job) = self.job_in_round().await {
                return Some(self.take(job));
            }
            if self.queued.is_empty() {
                return None;
            }
            self.begin_round().await;
        }
    }

    async fn begin_round(&mut self) {
        let Self { misses, reading, queued, round, outcomes } = self;
        let passed = misses.pass_gate(reading).await;
        let count = queued.len().min(misses.origin_batches.claim_size());
        let keys: Vec<_> = queued.range(..count).map(|claimed| claimed.key.clone()).collect();
        let pending = misses.join_flights(&keys, reading, passed, None);
        round.clear();
        for (claimed, pending) in queued.drain(..count).zip(pending) {
            match pending {
                Pending::Known(found) => outcomes
                    .push((claimed.index, misses.end_reading(&claimed.key, *found, reading))),
                Pending::InFlight(place) => {
                    round.push(Some(KeyInRound { claimed, place, is_own: false }))
                }
            }
        }
    }

    /// `None` once all the round's flights have ended.
    async fn job_in_round(&mut self) -> Option<Job> {
        let Self { misses, reading, queued, round, outcomes } = self;
        let (misses, reading) = (&*misses, &*reading);
        let mut waits = FuturesUnordered::new();
        for slot in round.iter_mut().filter(|slot| slot.is_some()) {
            waits.push(async move {
                let end = slot.as_ref()?.answer_or_job(misses, reading).await;
                Some(match end {
                    Either::Left(found) => Either::Left((found, slot.take()?)),
                    Either::Right(job) => Either::Right(job),
                })
            });
        }
        loop {
            let (found, KeyInRound { claimed, place, is_own }) = match waits.next().await?? {
                Either::Left(ended) => ended,
                Either::Right(job) => return Some(job),
            };
            match misses.claim_answer(found, &place, reading, claimed.is_first_flight && !is_own) {
                Some(found) => {
                    outcomes.push((claimed.index, misses.end_reading(&claimed.key, found, reading)))
                }
                None => queued.push_back(ClaimedKey { is_first_flight: false, ..claimed }),
            }
        }
    }

    fn take(&mut self, job: Job) -> JobOfMany {
        let flights = job.scope.flights.iter().map(Arc::as_ptr);
        let places: HashMap<_, _, foldhash::fast::RandomState> = flights.zip(0usize..).collect();
        let mut indexes = vec![None; places.len()];
        for key in self.round.iter_mut().flatten() {
            if let Some(&at) = places.get(&Arc::as_ptr(&key.place.flight)) {
                key.is_own = true;
                indexes[at].get_or_insert(key.claimed.index);
            }
        }
        JobOfMany { job, indexes }
    }
}

impl KeyInRound {
    async fn answer_or_job(&self, misses: &Misses, reading: &Reading) -> Either<Found, Job> {
        if !self.is_own {
            return misses.answer_or_job(&self.place, reading).await;
        }
        // The time of its own load doesn't count against a caller. If that batch is split, it has a job again.
        let claimer = self.place.claimer.as_ref().expect("a claim's flight has claimers");
        match select(pin!(claimer.job()), pin!(self.place.flight.outcome.wait())).await {
            Either::Left((job, _)) => Either::Right(job),
            Either::Right((found, _)) => Either::Left(found.clone()),
        }
    }
}

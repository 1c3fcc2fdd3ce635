//! The read path after a local miss: presence, period, local tier, filter, the caller's budget, flight.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use futures_util::future::Either;
use smallvec::SmallVec;

use super::Core;
use crate::clock::{Time, micros};
use crate::counters::Read;
use crate::filter::Verdict;
use crate::flight::{Asker, Boarded, Flight, Flights, Outcome, Purpose, Start, current_family};
use crate::local::Tag;
use crate::name::Name;
use crate::signal::until;
use crate::{Allowance, Error, MAX_KEY_BYTES, Source};

type Few<T> = SmallVec<[T; 1]>;

enum Step {
    Done(Outcome),
    Wait { flight: Arc<Flight>, merged: bool, spot_check: bool },
}

impl Core {
    /// The tag to read under, if the node is attached and the period open at `now`.
    #[inline(always)]
    pub fn open_tag(&self, now: Time) -> Option<Tag> {
        (now < self.node.presence.until() && now < self.open_until.load(Acquire))
            .then(|| self.tag.load(Acquire))
    }

    /// One outcome for each name. They all start before any is waited for.
    pub async fn read(
        self: &Arc<Self>,
        names: &[Name],
        allowance: Option<&Allowance>,
    ) -> Few<Outcome> {
        let deadline = self.max_wait.map(|wait| self.node.clock.now() + micros(wait));
        let (steps, tag) = match until(self.timeout(deadline), self.admit())
            .await
            .unwrap_or(Err(Error::Timeout))
        {
            Ok(attached) => self.start(names, attached, allowance),
            Err(error) => (names.iter().map(|_| Step::Done(Err(error.clone()))).collect(), None),
        };
        let mut outcomes = Few::with_capacity(names.len());
        for (name, step) in names.iter().zip(steps) {
            let outcome = match step {
                Step::Done(outcome) => outcome,
                Step::Wait { flight, merged, spot_check } => {
                    let outcome = until(self.timeout(deadline), flight.outcome.wait()).await;
                    let outcome = outcome.cloned().unwrap_or(Err(Error::Timeout));
                    if spot_check && matches!(outcome, Ok((Some(_), _))) {
                        self.found_unannounced(name);
                    }
                    let outcome = outcome.map(|(value, source)| {
                        (value, if merged { Source::Merged } else { source })
                    });
                    outcome.or_else(|error| {
                        tag.and_then(|tag| self.stale(name, tag)).unwrap_or(Err(error))
                    })
                }
            };
            self.counters.count(Read::of(&outcome));
            outcomes.push(outcome);
        }
        outcomes
    }

    /// Ends at the deadline, if there is one.
    fn timeout(&self, deadline: Option<Time>) -> impl Future {
        match deadline {
            Some(deadline) => Either::Left(Box::pin(self.node.clock.sleep_until(deadline))),
            None => Either::Right(std::future::pending()),
        }
    }

    /// Waits out a lapse, a cutover and the start of a sweep, and says whether the node is attached.
    pub async fn admit(&self) -> Result<bool, Error> {
        if self.node.closing.initialized() {
            return Err(Error::Closed);
        }
        if self.open_tag(self.node.clock.upper_bound()).is_some() && !self.background.is_sweep_due()
        {
            return Ok(true);
        }
        Box::pin(async {
            let attached = self.node.attachment().await;
            until(self.node.closing.wait(), self.period_open()).await.ok_or(Error::Closed)??;
            if attached {
                self.background.sweep_started().await;
            }
            Ok(self.node.is_attached())
        })
        .await
    }

    fn start(
        self: &Arc<Self>,
        names: &[Name],
        attached: bool,
        allowance: Option<&Allowance>,
    ) -> (Few<Step>, Option<Tag>) {
        let mut starts = Few::new();
        let mut flights = self.flights.lock();
        let asker = Asker {
            period: flights.view.period,
            purpose: Purpose::Caller,
            attached,
            family: current_family(),
        };
        let mut step = |name| {
            self.step(&mut flights, name, &asker, allowance, &mut starts)
                .unwrap_or_else(|error| Step::Done(Err(error)))
        };
        let steps = names.iter().map(&mut step).collect();
        let (tag, joined) = (flights.view.tag, flights.joined);
        if joined > 0 && self.background.joined.swap(joined, Relaxed) == 0 {
            self.budget.poke();
        }
        drop(flights);
        self.take_off(starts);
        (steps, Some(tag))
    }

    fn step(
        &self,
        flights: &mut Flights,
        name: &Name,
        asker: &Asker,
        allowance: Option<&Allowance>,
        starts: &mut Few<Start>,
    ) -> Result<Step, Error> {
        if name.bytes().is_too_long() {
            return Err(Error::invalid(format_args!(
                "the key is longer than {MAX_KEY_BYTES} bytes"
            )));
        }
        let tag = flights.view.tag;
        let mut spot_check = false;
        if asker.attached {
            // A flight may have landed since the caller looked.
            if let Some((object, life)) = self.tier.get(name, tag)
                && self.node.clock.now() < life.expires()
            {
                return Ok(Step::Done(Ok((object, Source::Local))));
            }
            match self.filter.as_ref().map(|filter| filter.admit(name.bytes(), &self.node.clock)) {
                Some(Verdict::Refused) => return Ok(Step::Done(Ok((None, Source::Filter)))),
                verdict => spot_check = verdict == Some(Verdict::SpotCheck),
            }
        } else if let Some(stale) = self.stale(name, tag) {
            return Ok(Step::Done(stale));
        }
        if allowance.is_some_and(|allowance| !allowance.spend()) {
            return Err(Error::Throttled);
        }
        let (flight, merged) = match flights.board(name, asker)? {
            Boarded::Started(start) => {
                let flight = start.flight.clone();
                starts.push(start);
                (flight, false)
            }
            Boarded::Queued(flight) => (flight, false),
            Boarded::Joined(flight) => (flight, true),
        };
        Ok(Step::Wait { flight, merged, spot_check })
    }

    /// What is held for a key under the tag that the read began with, if `stale_for` allows it.
    fn stale(&self, name: &Name, tag: Tag) -> Option<Outcome> {
        self.expiry.lives.stale_for.filter(|_| self.tag.load(Acquire) == tag)?;
        let (object, life) = self.tier.get(name, tag)?;
        self.expiry
            .may_serve_stale(life, self.node.clock.now())
            .then_some(Ok((object, Source::Stale)))
    }
}

//! Stops calling an origin that keeps failing, and then probes it with one call at a time. Each cache
//! has its own, so one broken query doesn't stop the other caches of its origin.
//!
//! Failing keys are not a failing origin. So a key that has failed before says nothing by failing
//! again, and the breaker stays closed for as long as other calls succeed.

use parking_lot::Mutex;

use crate::base::{Clock, Error, Time};

/// The calls that must fail in a row. It is high, so that a few dozen bad keys can become known.
const THRESHOLD: u32 = 32;
/// A call that timed out counts as this many, since it held a permit for long.
const TIMEOUT_WEIGHT: u32 = 4;
/// For this long after a call has succeeded, the origin is taken to work.
const TRUST: u64 = 1_000_000;
const FIRST_PAUSE: u64 = 250_000;
const LONGEST_PAUSE: u64 = 2_000_000;

/// What a call is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CallKind {
    Usual,
    /// A key that has already failed in a call of its own.
    FailingKey,
}

pub(crate) struct Breaker {
    clock: Clock,
    state: Mutex<BreakerState>,
}

#[derive(Default)]
struct BreakerState {
    failures: u32,
    trusted_until: Time,
    open: Option<Open>,
}

struct Open {
    /// One for each [`CallKind`], so that failing keys can't use up the other keys' probes.
    probes: [Probe; 2],
    error: Error,
}

#[derive(Clone, Copy)]
struct Probe {
    /// `None` while it runs.
    due: Option<Time>,
    pause: u64,
}

impl Breaker {
    pub fn new(clock: Clock) -> Self {
        Self { clock, state: Mutex::default() }
    }

    pub fn is_open(&self) -> bool {
        self.state.lock().open.is_some()
    }

    /// Fails if no such call could be made now.
    pub fn check(&self, kind: CallKind) -> Result<(), Error> {
        self.state.lock().open.as_ref().map_or(Ok(()), |open| open.check(kind, self.clock.now()))
    }

    /// Lets a call through, which must then be reported.
    pub fn admit(&self, kind: CallKind) -> Result<(), Error> {
        if let Some(open) = &mut self.state.lock().open {
            open.check(kind, self.clock.now())?;
            open.probes[kind as usize].due = None;
        }
        Ok(())
    }

    /// Notes how a call ended, and says whether that opened the breaker.
    pub fn report(&self, kind: CallKind, failure: Option<&Error>) -> bool {
        let (state, now) = (&mut *self.state.lock(), self.clock.now());
        let Some(failure) = failure else {
            *state = BreakerState { trusted_until: now + TRUST, ..BreakerState::default() };
            return false;
        };
        if let Some(open) = &mut state.open {
            let probe = &mut open.probes[kind as usize];
            if probe.due.is_none() {
                *probe = Probe::after((probe.pause * 2).min(LONGEST_PAUSE), now);
                open.error = refusal(failure);
            }
            return false;
        }
        if kind == CallKind::FailingKey {
            return false;
        }
        state.failures += if matches!(failure, Error::Timeout) { TIMEOUT_WEIGHT } else { 1 };
        if state.failures < THRESHOLD || now < state.trusted_until {
            return false;
        }
        let probes = [Probe::after(FIRST_PAUSE, now); 2];
        state.open = Some(Open { probes, error: refusal(failure) });
        true
    }
}

impl Open {
    fn check(&self, kind: CallKind, now: Time) -> Result<(), Error> {
        let is_due = self.probes[kind as usize].due.is_some_and(|due| due <= now);
        if is_due { Ok(()) } else { Err(self.error.clone()) }
    }
}

impl Probe {
    fn after(pause: u64, now: Time) -> Self {
        Self { due: Some(now + pause), pause }
    }
}

fn refusal(failure: &Error) -> Error {
    let cause = match failure {
        Error::Origin { message, .. } => message.to_string(),
        other => other.to_string(),
    };
    Error::origin(format!("loads are paused after repeated failures; the last: {cause}"))
}

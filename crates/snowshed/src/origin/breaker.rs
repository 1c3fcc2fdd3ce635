//! Stops calling an origin that keeps failing, and then probes it with one call at a time. Each cache
//! has its own, so one broken query doesn't stop the other caches of its origin.

use parking_lot::Mutex;

use crate::base::{Clock, Error, KeyBuf, Time};

/// Calls that must fail in a row, each for another key: one bad row says nothing about the origin.
const THRESHOLD: usize = 8;
const FIRST_PAUSE: u64 = 250_000;
const LONGEST_PAUSE: u64 = 2_000_000;

pub(crate) struct Breaker {
    clock: Clock,
    state: Mutex<BreakerState>,
}

#[derive(Default)]
struct BreakerState {
    failed: Vec<KeyBuf>,
    open: Option<Open>,
}

struct Open {
    until: Time,
    pause: u64,
    probing: bool,
    error: Error,
}

impl Breaker {
    pub fn new(clock: Clock) -> Self {
        Self { clock, state: Mutex::default() }
    }

    pub fn is_open(&self) -> bool {
        self.state.lock().open.is_some()
    }

    /// Fails if no call could be made now.
    pub fn check(&self) -> Result<(), Error> {
        match &self.state.lock().open {
            Some(open) if open.probing || self.clock.now() < open.until => Err(open.error.clone()),
            _ => Ok(()),
        }
    }

    /// Lets a call through, which must then be reported.
    pub fn admit(&self) -> Result<(), Error> {
        match &mut self.state.lock().open {
            Some(open) if open.probing || self.clock.now() < open.until => Err(open.error.clone()),
            Some(open) => {
                open.probing = true;
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// Notes how the call that began with `key` ended, and says whether that opened the breaker.
    pub fn report(&self, key: &KeyBuf, failure: Option<&Error>) -> bool {
        let state = &mut *self.state.lock();
        let Some(failure) = failure else {
            *state = BreakerState::default();
            return false;
        };
        let pause = match &state.open {
            Some(open) if open.probing => (open.pause * 2).min(LONGEST_PAUSE),
            Some(_) => return false,
            None => {
                if !state.failed.contains(key) {
                    state.failed.push(key.clone());
                }
                if state.failed.len() < THRESHOLD {
                    return false;
                }
                FIRST_PAUSE
            }
        };
        let cause = match failure {
            Error::Origin { message, .. } => message.to_string(),
            other => other.to_string(),
        };
        let error =
            Error::origin(format!("loads are paused after repeated failures; the last: {cause}"));
        state
            .open
            .replace(Open { until: self.clock.now() + pause, pause, probing: false, error })
            .is_none()
    }
}

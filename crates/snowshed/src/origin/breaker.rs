//! Stops calling an origin that keeps failing, and then probes it with one call at a time. Each cache
//! has its own, so one broken query doesn't stop the other caches of its origin.

use parking_lot::Mutex;

use crate::Error;
use crate::clock::Time;
use crate::name::Name;

/// Calls that must fail in a row, each for another key: one bad row says nothing about the origin.
const THRESHOLD: usize = 8;
const FIRST_PAUSE: u64 = 250_000;
const LONGEST_PAUSE: u64 = 2_000_000;

#[derive(Default)]
pub(crate) struct Breaker(Mutex<State>);

#[derive(Default)]
struct State {
    failed: Vec<Name>,
    open: Option<Open>,
}

struct Open {
    until: Time,
    pause: u64,
    probing: bool,
    error: Error,
}

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.0.lock().open.is_some()
    }

    /// Fails if no call could be made now.
    pub fn check(&self, now: Time) -> Result<(), Error> {
        match &self.0.lock().open {
            Some(open) if open.probing || now < open.until => Err(open.error.clone()),
            _ => Ok(()),
        }
    }

    /// Lets a call through, which must then be reported.
    pub fn admit(&self, now: Time) -> Result<(), Error> {
        match &mut self.0.lock().open {
            Some(open) if open.probing || now < open.until => Err(open.error.clone()),
            Some(open) => {
                open.probing = true;
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// Notes how the call that began with `key` ended, and says whether that opened the breaker.
    pub fn report(&self, key: &Name, failure: Option<&Error>, now: Time) -> bool {
        let state = &mut *self.0.lock();
        let Some(failure) = failure else {
            *state = State::default();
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
        state.open.replace(Open { until: now + pause, pause, probing: false, error }).is_none()
    }
}

//! A node's time-limited right to answer from what it holds. It always ends before the store's record
//! of it does, so a writer that has waited out that record need not hear from the node.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Error;
use crate::clock::{Time, micros};
use crate::node::Node;
use crate::signal::{until, when};

pub(crate) struct Presence {
    until: AtomicU64,
    liveness: u64,
    state: Mutex<State>,
    pub changed: Notify,
}

#[derive(Default)]
struct State {
    /// When a read first found that presence had lapsed.
    noticed: Option<Time>,
    /// Why the store was last out of reach, unless it has answered since.
    failure: Option<Error>,
    listening: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Standing {
    Attached,
    /// Presence has lapsed, and reads wait for a renewal until this time.
    Lapsed(Time),
    Detached,
}

impl Presence {
    pub fn new(liveness: Duration) -> Self {
        let (until, liveness) = (AtomicU64::new(0), micros(liveness));
        Self { until, liveness, state: Mutex::default(), changed: Notify::new() }
    }

    /// When presence ends. All that was applied before it was granted is visible after this call.
    #[inline]
    pub fn until(&self) -> Time {
        self.until.load(Ordering::Acquire)
    }

    /// Counts a renewal from when it was `sent`, less a margin for a clock that runs slow.
    pub fn grant(&self, sent: Time) {
        self.update(|state| {
            self.until.store(sent + self.liveness - self.liveness / 100, Ordering::Release);
            (state.noticed, state.failure) = (None, None);
        });
    }

    pub fn give_up(&self) {
        self.update(|state| {
            self.until.store(0, Ordering::SeqCst);
            state.failure = Some(Error::Closed);
        });
    }

    /// Notes why the store is out of reach, and says whether that is news.
    pub fn fail(&self, error: Error) -> bool {
        self.update(|state| state.failure.replace(error).is_none())
    }

    pub fn set_listening(&self, listening: bool) {
        self.update(|state| state.listening = listening);
    }

    pub fn is_listening(&self) -> bool {
        self.state.lock().listening
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut self.state.lock());
        self.changed.notify_waiters();
        outcome
    }

    pub fn failure(&self) -> Error {
        self.state.lock().failure.clone().unwrap_or_else(|| Error::store("it does not answer"))
    }

    pub fn standing(&self, now: Time) -> Standing {
        if now < self.until() {
            return Standing::Attached;
        }
        // A node that was merely paused is a round trip from presence, and worth waiting for.
        let mut state = self.state.lock();
        let patience = *state.noticed.get_or_insert(now) + self.liveness / 2;
        if state.failure.is_none() && now < patience {
            Standing::Lapsed(patience)
        } else {
            Standing::Detached
        }
    }
}

impl Node {
    pub fn standing(&self) -> Standing {
        if self.clock.upper_bound() < self.presence.until() {
            return Standing::Attached;
        }
        self.presence.standing(self.clock.now())
    }

    pub fn is_attached(&self) -> bool {
        self.standing() == Standing::Attached
    }

    /// Waits out a lapse, and says whether the node is then attached.
    pub async fn attachment(&self) -> bool {
        loop {
            let changed = self.presence.changed.notified();
            match self.standing() {
                Standing::Lapsed(patience) => {
                    until(self.clock.sleep_until(patience), changed).await
                }
                standing => return standing == Standing::Attached,
            };
        }
    }

    /// Ends once the node is detached.
    pub async fn detachment(&self) {
        while self.attachment().await {
            self.clock.sleep_until(self.presence.until()).await;
        }
    }

    /// Ends once the node is attached.
    pub async fn reattachment(&self) {
        when(&self.presence.changed, || self.is_attached().then_some(())).await;
    }

    /// The outcome of the first attempt to reach the store.
    pub async fn first_contact(&self) -> Result<(), Error> {
        let outcome = || {
            let state = self.presence.state.lock();
            if state.listening { Some(Ok(())) } else { state.failure.clone().map(Err) }
        };
        when(&self.presence.changed, outcome).await
    }

    /// Waits, for twice `liveness` at most, until the node hears pushes and has any presence it needs.
    pub async fn contact(&self) -> Result<(), Error> {
        let in_touch = || {
            let present = !self.follower.wants_presence() || self.is_attached();
            (present && self.presence.is_listening()).then_some(())
        };
        let patience = tokio::time::sleep(2 * self.liveness);
        until(patience, when(&self.presence.changed, in_touch))
            .await
            .ok_or_else(|| self.presence.failure())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000;

    #[test]
    fn a_renewal_that_was_slow_to_return_grants_no_extra_time() {
        let presence = Presence::new(Duration::from_secs(3));
        presence.grant(10 * SECOND);
        assert_eq!(presence.standing(12 * SECOND), Standing::Attached);
        assert_ne!(presence.standing(13 * SECOND), Standing::Attached);
    }

    #[test]
    fn reads_wait_after_a_pause_but_not_for_a_store_that_is_known_to_be_down() {
        let presence = Presence::new(Duration::from_secs(2));
        presence.grant(0);
        assert_eq!(presence.standing(60 * SECOND), Standing::Lapsed(61 * SECOND));
        assert_eq!(presence.standing(61 * SECOND), Standing::Detached);
        presence.grant(70 * SECOND);
        presence.fail(Error::store("refused"));
        assert_eq!(presence.standing(71 * SECOND), Standing::Attached);
        assert_eq!(presence.standing(72 * SECOND), Standing::Detached);
    }
}

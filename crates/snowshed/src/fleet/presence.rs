//! A node's time-limited right to answer from what it holds. It always ends before the store's record
//! of it does, so a writer that has waited out that record need not hear from the node.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use crate::base::{Clock, Error, Time, micros, until, when};

pub(crate) struct Presence {
    until: AtomicU64,
    clock: Clock,
    liveness: Duration,
    /// A node with no cache holds nothing, so it takes no presence and delays no writer.
    wanted: AtomicBool,
    contact: Mutex<Contact>,
    changed: Notify,
    renew_now: Notify,
}

/// How things stand with the store.
#[derive(Default)]
struct Contact {
    /// When a read first found that presence had lapsed.
    lapse_noticed: Option<Time>,
    /// Why the store was last out of reach, unless it has answered since.
    failure: Option<Error>,
    listening: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Standing {
    /// It has presence, and uses both tiers.
    Attached,
    /// Presence has lapsed, and reads wait for a renewal until this time.
    Lapsed(Time),
    /// It has none, and every read goes to the origin.
    Detached,
}

impl Presence {
    pub(super) fn new(clock: Clock, liveness: Duration) -> Self {
        let (until, wanted, contact, changed, renew_now) = Default::default();
        Self { until, clock, liveness, wanted, contact, changed, renew_now }
    }

    /// How long a presence or a lease lasts without renewal.
    pub fn liveness(&self) -> Duration {
        self.liveness
    }

    /// When presence ends. All that was applied before it was granted is visible after this call.
    #[inline]
    pub fn until(&self) -> Time {
        self.until.load(Ordering::Acquire)
    }

    pub fn standing(&self) -> Standing {
        if self.clock.upper_bound() < self.until() {
            return Standing::Attached;
        }
        self.standing_at(self.clock.now())
    }

    fn standing_at(&self, now: Time) -> Standing {
        if now < self.until() {
            return Standing::Attached;
        }
        // A node that was merely paused is a round trip from presence, and worth waiting for.
        let mut contact = self.contact.lock();
        let patience = *contact.lapse_noticed.get_or_insert(now) + micros(self.liveness / 2);
        if contact.failure.is_none() && now < patience {
            Standing::Lapsed(patience)
        } else {
            Standing::Detached
        }
    }

    pub fn is_attached(&self) -> bool {
        self.standing() == Standing::Attached
    }

    /// Why the store is out of reach.
    pub fn failure(&self) -> Error {
        self.contact.lock().failure.clone().unwrap_or_else(|| Error::store("it does not answer"))
    }

    /// Ends at the next renewal, failure or change of connection.
    pub fn next_change(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// Waits out a lapse, and says whether the node is then attached.
    pub async fn wait_out_lapse(&self) -> bool {
        loop {
            let changed = self.next_change();
            match self.standing() {
                Standing::Lapsed(patience) => {
                    until(self.clock.sleep_until(patience), changed).await
                }
                standing => return standing == Standing::Attached,
            };
        }
    }

    /// Ends once the node is detached.
    pub async fn detached(&self) {
        while self.wait_out_lapse().await {
            self.clock.sleep_until(self.until()).await;
        }
    }

    /// Ends once the node is attached.
    pub async fn attached(&self) {
        when(&self.changed, || self.is_attached().then_some(())).await;
    }

    /// The outcome of the first attempt to reach the store.
    pub async fn first_contact(&self) -> Result<(), Error> {
        let outcome = || {
            let contact = self.contact.lock();
            if contact.listening { Some(Ok(())) } else { contact.failure.clone().map(Err) }
        };
        when(&self.changed, outcome).await
    }

    /// Waits, for twice `liveness` at most, until the node hears pushes and has any presence it needs.
    pub async fn in_touch(&self) -> Result<(), Error> {
        let in_touch = || {
            let present = !self.is_wanted() || self.is_attached();
            (present && self.is_listening()).then_some(())
        };
        let patience = tokio::time::sleep(2 * self.liveness);
        until(patience, when(&self.changed, in_touch)).await.ok_or_else(|| self.failure())
    }
}

/// What only the fleet's own parts do.
impl Presence {
    pub fn want(&self) {
        if !self.wanted.swap(true, Ordering::SeqCst) {
            self.ask_for_renewal();
        }
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.wanted.load(Ordering::SeqCst)
    }

    /// Brings the next renewal forward. A renewal also catches up with the log.
    pub(super) fn ask_for_renewal(&self) {
        self.renew_now.notify_one();
    }

    pub(super) fn renewal_asked_for(&self) -> Notified<'_> {
        self.renew_now.notified()
    }

    /// Counts a renewal from when it was `sent`, less a margin for a clock that runs slow.
    pub(super) fn grant(&self, sent: Time) {
        self.update(|contact| {
            self.until.store(sent + micros(self.liveness - self.liveness / 100), Ordering::Release);
            contact.lapse_noticed = None;
            contact.failure = None;
        });
    }

    /// Ends presence until the next renewal.
    pub(super) fn suspend(&self) {
        self.update(|_| self.until.store(0, Ordering::SeqCst));
    }

    pub(super) fn give_up(&self) {
        self.update(|contact| {
            self.until.store(0, Ordering::SeqCst);
            contact.failure = Some(Error::Closed);
        });
    }

    /// Notes why the store is out of reach, and logs it if that is news.
    pub(super) fn fail(&self, error: Error) {
        if self.update(|contact| contact.failure.replace(error.clone())).is_none() {
            tracing::warn!(%error, "can't reach Redis");
        }
    }

    pub(super) fn set_listening(&self, listening: bool) {
        self.update(|contact| contact.listening = listening);
    }

    /// Whether the store's pushes reach this node.
    pub(super) fn is_listening(&self) -> bool {
        self.contact.lock().listening
    }

    fn update<T>(&self, change: impl FnOnce(&mut Contact) -> T) -> T {
        let outcome = change(&mut self.contact.lock());
        self.changed.notify_waiters();
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000;

    #[test]
    fn a_renewal_that_was_slow_to_return_grants_no_extra_time() {
        let presence = Presence::new(Clock::kernel(), Duration::from_secs(3));
        presence.grant(10 * SECOND);
        assert_eq!(presence.standing_at(12 * SECOND), Standing::Attached);
        assert_ne!(presence.standing_at(13 * SECOND), Standing::Attached);
    }

    #[test]
    fn reads_wait_after_a_pause_but_not_for_a_store_that_is_known_to_be_down() {
        let presence = Presence::new(Clock::kernel(), Duration::from_secs(2));
        presence.grant(0);
        assert_eq!(presence.standing_at(60 * SECOND), Standing::Lapsed(61 * SECOND));
        assert_eq!(presence.standing_at(61 * SECOND), Standing::Detached);
        presence.grant(70 * SECOND);
        presence.fail(Error::store("refused"));
        assert_eq!(presence.standing_at(71 * SECOND), Standing::Attached);
        assert_eq!(presence.standing_at(72 * SECOND), Standing::Detached);
    }
}

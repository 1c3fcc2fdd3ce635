//! Whether a read may use what the node holds: only while the node has presence, the cache's period
//! is open and, if the cache is followed, it lags by no more than it may.

use std::sync::Arc;

use tokio::time::sleep;

use super::contents::Contents;
use super::periods::Periods;
use crate::base::{Error, Host, Time, until, when};
use crate::fleet::{Fleet, Presence};
use crate::local::StampId;

#[derive(Clone)]
pub(crate) struct Gate {
    presence: Arc<Presence>,
    contents: Arc<Contents>,
    periods: Arc<Periods>,
    host: Arc<Host>,
}

impl Gate {
    pub fn new(fleet: &Fleet, contents: Arc<Contents>, periods: Arc<Periods>) -> Self {
        Self { presence: fleet.presence.clone(), contents, periods, host: fleet.host.clone() }
    }

    /// The stamp to read under, if the gate is open at `now`.
    #[inline(always)]
    pub fn open_stamp(&self, now: Time) -> Option<StampId> {
        (now < self.presence.until() && now < self.contents.open_until())
            .then(|| self.contents.stamp_id())
    }

    /// Waits out a lapse of presence, a cutover, the first moments in which the origin's identity is
    /// unknown, and the start of a sweep. Says whether the cache may then use its tiers.
    pub async fn pass(&self) -> Result<bool, Error> {
        if self.is_open() {
            return Ok(true);
        }
        if self.host.closing.is_set() {
            return Err(Error::Closed);
        }
        let attached = self.presence.wait_out_lapse().await;
        let opened = until(self.host.closing.wait(), self.periods.wait_until_open());
        opened.await.ok_or(Error::Closed)??;
        if attached {
            let gone = until(self.host.closing.wait(), self.presence.detached());
            until(gone, self.contents.identified.wait()).await;
            self.wait_out_lag().await;
            self.contents.sweep.wait_for_start().await;
        }
        Ok(self.may_use_tiers())
    }

    /// Whether there is nothing to wait for.
    pub fn is_open(&self) -> bool {
        self.open_stamp(self.host.clock.upper_bound()).is_some()
            && self.contents.identified.is_set()
            && !self.contents.sweep.is_due()
            && !self.host.closing.is_set()
    }

    pub fn may_use_tiers(&self) -> bool {
        self.presence.is_attached() && !self.lags()
    }

    fn lags(&self) -> bool {
        let (clock, end) = (&self.host.clock, self.contents.lag_ends());
        clock.upper_bound() >= end && clock.now() >= end
    }

    /// A heartbeat or a window is a round trip away, unless the origin has never answered.
    async fn wait_out_lag(&self) {
        let origin = &self.contents.origin;
        let is_unknown = async {
            origin.failed.wait().await;
            if origin.confirmed.initialized() {
                std::future::pending::<()>().await;
            }
        };
        let given_up = until(sleep(self.presence.liveness() / 2), is_unknown);
        until(given_up, when(&self.contents.lag_extended, || (!self.lags()).then_some(()))).await;
    }
}

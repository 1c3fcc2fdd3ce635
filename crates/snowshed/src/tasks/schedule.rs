//! Moves a cache from period to period on the store's clock, and loads the next period's hot keys ahead
//! of time where the loader allows it, which is called staging.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::sleep;

use super::CacheParts;
use super::background::Background;
use crate::base::{Window, micros, until};
use crate::engine::{Purpose, Schedule};
use crate::origin::Lane;

/// How often the end of the period is worked out again from the latest measure of the store's clock.
const RECHECK: u64 = 250_000;
/// The earliest that staging begins before a cutover.
const MAX_LEAD: Duration = Duration::from_secs(30);

/// Opens each period once it has certainly begun, `hold` has passed, and the origin is ready.
pub(super) fn keep_periods(parts: &CacheParts) -> impl Future + use<> {
    let (clock, store_clock) = (parts.fleet.host.clock, parts.fleet.store_clock.clone());
    let (presence, lane) = (parts.fleet.presence.clone(), parts.lane.clone());
    let (contents, periods) = (parts.contents.clone(), parts.periods.clone());
    async move {
        let Some(schedule) = periods.schedule() else { return };
        presence.wait_out_lapse().await;
        let (mut start, mut end, mut ready) = (Timestamp::MAX, Timestamp::MAX, false);
        loop {
            let epoch = contents.flights().stamps.epoch;
            let (offset, now) = (store_clock.offset(), clock.now());
            let time = offset.earliest(now);
            if !(start..end).contains(&time) {
                start = schedule.cutover.last_by(time).unwrap_or_default();
                end = schedule.cutover.next_after(time).unwrap_or(Timestamp::MAX);
                ready = false;
                if contents.flights().stamps.period < start {
                    contents.close_period();
                }
            }
            let opens = offset.window(start).last + micros(schedule.hold);
            let Window { first: may_have_ended, last: has_ended } = offset.window(end);
            let next_look = if now < opens {
                opens
            } else if now >= may_have_ended {
                has_ended
            } else if ready {
                periods.open(start, end, may_have_ended, epoch);
                may_have_ended
            } else {
                ready = ask_if_ready(contents.name(), schedule, &lane, start).await;
                continue;
            };
            let pause = clock.sleep_until(next_look.min(now + RECHECK));
            until(contents.period_in_doubt.notified(), pause).await;
        }
    }
}

/// Asks once, and if the answer is no, waits until it is time to ask again.
async fn ask_if_ready(cache: &str, schedule: &Schedule, lane: &Lane, start: Timestamp) -> bool {
    let Some(ask) = &schedule.cutover.ready else { return true };
    match lane.call(start, |call| ask(call)).await {
        Ok(true) => return true,
        Ok(false) => {}
        Err(error) => tracing::warn!(cache, %error, "could not ask whether the origin is ready"),
    }
    sleep(Schedule::ASK_EVERY).await;
    false
}

/// Shortly before each cutover, loads the hot keys for the next period. It goes round until the
/// instant, for keys that turn hot or are invalidated meanwhile.
pub(super) fn keep_staging(parts: &CacheParts, background: Arc<Background>) -> impl Future + use<> {
    let (clock, lifetimes) = (parts.fleet.host.clock, parts.expiry.lifetimes);
    let (contents, periods) = (parts.contents.clone(), parts.periods.clone());
    async move {
        let can_stage = |it: &Schedule| it.takes_as_of && it.cutover.ready.is_none();
        while periods.schedule().is_some_and(can_stage) {
            let _ = periods.wait_until_open().await;
            let (stamp_id, start, next) = {
                let stamps = &contents.flights().stamps;
                (stamps.id, stamps.period, stamps.next_period.unwrap_or(Timestamp::MAX))
            };
            // Staged values must have most of their life left at the instant.
            let third_of_life = lifetimes.ttl.mul_f64((1.0 - lifetimes.jitter) / 3.0);
            let half_of_period = start.duration_until(next).unsigned_abs() / 2;
            let lead = micros(third_of_life.min(half_of_period).min(MAX_LEAD));
            let (now, closes) = (clock.now(), contents.period_ends());
            if now + lead < closes {
                clock.sleep_until((closes - lead).min(now + 4 * RECHECK)).await;
                continue;
            }
            let hot = background.hot_keys(stamp_id).await;
            let search_time = clock.now() - now;
            // Keys that fail are left to the next round, and then to the sweep.
            let _ = background.load(hot.into_iter(), Some(next), Purpose::Warm).await;
            sleep(Duration::from_micros((lead / 16).max(10 * search_time).max(10_000))).await;
        }
    }
}

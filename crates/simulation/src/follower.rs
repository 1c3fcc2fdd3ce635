//! A follower of the origin's writes, which is slow, gets stuck and fails.

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::future::{Either, select};
use snowshed::{BoxError, Follower, Lead, Start};
use testkit::history::Action;
use tokio::time::sleep;

use crate::fleet::{Fleet, Member, NAME};
use crate::origin::Origin;
use crate::plan::Plan;
use crate::spelling::spell;

pub struct LogReader {
    pub origin: Arc<Origin>,
    pub plan: Plan,
}

impl Follower for LogReader {
    async fn lead(&self, lead: &Lead) -> Result<Infallible, BoxError> {
        let (origin, dice) = (&self.origin, &self.origin.network.dice);
        let handover = lead.handover().filter(|_| dice.chance(0.8));
        let resumed =
            handover.map(|bytes| usize::from_le_bytes(bytes.try_into().expect("a position")));
        let mut position = resumed.unwrap_or(origin.writes_after(0).len());
        lead.begin(if resumed.is_some() { Start::Resumed } else { Start::Fresh }).await?;
        loop {
            let (asked, written) =
                (Box::pin(lead.next_sync()), Box::pin(origin.write_after(position)));
            let point = match select(asked, written).await {
                Either::Left((point, _)) => Some(point),
                Either::Right(_) => None,
            };
            let keys = origin.writes_after(position);
            sleep(dice.up_to(self.plan.latency)).await;
            if !origin.is_healed() && dice.chance(self.plan.bad_loads / 3.0) {
                sleep(dice.up_to(self.plan.liveness * 3)).await;
                if dice.chance(0.5) {
                    return Err("the log is broken".into());
                }
            }
            position += keys.len();
            lead.invalidate(NAME, spell(&keys).into_iter().map(Into::into).collect()).await?;
            lead.offer_handover(position.to_le_bytes().into());
            if let Some(point) = point {
                lead.synced(point).await?;
            }
        }
    }
}

/// Waits until a write must show, by a `sync` or for `max_lag`. The history takes either for an invalidation.
pub async fn wait_for_write(fleet: &Fleet, member: &Member, keys: &[u64]) -> bool {
    let span = fleet.history.begin(Action::Invalidate { node: member.number, keys: keys.into() });
    if !member.takes_presence() || fleet.dice.chance(0.3) {
        sleep(fleet.plan.max_lag.expect("the plan follows")).await;
    } else if member.shed.sync().await.is_err() {
        return false;
    }
    span.succeed();
    true
}

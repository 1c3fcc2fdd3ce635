//! Learns an origin's identity by asking it. If the answer is slow to come, the node takes the one that
//! the fleet has recorded for the origin's address, so it gets shared hits even if it starts while its
//! database is down. It makes no such guess where several databases have answered at one address.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use tokio::time::sleep;

use super::CacheParts;
use crate::base::{Error, until};
use crate::fleet::Fleet;
use crate::origin::{Lane, OriginIdentity};
use crate::store::{blob, origin_key};

/// How long reads wait for the origin's answer.
const PATIENCE: Duration = Duration::from_secs(1);
const ASK_EVERY: Duration = Duration::from_secs(1);
/// The store may lose a record at any time, so it is written over and over.
const RECORD_EVERY: Duration = Duration::from_secs(30);
const RECORD_LIFE: Duration = Duration::from_secs(86_400);

/// The key of the identity that was last confirmed at an address.
const LAST: &str = "identity";
/// The key of a different one that was confirmed there before it.
const RIVAL: &str = "rival";

/// Keeps a cache's stamp up to date with what is known of its origin.
pub(super) fn keep_identified(parts: &CacheParts) -> impl Future + use<> {
    let (contents, identity) = (parts.contents.clone(), parts.contents.origin.clone());
    let keeper = IdentityKeeper {
        fleet: parts.fleet.clone(),
        lane: parts.lane.clone(),
        identity: identity.clone(),
    };
    let follow = async move {
        let known = || until(identity.guess.wait(), identity.confirmed.wait());
        if until(sleep(2 * PATIENCE), known()).await.is_none() {
            // Reads go ahead under a stamp that nothing is stored under.
            contents.identified.set();
            known().await;
        }
        contents.update_identity();
        identity.confirmed.wait().await;
        contents.update_identity();
    };
    join(follow, keeper.run())
}

struct IdentityKeeper {
    fleet: Fleet,
    lane: Arc<Lane>,
    identity: Arc<OriginIdentity>,
}

impl IdentityKeeper {
    async fn run(self) {
        let _only_one = self.identity.keeper.lock().await;
        let learn = join(self.keep_asking(), self.guess());
        until(self.identity.confirmed.wait(), learn).await;
        self.identity.asked.set();
        let confirmed = *self.identity.confirmed.wait().await;
        loop {
            self.fleet.presence.attached().await;
            if let Err(error) = self.record(confirmed).await {
                let origin = &*self.lane.budget.name;
                tracing::debug!(origin, %error, "the origin's identity was not recorded");
            }
            sleep(RECORD_EVERY).await;
        }
    }

    async fn keep_asking(&self) {
        let Self { fleet, lane, identity } = self;
        while !identity.confirmed.initialized() {
            // Every call starts with the question, so this one needs nothing else.
            let nothing = async |_| Ok(());
            let outcome = lane.call(fleet.store_clock.now(), nothing).await;
            let Err(error) = outcome else { return };
            if !identity.asked.is_set() {
                let origin = &*lane.budget.name;
                tracing::warn!(origin, %error, "can't reach the origin to learn which database it is; still trying");
                identity.asked.set();
            }
            sleep(ASK_EVERY).await;
        }
    }

    async fn guess(&self) {
        self.fleet.presence.attached().await;
        self.identity.sent.wait().await;
        until(sleep(PATIENCE), self.identity.failed.wait()).await;
        let recorded = match join(self.read(LAST), self.read(RIVAL)).await {
            (Ok(last), Ok(None)) => last,
            _ => None,
        };
        // No other node has a random identity, so nothing is shared under it.
        let _ = self.identity.guess.set(recorded.unwrap_or_else(|| self.fleet.host.random.next()));
    }

    async fn record(&self, confirmed: u64) -> Result<(), Error> {
        if let Some(rival) = self.read(LAST).await?.filter(|last| *last != confirmed) {
            self.write(RIVAL, rival).await?;
        }
        self.write(LAST, confirmed).await
    }

    async fn read(&self, part: &str) -> Result<Option<u64>, Error> {
        blob::read_value(&*self.fleet.store, &origin_key(self.identity.address, part)).await
    }

    async fn write(&self, part: &str, identity: u64) -> Result<(), Error> {
        let key = origin_key(self.identity.address, part);
        blob::write_value(&*self.fleet.store, &key, &identity, RECORD_LIFE).await
    }
}

//! A commit reaches the log before other sessions can see it, and long before when it waits for a
//! standby. If its keys were invalidated then, a reader could load the old row again and keep it.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::slot::WRITERS_TIMEOUT;
use super::{ANSWER_TIMEOUT, Peer, SESSION_SETTINGS, Session, unexpected};
use crate::Error;

/// The gap is nearly always microseconds, which is less than a timer can wait.
const TRIES_WITHOUT_PAUSE: u64 = 4;
const LONGEST_PAUSE_MILLIS: u64 = 50;

pub(super) struct Visibility(Session);

impl Visibility {
    pub(super) async fn connect(peer: &Peer) -> Result<Self, Error> {
        let mut session = peer.connect(&[]).await?;
        session.table(SESSION_SETTINGS, ANSWER_TIMEOUT).await?;
        Ok(Self(session))
    }

    /// Waits until every new query sees these committed transactions.
    pub(super) async fn wait_for(&mut self, mut transactions: Vec<u32>) -> Result<(), Error> {
        let mut tries = 0_u64;
        while !transactions.is_empty() {
            if let Some(late) = tries.checked_sub(TRIES_WITHOUT_PAUSE) {
                sleep(Duration::from_millis(late.min(LONGEST_PAUSE_MILLIS))).await;
            }
            let snapshot = self.snapshot().await?;
            transactions.retain(|id| !snapshot.has_ended(*id));
            tries += 1;
        }
        Ok(())
    }

    /// A new slot leaves out what committed just before it, which may not be visible yet. Nothing
    /// tells those transactions from others that are still open, so this waits for them all.
    pub(super) async fn wait_for_open_writers(&mut self) -> Result<(), Error> {
        // Once a later transaction has ended, a snapshot lists all the open ones.
        self.0.row::<1>("SELECT pg_current_xact_id()").await?;
        let open = self.snapshot().await?.open;
        timeout(WRITERS_TIMEOUT, self.wait_for(open)).await.map_err(|_| {
            Error::new(format!(
                "following can't start while a transaction has been writing for over {WRITERS_TIMEOUT:?}"
            ))
        })?
    }

    async fn snapshot(&mut self) -> Result<Snapshot, Error> {
        let [text] = self.0.row("SELECT pg_current_snapshot()").await?;
        Snapshot::parse(&text).ok_or_else(unexpected)
    }
}

/// The log has only the low 32 bits of each id, so these are cut to the same.
struct Snapshot {
    /// No transaction from this one on has ended.
    end: u32,
    open: Vec<u32>,
}

impl Snapshot {
    fn parse(text: &str) -> Option<Self> {
        let id = |digits: &str| digits.parse::<u64>().ok().map(|id| id as u32);
        let (end, open) = text.split_once(':')?.1.split_once(':')?;
        Some(Self {
            end: id(end)?,
            open: open.split_terminator(',').map(id).collect::<Option<_>>()?,
        })
    }

    fn has_ended(&self, id: u32) -> bool {
        id.wrapping_sub(self.end).cast_signed() < 0 && !self.open.contains(&id)
    }
}

#[cfg(test)]
mod tests {
    use super::Snapshot;

    #[test]
    fn ids_are_compared_across_their_wraparound() {
        let snapshot = Snapshot::parse("4294967290:4294967301:4294967290,4294967299").unwrap();
        let ended =
            [4294967289, 4294967290, 4294967295, 3, 4, 5, 6].map(|id| snapshot.has_ended(id));
        assert_eq!(ended, [true, false, true, false, true, false, false]);
        assert!(!Snapshot::parse("725:725:").unwrap().has_ended(725));
    }
}

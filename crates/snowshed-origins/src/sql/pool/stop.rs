//! Work whose caller has gone is cancelled at the server, and keeps its permit until it has stopped.
//! A connection that was sent a cancel is never used again, so no cancel can hit a later query.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use snowshed::Call;
use tokio::time::timeout;

use super::{ERRAND_TIMEOUT, Pool};
use crate::Error;
use crate::sql::Cancel;

/// How long past its timeout a query gets to stop, before its connection is closed regardless.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// The same from the cancel, on a replica. The primary's loads need the permit, and a replica that
/// doesn't answer gets no more work for a while.
const REPLICA_STOP_TIMEOUT: Duration = Duration::from_millis(300);

impl Pool {
    /// Cancels until the work ends: a cancel that overtakes its query does nothing. If no cancel
    /// gets through, the database ends the query itself at the time limit that it was given.
    pub(super) async fn stop(self: &Arc<Self>, running: impl Future, cancel: &Cancel, call: &Call) {
        let (mut running, mut failure) = (pin!(running), None);
        let stopping = async {
            let mut pause = Duration::from_millis(100);
            loop {
                let sending = timeout(ERRAND_TIMEOUT, self.cancel(cancel, call));
                let (sent, ended) = tokio::join!(sending, timeout(pause, &mut running));
                failure = sent.ok().and_then(Result::err);
                if ended.is_ok() {
                    break;
                }
                pause *= 2;
            }
        };
        let patience = match self.number {
            0 => STOP_TIMEOUT.saturating_add(call.time_left().unwrap_or_default()),
            _ => REPLICA_STOP_TIMEOUT,
        };
        if timeout(patience, stopping).await.is_err() {
            let cause = failure.map(tracing::field::display);
            tracing::warn!(origin = self.name, cause, "a cancelled query may still be running");
            // Whatever silenced this connection has probably silenced the others.
            self.close_idle(usize::MAX);
        }
    }

    /// Stops a query whose other rows are not wanted.
    pub(super) async fn decline_the_rest(self: &Arc<Self>, cancel: &Cancel, call: &Call) {
        let _ = timeout(ERRAND_TIMEOUT, self.cancel(cancel, call)).await;
    }

    async fn cancel(self: &Arc<Self>, cancel: &Cancel, call: &Call) -> Result<(), Error> {
        let (statement, check, expected) = match cancel {
            // In a task of its own, since PgBouncer 1.18 crashes if it is hung up on too soon.
            Cancel::Request(send) => {
                let sent = tokio::spawn(timeout(STOP_TIMEOUT, send())).await.map_err(Error::new)?;
                return sent.map_err(Error::new)?;
            }
            Cancel::Statement { statement, check, expected } => {
                (statement.clone(), check.clone(), expected.clone())
            }
        };
        self.run_errand(call, |other| {
            Box::pin(async move {
                if other.execute(check).await? == *expected {
                    other.execute(statement).await?;
                }
                Ok(())
            })
        })
        .await
    }
}

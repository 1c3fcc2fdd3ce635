//! Which server a URL leads to. After a failover the old primary may stay up and keep its connections, and only a
//! new connection shows that the URL has moved on.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::sleep;

use crate::error::bail;
use crate::{Error, Kind, Origin};

/// A connection costs the database a few milliseconds, and perhaps a line in its log.
const ASK_EVERY: Duration = Duration::from_secs(2);

/// The server, database and search path that a new connection gets. A file has none.
pub(super) async fn of(origin: &Origin) -> Result<Vec<String>, Error> {
    let question = match origin.kind() {
        Kind::Postgres => {
            "SELECT concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()), current_database(), current_schemas(false))"
        }
        Kind::Mysql => "SELECT concat_ws(' ', @@hostname, @@port, @@server_id, database())",
        _ => return Ok(Vec::new()),
    };
    origin.database()?.execute(question).await
}

/// Where a URL led when a leader started.
pub(super) struct Watch<'a> {
    origin: &'a Origin,
    first: Vec<String>,
    /// How often the node had been told to reconnect, when the last check for that began.
    reconnects: AtomicU64,
}

impl<'a> Watch<'a> {
    pub(super) async fn start(origin: &'a Origin) -> Result<Self, Error> {
        let reconnects = origin.database()?.reconnects().into();
        Ok(Self { origin, first: of(origin).await?, reconnects })
    }

    pub(super) async fn until_moved(&self) -> Result<Infallible, Error> {
        loop {
            sleep(ASK_EVERY).await;
            self.check().await?;
        }
    }

    /// Checks at once if another leader has started. That one may be on a new primary, and would take
    /// a heartbeat from the old one to mean that it has missed nothing.
    pub(super) async fn check_if_in_doubt(&self) -> Result<(), Error> {
        let reconnects = self.origin.database()?.reconnects();
        if self.reconnects.load(Relaxed) != reconnects {
            self.check().await?;
            self.reconnects.store(reconnects, Relaxed);
        }
        Ok(())
    }

    /// A connection that fails says nothing: the server may only be full.
    async fn check(&self) -> Result<(), Error> {
        if of(self.origin).await.is_ok_and(|now| now != self.first) {
            bail!("the URL now leads to another server");
        }
        Ok(())
    }
}

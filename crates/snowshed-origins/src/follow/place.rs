//! Which server a URL leads to. After a failover the old primary may stay up and keep its connections, and only a
//! new connection shows that the URL has moved on.

use std::time::Duration;

use tokio::time::sleep;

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

/// A connection that fails says nothing: the server may only be full.
pub(super) async fn until_moved(origin: &Origin, first: Vec<String>) -> Error {
    loop {
        sleep(ASK_EVERY).await;
        if of(origin).await.is_ok_and(|now| now != first) {
            return Error::new("the URL now leads to another server");
        }
    }
}

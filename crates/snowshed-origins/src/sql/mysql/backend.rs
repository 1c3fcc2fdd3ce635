//! The server's side of a connection: its name, its time limit, and how to cancel its query.

use std::sync::Arc;

use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use crate::Error;
use crate::sql::{Cancel, Terms};

/// A query for the names of sessions. The id alone may be someone else's on a server that has
/// restarted, or on another one behind the same address.
macro_rules! names_where {
    ($condition:literal) => {
        concat!(
            "SELECT CONCAT_WS(' ', ID, @@hostname, @@port, HOST) FROM information_schema.PROCESSLIST WHERE ",
            $condition
        )
    };
}

pub(super) const WAITING_SESSIONS: &str = names_where!("COMMAND = 'Sleep'");

/// Each of MariaDB and MySQL skips the other's comments.
const ABOUT_SESSION: &str = "SELECT CONNECTION_ID(), \
    CAST(0 /*M! + @@max_statement_time * 1000 */ /*!50708 + @@max_execution_time */ AS UNSIGNED)";

pub(super) struct Backend {
    id: u32,
    /// What the server lists under that id. Behind a proxy it may be nothing.
    names: Arc<[String]>,
    pub(super) session: Option<Arc<str>>,
    /// In milliseconds: the limit that the session came with, and the one that it has now.
    own_time_limit: u32,
    time_limit: u32,
}

impl Backend {
    pub(super) async fn of(conn: &mut Conn) -> Result<Self, Error> {
        let id = conn.id();
        let names: Vec<String> = conn.query(name_query(id)).await?;
        let (real_id, limit): (u64, u64) =
            conn.query_first(ABOUT_SESSION).await?.unwrap_or_default();
        let session =
            names.first().filter(|_| real_id == u64::from(id)).map(|name| name.as_str().into());
        let time_limit = limit.try_into().unwrap_or(u32::MAX);
        Ok(Self { id, names: names.into(), session, own_time_limit: time_limit, time_limit })
    }

    pub(super) async fn set_time_limit(
        &mut self,
        conn: &mut Conn,
        terms: Terms,
    ) -> Result<(), Error> {
        let millis = terms.time_limit(self.own_time_limit);
        if millis != self.time_limit {
            let mariadb = format!("/*M! max_statement_time = {millis} / 1000 */");
            conn.query_drop(format!("SET {mariadb} /*!50708 max_execution_time = {millis} */"))
                .await?;
            self.time_limit = millis;
        }
        Ok(())
    }

    pub(super) fn canceller(&self) -> Cancel {
        Cancel::Statement {
            statement: format!("KILL QUERY {}", self.id).into(),
            check: name_query(self.id).into(),
            expected: self.names.clone(),
        }
    }
}

fn name_query(id: u32) -> String {
    format!("{}{id}", names_where!("ID = "))
}

//! Whether a MySQL or MariaDB server is a replica, and which transactions it has.

use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use super::{Session, first_column};
use crate::Error;
use crate::error::{Fault, bail};
use crate::sql::replicas::{Position, Standing};

/// A row from any of these marks a replica. The user's rights and the server's make decide which is
/// the first that it answers. Aurora's readers and a group's secondaries are only read-only.
macro_rules! read_only_or {
    ($replicates:literal) => {
        concat!(
            "SELECT 'read-only' FROM DUAL WHERE CONCAT(@@read_only) NOT IN ('0', 'OFF') OR @@innodb_read_only",
            $replicates
        )
    };
}
const SIGNS: [&str; 5] = [
    read_only_or!("; SHOW ALL SLAVES STATUS"),
    read_only_or!("; SHOW REPLICA STATUS"),
    read_only_or!("; SHOW SLAVE STATUS"),
    read_only_or!("; SHOW GLOBAL STATUS WHERE Variable_name = 'Slaves_running' AND Value > 0"),
    read_only_or!(""),
];

/// Whether each commit gets a GTID; the session; what a primary has logged; what a replica has applied.
const STANDING: &str = "SELECT
    @@log_bin /*!50708 AND @@gtid_mode = 'ON' */,
    CONCAT('the database ', COALESCE(DATABASE(), 'none'), ' and the time zone ',
      IF(@@global.time_zone = 'SYSTEM', @@system_time_zone, @@global.time_zone)),
    /*M! @@gtid_binlog_pos, @@gtid_slave_pos */ /*!50708 @@global.gtid_executed, NULL */";

pub(super) const GTID_STEPS: &str = "SET PERSIST enforce_gtid_consistency = ON; \
    SET PERSIST gtid_mode = OFF_PERMISSIVE; SET PERSIST gtid_mode = ON_PERMISSIVE; \
    SET PERSIST gtid_mode = ON;";

/// Remembers how many of the [`SIGNS`] a connection has been refused.
#[derive(Default)]
pub(super) struct ReplicaSigns(usize);

impl ReplicaSigns {
    pub(super) async fn any_shows(&mut self, conn: &mut Conn) -> Result<bool, Error> {
        while let Some(question) = SIGNS.get(self.0) {
            match first_column(conn, question).await {
                Ok(rows) => return Ok(!rows.is_empty()),
                Err(error) if error.fault == Fault::Lost => return Err(error),
                Err(_) => self.0 += 1,
            }
        }
        Ok(false)
    }
}

impl Session {
    pub(super) async fn ask_for_standing(&mut self) -> Result<Standing, Error> {
        let is_replica = self.signs.any_shows(&mut self.conn).await?;
        let answer: Option<(bool, String, String, Option<String>)> =
            self.conn.query_first(STANDING).await?;
        let Some((has_gtids, session, logged, applied)) = answer else {
            bail!("the server did not give its position")
        };
        let position = match applied {
            _ if !is_replica && !has_gtids => bail!(
                "its commits have no GTIDs; start it with `log_bin`, and on MySQL run each of these \
                 on every server before the next: {GTID_STEPS}"
            ),
            Some(applied) => mariadb_position(if is_replica { &applied } else { &logged }),
            None => mysql_position(&logged),
        };
        let position = position.ok_or_else(|| Error::new("the server's GTIDs can't be read"))?;
        Ok(Standing { is_replica, session, position, horizon: None })
    }
}

/// Reads `DOMAIN-SERVER-NUMBER,…`, which has the last transaction of each domain.
fn mariadb_position(text: &str) -> Option<Position> {
    let mut position = Position::default();
    for gtid in text.split_terminator(',') {
        let (line, number) = gtid.trim().rsplit_once('-')?;
        position.add(line, 0..=number.parse().ok()?);
    }
    Some(position)
}

/// Reads `UUID:1-5:7:TAG:1-2,…`. A tag begins a line of its own, named `UUID:TAG`.
fn mysql_position(text: &str) -> Option<Position> {
    let mut position = Position::default();
    for set in text.split_terminator(',') {
        let mut parts = set.trim().split(':');
        let uuid = parts.next()?;
        let mut line = uuid.to_owned();
        for part in parts {
            if part.starts_with(|first: char| first.is_ascii_digit()) {
                let (first, last) = part.split_once('-').unwrap_or((part, part));
                position.add(&line, first.parse().ok()?..=last.parse().ok()?);
            } else {
                line = format!("{uuid}:{part}");
            }
        }
    }
    Some(position)
}

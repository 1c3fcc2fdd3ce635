//! A connection of the follower's own. No question on it waits for long.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{BinlogStream, BinlogStreamRequest, Conn, Row};

use super::super::server::Server;
use super::super::standing::ReplicaSigns;
use super::place::Place;
use crate::error::bail;
use crate::follow::stream::within;
use crate::{CONNECT_TIMEOUT, Error, Kind};

pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const CATALOG_TIMEOUT: Duration = Duration::from_secs(30);

/// `UUID_SHORT` counts from the time at which the server started, so this differs after a restart.
const ABOUT_SERVER: &str = "SELECT VERSION() LIKE '%MariaDB%', \
    CONCAT_WS(' ', @@hostname, @@port, @@server_id, UUID_SHORT() >> 24)";
/// A heartbeat each second, and MariaDB's events as they are in its file.
const DUMP_SETTINGS: &str = "SET @master_heartbeat_period = 1000000000, \
    @source_heartbeat_period = 1000000000, @mariadb_slave_capability = 4";

pub(super) struct LogConnection {
    pub(super) conn: Conn,
    pub(super) is_mariadb: bool,
    /// Names the server, and this run of it.
    pub(super) server_run: String,
    host: usize,
    signs: ReplicaSigns,
}

pub(super) struct EndOfLog {
    pub(super) place: Place,
    /// What the names of the log's files start with.
    pub(super) stem: String,
    /// `binlog_do_db` and `binlog_ignore_db`.
    pub(super) only: String,
    pub(super) except: String,
}

impl LogConnection {
    /// Connects to the first of the URL's hosts that is not a replica.
    pub(super) async fn to_primary(server: &Server) -> Result<Self, Error> {
        let connect = server.hosts.first(|host| async move {
            let mut connection = Self::to_host(server, host).await?;
            connection.require_primary().await.map(|()| connection)
        });
        within(CONNECT_TIMEOUT, connect).await
    }

    async fn to_host(server: &Server, host: usize) -> Result<Self, Error> {
        let mut conn = server.sign_in(host).await?;
        conn.query_drop("SET NAMES utf8mb4, autocommit = 1").await?;
        let (is_mariadb, server_run) = conn.query_first(ABOUT_SERVER).await?.unwrap_or_default();
        Ok(Self { conn, is_mariadb, server_run, host, signs: ReplicaSigns::default() })
    }

    /// Opens a second connection, on which the server sends its log from `start`.
    pub(super) async fn dump(
        &self,
        server: &Server,
        stem: &str,
        start: Place,
    ) -> Result<BinlogStream, Error> {
        let connect = async {
            let mut other = Self::to_host(server, self.host).await?;
            if other.server_run != self.server_run {
                bail!(
                    "the URL leads to more than one server; set `follow` to a URL of the primary itself"
                );
            }
            other.conn.query_drop(DUMP_SETTINGS).await?;
            // The server ends an earlier dump that has the same id, which might be a replica's.
            let id = RandomState::new().hash_one(std::process::id()) as u32 | 1 << 31;
            let file = format!("{stem}.{:06}", start.file);
            let request =
                BinlogStreamRequest::new(id).with_filename(file.as_bytes()).with_pos(start.offset);
            Ok(other.conn.get_binlog_stream(request).await?)
        };
        within(CONNECT_TIMEOUT, connect).await
    }

    pub(super) async fn require_primary(&mut self) -> Result<(), Error> {
        if within(ANSWER_TIMEOUT, self.signs.any_shows(&mut self.conn)).await? {
            bail!(
                "the server is read-only or has replication set up, and `follow` needs the primary"
            );
        }
        Ok(())
    }

    /// Every commit that has returned is before it.
    pub(super) async fn end_of_log(&mut self) -> Result<EndOfLog, Error> {
        let is_renamed = !self.is_mariadb && self.conn.server_version() >= (8, 2, 0);
        let row: Row = self
            .one(if is_renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" })
            .await?;
        let text = |at| row.get_opt::<String, _>(at).and_then(Result::ok).unwrap_or_default();
        let file = text(0);
        Ok(EndOfLog {
            place: Place::new(&file, row.get_opt(1).and_then(Result::ok).unwrap_or(u64::MAX))?,
            stem: file.rsplit_once('.').map_or("", |(stem, _)| stem).into(),
            only: text(2),
            except: text(3),
        })
    }

    /// Our user, as `GRANT` takes it.
    pub(super) async fn account(&mut self) -> Result<String, Error> {
        let account: String = self.one("SELECT CURRENT_USER()").await?;
        let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
        Ok(format!("{}@{}", Kind::Mysql.quote(user), Kind::Mysql.quote(host)))
    }

    pub(super) async fn all<T: FromRow>(&mut self, sql: &str) -> Result<Vec<T>, Error> {
        let rows: Vec<Row> =
            within(ANSWER_TIMEOUT, async { Ok(self.conn.query(sql).await?) }).await?;
        rows.into_iter().map(|row| T::from_row_opt(row).map_err(|_| unexpected(sql))).collect()
    }

    pub(super) async fn one<T: FromRow>(&mut self, sql: &str) -> Result<T, Error> {
        self.all(sql).await?.pop().ok_or_else(|| unexpected(sql))
    }
}

fn unexpected(sql: &str) -> Error {
    Error::new(format!("the server's answer to `{sql:.40}` is not what MySQL or MariaDB gives"))
}

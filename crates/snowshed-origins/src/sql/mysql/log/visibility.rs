//! A transaction is in the log before other sessions can see it. Under semi-synchronous replication
//! that lasts until a replica has answered. An invalidation in that gap would have the old row loaded again.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::connection::LogConnection;
use super::decoder::xa_name;
use super::place::Place;
use crate::Error;

const MAX_PAUSE: Duration = Duration::from_millis(20);
/// Far longer than a commit takes from the log to its engine. Unless it waits for a replica, that needs no I/O.
const GRACE: Duration = Duration::from_millis(50);

/// Transactions that have been read.
#[derive(Default)]
pub(super) struct Commits {
    /// MySQL tells by these.
    pub(super) gtids: Vec<String>,
    /// MariaDB tells by the end of the last one.
    pub(super) last: Option<Place>,
    pub(super) is_near_rotation: bool,
    /// The names of those that were prepared earlier, which MariaDB commits only after it has moved on.
    pub(super) prepared: Vec<String>,
}

/// How far MariaDB has committed.
struct Progress {
    place: Place,
    /// How many groups of commits there have been.
    groups: u64,
    waits_for_a_replica: bool,
}

/// Returns once a query would see `commits`. The connection is free for markers meanwhile.
pub(super) async fn wait_for(commits: &Commits, on: &Mutex<LogConnection>) -> Result<(), Error> {
    let Some(last) = commits.last else { return Ok(()) };
    if !on.lock().await.is_mariadb {
        return wait_for_gtids(&commits.gtids.join(","), on).await;
    }
    let mut pause = Duration::ZERO;
    let reached = loop {
        match progress(on).await?.place {
            reached if reached >= last => break reached,
            _ => wait_longer(&mut pause).await,
        }
    };
    if commits.is_near_rotation || reached.file > last.file {
        settle(on).await?;
    }
    while !commits.prepared.is_empty() && is_any_prepared(&commits.prepared, on).await? {
        wait_longer(&mut pause).await;
    }
    Ok(())
}

/// A place to start from: each commit before it is visible.
pub(super) async fn start(on: &Mutex<LogConnection>) -> Result<Place, Error> {
    if on.lock().await.is_mariadb {
        return settle(on).await;
    }
    let end = on.lock().await.end_of_log().await?.place;
    // As in `UUID:7#12:8#13`, with the thread that commits each.
    let under_way: String = on.lock().await.one("SELECT @@global.gtid_owned").await?;
    let mut pieces = under_way.split('#');
    let first = pieces.next().unwrap_or_default();
    let rest = pieces.map(|piece| piece.trim_start_matches(|digit: char| digit.is_ascii_digit()));
    wait_for_gtids(&[first].into_iter().chain(rest).collect::<String>(), on).await.map(|()| end)
}

async fn wait_for_gtids(set: &str, on: &Mutex<LogConnection>) -> Result<(), Error> {
    let question =
        format!("SELECT WAIT_FOR_EXECUTED_GTID_SET('{}', 1)", set.replace(['\'', '\\'], ""));
    while on.lock().await.one::<u8>(&question).await? != 0 {}
    Ok(())
}

/// Gives the end of MariaDB's log, once all before it is visible. It doesn't trust the place that MariaDB
/// reports, which around a new file jumps ahead of the commits that are on their way.
///
/// Asking for the end takes the log's lock, which a group of commits holds until it is on disk and the group
/// before it is committing. So only one group can still be on its way, and it is through once any has been counted.
/// If no other follows it, nothing tells whether it was counted already, and only [`GRACE`] is left.
async fn settle(on: &Mutex<LogConnection>) -> Result<Place, Error> {
    let end = on.lock().await.end_of_log().await?.place;
    let mut now = progress(on).await?;
    let (groups, mut pause, mut quiet_since) = (now.groups, Duration::ZERO, None);
    while now.groups == groups {
        if now.waits_for_a_replica {
            quiet_since = None;
        } else if quiet_since.get_or_insert_with(Instant::now).elapsed() >= GRACE {
            break;
        }
        wait_longer(&mut pause).await;
        now = progress(on).await?;
    }
    Ok(end)
}

async fn progress(on: &Mutex<LogConnection>) -> Result<Progress, Error> {
    const STATUS: &str = "SHOW STATUS WHERE Variable_name IN \
        ('Binlog_snapshot_file', 'Binlog_snapshot_position', 'Binlog_group_commits', \
        'Rpl_semi_sync_master_wait_sessions')";
    let rows: Vec<(String, String)> = on.lock().await.all(STATUS).await?;
    let value =
        |end: &str| rows.iter().find(|(name, _)| name.ends_with(end)).map_or("0", |row| &row.1);
    Ok(Progress {
        place: Place::new(value("file"), value("position").parse().map_err(Error::new)?)?,
        groups: value("commits").parse().map_err(Error::new)?,
        waits_for_a_replica: value("sessions") != "0",
    })
}

async fn is_any_prepared(names: &[String], on: &Mutex<LogConnection>) -> Result<bool, Error> {
    let rows: Vec<(u64, usize, usize, Vec<u8>)> = on.lock().await.all("XA RECOVER").await?;
    Ok(rows.iter().any(|(format, length, _, data)| {
        let (first, second) = data.split_at(data.len().min(*length));
        names.contains(&xa_name(first, second, *format))
    }))
}

/// The first tries follow each other at once, since the gap is usually shorter than a round trip.
async fn wait_longer(pause: &mut Duration) {
    *pause = (*pause * 2).clamp(Duration::from_micros(250), MAX_PAUSE);
    if *pause >= Duration::from_millis(1) {
        sleep(*pause).await;
    }
}

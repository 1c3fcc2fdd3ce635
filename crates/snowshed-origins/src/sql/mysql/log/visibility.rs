//! A transaction is in the log before other sessions can see it. Under semi-synchronous replication
//! that lasts until a replica has answered. An invalidation in that gap would have the old row loaded again.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::sleep;

use super::connection::LogConnection;
use super::decoder::xa_name;
use super::place::Place;
use crate::Error;

const MAX_PAUSE: Duration = Duration::from_millis(20);
/// Far longer than a commit takes to leave the log for its engine, when it waits for no replica.
const GRACE: Duration = Duration::from_millis(50);
/// At most two groups of commits are on their way at once, and a rotation moves the place twice.
const MOVES_THAT_SETTLE: u32 = 5;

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
        settle(reached, on).await?;
    }
    while !commits.prepared.is_empty() && is_any_prepared(&commits.prepared, on).await? {
        wait_longer(&mut pause).await;
    }
    Ok(())
}

/// A place to start from: each commit before it is visible.
pub(super) async fn start(on: &Mutex<LogConnection>) -> Result<Place, Error> {
    if on.lock().await.is_mariadb {
        let place = progress(on).await?.place;
        return settle(place, on).await.map(|()| place);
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

/// When MariaDB begins a new file, the place that it reports jumps there, ahead of the commits that
/// are on their way. Those are through once the place has moved on by later ones, or none is waiting.
async fn settle(mut place: Place, on: &Mutex<LogConnection>) -> Result<(), Error> {
    let (mut moves, mut was_quiet) = (0, false);
    loop {
        let now = progress(on).await?;
        moves += u32::from(now.place != place);
        if moves == MOVES_THAT_SETTLE || was_quiet && !now.waits_for_a_replica {
            return Ok(());
        }
        (place, was_quiet) = (now.place, !now.waits_for_a_replica);
        sleep(if was_quiet { GRACE } else { MAX_PAUSE }).await;
    }
}

async fn progress(on: &Mutex<LogConnection>) -> Result<Progress, Error> {
    const STATUS: &str = "SHOW STATUS WHERE Variable_name IN \
        ('Binlog_snapshot_file', 'Binlog_snapshot_position', 'Rpl_semi_sync_master_wait_sessions')";
    let rows: Vec<(String, String)> = on.lock().await.all(STATUS).await?;
    let value =
        |end: &str| rows.iter().find(|(name, _)| name.ends_with(end)).map_or("0", |row| &row.1);
    Ok(Progress {
        place: Place::new(value("file"), value("position").parse().map_err(Error::new)?)?,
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

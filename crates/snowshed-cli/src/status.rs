//! `snowshed status`.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use snowshed::{BoxError, CacheStatus, FollowStatus, OriginStatus, Status};

use crate::output::{Output, counted, one_line};
use crate::remote::RemoteArgs;

/// Show a node's place in its fleet, its caches and its origins
///
/// Counts are that node's alone, since it started. Any caller may ask, and sees its own caches.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  snowshed status --config snowshed.toml
  snowshed status --url https://cache-1.internal:8380 --json | jq .attached")]
pub struct StatusArgs {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    remote: RemoteArgs,
}

/// The node's whole answer, and the parts of it that the text shows.
#[derive(Serialize)]
#[serde(transparent)]
struct StatusReport {
    whole: Value,
    #[serde(skip)]
    node: ShownStatus,
}

#[derive(Deserialize)]
struct ShownStatus {
    #[serde(flatten)]
    status: Status,
    version: String,
    uptime_seconds: f64,
    #[serde(default)]
    troubles: Vec<String>,
}

pub async fn run(args: StatusArgs) -> Result<(), BoxError> {
    let body = args.remote.open(None)?.get("/status").await?;
    let not_a_status = |error| format!("the answer is not a snowshed node's status: {error}");
    let whole: Value = serde_json::from_slice(&body).map_err(not_a_status)?;
    args.output.print(&StatusReport {
        node: ShownStatus::deserialize(&whole).map_err(not_a_status)?,
        whole,
    })
}

impl fmt::Display for StatusReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ShownStatus { status, version, uptime_seconds, troubles } = &self.node;
        let uptime = humantime::format_duration(Duration::from_secs(*uptime_seconds as u64));
        writeln!(
            f,
            "{}, up {uptime}",
            one_line(&format!("Node {}, version {version}", status.node))
        )?;
        if status.attached {
            writeln!(f, "In a fleet of {}", counted(status.nodes, "node"))?;
        }
        let [used, limit] = [status.memory_used, status.memory_limit].map(|n| ByteSize(n as u64));
        writeln!(f, "Memory: {used} of {limit}")?;
        for line in troubles.iter().flat_map(|trouble| trouble.lines()) {
            writeln!(f, "! {}", one_line(line))?;
        }
        let headings = [
            "CACHE",
            "READS",
            "FROM CACHE",
            "FROM ORIGIN",
            "TURNED AWAY",
            "FAILED",
            "ENTRIES",
            "PINNED",
            "NEXT CUTOVER",
            "FILTER",
        ];
        table(f, headings, status.caches.iter().map(cache_row))?;
        let headings = ["ORIGIN", "RUNNING", "WAITING", "CALLS", "FAILED", "MEAN TIME", "STATE"];
        table(f, headings, status.origins.iter().map(|origin| origin_row(status, origin)))?;
        if !status.following.is_empty() {
            let headings =
                ["FOLLOWED ORIGIN", "UP TO DATE", "LOG READ BY", "CUTOVERS BY THIS NODE"];
            table(f, headings, status.following.iter().map(follow_row))?;
        }
        Ok(())
    }
}

fn cache_row(cache: &CacheStatus) -> [String; 10] {
    let reads = &cache.reads;
    let filter = cache.filter.as_ref().map(|filter| {
        let state = if filter.active { format!("{} keys", filter.keys) } else { "off".into() };
        format!("{}, {state}", filter.kind)
    });
    [
        cache.name.clone(),
        reads.by_name().iter().map(|(_, count)| count).sum::<u64>().to_string(),
        (reads.local + reads.shared + reads.merged + reads.stale).to_string(),
        reads.origin.to_string(),
        (reads.key_rule + reads.filter).to_string(),
        (reads.failed + reads.throttled).to_string(),
        cache.entries.to_string(),
        cache.pins.to_string(),
        or_dash(cache.next_cutover),
        or_dash(filter),
    ]
}

fn origin_row(status: &Status, origin: &OriginStatus) -> [String; 7] {
    let has_failed =
        |cache: &CacheStatus| cache.origin == origin.name && cache.load_error.is_some();
    let state = match (origin.breaker_open, status.caches.iter().any(has_failed)) {
        (true, _) => "loads paused",
        (false, true) => "recent failures",
        (false, false) => "healthy",
    };
    let mean = (origin.calls > 0).then(|| 1000.0 * origin.seconds / origin.calls as f64);
    [
        origin.name.clone(),
        format!("{} of {}", origin.running, origin.max_concurrency),
        origin.queued.to_string(),
        origin.calls.to_string(),
        origin.failures.to_string(),
        or_dash(mean.map(|milliseconds| format!("{milliseconds:.1} ms"))),
        state.into(),
    ]
}

fn follow_row(follow: &FollowStatus) -> [String; 4] {
    let lag = or_dash(follow.lag_seconds.map(|seconds| format!("as of {seconds:.1} s ago")));
    let cutovers: Vec<_> =
        follow.cutovers.iter().map(|(cause, count)| format!("{cause} {count}")).collect();
    [
        follow.origin.clone(),
        if follow.behind { "no, behind".into() } else { lag },
        if follow.leading { "this node".into() } else { or_dash(follow.leader.as_ref()) },
        cutovers.join(", "),
    ]
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

fn table<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    let rows: Vec<_> = [headings.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count().min(128)).max().unwrap_or(0)
    });
    writeln!(f)?;
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(f, "{}", one_line(&cells.collect::<String>()).trim_end())
    })
}

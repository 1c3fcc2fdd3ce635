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
        let ShownStatus { status, version, uptime_seconds } = &self.node;
        let uptime = humantime::format_duration(Duration::from_secs(*uptime_seconds as u64));
        writeln!(
            f,
            "{}, up {uptime}",
            one_line(&format!("Node {}, version {version}", status.node))
        )?;
        match status.attached {
            true => writeln!(f, "Attached to a fleet of {}", counted(status.nodes, "node"))?,
            false => {
                writeln!(f, "DETACHED from Redis: reads go to the origins, within their budgets")?
            }
        }
        let [used, limit] = [status.memory_used, status.memory_limit].map(|n| ByteSize(n as u64));
        writeln!(f, "Local tier: {used} of {limit}")?;
        if status.pending_invalidations > 0 {
            writeln!(f, "Retrying {}", counted(status.pending_invalidations, "invalidation"))?;
        }
        let headings =
            ["CACHE", "READS", "SPARED", "FAILED", "ENTRIES", "PINS", "NEXT CUTOVER", "FILTER"];
        table(f, headings, status.caches.iter().map(cache_row))?;
        let headings = ["ORIGIN", "RUNNING", "QUEUED", "CALLS", "FAILURES", "MEAN CALL", "BREAKER"];
        table(f, headings, status.origins.iter().map(origin_row))?;
        if !status.following.is_empty() {
            let headings = ["FOLLOWED", "LAG", "LEADER", "CUTOVERS BY THIS NODE"];
            table(f, headings, status.following.iter().map(follow_row))?;
        }
        let mut errors = status.following.iter().filter_map(|follow| follow.error.as_ref());
        errors.try_for_each(|error| {
            error.lines().try_for_each(|line| writeln!(f, "{}", one_line(line)))
        })
    }
}

fn cache_row(cache: &CacheStatus) -> [String; 8] {
    let reads: u64 = cache.reads.by_name().iter().map(|(_, count)| count).sum();
    let failed = cache.reads.failed + cache.reads.throttled;
    // Rounded down, so that 100% means all.
    let spared = (1000 * (reads - failed - cache.reads.origin)).checked_div(reads);
    let filter = cache.filter.as_ref().map(|filter| {
        let state = if filter.active { format!("{} keys", filter.keys) } else { "OFF".into() };
        let error = filter.error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
        format!("{}, {state}{error}", filter.kind)
    });
    [
        cache.name.clone(),
        reads.to_string(),
        or_dash(spared.map(|thousandths| format!("{}%", thousandths as f64 / 10.0))),
        failed.to_string(),
        cache.entries.to_string(),
        cache.pins.to_string(),
        or_dash(cache.next_cutover),
        or_dash(filter),
    ]
}

fn origin_row(origin: &OriginStatus) -> [String; 7] {
    let mean = (origin.calls > 0).then(|| 1000.0 * origin.seconds / origin.calls as f64);
    [
        origin.name.clone(),
        format!("{} of {}", origin.running, origin.max_concurrency),
        origin.queued.to_string(),
        origin.calls.to_string(),
        origin.failures.to_string(),
        or_dash(mean.map(|milliseconds| format!("{milliseconds:.1} ms"))),
        if origin.breaker_open { "OPEN" } else { "shut" }.into(),
    ]
}

fn follow_row(follow: &FollowStatus) -> [String; 4] {
    let lag = or_dash(follow.lag_seconds.map(|seconds| format!("{seconds:.1} s")));
    let cutovers: Vec<_> =
        follow.cutovers.iter().map(|(cause, count)| format!("{cause} {count}")).collect();
    [
        follow.origin.clone(),
        if follow.behind { format!("{lag} BEHIND") } else { lag },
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

//! Prometheus metrics. Labels hold names from the config, never a key or a subject.

use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;

use snowshed::{CacheStatus, FilterStatus, FollowStatus, OriginStatus};

use crate::app::{App, PortCounters};
use crate::histogram::Histogram;
use crate::status::NodeReport;

/// A metric's name, its help, and how to read it. A name that ends in `_total` is a counter.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

macro_rules! metrics {
    ($of:ident; $($name:literal, $help:literal, $value:expr;)+) => {
        &[$(($name, $help, |$of| Some($value as f64))),+]
    };
}

const NODE: &[Metric<NodeReport>] = metrics! { report;
    "snowshed_ready", "1 once the node has started, until it drains", u8::from(report.ready);
    "snowshed_attached", "1 while the node is in touch with Redis, and so uses its caches", u8::from(report.node.attached);
    "snowshed_nodes", "Nodes in the fleet that are in touch with Redis", report.node.nodes;
    "snowshed_pending_invalidations", "Invalidations that wait for a retry",
        report.node.pending_invalidations;
    "snowshed_memory_used_bytes", "Size of what this node caches in memory", report.node.memory_used;
    "snowshed_memory_limit_bytes", "Limit on that size", report.node.memory_limit;
    "snowshed_tasks", "Live async tasks", report.tasks;
    "snowshed_uptime_seconds", "Time since the start", report.uptime_seconds;
    "process_resident_memory_bytes", "Resident memory", report.resident_bytes?;
};

const SERVER: &[Metric<App>] = metrics! { app;
    "snowshed_max_connections", "Limit on open connections", app.max_connections;
    "snowshed_buffer_bytes", "Memory reserved for large commands and replies", app.buffers.used();
    "snowshed_invalidations_refused_total", "Keys to invalidate that no key rule in the fleet took",
        app.invalidations.refused.load(Relaxed);
    "snowshed_tags_purged_total", "Tags purged through this node", app.invalidations.purged.load(Relaxed);
    "snowshed_claims_held", "Keys that this node's clients are loading", app.load_tokens.count();
    "snowshed_claims_abandoned_total", "Loads whose client disconnected or ran out of time",
        app.load_tokens.abandoned.load(Relaxed);
    "snowshed_fills_refused_total", "Fills that came after an invalidation, or with an unknown token",
        app.load_tokens.refused.load(Relaxed);
    "snowshed_tokens_denied_total", "Tokens that were refused", app.denied.load(Relaxed);
    "snowshed_jwks_failing", "1 if the last fetch of any jwks_url failed", u8::from(app.callers.has_failing_keys());
    "snowshed_reloads_total", "Reloads that took effect", app.reloads.succeeded.load(Relaxed);
    "snowshed_reloads_failed_total", "Reloads that were refused", app.reloads.failed.load(Relaxed);
    "snowshed_reload_failing", "1 if the last reload was refused, so an older config is in force",
        u8::from(app.reloads.last_has_failed.load(Relaxed));
};

const PORT: &[Metric<PortCounters>] = metrics! { port;
    "snowshed_connections", "Open connections", port.open.load(Relaxed);
    "snowshed_connections_accepted_total", "Connections accepted", port.accepted.load(Relaxed);
    "snowshed_connections_refused_total", "Connections over the limit", port.refused.load(Relaxed);
    "snowshed_connections_dropped_total", "Connections that ended in an error",
        port.dropped.load(Relaxed);
};

const ORIGIN: &[Metric<OriginStatus>] = metrics! { origin;
    "snowshed_origin_running", "Calls that this node is running", origin.running;
    "snowshed_origin_queued", "Calls that wait for their turn", origin.queued;
    "snowshed_origin_max_concurrency", "The fleet's limit on running calls", origin.max_concurrency;
    "snowshed_origin_breaker_open", "1 while loads are paused after failures", u8::from(origin.breaker_open);
    "snowshed_origin_calls_total", "Calls to the origin", origin.calls;
    "snowshed_origin_failures_total", "Calls that failed or timed out", origin.failures;
    "snowshed_origin_seconds_total", "Time spent in calls", origin.seconds;
};

const FOLLOW: &[Metric<FollowStatus>] = metrics! { follow;
    "snowshed_follow_lag_seconds", "Every commit older than this has been invalidated", follow.lag_seconds?;
    "snowshed_follow_behind", "1 while changes do not arrive in time, so values live only for max_lag",
        u8::from(follow.behind);
    "snowshed_follow_leading", "1 while this node reads the origin's log", u8::from(follow.leading);
    "snowshed_follow_failing", "1 while following is behind, and this node's last try to read the log failed",
        u8::from(follow.error.is_some());
};

const CACHE: &[Metric<CacheStatus>] = metrics! { cache;
    "snowshed_reads_spared_total", "Reads that were answered without a load of their own",
        spared(cache);
    "snowshed_loads_total", "Origin calls for this cache", cache.origin_calls;
    "snowshed_keys_loaded_total", "Keys that those calls asked for", cache.keys_loaded;
    "snowshed_invalidations_total", "Keys invalidated", cache.invalidations;
    "snowshed_entries", "Values and absences in this node's memory", cache.entries;
    "snowshed_pins", "Pinned keys", cache.pins;
    "snowshed_next_cutover_timestamp_seconds", "The next scheduled cutover",
        cache.next_cutover?.as_second();
    "snowshed_changes_failing", "1 while this node's polls for changes fail",
        u8::from(cache.changes.as_ref()?.error.is_some());
};

const FILTER: &[Metric<FilterStatus>] = metrics! { filter;
    "snowshed_filter_active", "1 while the filter turns keys away", u8::from(filter.active);
    "snowshed_filter_failing", "1 if the last scan failed", u8::from(filter.error.is_some());
    "snowshed_filter_keys", "Keys at the last scan", filter.keys;
    "snowshed_filter_announced_keys", "Keys added by invalidations since that scan", filter.announced;
    "snowshed_filter_spot_checks_total", "Keys that it lacks which were loaded anyway, to find hidden rows",
        filter.spot_checks;
    "snowshed_filter_bytes", "Size of the filter", filter.bytes;
    "snowshed_filter_scan_timestamp_seconds", "The last scan", filter.scanned_at?.as_second();
};

fn spared(cache: &CacheStatus) -> u64 {
    let reads = &cache.reads;
    reads.local + reads.key_rule + reads.filter + reads.shared + reads.merged + reads.stale
}

/// The text exposition format, version 0.0.4.
pub fn render(app: &App, report: &NodeReport) -> String {
    let mut text = Exposition::default();
    let caches = report.node.caches.iter().map(|cache| (label("cache", &cache.name), cache));
    let caches: Vec<_> = caches.collect();

    text.family("snowshed_reads_total", "counter", "Reads, by where they were answered");
    for (cache, status) in &caches {
        for (source, count) in status.reads.by_name() {
            text.sample(
                "snowshed_reads_total",
                &format!("{cache},{}", label("source", source)),
                count,
            );
        }
    }
    let waits = "snowshed_miss_wait_seconds";
    text.family(
        waits,
        "histogram",
        "How long reads waited if their key was not in this node's memory",
    );
    for (cache, status) in &caches {
        if let Some(route) = app.routes.named(status.name.as_bytes()) {
            text.histogram(waits, cache, &route.loads.waits);
        }
    }
    let waits = "snowshed_invalidation_seconds";
    text.family(waits, "histogram", "How long this node's invalidations waited for the fleet");
    text.histogram(waits, "", &app.invalidations.waits);
    text.table(CACHE, &caches);
    let filters =
        caches.iter().filter_map(|(name, cache)| Some((name.clone(), cache.filter.as_ref()?)));
    text.table(FILTER, &filters.collect::<Vec<_>>());
    let origins = report.node.origins.iter().map(|origin| (label("origin", &origin.name), origin));
    text.table(ORIGIN, &origins.collect::<Vec<_>>());
    let following = report.node.following.iter().map(|it| (label("origin", &it.origin), it));
    let following: Vec<_> = following.collect();
    text.table(FOLLOW, &following);
    let cutovers = "snowshed_follow_cutovers_total";
    text.family(
        cutovers,
        "counter",
        "Times that following invalidated a whole cache from this node, by cause",
    );
    for (origin, follow) in &following {
        for (cause, count) in &follow.cutovers {
            text.sample(cutovers, &format!("{origin},{}", label("cause", cause)), count);
        }
    }
    text.table(NODE, &[(String::new(), report)]);
    text.table(SERVER, &[(String::new(), app)]);
    text.table(
        PORT,
        &[(label("protocol", "resp"), &app.resp), (label("protocol", "http"), &app.http)],
    );
    let ends = "snowshed_certificate_end_timestamp_seconds";
    text.family(ends, "gauge", "When a certificate that the node presents expires");
    for (setting, end) in &app.certificates {
        text.sample(ends, &label("certificate", setting), end.as_second());
    }
    text.family("snowshed_build_info", "gauge", "The version, as a label");
    text.sample("snowshed_build_info", &label("version", report.version), 1);
    text.0
}

/// Names from the config hold no control character, so these two escapes are all it takes.
fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\""))
}

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        let _ = writeln!(self.0, "# HELP {name} {help}.\n# TYPE {name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let _ = match labels {
            "" => writeln!(self.0, "{name} {value}"),
            _ => writeln!(self.0, "{name}{{{labels}}} {value}"),
        };
    }

    fn table<T>(&mut self, metrics: &[Metric<T>], rows: &[(String, &T)]) {
        for (name, help, read) in metrics {
            self.family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
            for (labels, row) in rows {
                read(row).into_iter().for_each(|value| self.sample(name, labels, value));
            }
        }
    }

    fn histogram(&mut self, name: &str, labels: &str, histogram: &Histogram) {
        let mut total = 0;
        for (bound, count) in histogram.buckets() {
            let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".into() };
            self.sample(
                &format!("{name}_bucket"),
                format!("{labels},le=\"{bound}\"").trim_start_matches(','),
                count,
            );
            total = count;
        }
        self.sample(&format!("{name}_sum"), labels, histogram.total_seconds());
        self.sample(&format!("{name}_count"), labels, total);
    }
}

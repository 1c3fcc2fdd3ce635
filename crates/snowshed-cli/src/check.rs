//! `snowshed check`. It starts no cache, so it takes no presence and can't delay a running fleet.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;
use snowshed::{BoxError, Timestamp};
use snowshed_origins::{Kind, TableRule};
use snowshed_server::{CacheConfig, Config, FollowConfig, Place, StoreConfig};

use crate::deadline::Deadline;
use crate::output::{Output, counted, one_line, progress};

const CUTOVERS_SHOWN: usize = 3;

/// Check a config, connect to Redis and the origins, try each query and show the next cutovers
///
/// It exits with 0 or 1. It writes nothing and joins no fleet, so it is safe beside running nodes.
#[derive(clap::Args)]
#[command(after_help = "Example:
  snowshed check --config snowshed.toml && systemctl reload snowshed")]
pub struct CheckArgs {
    /// The config file
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    deadline: Deadline,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct CheckReport {
    ok: bool,
    checks: Vec<Check>,
}

#[derive(Default, Serialize)]
struct Check {
    /// The part of the config, as the file names it.
    subject: String,
    ok: bool,
    detail: String,
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    rules: Vec<TableRule>,
    /// What must be run before this check can pass.
    #[serde(skip_serializing_if = "String::is_empty")]
    sql: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    next_cutovers: Vec<String>,
}

impl Check {
    fn new(subject: String, place: &Place, outcome: Result<String, BoxError>) -> Self {
        let ok = outcome.is_ok();
        let detail = outcome.unwrap_or_else(|error| place.error(error).to_string());
        Self { subject, ok, detail, ..Self::default() }
    }
}

pub async fn run(args: CheckArgs) -> Result<(), BoxError> {
    let mut checks = vec![Check { subject: "config".into(), ..Check::default() }];
    match Config::read(&args.config).and_then(|config| config.try_building().map(|()| config)) {
        Ok(config) => {
            let callers = counted(config.callers().count(), "caller");
            checks[0].detail = format!("{}, {callers}", counted(config.caches.len(), "cache"));
            checks[0].ok = true;
            let (store, origins) =
                tokio::join!(store(&config.store), origins(&config, args.deadline));
            checks.push(store);
            checks.extend(origins);
            checks.extend(config.fetch_keys().await.into_iter().map(issuer));
        }
        Err(error) => checks[0].detail = error.to_string(),
    }
    let failed: Vec<_> = checks.iter().filter(|check| !check.ok).collect();
    let verdict = failed.first().map(|first| match failed.len() {
        1 => first.detail.clone(),
        count => format!("{count} checks failed, first {}", first.detail),
    });
    args.output.print(&CheckReport { ok: verdict.is_none(), checks })?;
    verdict.map_or(Ok(()), |verdict| Err(one_line(&verdict).into()))
}

fn issuer((host, keys): (String, Result<usize, BoxError>)) -> Check {
    let (ok, detail) = match keys {
        Ok(0) => (false, format!("{host} publishes no key that signs tokens")),
        Ok(count) => (true, format!("{host} publishes {}", counted(count, "key"))),
        Err(error) => (false, format!("the keys of {host} can't be fetched: {error}")),
    };
    Check { subject: "jwks_url".into(), ok, detail, ..Check::default() }
}

async fn store(store: &StoreConfig) -> Check {
    let subject = "store".to_owned();
    let shed = match store.open() {
        Ok(shed) => shed,
        Err(error) => return Check { subject, detail: error.to_string(), ..Check::default() },
    };
    let ready = shed.ready().await;
    shed.close().await;
    let found = if store.is_embedded() { "embedded, for a single node" } else { "Redis answers" };
    Check::new(subject, &store.place, ready.map(|()| found.into()).map_err(Into::into))
}

async fn origins(config: &Config, deadline: Deadline) -> Vec<Check> {
    let bar = progress(Some(config.caches.len() as u64));
    let mut checks = Vec::new();
    for (index, table) in config.origins.iter().enumerate() {
        // An HTTP service has nothing to ask for but its caches' paths.
        if let Some(origin) = table.origin.as_ref().filter(|origin| origin.kind() != Kind::Http) {
            let subject = format!("origin.{}", table.name);
            bar.set_message(subject.clone());
            let answer = deadline.run(origin.check()).await;
            let is_down = answer.is_err();
            checks.push(Check::new(subject, &table.place, answer.map(|()| origin.to_string())));
            if is_down {
                continue;
            }
            for (index, place) in table.replicas.iter().enumerate() {
                let standing = deadline.run(origin.check_replica(index)).await;
                checks.push(Check::new(format!("origin.{}.replicas", table.name), place, standing));
            }
        }
        for cache in config.caches.iter().filter(|cache| cache.origin == index) {
            bar.set_message(format!("cache.{}", cache.name));
            checks.extend(try_cache(cache, deadline).await);
            bar.inc(1);
        }
        if let Some(follow) = &table.follow {
            bar.set_message(format!("origin.{}.follow", table.name));
            checks.extend(try_following(&table.name, follow, deadline).await);
        }
    }
    checks
}

async fn try_cache(cache: &CacheConfig, deadline: Deadline) -> Vec<Check> {
    let check = |part: &str, place, outcome: Result<(), BoxError>, found: &str| {
        Check::new(format!("cache.{}{part}", cache.name), place, outcome.map(|()| found.into()))
    };
    let mut warnings = Vec::new();
    let (loads, found) = match &cache.source {
        Some(source) => (deadline.run(source.check()).await.map(|it| warnings = it), "loads"),
        None => (Ok(()), "loaded by its clients"),
    };
    let mut checks = vec![Check { warnings, ..check("", &cache.place, loads, found) }];
    if let Some(filter) = &cache.filter {
        let scans = deadline.run(filter.scan.check()).await;
        checks.push(check(".filter", &filter.place, scans, "lists keys"));
    }
    if let Some(changes) = &cache.changes {
        let polls = deadline.run(changes.feed.check()).await;
        checks.push(check(".changes", &changes.place, polls, "lists changes"));
    }
    if let Some(cutover) = &cache.cutover {
        let asks = match &cutover.ready {
            Some(ready) => deadline.run(ready.check()).await,
            None => Ok(()),
        };
        let next = cutover.schedule.upcoming(Timestamp::now()).take(CUTOVERS_SHOWN);
        let next_cutovers = next.map(|instant| instant.to_string()).collect();
        checks
            .push(Check { next_cutovers, ..check(".cutover", &cutover.place, asks, "scheduled") });
    }
    checks
}

async fn try_following(origin: &str, follow: &FollowConfig, deadline: Deadline) -> Vec<Check> {
    let check = |subject, outcome| Check::new(subject, &follow.place, outcome);
    let subject = format!("origin.{origin}.follow");
    let plan = match deadline.run(follow.follower.check()).await {
        Ok(plan) => plan,
        Err(error) => {
            // The SQL comes after an empty line.
            let error = error.to_string();
            let (cause, sql) = error.split_once("\n\n").unwrap_or((&error, ""));
            return vec![Check { sql: sql.into(), ..check(subject, Err(cause.into())) }];
        }
    };
    let caches = plan.caches.into_iter().map(|(name, rules)| {
        let found = match rules.len() {
            0 => "any write cuts it over".into(),
            count => counted(count, "rule"),
        };
        Check { rules, ..check(format!("cache.{name}.follow"), Ok(found)) }
    });
    let log = Check { warnings: plan.advice, ..check(subject, Ok("its log can be read".into())) };
    [log].into_iter().chain(caches).collect()
}

impl fmt::Display for CheckReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Check { subject, ok, detail, warnings, rules, sql, next_cutovers } in &self.checks {
            writeln!(f, "{} {subject}: {}", if *ok { "ok  " } else { "FAIL" }, one_line(detail))?;
            for TableRule { table, rule, advice, .. } in rules {
                writeln!(f, "     {}", one_line(&format!("{table}: {rule}")))?;
                advice.iter().try_for_each(|text| writeln!(f, "       {}", one_line(text)))?;
            }
            sql.lines().try_for_each(|line| {
                writeln!(f, "{}", format!("     {}", one_line(line)).trim_end())
            })?;
            warnings.iter().try_for_each(|text| writeln!(f, "     warning: {}", one_line(text)))?;
            next_cutovers.iter().try_for_each(|instant| writeln!(f, "     next: {instant}"))?;
        }
        Ok(())
    }
}

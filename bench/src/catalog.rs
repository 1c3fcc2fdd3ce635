//! Every benchmark, by name.

use futures_util::future::LocalBoxFuture;

use crate::{filters, library, python, server, soak};

#[derive(Clone, Copy, PartialEq)]
pub enum When {
    Default,
    /// It is slow, or needs a file.
    Named,
}

pub struct Benchmark {
    /// The name, then `FILE` if it needs one, or an optional `[NUMBER]`.
    pub usage: &'static str,
    pub about: &'static str,
    pub when: When,
    pub run: fn(String) -> LocalBoxFuture<'static, ()>,
}

impl Benchmark {
    pub fn name(&self) -> &'static str {
        self.usage.split_once(' ').map_or(self.usage, |(name, _)| name)
    }

    pub fn takes_argument(&self) -> bool {
        self.usage.contains(' ')
    }

    pub fn check(&self, argument: Option<&str>) -> Result<(), String> {
        let usage = self.usage;
        match argument {
            None if usage.ends_with("FILE") => Err(format!("{usage}: the file is missing")),
            Some(path) if usage.ends_with("FILE") || usage.ends_with("[BINARY]") => {
                std::fs::File::open(path)
                    .map(drop)
                    .map_err(|error| format!("{usage}: can't read {path}: {error}"))
            }
            Some(number) if number.parse::<std::num::NonZeroU16>().is_err() => {
                Err(format!("{usage}: {number:?} is neither a benchmark nor from 1 to 65,535"))
            }
            _ => Ok(()),
        }
    }
}

macro_rules! benchmarks {
    ($($when:ident $usage:literal $about:literal $run:expr;)*) => {
        &[$(Benchmark {
            usage: $usage,
            about: $about,
            when: When::$when,
            run: |argument| Box::pin($run(argument)),
        }),*]
    };
}

pub const BENCHMARKS: &[Benchmark] = benchmarks! {
    Default "local" "Local hits on Zipf keys" |_| library::local::zipf_keys();
    Default "hot-key" "Local hits on one key from two threads" |_| library::local::hot_key();
    Default "long-keys" "Local hits on 200-byte text keys" |_| library::local::long_keys();
    Default "shared" "Shared-tier hits" |_| library::shared::hits();
    Default "shared-sizes" "The same with 16-byte and 1 MB values" |_| library::shared::sizes();
    Default "overflow" "A working set ten times the local tier" |_| library::shared::overflow();
    Default "cold" "Cold keys from an instant origin" |_| library::cold::instant();
    Default "cold-postgres" "Cold keys from PostgreSQL" |_| library::cold::postgres();
    Default "waiter" "Callers who wait for another node's load" |_| library::waiter::run();
    Default "invalidate" "Invalidation on 2, 8 and 64 nodes" |_| library::invalidate::run();
    Default "purge" "A purge of 100,000 values, beside a Redis set of keys" |_| library::purge::purge();
    Default "tagged" "Local hits with tags and without" |_| library::purge::hits();
    Default "memory" "Memory for each entry" |_| library::memory::run();
    Default "filters" "Each filter's lookups, error rate and size" |_| filters::lookup::run();
    Default "refusal" "A refusal beside a local hit" |_| filters::refusal::run();
    Default "filter-build [MILLIONS]" "Scans of 1 million keys, 10 and so on, up to MILLIONS (10)"
        filters::build::run;
    Default "warm" "Warming a million keys from PostgreSQL" |_| library::warm::run();
    Default "python" "The Python package's hits and cold keys, beside other decorators" |_| python::run();
    Default "resp" "RESP hits, beside Redis and Valkey" |_| server::resp::hits();
    Default "resp-sizes" "The same with 16-byte and 1 MB values, and long keys" |_| server::resp::sizes();
    Default "resp-setups" "The same with 5,000 connections, TLS, two threads" |_| server::resp::setups();
    Default "resp-refusal" "A refusal beside a hit, over RESP" |_| server::resp::refusal();
    Default "claims" "SHED.CLAIM beside GET, and with its fill beside a Redis lock" |_| server::claims::run();
    Default "http" "HTTP hits, beside nginx and Varnish, and with JWTs" |_| server::http::run();
    Default "interfaces" "Each operation through RESP, HTTP and the command line" |_| server::interfaces::run();
    Default "flood" "A polite caller while another floods misses" |_| server::noise::flood();
    Default "churn" "Reads during heavy invalidation" |_| server::noise::churn();
    Default "writers [BINARY]" "A writer on each of 64 servers, beside another release if given"
        server::writers::run;
    Default "follow" "From a commit in PostgreSQL to three nodes, and a backlog" |_| library::follow::run();
    Default "follow-binlog" "A backlog in MariaDB's binary log" |_| library::binlog::run();
    Default "follow-sync" "SHED.SYNC on an idle fleet" |_| server::follow::sync();
    Default "follow-log" "What setup adds to PostgreSQL's log" |_| library::follow::log_size();
    Named "follow-huge [MILLIONS]" "Following a transaction of MILLIONS (10) of rows" server::follow::huge_transaction;
    Default "scheduled" "Three nodes across a scheduled cutover" |_| server::scheduled::run();
    Default "reloads [COUNT]" "Memory over COUNT (100) reloads under load, and a reload's time" server::reloads::run;
    Named "server-memory" "The server's memory for each entry" |_| server::memory::run();
    Named "purge-memory [MILLIONS]" "Memory while MILLIONS (10) of distinct tags are purged"
        server::purges::memory;
    Named "penetration" "A million missing ids, for each filter" |_| server::penetration::run();
    Named "cutover" "A cutover of a million keys beside one of ten" |_| library::cutover::run();
    Named "many-keys" "Local hits on 10 million keys" |_| library::local::many_keys();
    Named "stores" "Redis with TLS, and Cluster, beside plain Redis" |_| library::stores::run();
    Named "replay FILE" "A trace through two servers on PostgreSQL" server::replay::run;
    Named "trace FILE" "A trace on PostgreSQL, beside cache-aside" library::trace::speed;
    Named "hit-ratio FILE" "A trace with room for a tenth of its keys" library::trace::hit_ratio;
    Named "soak [MINUTES]" "Three servers under load, reloads and faults, for MINUTES (20)" soak::run;
};

//! Three nodes, whose clocks are 5 s apart, read rates from PostgreSQL across a scheduled cutover.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use jiff::Timestamp;
use testkit::{Database, Postgres, Redis, eventually};

use crate::client::{Client, Reply, command};
use crate::node::{Node, wait_until_whole};
use crate::while_repeating;

const ACCOUNTS: usize = 10_000;
const OLD: u64 = 2;
const NEW: u64 = 3;
/// How long before the instant a test must be prepared.
const MARGIN: Duration = Duration::from_millis(500);
/// Tells the statements of the cache `rate` from those of `slow`.
const RATE_QUERY: &str = "FROM rates WHERE";

struct Bank {
    nodes: [Node; 3],
    database: Database,
    instant: Timestamp,
    _redis: Redis,
}

impl Bank {
    /// A bank whose cutover is still ahead once `prepare` has succeeded. The instant is fixed before the nodes
    /// start, so on a machine too busy for that it all begins again, with twice the time.
    fn prepared<T>(
        lead: u64,
        caches: impl Fn(Timestamp) -> String,
        prepare: impl Fn(&Self) -> Option<T>,
    ) -> (Self, T) {
        let attempt = |lead| {
            let bank = Self::open(lead, &caches);
            let prepared = prepare(&bank).filter(|_| bank.has_time());
            let spare = Timestamp::now().duration_until(bank.instant).as_secs_f64();
            println!("{spare:.1} s of {lead} to spare");
            prepared.map(|prepared| (bank, prepared))
        };
        [1, 2, 4, 8]
            .into_iter()
            .find_map(|times| attempt(times * lead))
            .expect("never prepared in time")
    }

    fn open(lead: u64, caches: impl Fn(Timestamp) -> String) -> Self {
        let (redis, database) = (Redis::start(), Postgres::shared().database());
        let instant = Timestamp::now() + Duration::from_secs(lead);
        let instant = Timestamp::from_second(instant.as_second() + 1).unwrap();
        database.execute(&format!(
            "CREATE TABLE rates (account int, rate int, during tstzrange, PRIMARY KEY (account, rate));
             INSERT INTO rates SELECT n, {OLD}, '(,{instant})' FROM generate_series(0, {ACCOUNTS} - 1) n;
             INSERT INTO rates SELECT n, {NEW}, '[{instant},)' FROM generate_series(0, {ACCOUNTS} - 1) n;
             CREATE TABLE batches AS SELECT timestamptz '{instant}' - interval '1 day' AS day;
             ANALYZE"
        ));
        let config = format!(
            "origin.bank = {{ url = '{}', timeout = '5m' }}\n{}",
            database.url(),
            caches(instant)
        );
        let nodes = [-5, 0, 5].map(|seconds| Node::skewed(&redis.url(), &config, seconds));
        wait_until_whole(&nodes);
        Self { nodes, database, instant, _redis: redis }
    }

    fn has_time(&self) -> bool {
        Timestamp::now() + MARGIN < self.instant
    }

    fn wait_in_time(&self, condition: impl Fn() -> bool) -> Option<()> {
        while !condition() {
            self.has_time().then(|| sleep(Duration::from_millis(50)))?;
        }
        Some(())
    }

    /// Reads `accounts`, and checks that each has a rate that was in force at some point of the read.
    fn read(&self, client: &mut Client, cache: &str, accounts: Range<usize>) {
        let started = Timestamp::now();
        let replies = client.call(&command("MGET", cache, accounts.clone())).items();
        let ended = Timestamp::now();
        let rate_at = |time| if time < self.instant { OLD } else { NEW };
        assert_eq!(replies.len(), accounts.len());
        for reply in replies {
            assert!(
                (rate_at(started)..=rate_at(ended)).contains(&(reply.number("rate") % 10)),
                "{reply:?} from {started} to {ended}, with the cutover at {}",
                self.instant
            );
        }
    }

    /// Reads every account on every node, a page for each step.
    fn read_pages(&self) -> impl Iterator<Item = ()> {
        self.nodes.iter().map(Node::client).flat_map(move |mut client| {
            let firsts = (0..ACCOUNTS).step_by(1000);
            firsts.map(move |first| self.read(&mut client, "rate", first..first + 1000))
        })
    }

    /// A key is hot once it has been hit.
    fn make_all_hot(&self) -> Option<()> {
        self.read_pages().chain(self.read_pages()).all(|()| self.has_time()).then_some(())
    }

    /// Starts a load of the old period that ends a second into the new one.
    fn straddle(&self) -> Option<Client> {
        let mut client = self.nodes[0].client();
        client.send("GET slow:1").unwrap();
        let sleepers = "SELECT count(*) FROM pg_stat_activity
                        WHERE datname = current_database() AND wait_event = 'PgSleep'";
        self.wait_in_time(|| self.database.value(sleepers) == "1").map(|()| client)
    }

    /// Reads on every node from just before the instant until the straddling load has ended, then reads it all.
    fn cross(&self, mut straddler: Client) {
        let reads = &AtomicUsize::new(0);
        let readers = self.nodes.each_ref().map(Node::client).map(|mut client| {
            move || {
                let first = reads.fetch_add(10, Relaxed) * 7 % ACCOUNTS;
                self.read(&mut client, "rate", first..first + 10);
            }
        });
        sleep_until(self.instant - MARGIN);
        while_repeating(Duration::from_millis(5), readers, || {
            sleep_until(self.instant);
            self.nodes.iter().for_each(|node| self.read(&mut node.client(), "slow", 1..2));
            assert_eq!(straddler.receive().unwrap().number("rate"), OLD);
            self.nodes.iter().for_each(|node| self.read(&mut node.client(), "slow", 1..2));
        });
        self.read_pages().for_each(drop);
        println!("{reads:?} reads around the instant, then {:?}", self.database.usage(RATE_QUERY));
    }
}

fn sleep_until(time: Timestamp) {
    sleep(Timestamp::now().duration_until(time).try_into().unwrap_or_default());
}

/// A cache with a daily cutover at the time of `instant`.
fn cache(name: &str, instant: Timestamp, from: &str, condition: &str) -> String {
    format!(
        r#"[cache.{name}]
           origin = "bank"
           key.type = "int"
           ttl = "1h"
           query = "SELECT account, rate FROM {from} WHERE account IN (:keys) AND {condition}"
           cutover.schedule = "{} * * *"
           cutover.timezone = "UTC"
        "#,
        instant.strftime("%-S %-M %-H")
    )
}

/// The caches `rate` and `slow`, of the rates in force at `time`.
fn rates_at(time: &str, instant: Timestamp) -> String {
    let condition = format!("during @> CAST({time} AS timestamptz)");
    let slowly = format!("rates, pg_sleep_until('{}')", instant + Duration::from_secs(1));
    cache("rate", instant, "rates", &condition) + &cache("slow", instant, &slowly, &condition)
}

#[test]
fn unstaged_each_hot_key_loads_once_in_few_queries_and_no_answer_is_of_the_wrong_period() {
    let prepare = |bank: &Bank| {
        bank.make_all_hot()?;
        bank.database.reset_usage();
        bank.straddle()
    };
    // On a busy machine the sweep can keep Redis behind for seconds, and a stall of `liveness` may add loads.
    let caches = |instant| format!("store.liveness = '15s'\n{}", rates_at("now()", instant));
    let (bank, straddler) = Bank::prepared(10, caches, prepare);

    bank.cross(straddler);

    let usage = bank.database.usage(RATE_QUERY);
    assert_eq!(usage.rows, ACCOUNTS as u64);
    assert!(usage.queries <= 100, "{usage:?}");
}

#[test]
fn staged_the_instant_costs_no_query_and_an_invalidated_key_is_staged_afresh() {
    // Its last digit still names its period.
    const CORRECTED: u64 = 10 + NEW;
    let prepare = |bank: &Bank| {
        let is_staged =
            || bank.nodes.iter().all(|node| node.cache("rate")["entries"] == 2 * ACCOUNTS);
        bank.make_all_hot()?;
        bank.wait_in_time(is_staged)?;
        bank.database.execute(&format!(
            "UPDATE rates SET rate = {CORRECTED} WHERE account = 7 AND rate = {NEW}"
        ));
        bank.database.reset_usage();
        assert_eq!(bank.nodes[1].call("DEL rate:7"), Reply::text(1));
        for node in bank.nodes.iter().chain(&bank.nodes) {
            bank.read(&mut node.client(), "rate", 7..8);
        }
        // It is loaded again for both periods.
        bank.wait_in_time(|| bank.database.usage(RATE_QUERY).rows >= 2)?;
        bank.database.reset_usage();
        bank.straddle()
    };
    let (bank, straddler) = Bank::prepared(14, |instant| rates_at(":as_of", instant), prepare);

    bank.cross(straddler);

    for node in &bank.nodes {
        assert_eq!(node.call("GET rate:7").number("rate"), CORRECTED);
    }
    assert_eq!(bank.database.usage(RATE_QUERY).queries, 0);
}

#[test]
fn with_ready_and_a_batch_that_commits_late_yesterdays_rate_is_never_cached_as_todays() {
    let caches = |instant| {
        let posted = format!("rate = {OLD} - 1 + (SELECT count(*) FROM batches)");
        cache("rate", instant, "rates", &posted)
            + "cutover.ready = 'SELECT 1 FROM batches WHERE day = :as_of'"
    };
    let read = |bank: &Bank, accounts: Range<usize>| {
        bank.nodes.iter().for_each(|node| bank.read(&mut node.client(), "rate", accounts.clone()));
    };
    // These count only if they come before the instant.
    let prepare = |bank: &Bank| {
        let hits = bank.nodes.iter().chain(&bank.nodes).map(|node| node.call("GET rate:0"));
        let hits: Vec<_> = hits.collect();
        bank.has_time().then(|| assert!(hits.iter().all(|hit| hit.number("rate") == OLD)))
    };
    let (bank, ()) = Bank::prepared(3, caches, prepare);

    sleep_until(bank.instant);
    let mut early = bank.nodes.each_ref().map(Node::client);
    early.iter_mut().for_each(|client| client.send("MGET rate:0 rate:1").unwrap());
    for reply in early.iter_mut().map(|client| client.receive().unwrap()) {
        assert!(reply.is_error("NOTREADY"), "{reply:?} before the batch had committed");
    }
    bank.database.execute(&format!("INSERT INTO batches VALUES ('{}')", bank.instant));

    for client in &mut early {
        eventually("the new period opens", || !client.call("GET rate:0").is_error("NOTREADY"));
    }
    read(&bank, 0..100);
}

#[test]
fn a_filter_hides_no_row_that_is_valid_from_the_cutover() {
    let (redis, database) = (Redis::start(), Postgres::shared().database());
    let instant = Timestamp::from_second((Timestamp::now().as_second() / 2 + 4) * 2).unwrap();
    database.execute(&format!(
        "CREATE TABLE offers (id int PRIMARY KEY, starts timestamptz);
         INSERT INTO offers VALUES (0, '2020-01-01');
         INSERT INTO offers SELECT id, '{instant}' FROM generate_series(1, 100) id"
    ));
    let config = format!(
        "origin.shop.url = '{}'
         [cache.offer]
         origin = 'shop'
         key.type = 'int'
         query = 'SELECT id FROM offers WHERE id IN (:keys) AND starts <= :as_of'
         filter.keys = 'SELECT id FROM offers WHERE starts <= :as_of'
         cutover = {{ schedule = '*/2 * * * * *', timezone = 'UTC' }}",
        database.url()
    );
    let nodes = crate::node::fleet::<2>(&redis.url(), &config);
    sleep_until(instant);
    for node in &nodes {
        let offers = node.call(&command("MGET", "offer", 1..=100)).items();
        assert!(offers.iter().map(|offer| offer.number("id")).eq(1..=100));
        eventually("the new period has a filter", || node.cache("offer")["filter"]["keys"] == 101);
    }
}

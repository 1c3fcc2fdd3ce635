//! The embedded store and Redis with its scripts must be one store, since the simulation sees only the
//! first. Each runs the same random operations on the same stopped clock, and all that they reply and
//! push must be equal, down to the time that a value or a lease has left.

mod control;
mod entries;
mod run;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use snowshed::Timestamp;
use snowshed::testing::{Embedded, Redis, Settings};
use testkit::{PATIENCE, StoppedClock};

use self::run::{Run, Side};

const SEEDS: u64 = 40;
const OPERATIONS: usize = 400;
/// The time limit of Redis's connections, which no run reaches.
const PATIENT: Duration = Duration::from_secs(10_000_000);

/// `SNOWSHED_TEST_SEEDS` asks for more seeds.
#[tokio::test(start_paused = true)]
async fn the_embedded_store_and_redis_reply_and_push_alike() {
    let seeds = std::env::var("SNOWSHED_TEST_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    let start = crate::fleet::midnight();
    let clock = StoppedClock::at(start.as_microsecond());
    let server = testkit::Redis::on_clock(&clock);

    for seed in 0..seeds {
        // While a blocking task runs, tokio's clock doesn't skip ahead to the next timer.
        let (_running, ended) = mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || ended.recv_timeout(2 * PATIENCE));

        let store = Arc::new(Embedded::starting_at(start, seed));
        let embedded = Side {
            store: store.clone(),
            flush: &|| store.flush(),
            fail_over: &|| store.restore(store.backup()),
            set_clock: &|_| (),
        };
        let expected = Run::transcript(embedded, start, seed).await;

        let settings = Settings { url: server.url(), ..Settings::default() };
        let redis = Side {
            store: Arc::new(Redis::new(&settings, "differential", PATIENT).unwrap()),
            flush: &|| drop(server.command(&["FLUSHALL"])),
            fail_over: &|| drop(server.command(&["DEBUG", "CHANGE-REPL-ID"])),
            set_clock: &|time: Timestamp| clock.set(time.as_microsecond()),
        };
        compare(seed, &expected, &Run::transcript(redis, start, seed).await);
    }
}

fn compare(seed: u64, embedded: &[String], redis: &[String]) {
    let lines = embedded.len().max(redis.len());
    let Some(line) = (0..lines).find(|&line| embedded.get(line) != redis.get(line)) else { return };
    panic!(
        "with seed {seed}, after\n{}\nthe stores differ:\nembedded: {:?}\nRedis:    {:?}",
        embedded[..line].join("\n"),
        embedded.get(line),
        redis.get(line),
    );
}

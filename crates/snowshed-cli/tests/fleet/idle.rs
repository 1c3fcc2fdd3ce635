//! What a fleet asks of Redis while nobody reads.

use std::thread::sleep;
use std::time::{Duration, Instant};

use testkit::{CountingOrigin, HttpOrigin, Redis, eventually};

use crate::node::fleet;

fn commands_in_a_second(redis: &Redis) -> f64 {
    let count = || redis.info("total_commands_processed").unwrap().parse::<f64>().unwrap();
    let (started, before) = (Instant::now(), count());
    sleep(Duration::from_secs(2));
    (count() - before) / started.elapsed().as_secs_f64()
}

#[test]
fn idle_caches_cost_redis_nothing_each() {
    const CACHES: usize = 200;
    let redis = Redis::start();
    let origin = HttpOrigin::serving(CountingOrigin::with_rows([("k", "v")]));
    let cache = |number| {
        format!(
            "cache.c{number} = {{ origin = 'table', path = '/rows/{{key}}', filter.keys = '/keys' }}\n"
        )
    };
    let caches: String = (0..CACHES).map(cache).collect();
    let _nodes =
        fleet::<3>(&redis.url(), &format!("origin.table.url = '{}'\n{caches}", origin.url()));
    eventually("the fleet is quiet", || {
        let commands = commands_in_a_second(&redis);
        println!("{commands:.0} commands a second");
        commands < 2.0 * CACHES as f64
    });
}

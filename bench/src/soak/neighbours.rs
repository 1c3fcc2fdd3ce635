//! Other caches of the same origin, which are in trouble all through the run: one whose table gets
//! locked, one with a slow key and failing keys, and one with large values.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use redis::cmd;
use tokio::time::sleep;

use super::traffic::Link;
use crate::database::Database;

pub const TABLES: &str = "CREATE TABLE numbers AS SELECT generate_series(0, 9999) id;
    ALTER TABLE numbers ADD PRIMARY KEY (id);
    CREATE TABLE locked AS TABLE numbers";

/// In `bad`, key 0 takes 12 s, and the keys from 1 to 20 divide by zero.
pub const CACHES: &str = r#"
    [cache.locked]
    origin = 'shop'
    follow = false
    key.type = 'int'
    ttl = '1s'
    query = "SELECT id FROM locked WHERE id IN (:keys)"
    [cache.bad]
    origin = 'shop'
    follow = false
    key.type = 'int'
    ttl = '1s'
    query = "SELECT id, pg_sleep(12 * (id = 0)::int)::text, 1 / (id NOT BETWEEN 1 AND 20)::int AS one FROM numbers WHERE id IN (:keys)"
    [cache.large]
    origin = 'shop'
    follow = false
    key.type = 'int'
    ttl = '1s'
    query = "SELECT id, repeat('.', 1000000) AS padding FROM numbers WHERE id IN (:keys)"
"#;

/// Reads all three until `time` has passed. Returns how many large values arrived.
pub async fn read(nodes: &[String], time: Duration) -> usize {
    let end = Instant::now() + time;
    let pause = |millis| Duration::from_millis(millis);
    let any = |count| move || (0..count).map(|_| fastrand::u64(..10_000)).collect();
    // Many clients, since each waits for its answer.
    let locked = (0..40).map(|_| keep_reading(nodes, "locked", any(1), pause(1000), end));
    let failing = keep_reading(nodes, "bad", || vec![fastrand::u64(1..=20)], pause(20), end);
    let slow = keep_reading(nodes, "bad", || (21..120).chain([0]).collect(), pause(500), end);
    let large = keep_reading(nodes, "large", any(50), pause(2000), end);
    tokio::join!(join_all(locked), failing, slow, large).3
}

/// Returns how many values arrived. A read that is under way at the `end` is given up.
async fn keep_reading(
    nodes: &[String],
    cache: &str,
    keys: impl Fn() -> Vec<u64>,
    pause: Duration,
    end: Instant,
) -> usize {
    let mut links: Vec<_> = nodes.iter().map(|url| Link::to(url)).collect();
    let mut arrived = 0;
    let reads = async {
        loop {
            sleep(pause.mul_f64(2.0 * fastrand::f64())).await;
            let keys: Vec<_> = keys().iter().map(|key| format!("{cache}:{key}")).collect();
            let link = &mut links[fastrand::usize(..nodes.len())];
            let values: Option<Vec<Vec<u8>>> = link.send(cmd("MGET").arg(keys)).await;
            arrived += values.map_or(0, |values| values.len());
        }
    };
    let _ = tokio::time::timeout_at(end.into(), reads).await;
    arrived
}

/// The connections that the nodes have to PostgreSQL at their most, in samples over `time`.
pub async fn peak_connections(database: &Database, time: Duration) -> usize {
    const COUNT: &str = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'snowshed'";
    let (end, mut peak) = (Instant::now() + time, 0);
    while Instant::now() < end {
        // A fault may have cut this connection too.
        if let Ok(client) = database.pool.get().await
            && let Ok(row) = client.query_one(COUNT, &[]).await
        {
            peak = peak.max(row.get::<_, i64>(0) as usize);
        }
        sleep(Duration::from_millis(100)).await;
    }
    peak
}

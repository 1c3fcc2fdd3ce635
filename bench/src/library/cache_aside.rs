//! The peers that use Redis, written on the `redis` crate's multiplexed connection.

use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cmd;
use testkit::Redis;

use super::callers::Caller;
use super::origin::Origin;
use crate::client;
use crate::item::Item;

pub const UNLOCK: &str =
    "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end";
const POLL: Duration = Duration::from_millis(5);

/// `GET`, and on a miss a load and `SET`.
#[derive(Clone)]
pub struct CacheAside {
    redis: MultiplexedConnection,
    origin: Origin,
}

impl CacheAside {
    pub async fn connect(redis: &Redis, origin: &Origin) -> Self {
        let redis = client::connect(&redis.url()).await.expect("connect to Redis");
        Self { redis, origin: origin.clone() }
    }

    pub async fn get(&mut self, id: u64) -> Item {
        let key = client::key(id);
        if let Some(item) = self.cached(&key).await {
            return item;
        }
        let mut fill = redis::pipe();
        let item = self.load(id, &key, &mut fill).await;
        fill.exec_async(&mut self.redis).await.expect("SET");
        item
    }

    async fn cached(&mut self, key: &str) -> Option<Item> {
        let body: Option<Vec<u8>> =
            cmd("GET").arg(key).query_async(&mut self.redis).await.expect("GET");
        body.map(Item::from_body)
    }

    async fn load(&self, id: u64, key: &str, fill: &mut redis::Pipeline) -> Item {
        let item = self.origin.load(id).await.expect("a load");
        fill.set_ex(key, &*item.body, 300);
        item
    }
}

impl Caller for CacheAside {
    async fn call(&mut self, id: u64) {
        assert_eq!(self.get(id).await.id, id);
    }
}

/// Cache-aside under a `SET NX` lock. The fill and the unlock share a round trip; waiters poll.
#[derive(Clone)]
pub struct Locked {
    cache: CacheAside,
    unlock: Arc<str>,
}

impl Locked {
    pub const NAME: &str = "`SET NX` lock";

    pub async fn connect(redis: &Redis, origin: &Origin) -> Self {
        let unlock = redis.command(&["SCRIPT", "LOAD", UNLOCK]).into();
        Self { cache: CacheAside::connect(redis, origin).await, unlock }
    }
}

impl Caller for Locked {
    async fn call(&mut self, id: u64) {
        let (key, lock, token) = (client::key(id), format!("lock:{id}"), fastrand::u64(..));
        let cache = &mut self.cache;
        let mut item = cache.cached(&key).await;
        while item.is_none() {
            // The last holder may have filled the key since, so it is read again with the lock.
            let mut take = redis::pipe();
            take.cmd("SET").arg(&lock).arg(token).arg(&["NX", "PX", "3000"]).get(&key);
            let (locked, body): (bool, Option<Vec<u8>>) =
                take.query_async(&mut cache.redis).await.expect("SET NX");
            item = body.map(Item::from_body);
            if locked {
                let mut finish = redis::pipe();
                if item.is_none() {
                    item = Some(cache.load(id, &key, &mut finish).await);
                }
                finish.cmd("EVALSHA").arg(&*self.unlock).arg(1).arg(&lock).arg(token);
                finish.exec_async(&mut cache.redis).await.expect("SET and unlock");
            } else if item.is_none() {
                tokio::time::sleep(POLL).await;
            }
        }
        assert_eq!(item.map(|item| item.id), Some(id));
    }
}

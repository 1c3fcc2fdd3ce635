//! Keys and values behind an HTTP origin, which every server that caches can load from.

use testkit::{CountingOrigin, HttpOrigin, Redis};

use super::Setup;
use super::exchange::{Exchange, Script, bulk};
use crate::client::key;
use crate::item::SIZE;
use crate::keys::{KEYS, shuffled};

pub struct Rows {
    pub origin: HttpOrigin,
    /// Each key and its value, in random order.
    pub pairs: Vec<(String, String)>,
    key_type: &'static str,
}

impl Rows {
    pub fn usual() -> Self {
        Self::sized(KEYS, SIZE)
    }

    pub fn sized(keys: u64, size: usize) -> Self {
        Self::new(keys, size, "int", |id| id.to_string())
    }

    pub fn with_long_keys() -> Self {
        Self::new(KEYS, SIZE, "text", |id| format!("{id:x>200}"))
    }

    fn new(keys: u64, size: usize, key_type: &'static str, name: fn(u64) -> String) -> Self {
        let value = |id| String::from_utf8(crate::item::body(id, size)).expect("text");
        let pairs: Vec<_> = shuffled(0..keys).into_iter().map(|id| (name(id), value(id))).collect();
        Self {
            origin: HttpOrigin::serving(CountingOrigin::with_rows(pairs.clone())),
            pairs,
            key_type,
        }
    }

    pub fn setup(&self, redis: &Redis) -> Setup {
        let cache = format!("path = '/rows/{{key}}'\nkey = {{ type = '{}' }}", self.key_type);
        Setup::new(redis, &self.origin.url(), &cache)
    }

    /// Panics if `work` loads anything, since it is meant to measure hits.
    pub async fn without_loads<T>(&self, work: impl Future<Output = T>) -> T {
        let (before, result) = (self.origin.total_loads(), work.await);
        assert_eq!(self.origin.total_loads(), before, "some requests missed");
        result
    }

    /// One command for each row, `depth` to a pipeline.
    pub fn pipelines(&self, depth: usize, add: impl Fn(&mut Exchange, &str, &str)) -> Script {
        let pipeline = |pairs: &[(String, String)]| {
            let mut exchange = Exchange::default();
            pairs.iter().for_each(|(name, value)| add(&mut exchange, name, value));
            exchange
        };
        self.pairs.chunks(depth).map(pipeline).collect()
    }

    pub fn gets(&self, depth: usize) -> Script {
        self.pipelines(depth, |to, name, value| to.command(&["GET", &key(name)], &bulk(value)))
    }

    pub fn sets(&self) -> Script {
        self.pipelines(1, |to, name, value| {
            to.command(&["SET", &key(name), value, "EX", "300"], "+OK\r\n");
        })
    }

    pub fn mgets(&self, width: usize) -> Script {
        let mget = |pairs: &[(String, String)]| {
            let keys: Vec<_> = pairs.iter().map(|(name, _)| key(name)).collect();
            let words: Vec<_> =
                ["MGET"].into_iter().chain(keys.iter().map(String::as_str)).collect();
            let values: String = pairs.iter().map(|(_, value)| bulk(value)).collect();
            let mut exchange = Exchange::default();
            exchange.command(&words, &format!("*{}\r\n{values}", pairs.len()));
            exchange
        };
        self.pairs.chunks(width).map(mget).collect()
    }
}

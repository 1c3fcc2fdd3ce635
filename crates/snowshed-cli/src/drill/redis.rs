//! An ordinary Redis client for the baselines and the clean-up: one connection to each primary.
//! No error here repeats the URL.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, Value, cmd};
use snowshed::BoxError;
use snowshed::drill::{self as store, Settings};

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct RedisUrl(pub Settings);

impl RedisUrl {
    pub fn parse(text: &str) -> Result<Self, BoxError> {
        let settings = Settings { url: text.into(), ..Settings::default() };
        store::Redis::new(&settings, "drill", TIMEOUT)?;
        Ok(Self(settings))
    }

    pub fn kind(&self) -> &'static str {
        match self.0.url.split(['+', ':']).nth(1) {
            Some("cluster") => "Redis Cluster",
            Some("sentinel") => "Redis with Sentinel",
            _ => "Redis",
        }
    }
}

pub struct Redis {
    primaries: Vec<MultiplexedConnection>,
    primary_of: Box<PrimaryOf>,
}

type PrimaryOf = dyn Fn(&[u8]) -> usize + Send + Sync;

impl Redis {
    pub async fn connect(url: &RedisUrl) -> Result<Self, BoxError> {
        let connected = url.0.connect_to_primaries(TIMEOUT).await;
        let (primaries, primary_of) =
            connected.map_err(|error| format!("can't connect to Redis: {error}"))?;
        Ok(Self { primaries, primary_of: Box::new(primary_of) })
    }

    /// Runs a command on the primary of `key`.
    pub async fn run<T: FromRedisValue>(&self, key: &str, command: &Cmd) -> Result<T, BoxError> {
        let mut primary = self.primaries[(self.primary_of)(key.as_bytes())].clone();
        Ok(command.query_async(&mut primary).await.map_err(|error| format!("Redis: {error}"))?)
    }

    /// The least and the most by which a primary's clock may be ahead of this machine's.
    pub async fn clock_lead(&self) -> Result<[SignedDuration; 2], BoxError> {
        let (mut least, mut most) = (SignedDuration::MAX, SignedDuration::MIN);
        for primary in &self.primaries {
            let (mut low, mut high) = (SignedDuration::MIN, SignedDuration::MAX);
            for _ in 0..8 {
                let sent = Timestamp::now();
                let (seconds, micros): (i64, i32) =
                    cmd("TIME").query_async(&mut primary.clone()).await?;
                let time = Timestamp::new(seconds, micros * 1000)?;
                low = low.max(time.duration_since(Timestamp::now()));
                high = high.min(time.duration_since(sent));
            }
            (least, most) = (least.min(low), most.max(high));
        }
        Ok([least, most])
    }

    /// Fails if this user could not remove the namespace afterwards.
    pub async fn check_removal(&self, namespace: &str) -> Result<(), BoxError> {
        let key = format!("{namespace}:check");
        self.run::<Value>(&key, &scan(namespace, 0)).await?;
        self.run(&key, cmd("UNLINK").arg(&key)).await
    }

    pub async fn remove_namespace(&self, namespace: &str) -> Result<(), BoxError> {
        for primary in &self.primaries {
            let (mut primary, mut cursor) = (primary.clone(), 0);
            loop {
                let keys: Vec<Vec<u8>>;
                (cursor, keys) = scan(namespace, cursor).query_async(&mut primary).await?;
                // One command for each, since on a cluster they are in different slots.
                let mut removals = redis::pipe();
                for key in &keys {
                    removals.cmd("UNLINK").arg(key);
                }
                if !keys.is_empty() {
                    removals.exec_async(&mut primary).await?;
                }
                if cursor == 0 {
                    break;
                }
            }
        }
        Ok(())
    }
}

fn scan(namespace: &str, cursor: u64) -> Cmd {
    cmd("SCAN").arg(cursor).arg("MATCH").arg(format!("{namespace}:*")).arg("COUNT").arg(1000).take()
}

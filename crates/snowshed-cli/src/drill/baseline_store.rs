//! Where a baseline keeps values and locks: Redis, or a map that behaves like it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::{Cmd, cmd};
use snowshed::BoxError;

use super::redis::Redis;

const UNLOCK: &str = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end";

pub enum BaselineStore {
    Redis(Redis),
    Memory(Mutex<HashMap<String, (String, Instant)>>),
}

impl BaselineStore {
    pub async fn get(&self, key: &str) -> Result<Option<String>, BoxError> {
        match self {
            Self::Redis(redis) => redis.run(key, cmd("GET").arg(key)).await,
            Self::Memory(map) => Ok(live(&map.lock(), key).cloned()),
        }
    }

    pub async fn set(&self, key: &str, value: String, life: Duration) -> Result<(), BoxError> {
        match self {
            Self::Redis(redis) => redis.run(key, &set(key, &value, life)).await?,
            Self::Memory(map) => {
                drop(map.lock().insert(key.into(), (value, Instant::now() + life)))
            }
        }
        Ok(())
    }

    /// `SET NX`: whether the lock was free.
    pub async fn lock(&self, key: &str, token: &str, life: Duration) -> Result<bool, BoxError> {
        match self {
            Self::Redis(redis) => redis.run(key, set(key, token, life).arg("NX")).await,
            Self::Memory(map) => {
                let mut map = map.lock();
                let free = live(&map, key).is_none();
                if free {
                    map.insert(key.into(), (token.into(), Instant::now() + life));
                }
                Ok(free)
            }
        }
    }

    /// Releases the lock only if it still has this token.
    pub async fn unlock(&self, key: &str, token: &str) -> Result<(), BoxError> {
        match self {
            Self::Redis(redis) => {
                redis.run(key, cmd("EVAL").arg(UNLOCK).arg(1).arg(key).arg(token)).await
            }
            Self::Memory(map) => {
                let mut map = map.lock();
                if live(&map, key).is_some_and(|held| held == token) {
                    map.remove(key);
                }
                Ok(())
            }
        }
    }
}

fn set(key: &str, value: &str, life: Duration) -> Cmd {
    cmd("SET").arg(key).arg(value).arg("PX").arg((life.as_millis() as u64).max(1)).take()
}

fn live<'a>(map: &'a HashMap<String, (String, Instant)>, key: &str) -> Option<&'a String> {
    map.get(key).filter(|(_, ends)| Instant::now() < *ends).map(|(value, _)| value)
}

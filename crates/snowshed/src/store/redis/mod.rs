//! The store on Redis 7.0 or later, or Valkey: one server, Sentinel or Cluster.

mod address;
mod control;
#[cfg(feature = "drill")]
mod drill;
mod entries;
mod failure;
mod layout;
mod link;
mod plain;
mod push;
mod requirements;
mod script;
mod tls;
mod topology;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use redis::{FromRedisValue, Value};

pub use self::address::Settings;
use self::address::{Address, Server};
use self::layout::Identity;
use self::link::Link;
use self::requirements::Requirements;
use self::topology::{Topology, slot_of};
use crate::base::Error;

const MAX_IDLE: Duration = Duration::from_secs(60);
/// Only a delayed crowd of fills would show that this link is dead, which costs more than connecting.
const MAX_BULK_IDLE: Duration = Duration::from_secs(1);

/// The Redis store.
pub struct Redis {
    /// Starts every key, and ends with `:`.
    prefix: Vec<u8>,
    /// The fleet's channel. Each node's own is this, `/` and its id.
    channel: String,
    /// For entries, appends, permits and blobs.
    work: Link,
    /// For many fills at once. No caller on this node waits for them, so they must not hold up those
    /// who do. It gives up in time for `work` to send them before their leases end.
    bulk: Link,
    /// For renewals and reports, which must not queue behind large values.
    presence: Link,
    /// Whether most of the last claims found their keys empty.
    mostly_empty: AtomicBool,
    identities: Mutex<HashMap<Server, Identity>>,
}

impl Redis {
    /// Checks the settings. Connections are made when first needed.
    pub fn new(settings: &Settings, namespace: &str, liveness: Duration) -> Result<Self, Error> {
        let topology = Arc::new(Topology::new(Address::new(settings)?));
        let prefix = format!("{namespace}:").into_bytes();
        // Unlike keys, channels are shared by all of a server's databases.
        let channel = format!("{namespace}:push/{}", topology.address.database);
        let requirements = Arc::new(Requirements::new(&prefix, &channel));
        let link = |timeout, idle| Link::new(topology.clone(), requirements.clone(), timeout, idle);
        Ok(Self {
            prefix,
            channel,
            work: link(liveness, MAX_IDLE),
            bulk: link(liveness / 2, MAX_BULK_IDLE),
            presence: link(liveness / 3, MAX_IDLE),
            mostly_empty: AtomicBool::new(false),
            identities: Mutex::default(),
        })
    }

    fn is_cluster(&self) -> bool {
        self.work.topology.may_be_cluster()
    }

    /// Shows `visit` a key with its namespace, and its slot.
    fn with_key<R>(&self, key: &[u8], visit: impl FnOnce(&[u8], u16) -> R) -> R {
        let mut whole = smallvec::SmallVec::<[u8; 128]>::from_slice(&self.prefix);
        whole.extend_from_slice(key);
        visit(&whole, if self.is_cluster() { slot_of(&whole) } else { 0 })
    }

    /// Adds a key to a command, and returns its slot.
    fn add_key(&self, command: &mut redis::Cmd, key: &[u8]) -> u16 {
        self.with_key(key, |key, slot| {
            command.arg(key);
            slot
        })
    }

    /// The most keys in one command. On a cluster, keys of one command would have to share a slot,
    /// and would fail together while it moves.
    fn keys_per_command(&self) -> usize {
        if self.is_cluster() { 1 } else { 500 }
    }
}

fn parse<T: FromRedisValue>(reply: Value) -> Result<T, Error> {
    T::from_redis_value(reply).map_err(|_| unexpected())
}

fn unexpected() -> Error {
    Error::store("Redis gave an unexpected reply")
}

/// A little-endian number of up to eight bytes.
fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn node_name(node: u64) -> String {
    format!("{node:016x}")
}

fn node_id(name: &[u8]) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(name).ok()?, 16).ok()
}

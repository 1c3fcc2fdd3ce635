//! Redis Cluster: three primaries with a replica each.
//!
//! The nodes are patient except while a method here waits for them, so a busy machine causes no failover of its own.

use redis::Value;

use crate::port::Port;
use crate::redis::addresses;
use crate::{Redis, eventually};

const SHARDS: usize = 3;
const SLOTS: usize = 16_384;
const PATIENT_MS: &str = "30000";
const HASTY_MS: &str = "1000";
const SETTINGS: &str = "--cluster-enabled yes --cluster-replica-validity-factor 0 \
    --cluster-allow-replica-migration no --cluster-port";

/// Redis Cluster.
pub struct Cluster {
    nodes: Vec<Redis>,
    _bus_ports: Vec<Port>,
}

/// A run of slots, and the port of the primary that serves it.
type Span = (std::ops::RangeInclusive<u16>, u16);

impl Cluster {
    /// Starts the nodes, and waits until every slot is served and replicated.
    pub fn start() -> Self {
        let bus_ports: Vec<_> = (0..2 * SHARDS).map(|_| Port::claim()).collect();
        let mut nodes: Vec<Redis> = Vec::new();
        for (index, bus) in bus_ports.iter().enumerate() {
            let bus = bus.number.to_string();
            let node = Redis::with(&SETTINGS.split(' ').chain([bus.as_str()]).collect::<Vec<_>>());
            node.command(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
            if index < SHARDS {
                let (first, last) = (index * SLOTS / SHARDS, (index + 1) * SLOTS / SHARDS - 1);
                node.command(&["CLUSTER", "ADDSLOTSRANGE", &first.to_string(), &last.to_string()]);
            }
            for earlier in &nodes {
                earlier.command(&["CLUSTER", "MEET", "127.0.0.1", &node.port().to_string(), &bus]);
            }
            nodes.push(node);
        }
        for (primary, replica) in nodes.iter().zip(&nodes[SHARDS..]) {
            let primary = id(primary);
            eventually("a replica meets its primary", || {
                replica.query::<()>(&["CLUSTER", "REPLICATE", &primary]).is_ok()
            });
        }
        let cluster = Self { nodes, _bus_ports: bus_ports };
        cluster.heal();
        cluster
    }

    /// `redis+cluster://HOST:PORT,HOST:PORT,...`, naming every node.
    pub fn url(&self) -> String {
        format!("redis+cluster://{}", addresses(&self.nodes))
    }

    /// All six nodes.
    pub fn nodes(&self) -> &[Redis] {
        &self.nodes
    }

    /// The nodes that serve slots.
    pub fn primaries(&self) -> Vec<&Redis> {
        let spans = self.agreed_spans();
        self.nodes
            .iter()
            .filter(|node| spans.iter().any(|(_, port)| *port == node.port()))
            .collect()
    }

    /// Runs a command on every primary, and gives their replies.
    pub fn on_primaries(&self, words: &[&str]) -> Vec<String> {
        self.primaries().iter().map(|primary| primary.command(words)).collect()
    }

    /// The slot that `key` hashes to.
    pub fn slot_of(&self, key: &str) -> u16 {
        let node = self.live_nodes().next().expect("a live node");
        node.query(&["CLUSTER", "KEYSLOT", key]).expect("hash a key")
    }

    /// The primary that serves `slot`.
    pub fn primary_of(&self, slot: u16) -> &Redis {
        let (_, port) = self
            .agreed_spans()
            .into_iter()
            .find(|(slots, _)| slots.contains(&slot))
            .expect("a served slot");
        self.nodes.iter().find(|node| node.port() == port).expect("one of our nodes")
    }

    /// Kills the primary of `slot`, and waits until its replica has taken over.
    pub fn fail_over(&self, slot: u16) {
        self.fail_over_by(slot, Redis::kill);
    }

    /// A failover after another fault in the primary, such as [`Redis::pause`].
    pub fn fail_over_by(&self, slot: u16, fault: impl FnOnce(&Redis)) {
        let old = self.primary_of(slot);
        fault(old);
        self.hurry_until("the replica is promoted", || {
            self.primary_of(slot).port() != old.port() && self.is_serving()
        });
    }

    /// Keeps further writes from the replica of `slot`, so that a failover loses them, and gives that replica.
    /// [`Redis::allow_replication`] undoes it.
    pub fn stop_replication(&self, slot: u16) -> &Redis {
        let primary = Some(self.primary_of(slot).port().to_string());
        let replica = self.live_nodes().find(|node| node.info("master_port") == primary);
        let replica = replica.expect("a replica");
        replica.command(&["CONFIG", "SET", "masteruser", "nobody", "masterauth", "wrong"]);
        replica.command(&["CLIENT", "KILL", "TYPE", "master"]);
        replica
    }

    /// Brings back every killed or paused node, and waits until another failover is possible.
    pub fn heal(&self) {
        self.nodes.iter().for_each(Redis::revive);
        let knows_replicas = |node: &Redis| {
            let view = node.command(&["CLUSTER", "NODES"]);
            view.matches("slave").count() == SHARDS && !view.contains("fail")
        };
        self.hurry_until("the cluster is whole", || {
            self.nodes.iter().filter(|node| node.is_following()).count() == SHARDS
                && self.nodes.iter().all(knows_replicas)
                && self.is_serving()
        });
    }

    /// Starts moving `slot` to another primary, and leaves it so: keys that the source lacks get `ASK`.
    pub fn begin_migration(&self, slot: u16) -> Migration<'_> {
        let (source, primaries) = (self.primary_of(slot), self.primaries());
        let position =
            primaries.iter().position(|node| node.port() == source.port()).expect("a primary");
        let target = primaries[(position + 1) % primaries.len()];
        let migration = Migration { cluster: self, slot: slot.to_string(), source, target };
        target.command(&["CLUSTER", "SETSLOT", &migration.slot, "IMPORTING", &id(source)]);
        source.command(&["CLUSTER", "SETSLOT", &migration.slot, "MIGRATING", &id(target)]);
        migration
    }

    /// The node timeout also sets how often nodes gossip.
    fn hurry_until(&self, what: &str, condition: impl FnMut() -> bool) {
        let set_timeout = |milliseconds| {
            for node in self.live_nodes() {
                node.command(&["CONFIG", "SET", "cluster-node-timeout", milliseconds]);
            }
        };
        set_timeout(HASTY_MS);
        eventually(what, condition);
        set_timeout(PATIENT_MS);
    }

    fn is_serving(&self) -> bool {
        self.live_nodes()
            .all(|node| node.command(&["CLUSTER", "INFO"]).contains("cluster_state:ok"))
    }

    fn agreed_spans(&self) -> Vec<Span> {
        let mut views = Vec::new();
        eventually("the nodes agree on the slots", || {
            views = self.live_nodes().map(spans).collect();
            views.dedup();
            views.len() == 1 && views[0].is_some()
        });
        views.remove(0).expect("agreed")
    }

    fn live_nodes(&self) -> impl Iterator<Item = &Redis> {
        self.nodes.iter().filter(|node| node.is_up())
    }
}

/// A slot on its way from one primary to another. Dropping this leaves it half-way.
pub struct Migration<'a> {
    cluster: &'a Cluster,
    slot: String,
    /// The primary that the slot leaves.
    pub source: &'a Redis,
    /// The primary that it goes to.
    pub target: &'a Redis,
}

impl Migration<'_> {
    /// Moves one key of the slot, if it exists.
    pub fn move_key(&self, key: impl AsRef<[u8]>) {
        let mut migrate = redis::cmd("MIGRATE");
        migrate
            .arg("127.0.0.1")
            .arg(self.target.port())
            .arg(key.as_ref())
            .arg(&["0", "30000", "REPLACE"]);
        self.source.send::<()>(&migrate).expect("migrate a key");
    }

    /// Moves up to `limit` of the slot's keys, and says how many there were.
    pub fn move_keys(&self, limit: usize) -> usize {
        let keys = self.source.query::<Vec<Vec<u8>>>(&[
            "CLUSTER",
            "GETKEYSINSLOT",
            &self.slot,
            &limit.to_string(),
        ]);
        let keys = keys.expect("list a slot's keys");
        keys.iter().for_each(|key| self.move_key(key));
        keys.len()
    }

    /// Moves the remaining keys, and gives the slot to the target.
    pub fn finish(self) {
        while self.move_keys(100) > 0 {}
        let others =
            self.cluster.primaries().into_iter().filter(|node| node.port() != self.target.port());
        let owner = id(self.target);
        for primary in [self.target].into_iter().chain(others) {
            primary.command(&["CLUSTER", "SETSLOT", &self.slot, "NODE", &owner]);
        }
        let slot = self.slot.parse().expect("a slot");
        eventually("the target owns the slot", || {
            self.cluster.primary_of(slot).port() == self.target.port()
        });
    }
}

fn id(node: &Redis) -> String {
    node.command(&["CLUSTER", "MYID"])
}

/// Who serves what in one node's view, or `None` while it can't say.
fn spans(node: &Redis) -> Option<Vec<Span>> {
    let number = |value: &Value| redis::from_redis_value_ref::<u16>(value).ok();
    let span = |row: &Vec<Value>| {
        Some((number(&row[0])?..=number(&row[1])?, number(&row[2].as_sequence()?[1])?))
    };
    node.query::<Vec<Vec<Value>>>(&["CLUSTER", "SLOTS"]).ok()?.iter().map(span).collect()
}

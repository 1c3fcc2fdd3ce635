//! A primary, a replica and three sentinels.
//!
//! The sentinels are patient except during [`Sentinel::fail_over`], so a busy machine causes no failover of its own.

use crate::redis::addresses;
use crate::{Redis, eventually};

const PATIENT_MS: &str = "30000";
const HASTY_MS: &str = "500";
/// Sentinels learn of each other sooner, and don't suspend failovers because the machine stalled.
const TIMERS: &str =
    "SENTINEL DEBUG INFO-PERIOD 200 PUBLISH-PERIOD 200 ASK-PERIOD 200 TILT-TRIGGER 60000";

/// Redis under Sentinel.
pub struct Sentinel {
    servers: [Redis; 2],
    sentinels: [Redis; 3],
}

impl Sentinel {
    /// The name under which the sentinels know the primary.
    pub const NAME: &str = "shed";

    /// Starts the servers, and waits until a failover is possible.
    pub fn start() -> Self {
        let servers = [Redis::start(), Redis::start()];
        let port = servers[0].port().to_string();
        servers[1].command(&["REPLICAOF", "127.0.0.1", &port]);
        let sentinels = std::array::from_fn(|_| {
            let sentinel = Redis::from_config("", &["--sentinel"]);
            sentinel.command(&TIMERS.split(' ').collect::<Vec<_>>());
            sentinel.command(&["SENTINEL", "MONITOR", Self::NAME, "127.0.0.1", &port, "2"]);
            sentinel
        });
        let group = Self { servers, sentinels };
        group.set("failover-timeout", "2000");
        group.set("down-after-milliseconds", PATIENT_MS);
        group.wait_until_whole();
        group
    }

    /// `redis+sentinel://HOST:PORT,HOST:PORT,HOST:PORT/NAME`.
    pub fn url(&self) -> String {
        format!("redis+sentinel://{}/{}", addresses(&self.sentinels), Self::NAME)
    }

    /// The server that the sentinels call the primary.
    pub fn primary(&self) -> &Redis {
        let mut primary = None;
        eventually("the sentinels agree on a primary", || {
            let named = |port| self.live_sentinels().all(|sentinel| primary_port(sentinel) == port);
            primary = self.servers.iter().find(|server| named(server.port()));
            primary.is_some()
        });
        primary.expect("agreed")
    }

    /// The other server.
    pub fn replica(&self) -> &Redis {
        &self.servers[usize::from(self.primary().port() == self.servers[0].port())]
    }

    /// The sentinels themselves.
    pub fn sentinels(&self) -> &[Redis] {
        &self.sentinels
    }

    /// Runs a command on the one primary; shaped like [`Cluster::on_primaries`](crate::Cluster::on_primaries).
    #[track_caller]
    pub fn on_primaries(&self, words: &[&str]) -> Vec<String> {
        vec![self.primary().command(words)]
    }

    /// Kills the primary, and waits until the replica has taken over.
    pub fn fail_over(&self) {
        self.fail_over_by(Redis::kill);
    }

    /// A failover after another fault in the primary, such as [`Redis::pause`].
    pub fn fail_over_by(&self, fault: impl FnOnce(&Redis)) {
        let heir = self.replica().port();
        fault(self.primary());
        self.set("down-after-milliseconds", HASTY_MS);
        eventually("the replica is promoted", || self.primary().port() == heir);
        self.set("down-after-milliseconds", PATIENT_MS);
    }

    /// Brings the killed or paused server back as the replica, and waits until another failover is possible.
    pub fn heal(&self) {
        let (replica, port) = (self.replica(), self.primary().port().to_string());
        replica.add_config(&format!("replicaof 127.0.0.1 {port}"));
        replica.revive();
        // The sentinels order the same, and drop the server's clients as they do.
        eventually("the old primary is demoted", || {
            replica.query::<()>(&["REPLICAOF", "127.0.0.1", &port]).is_ok()
        });
        self.wait_until_whole();
    }

    fn wait_until_whole(&self) {
        let replica = self.replica();
        eventually("the replica follows", || replica.is_following());
        for sentinel in self.live_sentinels() {
            let ask = |about| sentinel.command(&["SENTINEL", about, Self::NAME]);
            eventually("a sentinel knows the others and the replica", || {
                let replicas = ask("REPLICAS");
                ask("MASTER").contains("num-other-sentinels\n2\n")
                    && replicas.contains("flags\nslave\n")
                    && replicas.contains("master-link-status\nok\n")
            });
        }
    }

    fn set(&self, option: &str, value: &str) {
        for sentinel in self.live_sentinels() {
            sentinel.command(&["SENTINEL", "SET", Self::NAME, option, value]);
        }
    }

    fn live_sentinels(&self) -> impl Iterator<Item = &Redis> {
        self.sentinels.iter().filter(|sentinel| sentinel.is_up())
    }
}

fn primary_port(sentinel: &Redis) -> u16 {
    let address =
        sentinel.query::<(String, u16)>(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", Sentinel::NAME]);
    address.expect("ask a sentinel for the primary").1
}

//! What goes wrong in a round.

use std::time::Duration;

use testkit::Redis;
use tokio::time::sleep;

use crate::database::Database;
use crate::machine::Core;
use crate::server::Node;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    FlushRedis,
    RestartRedis,
    PauseNode,
    KillNode,
    PauseRedis,
    CutConnections,
    /// The table of another cache.
    LockTable,
}

impl Fault {
    /// Emptying Redis would hide its growth, so that happens only in the first third of the run.
    pub fn of(round: usize, rounds: usize) -> Self {
        use Fault::*;
        let all =
            [FlushRedis, RestartRedis, PauseNode, KillNode, PauseRedis, CutConnections, LockTable];
        let allowed = if round < rounds / 3 { &all[..] } else { &all[2..] };
        allowed[round % allowed.len()]
    }

    /// Whether the healthy cache must fail no read, and the fleet keep to its limit on connections.
    pub fn is_contained(self) -> bool {
        matches!(self, Self::LockTable)
    }

    pub async fn strike(self, nodes: &mut [Node], redis: &Redis, database: &Database) {
        sleep(Duration::from_secs(1)).await;
        match self {
            Self::FlushRedis => _ = redis.command(&["FLUSHALL"]),
            Self::RestartRedis => Core::Server.start(|| redis.restart()),
            Self::PauseNode => {
                nodes[1].process.pause();
                // Longer than `liveness`.
                sleep(Duration::from_secs(4)).await;
                nodes[1].process.resume();
            }
            // Always the same one, so that the others live long enough to show a leak.
            Self::KillNode => nodes[2].restart().await,
            Self::PauseRedis => {
                redis.pause();
                sleep(Duration::from_secs(2)).await;
                redis.resume();
            }
            Self::LockTable => {
                const LOCK: &str = "BEGIN; LOCK locked; SELECT pg_sleep(8); COMMIT";
                let client = database.pool.get().await.expect("connect to PostgreSQL");
                client.batch_execute(LOCK).await.expect("lock a table");
            }
            Self::CutConnections => {
                redis.command(&["CLIENT", "KILL", "TYPE", "normal"]);
                redis.command(&["CLIENT", "KILL", "TYPE", "pubsub"]);
                database.postgres.execute(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                     WHERE datname = current_database() AND pid <> pg_backend_pid()",
                );
            }
        }
    }
}

//! What nodes tell each other, through the log, about following an origin. Nodes that follow one database
//! for the same caches are a group, and have one leader. `tasks/follow` says what they do with these.

use serde::{Deserialize, Serialize};

use super::Declaration;
use crate::base::TagId;
use crate::store::Position;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum FollowMessage {
    /// A node asks every leader of the origin for a heartbeat that covers this record.
    Sync { node: u64, number: u64 },
    /// Every commit from before `time` has been invalidated. By then the leader had applied the log up to
    /// `covers`. Times are in microseconds by the store's clock.
    Heartbeat { group: u64, time: i64, covers: Position, leader: String },
    /// Heartbeats are overdue. Members that have no recent one serve only what is loaded after this record.
    /// Its `marks` end the values that were built from the group's caches. A member that has just joined
    /// gives none, since its leader may well be working.
    Window { group: u64, time: i64, marks: Vec<TagId> },
    /// A leader starts afresh, so the origin may have moved. This is for all its groups.
    Reconnect,
    /// The leader is closing, and another can go on from here.
    Handover { group: u64, position: Vec<u8> },
    /// A new leader is about to do that, or has done it.
    Successor { group: u64, has_begun: bool },
    /// The leader has left the group, and nobody went on. Any member that is left loses its right to answer, so a
    /// `sync` need not wait for that to run out. The `marks` are as a window's.
    End { group: u64, marks: Vec<TagId> },
    /// A `sync` has had no heartbeat from some group. The `marks` are those of the caches that no leader has
    /// answered for.
    Unanswered { marks: Vec<TagId> },
}

/// No method may wait: they run on the thread that keeps presence.
pub(crate) trait FollowListener: Send + Sync {
    fn hear(&self, origin: &str, at: Position, message: &FollowMessage);

    /// The messages up to here may have been missed.
    fn reset(&self, at: Position);

    /// The groups that this node is in, and their caches.
    fn declarations(&self) -> Vec<Declaration>;

    /// Whether no leader on this node is still handing over.
    fn is_idle(&self) -> bool;
}

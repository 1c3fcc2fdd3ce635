//! Copies of the rows that end only by their tags. They are held to the same history as the rows.

use std::io;

use testkit::eventually;
use testkit::history::{Action, Answer};

use super::traffic::Traffic;
use crate::client::{Claimed, Client, Reply};

/// `derived:KEY` is built from `row:KEY` as the next node serves it, and has that name as its tag.
/// `tagged:KEY` is read from the table, and ends with a purge of `of:KEY`.
pub const CACHES: [&str; 2] = ["derived", "tagged"];
pub const CONFIG: &str = "
    origin.app = { url = 'client://' }
    cache.derived = { origin = 'app', ttl = '1h', absent_ttl = '1h' }
    cache.tagged = { origin = 'app', ttl = '1h', absent_ttl = '1h', tags = ['of:{key}'] }";

pub fn answer(value: Option<&str>) -> Answer {
    value.map_or(Answer::Absent, |it| Answer::Row { version: it.parse().unwrap(), period: 0 })
}

impl Traffic {
    /// Claims a copy until the node has it.
    pub fn hold_copy(&self, node: usize, cache: &str, key: u64) {
        eventually("a node has a copy", || {
            self.read_copy(node, &mut self.nodes[node].client(), cache, key).unwrap_or(false)
        });
    }

    /// Claims a copy, and fills it if it is told to. Says whether the node had it.
    pub fn read_copy(
        &self,
        node: usize,
        client: &mut Client,
        cache: &str,
        key: u64,
    ) -> io::Result<bool> {
        let read = self.history.begin(Action::Read { node, key });
        let token = match client.try_call(&format!("SHED.CLAIM {cache}:{key}"))?.claimed() {
            Ok(Claimed::Value(value)) => {
                read.answer(answer(value.as_deref()));
                return Ok(true);
            }
            Ok(Claimed::Load(token)) => token,
            // The client that loads it may be waiting for a node that is paused.
            Err(error) if error.is_error("OVERLOADED") || error.is_error("TIMEOUT") => {
                return Ok(false);
            }
            Err(error) => panic!("node {node} answered {error:?}"),
        };
        let (value, tags) = if cache == "derived" {
            let mut next = Client::connect(self.nodes[(node + 1) % self.nodes.len()].port)?;
            (next.try_call(&format!("GET row:{key}"))?, format!("TAGS row:{key}"))
        } else {
            (self.table.row(key).map_or(Reply::Nil, Reply::Text), String::new())
        };
        let filled = client.try_call(&match value {
            Reply::Text(version) => format!("SHED.FILL {token} {version} {tags}"),
            Reply::Nil => format!("SHED.ABSENT {token} {tags}"),
            // The caller then closes its connection, which hands the load on.
            _ => return Err(io::Error::other("the row could not be read")),
        })?;
        assert!(filled == Reply::text(0) || filled == Reply::text(1), "{filled:?}");
        Ok(false)
    }
}

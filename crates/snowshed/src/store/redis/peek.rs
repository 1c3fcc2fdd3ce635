//! Reads entries with plain commands, which costs Redis a third of what a script does. Whatever is
//! not a clear hit is left to the claim script. `entry.lua` gives the layout.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use redis::{Value, cmd};

use super::address::Server;
use super::script::IDENTIFY;
use super::{Redis, number, parse};
use crate::store::{Claim, FORMAT, Fill};

const HEADER: usize = 13;
/// A slot's length up to its error.
const FIXED: usize = 39;

/// The fill that a slot's kind, life and bytes stand for.
pub fn fill(kind: u8, life_ms: u64, bytes: Vec<u8>) -> Fill {
    Fill {
        value: (kind & 1 == 1).then_some(bytes),
        life: Duration::from_millis(life_ms),
        firm: kind > 4,
    }
}

pub fn kind(fill: &Fill) -> u8 {
    (if fill.value.is_some() { 1 } else { 2 }) + if fill.firm { 4 } else { 0 }
}

impl Redis {
    pub(super) async fn peek(&self, claims: &[Claim]) -> Vec<Option<Fill>> {
        let mut hits = vec![None; claims.len()];
        let Ok(routes) = self.work.topology.routes(self.work.timeout).await else { return hits };
        let mut shards = BTreeMap::<&Server, Vec<usize>>::new();
        if self.is_cluster() {
            for (index, claim) in claims.iter().enumerate() {
                let slot = self.with_key(&claim.lease.key, |_, slot| slot);
                shards.entry(routes.primary(slot)).or_default().push(index);
            }
        } else {
            shards.insert(routes.primary(0), (0..claims.len()).collect());
        }
        let reads = shards.iter().map(|(server, indexes)| self.peek_shard(server, claims, indexes));
        for (index, hit) in join_all(reads).await.into_iter().flatten().flatten() {
            hits[index] = Some(hit);
        }
        hits
    }

    async fn peek_shard(
        &self,
        server: &Server,
        claims: &[Claim],
        indexes: &[usize],
    ) -> Option<Vec<(usize, Fill)>> {
        let mut pipeline = redis::pipe();
        for indexes in indexes.chunks(self.keys_per_command()) {
            let mut read = cmd("MGET");
            for &index in indexes {
                self.add_key(&mut read, &claims[index].lease.key);
            }
            pipeline.add_command(read);
        }
        // After the reads and on their connection, so it is the same server, and no older than they.
        pipeline.cmd("EVALSHA").arg(&IDENTIFY.hash).arg(0);
        let mut replies = self.work.send(server, &pipeline, self.work.timeout).await.ok()?;
        let mut identity = replies.pop()?;
        if matches!(&identity, Value::ServerError(error) if error.code() == "NOSCRIPT") {
            pipeline.cmd("EVAL").arg(&IDENTIFY.source).arg(0);
            replies = self.work.send(server, &pipeline, self.work.timeout).await.ok()?;
            identity = replies.pop()?;
        }
        let (replication_id, now): (Vec<u8>, u64) = parse(identity).ok()?;
        let header = [&[FORMAT], &replication_id[..]].concat();

        let mut hits = Vec::with_capacity(indexes.len());
        for (indexes, reply) in indexes.chunks(self.keys_per_command()).zip(replies) {
            let Value::Array(entries) = reply else { continue };
            for (&index, entry) in indexes.iter().zip(entries) {
                if let Value::BulkString(entry) = entry
                    && entry.starts_with(&header)
                {
                    hits.extend(find_hit(entry, &claims[index], now).map(|hit| (index, hit)));
                }
            }
        }
        Some(hits)
    }
}

fn find_hit(mut entry: Vec<u8>, claim: &Claim, now: u64) -> Option<Fill> {
    let mut at = HEADER;
    loop {
        let slot = entry.get(at..at + FIXED)?;
        let length_at = at + FIXED + number(&slot[37..39]) as usize;
        let start = length_at + 4;
        let end = start + number(entry.get(length_at..start)?) as usize;
        if slot[..8] == claim.lease.stamp.to_le_bytes() {
            let (kind, life) = (slot[18], number(&slot[31..37]).saturating_sub(now));
            let needed = if kind > 4 { 0 } else { claim.fresh_for.as_millis() as u64 };
            if kind == 0 || life <= needed || end > entry.len() {
                return None;
            }
            entry.truncate(end);
            entry.drain(..start);
            return Some(fill(kind, life, entry));
        }
        at = end;
    }
}

//! Claims by plain commands, which cost Redis a third of what a script does: `MGET` for hits, and
//! `SET NX` for the leases of keys that hold nothing. All else is left to the claim script.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use redis::{Cmd, Pipeline, RedisResult, Value, cmd};

use super::address::Server;
use super::failure::explain;
use super::layout::{self, Identity};
use super::script::IDENTIFY;
use super::{Redis, parse};
use crate::base::Error;
use crate::store::{Claim, Claimed, GRACE};

/// `None` is for the script to answer.
pub type PlainAnswer = Option<Result<Claimed, Error>>;

type Pairs<'a> = Vec<(&'a Claim, &'a mut PlainAnswer)>;

fn hit(entry: Vec<u8>, identity: &Identity, claim: &Claim) -> PlainAnswer {
    layout::find_hit(entry, identity, claim).map(Ok)
}

impl Redis {
    pub(super) async fn claim_plainly(
        &self,
        claims: &[Claim],
        length: Duration,
    ) -> Vec<PlainAnswer> {
        let mut answers = vec![None; claims.len()];
        let Ok(routes) = self.work.topology.routes(self.work.timeout).await else { return answers };
        let mut shards = BTreeMap::<&Server, Vec<_>>::new();
        let pairs = claims.iter().zip(&mut answers);
        if self.is_cluster() {
            for (claim, answer) in pairs {
                let slot = self.with_key(&claim.lease.key, |_, slot| slot);
                shards.entry(routes.primary(slot)).or_default().push((claim, answer));
            }
        } else {
            shards.insert(routes.primary(0), pairs.collect());
        }
        join_all(shards.into_iter().map(|(server, pairs)| self.claim_at(server, pairs, length)))
            .await;
        answers
    }

    async fn claim_at(&self, server: &Server, mut pairs: Pairs<'_>, length: Duration) {
        if length.is_zero() {
            if self.read_at(server, &mut pairs).await.is_some() {
                pairs.into_iter().for_each(|(_, answer)| *answer = Some(Ok(Claimed::Leased)));
            }
            return;
        }
        let count = pairs.len();
        // While most keys hold nothing, reading them first would be a wasted round trip.
        let identity = match self.identity(server).filter(|_| self.mostly_empty.load(Relaxed)) {
            None => self.read_at(server, &mut pairs).await,
            known => known,
        };
        let taken = match identity.filter(|_| !pairs.is_empty()) {
            Some(identity) => self.lease_at(server, pairs, &identity, length).await,
            None => 0,
        };
        self.mostly_empty.store(2 * taken > count, Relaxed);
    }

    /// Answers the hits, and leaves in `pairs` the keys that hold nothing.
    async fn read_at(&self, server: &Server, pairs: &mut Pairs<'_>) -> Option<Identity> {
        // One command, unless this is a cluster.
        let width = if self.is_cluster() { 1 } else { pairs.len().max(1) };
        let read = |pairs: &[(&Claim, _)]| {
            let mut read = Cmd::with_capacity(pairs.len() + 1, 32 * pairs.len());
            read.arg("MGET");
            pairs.iter().for_each(|(claim, _)| _ = self.add_key(&mut read, &claim.lease.key));
            read
        };
        let reads = pairs.chunks(width).map(read).collect();
        let (replies, identity) = self.identified(server, reads, pairs.first()?.0).await.ok()?;
        let identity = identity?;
        let entries = |reply: Value| reply.into_sequence().unwrap_or_else(|error| vec![error]);
        let mut entries = replies.into_iter().flat_map(entries);
        pairs.retain_mut(|(claim, answer)| match entries.next() {
            Some(Value::BulkString(entry)) => {
                **answer = hit(entry, &identity, claim);
                false
            }
            other => other == Some(Value::Nil),
        });
        Some(identity)
    }

    /// Returns how many leases it took. `assumed` is what the server is believed to be.
    async fn lease_at(
        &self,
        server: &Server,
        pairs: Pairs<'_>,
        assumed: &Identity,
        length: Duration,
    ) -> usize {
        let (mut entry, life) = (Vec::new(), layout::millis(length + GRACE));
        let mut take = |claim: &Claim| {
            let mut take = Cmd::with_capacity(7, 128);
            self.add_key(take.arg("SET"), &claim.lease.key);
            entry.clear();
            layout::put_bare_lease(&mut entry, assumed, &claim.lease, length);
            take.arg(&entry).arg(&["NX", "GET", "PX"]).arg(life);
            take
        };
        let takes = pairs.iter().map(|(claim, _)| take(claim)).collect();
        let (replies, identity) = match self.identified(server, takes, pairs[0].0).await {
            Ok((replies, Some(identity))) => (replies, identity),
            Ok((_, None)) => return 0,
            Err(error) => {
                // The commands may yet run, so their tokens must not be used.
                pairs.into_iter().for_each(|(_, answer)| *answer = Some(Err(explain(&error))));
                return 0;
            }
        };
        let mut taken = 0;
        for ((claim, answer), reply) in pairs.into_iter().zip(replies) {
            *answer = match reply {
                Value::Nil if identity.is(assumed) => Some(Ok(Claimed::Leased)),
                Value::BulkString(entry) => hit(entry, &identity, claim),
                _ => None,
            };
            taken += usize::from(matches!(answer, Some(Ok(Claimed::Leased))));
        }
        taken
    }

    /// Sends commands, and learns which primary ran them, if one did. The script that says so is given
    /// the key of `one_claim`, since some services refuse a script that has no key.
    async fn identified(
        &self,
        server: &Server,
        commands: Vec<Cmd>,
        one_claim: &Claim,
    ) -> RedisResult<(Vec<Value>, Option<Identity>)> {
        let mut pipeline = Pipeline::with_capacity(commands.len() + 1);
        commands.into_iter().for_each(|command| _ = pipeline.add_command(command));
        // After them and on their connection, so it is the same server, and no older than they.
        let loaded = self.identities.lock().contains_key(server);
        let (call, script) =
            if loaded { ("EVALSHA", &IDENTIFY.hash) } else { ("EVAL", &IDENTIFY.source) };
        let mut identify = cmd(call);
        self.add_key(identify.arg(script).arg(1), &one_claim.lease.key);
        pipeline.add_command(identify);
        let mut replies = self.work.send(server, &pipeline, self.work.timeout).await?;
        let identity = replies.pop().and_then(|reply| parse::<(Vec<u8>, u64)>(reply).ok());
        let identity =
            identity.and_then(|(replication_id, millis)| Identity::new(&replication_id, millis));
        match identity {
            Some(identity) => self.identities.lock().insert(server.clone(), identity),
            None => self.identities.lock().remove(server),
        };
        Ok((replies, identity))
    }

    /// What a server was lately found to be.
    pub(super) fn identity(&self, server: &Server) -> Option<Identity> {
        self.identities.lock().get(server)?.now()
    }
}

//! The shared tier on Redis. Each script's file gives its arguments and replies.

use std::time::Duration;

use ::redis::{Cmd, Value, cmd};

use super::link::{Link, Request};
use super::script::{self, Script};
use super::{Redis, layout, number, parse, unexpected};
use crate::base::Error;
use crate::store::*;

/// Fewer fills than this go with the claims, so that a quiet node's next claim comes after them.
const BULK: usize = 32;

impl Redis {
    /// Calls of an entry script. `add` adds an item's arguments, given its slot and a buffer to use.
    fn entry_requests<T>(
        &self,
        (script, first): (&'static Script, &str),
        items: &[T],
        key: impl Fn(&T) -> &StoreKey,
        mut add: impl FnMut(&T, u16, &mut Cmd, &mut Vec<u8>),
    ) -> Vec<Request> {
        let mut buffer = Vec::new();
        let request = |items: &[T]| {
            let mut request = Request::script(0, script, items.len());
            items
                .iter()
                .for_each(|item| request.slot = self.add_key(&mut request.command, key(item)));
            request.command.arg(first);
            for item in items {
                buffer.clear();
                add(item, request.slot, &mut request.command, &mut buffer);
            }
            request
        };
        items.chunks(self.keys_per_command()).map(request).collect()
    }

    /// Runs requests that have a reply for each of their keys, or one number for them all.
    async fn for_each_key<T>(
        &self,
        link: &Link,
        requests: &[Request],
        count: usize,
        read: impl Fn(Value) -> Option<T>,
    ) -> Vec<Result<T, Error>> {
        let mut answers = Vec::with_capacity(count);
        for reply in link.run(requests).await {
            let keys = self.keys_per_command().min(count - answers.len());
            match reply {
                Ok(Value::Array(replies)) if replies.len() == keys => {
                    answers.extend(
                        replies.into_iter().map(|reply| read(reply).ok_or_else(unexpected)),
                    );
                }
                Ok(all @ Value::Int(_)) => {
                    answers.extend((0..keys).map(|_| read(all.clone()).ok_or_else(unexpected)))
                }
                other => {
                    let error = other.err().unwrap_or_else(unexpected);
                    answers.extend((0..keys).map(|_| Err(error.clone())));
                }
            }
        }
        answers
    }

    async fn claim_by_script(
        &self,
        claims: &[&Claim],
        length: Duration,
    ) -> Vec<Result<Claimed, Error>> {
        let script = (&*script::CLAIM, &*length.as_millis().to_string());
        let mut requests = self.entry_requests(
            script,
            claims,
            |claim| &claim.lease.key,
            |claim, _, command, bytes| {
                layout::put_lease(bytes, &claim.lease);
                bytes.extend_from_slice(&claim.rejected.unwrap_or(0).to_le_bytes());
                bytes.push(claim.failures_seen.unwrap_or(u8::MAX));
                command.arg(&*bytes);
            },
        );
        // A late copy of a claim would bring back a token that an invalidation had ended.
        requests.iter_mut().for_each(|request| request.repeatable = false);
        self.for_each_key(&self.work, &requests, claims.len(), claimed).await
    }
}

fn claimed(reply: Value) -> Option<Claimed> {
    use Value::{Array, BulkString, Int};
    let Array(mut parts) = reply else { return (reply == Int(0)).then_some(Claimed::Leased) };
    Some(match &mut parts[..] {
        [Int(1), BulkString(filled_by), Int(life), BulkString(bytes)] => Claimed::Hit {
            bytes: std::mem::take(bytes),
            life: Duration::from_millis(*life as u64),
            filled_by: number(filled_by),
        },
        [Int(2), BulkString(token), Int(remaining), Int(failures)] => Claimed::Busy {
            token: number(token),
            remaining: Duration::from_millis(*remaining as u64),
            failures: *failures as u8,
        },
        [Int(3), BulkString(error)] => Claimed::Failed(std::mem::take(error)),
        [Int(4), BulkString(error)] => Claimed::LeasedAfter(std::mem::take(error)),
        _ => return None,
    })
}

fn held(reply: Value) -> Option<bool> {
    Some(reply == Value::Int(1))
}

impl Entries for Redis {
    fn claim<'a>(&'a self, claims: &'a [Claim], length: Duration) -> Answers<'a, Claimed> {
        Box::pin(async move {
            let answers = self.claim_plainly(claims, length).await;
            let rest = claims.iter().zip(&answers).filter(|(_, answer)| answer.is_none());
            let rest: Vec<_> = rest.map(|(claim, _)| claim).collect();
            let mut rest = if rest.is_empty() {
                Vec::new()
            } else {
                self.claim_by_script(&rest, length).await
            }
            .into_iter();
            answers.into_iter().filter_map(|answer| answer.or_else(|| rest.next())).collect()
        })
    }

    fn extend<'a>(&'a self, leases: &'a [Lease], length: Duration) -> Answers<'a, bool> {
        let script = (&*script::EXTEND, &*length.as_millis().to_string());
        let requests = self.entry_requests(
            script,
            leases,
            |lease| &lease.key,
            |lease, _, command, bytes| {
                layout::put_lease(bytes, lease);
                command.arg(&*bytes);
            },
        );
        Box::pin(async move { self.for_each_key(&self.work, &requests, leases.len(), held).await })
    }

    fn settle<'a>(&'a self, settlements: &'a [Settlement]) -> Answers<'a, bool> {
        Box::pin(async move {
            let routes = self.work.topology.routes(self.work.timeout).await.ok();
            let mut last = (u16::MAX, None);
            let add = |settlement: &Settlement, slot, command: &mut Cmd, bytes: &mut Vec<u8>| {
                if last.0 != slot {
                    last = (
                        slot,
                        routes.as_ref().and_then(|routes| self.identity(routes.primary(slot))),
                    );
                }
                let identity = last.1.as_ref().filter(|_| layout::is_plain_fill(settlement));
                layout::put_start(bytes, identity, &settlement.lease);
                command.arg(&*bytes).arg(layout::life_of(settlement));
                bytes.clear();
                layout::put_outcome(bytes, identity, settlement);
                command.arg(&*bytes);
            };
            let requests = self.entry_requests(
                (&script::SETTLE, &self.channel),
                settlements,
                |one| &one.lease.key,
                add,
            );
            let is_fill = |one: &Settlement| matches!(one.ending, Ending::Fill { .. });
            if settlements.len() >= BULK && settlements.iter().all(is_fill) {
                let answers =
                    self.for_each_key(&self.bulk, &requests, settlements.len(), held).await;
                // Redis may have no room for another client. A fill that is sent twice is stored once.
                if answers.iter().all(Result::is_ok) {
                    return answers;
                }
            }
            self.for_each_key(&self.work, &requests, settlements.len(), held).await
        })
    }

    fn sizes<'a>(&'a self, keys: &'a [StoreKey]) -> Answers<'a, usize> {
        let request = |key: &StoreKey| {
            let mut request = Request::plain(0, cmd("STRLEN"));
            request.slot = self.add_key(&mut request.command, key);
            request
        };
        let requests: Vec<_> = keys.iter().map(request).collect();
        Box::pin(async move {
            self.work.run(&requests).await.into_iter().map(|reply| parse(reply?)).collect()
        })
    }

    fn inspect<'a>(&'a self, key: &'a StoreKey, stamp: u64) -> Reply<'a, SlotContents> {
        let mut request = Request::script(0, &script::INSPECT, 1);
        request.slot = self.add_key(&mut request.command, key);
        request.command.arg(&stamp.to_le_bytes()[..]);
        Box::pin(async move {
            let (value, life, is_leased, failures, error): (Vec<u8>, u64, bool, u8, Vec<u8>) =
                parse(self.work.run_one(request).await?)?;
            let value = (life > 0).then_some((value, Duration::from_millis(life)));
            Ok(SlotContents { value, is_leased, failure: (failures > 0).then_some(error) })
        })
    }

    fn delete<'a>(&'a self, keys: &'a [StoreKey]) -> Reply<'a, ()> {
        let request = |keys: &[StoreKey]| {
            let mut request = Request::plain(0, cmd("DEL"));
            keys.iter().for_each(|key| request.slot = self.add_key(&mut request.command, key));
            request
        };
        let requests: Vec<_> = keys.chunks(self.keys_per_command()).map(request).collect();
        Box::pin(async move {
            self.work.run(&requests).await.into_iter().try_for_each(|reply| reply.map(drop))
        })
    }
}

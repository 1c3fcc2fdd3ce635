//! The shared tier on Redis. Each script's file gives its arguments and replies.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ::redis::{Value, cmd};

use super::link::Request;
use super::script::{self, Script};
use super::{Redis, number, peek, unexpected};
use crate::Error;
use crate::store::*;

/// Smaller batches say too little about the next one.
const TELLING_BATCH: usize = 8;

fn put_lease(bytes: &mut Vec<u8>, lease: &Lease) {
    bytes.extend_from_slice(&lease.stamp.to_le_bytes());
    bytes.extend_from_slice(&lease.token.to_le_bytes());
}

fn put_millis(bytes: &mut Vec<u8>, span: Duration) {
    bytes.extend_from_slice(&span.as_millis().min(1 << 46).to_le_bytes()[..6]);
}

/// What an entry script takes for each key.
trait Item {
    fn lease(&self) -> &Lease;
    fn put_rest(&self, _bytes: &mut Vec<u8>) {}
}

impl Item for Lease {
    fn lease(&self) -> &Lease {
        self
    }
}

impl Item for &Claim {
    fn lease(&self) -> &Lease {
        &self.lease
    }

    fn put_rest(&self, bytes: &mut Vec<u8>) {
        put_millis(bytes, self.fresh_for);
        bytes.push(self.failures_seen.unwrap_or(u8::MAX));
    }
}

impl Item for Settlement {
    fn lease(&self) -> &Lease {
        &self.lease
    }

    fn put_rest(&self, bytes: &mut Vec<u8>) {
        let mut ends = Duration::MAX;
        let (ending, life, content) = match &self.ending {
            Ending::Fill(fill, instant) => {
                ends = instant
                    .map_or(ends, |instant| instant.as_duration().try_into().unwrap_or_default());
                (peek::kind(fill), fill.life, fill.value.as_deref().unwrap_or_default())
            }
            Ending::Fail(error) => (8, Duration::ZERO, &error[..]),
            Ending::Release => (0, Duration::ZERO, &[][..]),
        };
        bytes.extend_from_slice(&[ending, self.for_waiters.into()]);
        put_millis(bytes, life);
        put_millis(bytes, ends);
        bytes.extend_from_slice(&(content.len() as u32).to_le_bytes());
        bytes.extend_from_slice(content);
    }
}

impl Redis {
    fn entry_requests<I: Item>(
        &self,
        script: &'static Script,
        first: &str,
        items: &[I],
    ) -> Vec<Request> {
        let mut argument = Vec::new();
        let request = |items: &[I]| {
            let mut request = Request::script(0, script, items.len());
            for item in items {
                request.slot = self.add_key(&mut request.command, &item.lease().key);
            }
            request.command.arg(first);
            for item in items {
                argument.clear();
                put_lease(&mut argument, item.lease());
                item.put_rest(&mut argument);
                request.command.arg(&argument);
            }
            request
        };
        items.chunks(self.keys_per_command()).map(request).collect()
    }

    /// Runs requests that have a reply for each of `count` keys in all.
    async fn for_each_key<T>(
        &self,
        requests: Vec<Request>,
        count: usize,
        read: impl Fn(Value) -> Option<T>,
    ) -> Vec<Result<T, Error>> {
        let mut answers = Vec::with_capacity(count);
        for reply in self.work.run(&requests).await {
            let keys = self.keys_per_command().min(count - answers.len());
            match reply {
                Ok(Value::Array(replies)) if replies.len() == keys => {
                    answers.extend(
                        replies.into_iter().map(|reply| read(reply).ok_or_else(unexpected)),
                    );
                }
                other => {
                    let error = other.err().unwrap_or_else(unexpected);
                    answers.extend((0..keys).map(|_| Err(error.clone())));
                }
            }
        }
        answers
    }

    async fn lease(&self, claims: &[&Claim], length: Duration) -> Vec<Result<Claimed, Error>> {
        let mut requests =
            self.entry_requests(&script::CLAIM, &length.as_millis().to_string(), claims);
        // A late copy of a claim would bring back a token that an invalidation had ended.
        requests.iter_mut().for_each(|request| request.repeatable = false);
        self.for_each_key(requests, claims.len(), claimed).await
    }
}

fn claimed(reply: Value) -> Option<Claimed> {
    use Value::{Array, BulkString, Int};
    let Array(mut parts) = reply else { return (reply == Int(0)).then_some(Claimed::Leased) };
    Some(match &mut parts[..] {
        [Int(1), Int(kind), Int(life), BulkString(bytes)] => {
            Claimed::Hit(peek::fill(*kind as u8, *life as u64, std::mem::take(bytes)))
        }
        [Int(2), BulkString(token), Int(remaining), Int(failures)] => Claimed::Busy {
            token: number(token),
            remaining: Duration::from_millis(*remaining as u64),
            failures: *failures as u8,
        },
        [Int(3), BulkString(error)] => Claimed::Failed(std::mem::take(error)),
        _ => return None,
    })
}

fn held(reply: Value) -> Option<bool> {
    Some(reply == Value::Int(1))
}

impl Entries for Redis {
    fn claim<'a>(&'a self, claims: &'a [Claim], length: Duration) -> Answers<'a, Claimed> {
        Box::pin(async move {
            let peeked = self.mostly_hits.load(Relaxed) || claims.len() < TELLING_BATCH;
            let hits = if peeked { self.peek(claims).await } else { vec![None; claims.len()] };
            let missed = claims.iter().zip(&hits).filter(|(_, hit)| hit.is_none());
            let missed: Vec<_> = missed.map(|(claim, _)| claim).collect();
            let leased =
                if missed.is_empty() { Vec::new() } else { self.lease(&missed, length).await };
            if claims.len() >= TELLING_BATCH {
                // Errors count as hits: a full Redis refuses claims, but still answers plain reads.
                let taken = leased.iter().filter(|answer| matches!(answer, Ok(Claimed::Leased)));
                self.mostly_hits.store(taken.count() * 4 < claims.len() * 3, Relaxed);
            }
            let mut leased = leased.into_iter();
            let answer =
                |hit: Option<Fill>| hit.map(|hit| Ok(Claimed::Hit(hit))).or_else(|| leased.next());
            hits.into_iter().filter_map(answer).collect()
        })
    }

    fn extend<'a>(&'a self, leases: &'a [Lease], length: Duration) -> Answers<'a, bool> {
        let requests =
            self.entry_requests(&script::EXTEND, &length.as_millis().to_string(), leases);
        Box::pin(self.for_each_key(requests, leases.len(), held))
    }

    fn settle<'a>(&'a self, settlements: &'a [Settlement]) -> Answers<'a, bool> {
        let requests = self.entry_requests(&script::SETTLE, &self.channel, settlements);
        Box::pin(self.for_each_key(requests, settlements.len(), held))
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

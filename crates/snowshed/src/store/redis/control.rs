//! The control key and blobs on Redis. Each script's file gives its arguments and replies.

use std::time::Duration;

use ::redis::{Value, cmd};
use jiff::Timestamp;

use super::link::{Link, Request};
use super::script::{self, Script};
use super::{Redis, node_id, node_name, number, parse, push, unexpected};
use crate::base::{Error, Rate, micros};
use crate::store::*;

pub const CONTROL_KEY: &[u8] = b"control/fleet";

impl Redis {
    fn control(&self, script: &'static Script, longest: Duration) -> Request {
        let mut request = Request::script(0, script, 1);
        request.slot = self.add_key(&mut request.command, CONTROL_KEY);
        let new_epoch = crate::base::random::seed().max(1).to_le_bytes();
        request.command.arg(&self.channel).arg(&new_epoch[..]).arg(micros(longest));
        // Run twice across a flush, it would start two epochs under one name.
        request.repeatable = false;
        request
    }

    /// Runs a control script, and once more if it fails at once, as on a connection that was closed
    /// while idle.
    async fn run_control(
        &self,
        link: &Link,
        request: impl Fn() -> Request,
    ) -> Result<Value, Error> {
        let started = tokio::time::Instant::now();
        match link.run_one(request()).await {
            Err(_) if started.elapsed() < link.timeout / 4 => link.run_one(request()).await,
            reply => reply,
        }
    }

    fn read_request(&self, from: Position, longest: Duration) -> Request {
        let mut request = self.control(&script::RENEW, longest);
        request.command.arg(&from.epoch.to_le_bytes()[..]).arg(from.index);
        request
    }
}

fn page(reply: Value) -> Result<Page, Error> {
    let (epoch, index, nodes, time, age, longest, gap, items): (
        Vec<u8>,
        _,
        Vec<u8>,
        _,
        _,
        _,
        bool,
        Value,
    ) = parse(reply)?;
    let items = items.into_sequence().map_err(|_| unexpected())?.into_iter();
    let records = if gap {
        Records::Gap(items.map(parse).collect::<Result<_, _>>()?)
    } else {
        Records::Following(items.map(parse).collect::<Result<_, _>>()?)
    };
    Ok(Page {
        head: Position { epoch: number(&epoch), index },
        records,
        nodes: nodes.chunks(16).filter_map(node_id).collect(),
        time: Timestamp::from_microsecond(time).map_err(Error::store)?,
        age: Duration::from_micros(age),
        longest: Duration::from_micros(longest),
    })
}

fn receipt(reply: Value) -> Result<Receipt, Error> {
    let (epoch, index, age, longest, present): (Vec<u8>, _, _, _, Vec<Value>) = parse(reply)?;
    let remaining = |node| {
        let (name, left): (Vec<u8>, u64) = parse(node)?;
        Ok((node_id(&name).ok_or_else(unexpected)?, Duration::from_micros(left)))
    };
    Ok(Receipt {
        at: Position { epoch: number(&epoch), index },
        present: present.into_iter().map(remaining).collect::<Result<_, Error>>()?,
        age: Duration::from_micros(age),
        longest: Duration::from_micros(longest),
    })
}

impl Control for Redis {
    fn renew<'a>(&'a self, renewal: &'a Renewal) -> Reply<'a, Page> {
        let request = || {
            let mut request = self.read_request(renewal.from, renewal.longest);
            request.command.arg(node_name(renewal.node)).arg(micros(renewal.liveness));
            for (origin, held) in &renewal.permits {
                request.command.arg(&**origin).arg(held);
            }
            request
        };
        Box::pin(async move { page(self.run_control(&self.presence, request).await?) })
    }

    fn read_log(&self, from: Position) -> Reply<'_, Page> {
        let request = move || {
            let mut request = self.read_request(from, Duration::ZERO);
            request.command.arg("");
            request
        };
        Box::pin(async move { page(self.run_control(&self.work, request).await?) })
    }

    fn leave(&self, node: u64) -> Reply<'_, ()> {
        let request = move || {
            let mut request = self.control(&script::LEAVE, Duration::ZERO);
            request.command.arg(node_name(node));
            request
        };
        Box::pin(async move { self.run_control(&self.presence, request).await.map(drop) })
    }

    fn append<'a>(&'a self, append: &'a Append) -> Reply<'a, Receipt> {
        let request = || {
            let mut request = self.control(&script::APPEND, append.longest);
            request.command.arg(&append.record).arg(&append.cutovers);
            request
        };
        Box::pin(async move { receipt(self.run_control(&self.work, request).await?) })
    }

    fn acknowledge<'a>(&'a self, node: u64, at: Position, writers: &'a [u64]) -> Reply<'a, ()> {
        let slot = self.with_key(CONTROL_KEY, |_, slot| slot);
        let message = push::acknowledgement(node, at);
        let publish = |&writer: &u64| {
            Request::plain(slot, cmd("PUBLISH").arg(self.channel_of(writer)).arg(&message).take())
        };
        let requests: Vec<_> = writers.iter().map(publish).collect();
        Box::pin(async move {
            self.presence.run(&requests).await.into_iter().try_for_each(|reply| reply.map(drop))
        })
    }

    fn listen(&self, node: u64, sink: Sink) -> BoxFuture<'_, Error> {
        Box::pin(async move {
            let Err(error) = self.subscribe(node, sink).await;
            error
        })
    }

    fn permits<'a>(&'a self, ask: &'a PermitRequest) -> Reply<'a, Grant> {
        let rate = ask.per_second.map(|per_second| Rate::smooth(per_second.into()));
        let rate = rate.map_or((0, 0), |rate| (rate.interval(), rate.burst()));
        let request = move || {
            let mut request = self.control(&script::PERMITS, Duration::ZERO);
            request
                .command
                .arg(&*ask.origin)
                .arg(node_name(ask.node))
                .arg(&ask.epoch.to_le_bytes()[..]);
            request.command.arg((ask.serial, ask.kept, ask.is_shared, ask.limit)).arg(rate);
            for LaneRequest { lane, held, wanted } in &ask.lanes {
                request.command.arg((lane.0, held, wanted));
            }
            request
        };
        Box::pin(async move {
            let reply: Vec<u32> = parse(self.run_control(&self.work, request).await?)?;
            Ok(reply.split_first().map_or(Grant::Refused, |(&recalled, granted)| Grant::Permits {
                granted: granted.into(),
                recalled,
            }))
        })
    }

    fn read_blob<'a>(&'a self, key: &'a StoreKey, most: Option<usize>) -> Reply<'a, Vec<u8>> {
        let mut request = Request::plain(0, cmd("GETRANGE"));
        request.slot = self.add_key(&mut request.command, key);
        request.command.arg(0).arg(most.map_or(-1, |most| most as i64 - 1));
        Box::pin(async move { parse(self.work.run_one(request).await?) })
    }

    fn write_blob<'a>(
        &'a self,
        key: &'a StoreKey,
        bytes: &'a [u8],
        life: Option<Duration>,
    ) -> Reply<'a, ()> {
        let mut request = Request::plain(0, cmd("SET"));
        request.slot = self.add_key(&mut request.command, key);
        request.command.arg(bytes).arg(life.map(|life| ("PX", micros(life).div_ceil(1000))));
        Box::pin(async move { self.work.run_one(request).await.map(drop) })
    }
}

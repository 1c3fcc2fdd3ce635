//! The control key and blobs on Redis. Each script's file gives its arguments and replies.

use std::time::Duration;

use ::redis::{FromRedisValue, Value, cmd};
use jiff::Timestamp;

use super::link::{Link, Request};
use super::script::{self, Script};
use super::{Redis, node_id, node_name, number, parse, unexpected};
use crate::base::{Error, Rate, TagId, micros};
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
}

/// A position as the scripts take it.
fn position_args(at: Position) -> (Vec<u8>, u64) {
    (at.epoch.to_le_bytes().into(), at.index)
}

fn list<T: FromRedisValue>(reply: Value) -> Result<Vec<T>, Error> {
    reply.into_sequence().map_err(|_| unexpected())?.into_iter().map(parse).collect()
}

/// The items of a reply, which must be so many.
fn items<const N: usize>(reply: Value) -> Result<[Value; N], Error> {
    list(reply)?.try_into().map_err(|_| unexpected())
}

fn little_endian(reply: Value) -> Result<u64, Error> {
    parse::<Vec<u8>>(reply).map(|bytes| number(&bytes))
}

fn span(reply: Value) -> Result<Duration, Error> {
    parse(reply).map(Duration::from_micros)
}

fn records(reply: Value) -> Result<Records, Error> {
    let [is_gap, found] = items(reply)?;
    Ok(if parse(is_gap)? { Records::Gap(list(found)?) } else { Records::Following(list(found)?) })
}

fn catalog_page(epoch: u64, reply: Value) -> Result<CatalogPage, Error> {
    let [declarations, index] = items(reply)?;
    let end = Position { epoch, index: parse(index)? };
    Ok(CatalogPage { declarations: list(declarations)?, end })
}

fn packed(marks: &[TagId]) -> Vec<u8> {
    marks.iter().flat_map(|mark| mark.0.to_le_bytes()).collect()
}

/// The marks in these chunks, each with its record's index.
fn unpacked(chunks: Value) -> Result<Vec<(u64, TagId)>, Error> {
    let mut marks = Vec::new();
    for chunk in list::<Vec<u8>>(chunks)? {
        let mut rest = &chunk[..];
        while let Some(header) = rest.split_off(..12) {
            let (index, length) = (number(&header[..8]), number(&header[8..]) as usize);
            let ids = rest.split_off(..length).ok_or_else(unexpected)?;
            marks.extend(ids.chunks(8).map(|id| (index, TagId(number(id)))));
        }
    }
    Ok(marks)
}

fn mark_history(reply: Value, head: u64) -> Result<MarkHistory, Error> {
    let [is_trimmed, chunks, families] = items(reply)?;
    let mut marks = unpacked(chunks)?;
    let before_first = marks.first().map_or(head, |(index, _)| index - 1);
    marks.extend(unpacked(families)?);
    Ok(MarkHistory { floor: if parse(is_trimmed)? { before_first } else { 0 }, marks })
}

fn page(reply: Value) -> Result<Page, Error> {
    let [epoch, head, log, confirmed, report_due, catalog, nodes, time, age, longest, marks] =
        items(reply)?;
    let (epoch, head) = (little_endian(epoch)?, parse(head)?);
    Ok(Page {
        head: Position { epoch, index: head },
        records: records(log)?,
        marks: mark_history(marks, head)?,
        confirmed: parse(confirmed)?,
        report_due: parse(report_due)?,
        catalog: catalog_page(epoch, catalog)?,
        nodes: parse::<Vec<u8>>(nodes)?.chunks(16).filter_map(node_id).collect(),
        time: Timestamp::from_microsecond(parse(time)?).map_err(Error::store)?,
        age: span(age)?,
        longest: span(longest)?,
    })
}

fn appended(reply: Value) -> Result<Appended, Error> {
    if reply.as_sequence().is_some_and(|items| items.len() == 2) {
        let [epoch, catalog] = items(reply)?;
        return catalog_page(little_endian(epoch)?, catalog).map(Appended::CatalogUnread);
    }
    let [epoch, index, presence_left, age, longest] = items(reply)?;
    Ok(Appended::Done(Receipt {
        at: Position { epoch: little_endian(epoch)?, index: parse(index)? },
        presence_left: span(presence_left)?,
        age: span(age)?,
        longest: span(longest)?,
    }))
}

fn present_node(reply: Value) -> Result<PresentNode, Error> {
    let (node, name, understands, report_due): (String, _, _, _) = parse(reply)?;
    let node = node_id(node.as_bytes()).ok_or_else(unexpected)?;
    Ok(PresentNode { node, name, understands, report_due })
}

impl Control for Redis {
    fn renew<'a>(&'a self, renewal: &'a Renewal) -> Reply<'a, Page> {
        let request = || {
            let mut request = self.control(&script::RENEW, renewal.longest);
            let command = &mut request.command;
            command.arg(node_name(renewal.node)).arg(&*renewal.name).arg(renewal.understands);
            command.arg(micros(renewal.liveness));
            command.arg(position_args(renewal.from)).arg(position_args(renewal.catalog));
            command.arg(renewal.declare.len()).arg(&renewal.declare);
            for (origin, held) in &renewal.permits {
                command.arg(&**origin).arg(held);
            }
            request
        };
        Box::pin(async move { page(self.run_control(&self.presence, request).await?) })
    }

    fn read_log(&self, from: Position) -> Reply<'_, Records> {
        let request = move || {
            let mut request = self.control(&script::READ_LOG, Duration::ZERO);
            request.command.arg(position_args(from));
            request
        };
        Box::pin(async move { records(self.run_control(&self.work, request).await?) })
    }

    fn leave(&self, node: u64) -> Reply<'_, ()> {
        let request = move || {
            let mut request = self.control(&script::LEAVE, Duration::ZERO);
            request.command.arg(node_name(node));
            request
        };
        Box::pin(async move { self.run_control(&self.presence, request).await.map(drop) })
    }

    fn append<'a>(&'a self, append: &'a Append) -> Reply<'a, Appended> {
        let request = || {
            let mut request = self.control(&script::APPEND, append.longest);
            request.command.arg(node_name(append.writer)).arg(position_args(append.catalog));
            request.command.arg(&append.record).arg(packed(&append.marks));
            request.command.arg(packed(&append.family_marks)).arg(&append.cutovers);
            request
        };
        Box::pin(async move { appended(self.run_control(&self.work, request).await?) })
    }

    fn report(&self, node: u64, at: Position) -> Reply<'_, ()> {
        let request = move || {
            let mut request = self.control(&script::REPORT, Duration::ZERO);
            request.command.arg(node_name(node)).arg(position_args(at));
            request
        };
        Box::pin(async move { self.run_control(&self.presence, request).await.map(drop) })
    }

    fn confirmed(&self) -> Reply<'_, Confirmed> {
        let request = || self.control(&script::CONFIRMED, Duration::ZERO);
        Box::pin(async move {
            let [epoch, index, is_settled] = items(self.run_control(&self.work, request).await?)?;
            let at = Position { epoch: little_endian(epoch)?, index: parse(index)? };
            Ok(Confirmed { at, is_settled: parse(is_settled)? })
        })
    }

    fn nodes(&self) -> Reply<'_, Vec<PresentNode>> {
        let request = || self.control(&script::NODES, Duration::ZERO);
        Box::pin(async move {
            list(self.run_control(&self.work, request).await?)?
                .into_iter()
                .map(present_node)
                .collect()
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

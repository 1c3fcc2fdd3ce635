//! Turns `pgoutput` messages into events. The server sends a transaction only once it has committed,
//! so a large one is passed on in parts, and never held whole.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use postgres_protocol::Oid;

use super::marker::{self, Marker};
use super::slot::Place;
use crate::Error;
use crate::follow::change::{Cause, Change, Event, Logged, LoggedRow, Rows, TableId};
use crate::follow::stream::{Batch, Watched};

/// A transaction that changes more rows of one table than this counts as changing them all.
const MAX_ROWS: u32 = 100_000;

pub(super) struct Decoder {
    prefix: String,
    watched: Vec<TableId>,
    /// The watched tables that each table is, or is part of.
    owners: HashMap<Oid, Vec<TableId>>,
    relations: foldhash::HashMap<Oid, Relation>,
    /// The end of the last whole transaction.
    place: Place,
    transaction: Option<Transaction>,
    /// How long after its commit the server sent the last transaction, in microseconds.
    delay: u64,
    output: Output,
}

struct Transaction {
    id: u32,
    marker: Option<Marker>,
}

/// A table that has rows of watched tables.
struct Relation {
    /// Each has its own copy of the columns, by whose address its event is found.
    owners: Vec<(TableId, Arc<[String]>)>,
    /// Whether each column is part of the replica identity.
    is_key: Vec<bool>,
    /// The last transaction that changed it, and how many rows.
    changed: (u32, u32),
}

/// What has been decoded and not yet taken.
#[derive(Default)]
struct Output {
    events: Vec<Event>,
    /// Those that the events come from.
    transactions: Vec<u32>,
    bytes: usize,
}

impl Decoder {
    pub(super) fn new(
        prefix: String,
        watched: &Watched,
        owners: HashMap<Oid, Vec<TableId>>,
        place: Place,
    ) -> Self {
        let (watched, relations) = (marker::relations(watched), Default::default());
        Self {
            prefix,
            watched,
            owners,
            relations,
            place,
            transaction: None,
            delay: 0,
            output: Output::default(),
        }
    }

    pub(super) fn has_events(&self) -> bool {
        !self.output.events.is_empty()
    }

    /// The memory that its events hold.
    pub(super) fn bytes(&self) -> usize {
        self.output.bytes
    }

    pub(super) fn delay(&self) -> Duration {
        Duration::from_micros(self.delay)
    }

    pub(super) fn lsn(&self) -> u64 {
        self.place.lsn
    }

    /// The events so far, and the transactions that must be visible before they count.
    pub(super) fn take(&mut self) -> (Batch, Vec<u32>) {
        let Output { events, transactions, .. } = std::mem::take(&mut self.output);
        (Batch { events, position: self.place.to_bytes() }, transactions)
    }

    /// The server has sent all that it will of the log before `lsn`.
    pub(super) fn skip_to(&mut self, lsn: u64) {
        if self.transaction.is_none() {
            self.place.lsn = self.place.lsn.max(lsn);
        }
    }

    pub(super) fn decode(&mut self, message: &[u8]) -> Result<(), Error> {
        let read = self.read(&mut Fields(message));
        read.ok_or_else(|| Error::new("the database's log has a message that can't be read"))
    }

    fn read(&mut self, fields: &mut Fields) -> Option<()> {
        let (_end_of_log, sent) = (fields.u64()?, fields.u64()?);
        match fields.byte()? {
            b'B' => {
                let (_lsn, committed) = (fields.u64()?, fields.u64()?);
                self.delay = sent.saturating_sub(committed);
                self.transaction = Some(Transaction { id: fields.u32()?, marker: None });
            }
            b'C' => {
                let _flags_and_lsn = fields.take(9)?;
                if let Some(marker) = self.transaction.take()?.marker {
                    self.reach(marker);
                }
                self.skip_to(fields.u64()?);
            }
            b'R' => self.read_relation(fields)?,
            kind @ (b'I' | b'U' | b'D') => self.read_change(kind, fields)?,
            b'T' => {
                let (count, _options) = (fields.u32()?, fields.byte()?);
                for _ in 0..count {
                    if let Some(relation) = self.relations.get(&fields.u32()?) {
                        self.output.note(self.transaction.as_ref()?.id);
                        self.output.whole(relation, Cause::Truncate);
                    }
                }
            }
            b'M' => {
                let _flags_and_lsn = fields.take(9)?;
                if fields.text()? == self.prefix.as_bytes() {
                    let marker = Marker::parse(fields.sized()?, &self.watched)?;
                    self.transaction.as_mut()?.marker = Some(marker);
                }
            }
            // A type's name, or where a replicated transaction came from.
            b'Y' | b'O' => {}
            _ => return None,
        }
        Some(())
    }

    fn reach(&mut self, Marker { number, definitions }: Marker) {
        if definitions != self.place.definitions {
            for relation in &self.watched {
                let name = marker::name_of(relation);
                if definitions.get(&name) != self.place.definitions.get(&name) {
                    self.output.events.push(Event::Table(relation.clone(), Cause::Schema));
                }
            }
            self.place.definitions = definitions;
        }
        self.output.events.push(Event::Marker(number));
    }

    fn read_relation(&mut self, fields: &mut Fields) -> Option<()> {
        let oid = fields.u32()?;
        let Some(owners) = self.owners.get(&oid) else { return Some(()) };
        let (_schema, _name, _identity) = (fields.text()?, fields.text()?, fields.byte()?);
        let (mut names, mut is_key) = (Vec::new(), Vec::new());
        for _ in 0..fields.u16()? {
            is_key.push(fields.byte()? & 1 == 1);
            names.push(String::from_utf8_lossy(fields.text()?).into_owned());
            let _type_and_modifier = fields.take(8)?;
        }
        let owners = owners.iter().map(|owner| (owner.clone(), names.as_slice().into())).collect();
        self.relations.insert(oid, Relation { owners, is_key, changed: (0, 0) });
        Some(())
    }

    fn read_change(&mut self, kind: u8, fields: &mut Fields) -> Option<()> {
        let Some(relation) = self.relations.get_mut(&fields.u32()?) else { return Some(()) };
        let transaction = self.transaction.as_ref()?.id;
        let before = if relation.changed.0 == transaction { relation.changed.1 } else { 0 };
        relation.changed = (transaction, before.saturating_add(1));
        if before > MAX_ROWS {
            return Some(());
        }
        self.output.note(transaction);
        if before == MAX_ROWS {
            self.output.whole(relation, Cause::Bulk);
            return Some(());
        }
        let only_key = |column: usize, cell| match relation.is_key.get(column) {
            Some(true) => cell,
            _ => Logged::Unknown,
        };
        let mut change = Change { old: None, new: None };
        while let Some(part) = fields.byte() {
            match part {
                b'O' => change.old = Some(fields.row(|_, cell| cell)?),
                b'K' => change.old = Some(fields.row(only_key)?),
                b'N' => {
                    // An update has no old row if its key stayed the same.
                    if kind == b'U' && change.old.is_none() {
                        change.old = Some(fields.clone().row(only_key)?);
                    }
                    // A large value is left out if it stayed the same.
                    change.new = Some(fields.row(|column, cell| match (cell, &change.old) {
                        (Logged::Unknown, Some(old)) => old.get(column),
                        _ => cell,
                    })?);
                }
                _ => return None,
            }
        }
        let (last, others) = relation.owners.split_last()?;
        others.iter().for_each(|owner| self.output.add(owner, change.clone()));
        self.output.add(last, change);
        Some(())
    }
}

impl Output {
    fn note(&mut self, transaction: u32) {
        if self.transactions.last() != Some(&transaction) {
            self.transactions.push(transaction);
        }
    }

    fn whole(&mut self, relation: &Relation, cause: Cause) {
        for (table, _) in &relation.owners {
            self.bytes += size_of::<Event>() + table.schema.len() + table.name.len();
            self.events.push(Event::Table(table.clone(), cause));
        }
    }

    /// A change may join an earlier event, since that only has it invalidated sooner.
    fn add(&mut self, (table, columns): &(TableId, Arc<[String]>), change: Change) {
        self.bytes += change.old.iter().chain(&change.new).map(LoggedRow::bytes).sum::<usize>();
        let earlier = self.events.iter_mut().rev().find_map(|event| match event {
            Event::Rows(rows) if Arc::ptr_eq(&rows.columns, columns) => Some(rows),
            _ => None,
        });
        match earlier {
            Some(rows) => rows.changes.push(change),
            None => self.events.push(Event::Rows(Rows {
                table: table.clone(),
                columns: columns.clone(),
                changes: vec![change],
            })),
        }
    }
}

/// The rest of a message.
#[derive(Clone)]
pub(super) struct Fields<'a>(pub(super) &'a [u8]);

impl<'a> Fields<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub(super) fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn u16(&mut self) -> Option<u16> {
        Some(u16::from_be_bytes(self.take(2)?.try_into().ok()?))
    }

    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_be_bytes(self.take(4)?.try_into().ok()?))
    }

    pub(super) fn u64(&mut self) -> Option<u64> {
        Some(u64::from_be_bytes(self.take(8)?.try_into().ok()?))
    }

    fn text(&mut self) -> Option<&'a [u8]> {
        let length = self.0.iter().position(|byte| *byte == 0)?;
        Some(&self.take(length + 1)?[..length])
    }

    fn sized(&mut self) -> Option<&'a [u8]> {
        let length = self.u32()?;
        self.take(length as usize)
    }

    fn row<'b>(&mut self, judge: impl Fn(usize, Logged<'b>) -> Logged<'b>) -> Option<LoggedRow>
    where
        'a: 'b,
    {
        let count = usize::from(self.u16()?);
        let mut row = LoggedRow::with_capacity(count, self.0.len());
        for column in 0..count {
            let cell = match self.byte()? {
                b't' => Logged::Text(self.sized()?),
                b'n' => Logged::Null,
                b'u' => Logged::Unknown,
                _ => return None,
            };
            row.push(judge(column, cell));
        }
        Some(row)
    }
}

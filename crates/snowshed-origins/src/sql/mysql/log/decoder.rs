//! Gathers the log's events into transactions, with no I/O. Whatever it can't read counts as a
//! change to every watched table.

use std::fmt::Write;
use std::mem::take;

use foldhash::HashMap;
use mysql_async::binlog::EventFlags;
use mysql_async::binlog::events::{Event as LogEvent, GtidEvent};
use uuid::Uuid;

use super::bytes::Bytes;
use super::catalog::Catalog;
use super::place::Place;
use super::rows::{MappedTable, RowsKind, table_number};
use super::statement::{Statement, Step};
use super::transaction::Transaction;
use super::visibility::Commits;
use crate::Error;
use crate::error::bail;
use crate::follow::change::{Cause, Event};
use crate::follow::stream::Watched;

const QUERY: u8 = 2;
const ROTATE: u8 = 4;
pub(super) const FORMAT: u8 = 15;
/// The format, and MariaDB's note that the rest is encrypted.
const HEADERS: [u8; 2] = [FORMAT, 164];
const COMMIT: u8 = 16;
const TABLE_MAP: u8 = 19;
const HEARTBEATS: [u8; 2] = [27, 41];
const MYSQL_GTIDS: [u8; 2] = [33, 42];
const NO_GTID: u8 = 34;
const XA_PREPARE: u8 = 38;
const COMPRESSED_TRANSACTION: u8 = 40;
pub(super) const CHECKPOINT: u8 = 161;
const MARIADB_GTID: u8 = 162;
const COMPRESSED_QUERY: u8 = 165;
/// Headers, notes, a group's bookkeeping, and the values and files for a statement that follows.
const HARMLESS: [u8; 16] = [3, 5, 9, 11, 13, 14, FORMAT, 17, 28, 29, 35, 36, 37, 160, 163, 164];

/// A prepared XA transaction that doesn't fit in these is forgotten, so its commit is a cutover.
const MAX_PREPARED: usize = 10_000;
const MAX_PREPARED_BYTES: usize = 16 << 20;

pub(super) struct Decoder {
    watched: Watched,
    catalog: Catalog,
    /// The end of the last event.
    place: Place,
    /// Is set in a new file, until MariaDB has noted there that the one before is wholly committed.
    awaits_checkpoint: bool,
    open: Option<Group>,
    /// By their names, as `XA COMMIT` spells them.
    prepared: HashMap<String, Transaction>,
    pub(super) done: Decoded,
}

/// The events of one transaction, or of one statement outside any.
#[derive(Default)]
struct Group {
    /// MySQL's.
    gtid: Option<String>,
    /// Whether it lasts until a commit, and not for one statement.
    has_begun: bool,
    /// Whether its events come out of one compressed event, and so take no room in the file.
    is_unpacked: bool,
    /// By their numbers. `None` for those that are not watched.
    tables: HashMap<u64, Option<MappedTable>>,
    changes: Transaction,
}

/// Whole transactions, which may not be visible yet.
pub(super) struct Decoded {
    pub(super) events: Vec<Event>,
    pub(super) commits: Commits,
    pub(super) bytes: usize,
    /// What follows must be read with the new columns.
    pub(super) changes_a_schema: bool,
    /// Everything before it has been decoded.
    pub(super) end: Place,
}

impl Decoded {
    fn empty(end: Place) -> Self {
        Self {
            events: Vec::new(),
            commits: Commits::default(),
            bytes: 0,
            changes_a_schema: false,
            end,
        }
    }

    pub(super) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::empty(self.end))
    }
}

impl Decoder {
    pub(super) fn new(
        watched: &Watched,
        catalog: Catalog,
        place: Place,
        awaits_checkpoint: bool,
    ) -> Self {
        Self {
            watched: watched.clone(),
            catalog,
            place,
            awaits_checkpoint,
            open: None,
            prepared: HashMap::default(),
            done: Decoded::empty(place),
        }
    }

    /// If `event` starts one of MySQL's transactions, it gives its length and where its next event is.
    pub(super) fn decode(&mut self, event: &LogEvent) -> Result<Option<(u64, Place)>, Error> {
        let (code, mut body) = (event.header().event_type_raw(), Bytes(event.data()));
        let mut started = None;
        // A stream that starts inside a file is still sent its headers, with their own places.
        if !HEARTBEATS.contains(&code) && !HEADERS.contains(&code) {
            self.advance(event);
        }
        match code {
            // It is sent only at the log's end, which is never inside a transaction.
            _ if HEARTBEATS.contains(&code) => self.end_group(),
            ROTATE => {
                self.end_group();
                let offset = body.little_endian(8).unwrap_or_default();
                self.place = Place::new(&String::from_utf8_lossy(body.0), offset)?;
                self.awaits_checkpoint = true;
            }
            CHECKPOINT => self.awaits_checkpoint = checkpoint_file(event)? < self.place.file,
            MARIADB_GTID => {
                self.end_group();
                let is_one_statement = body.0.get(12).is_some_and(|flags| flags & 1 == 1);
                self.group().has_begun = !is_one_statement;
            }
            _ if MYSQL_GTIDS.contains(&code) => {
                self.end_group();
                let gtid: GtidEvent = event.read_event().map_err(Error::new)?;
                let tag = gtid.tag().map(|tag| format!(":{tag}")).unwrap_or_default();
                self.group().gtid =
                    Some(format!("{}{tag}:{}", Uuid::from_bytes(gtid.sid()), gtid.gno()));
                started = Some((gtid.tx_length(), self.place));
            }
            NO_GTID => bail!("a transaction has no GTID, so `gtid_mode` is no longer ON"),
            COMPRESSED_TRANSACTION => self.group().is_unpacked = true,
            COMMIT => self.end_group(),
            _ if HARMLESS.contains(&code) => {}
            _ if event.header().flags().contains(EventFlags::LOG_EVENT_IGNORABLE_F) => {}
            _ => {
                if self.read_change(code, body).is_none() {
                    self.change_everything();
                }
                if !self.open.as_ref().is_some_and(|group| group.has_begun) {
                    self.end_group();
                }
            }
        }
        if self.open.is_none() {
            self.done.end = self.place;
        }
        Ok(started)
    }

    fn advance(&mut self, event: &LogEvent) {
        match (event.header().log_pos(), &self.open) {
            (_, Some(Group { is_unpacked: true, .. })) | (0, None) => {}
            // A recent MariaDB leaves out the place within a transaction.
            (0, Some(_)) => self.place.offset += u64::from(event.header().event_size()),
            (end, _) => self.place.move_to(end),
        }
    }

    fn group(&mut self) -> &mut Group {
        self.open.get_or_insert_default()
    }

    fn read_change(&mut self, code: u8, mut body: Bytes) -> Option<()> {
        let group = self.open.get_or_insert_default();
        match code {
            QUERY | COMPRESSED_QUERY => self.run(&Statement::read(body, code == COMPRESSED_QUERY)?),
            TABLE_MAP => {
                let number = table_number(&mut body)?;
                group.tables.insert(number, MappedTable::read(body, &self.catalog)?);
            }
            XA_PREPARE => self.prepare(body)?,
            _ => {
                let kind = RowsKind::of(code)?;
                let Some(mapped) = group.tables.get(&table_number(&mut body)?)? else {
                    return Some(());
                };
                if group.changes.wants_rows_of(&mapped.table.id) {
                    match mapped.changes(kind, body) {
                        Some(changes) => group.changes.add_rows(&mapped.table, changes),
                        None => group.changes.add_whole(&mapped.table.id, Cause::Unlogged),
                    }
                }
            }
        }
        Some(())
    }

    fn run(&mut self, statement: &Statement) {
        let group = self.open.get_or_insert_default();
        match statement.step() {
            Step::Begin => group.has_begun = true,
            Step::End => group.has_begun = false,
            Step::RollBackPrepared(name) => {
                group.has_begun = false;
                self.prepared.remove(name);
            }
            Step::CommitPrepared(name) => {
                group.has_begun = false;
                match self.prepared.remove(name) {
                    Some(changes) if changes.is_empty() => return,
                    Some(changes) => group.changes = changes,
                    None => self.change_everything(),
                }
                self.done.commits.prepared.push(name.into());
            }
            Step::Other => {
                for (table, cause) in statement.effects(&self.watched) {
                    group.changes.add_whole(table, cause);
                }
            }
        }
    }

    /// An XA transaction is logged when it is prepared, and shows only when it is committed.
    fn prepare(&mut self, mut body: Bytes) -> Option<()> {
        let group = self.open.get_or_insert_default();
        group.has_begun = false;
        let commits_now = body.byte()? == 1;
        if commits_now {
            return Some(());
        }
        let (format, first, second) =
            (body.little_endian(4)?, body.little_endian(4)?, body.little_endian(4)?);
        let name = xa_name(body.take(first as usize)?, body.take(second as usize)?, format);
        let changes = take(&mut group.changes);
        let held: usize = self.prepared.values().map(Transaction::bytes).sum();
        if self.prepared.len() < MAX_PREPARED && held + changes.bytes() < MAX_PREPARED_BYTES {
            self.prepared.insert(name, changes);
        }
        Some(())
    }

    fn change_everything(&mut self) {
        let changes = &mut self.open.get_or_insert_default().changes;
        self.watched.tables.iter().for_each(|table| changes.add_whole(table, Cause::Unlogged));
    }

    fn end_group(&mut self) {
        let Some(Group { gtid, changes, .. }) = self.open.take() else { return };
        if !changes.is_empty() {
            let done = &mut self.done;
            done.commits.gtids.extend(gtid);
            done.commits.last = Some(self.place);
            done.commits.is_near_rotation |= self.awaits_checkpoint;
            done.bytes += changes.bytes();
            done.changes_a_schema |= changes.changes_a_schema();
            changes.append_to(&mut done.events);
        }
    }
}

/// The file that a checkpoint names. All those before it are wholly committed.
pub(super) fn checkpoint_file(event: &LogEvent) -> Result<u64, Error> {
    let name = Bytes(event.data()).counted(4).unwrap_or_default();
    Ok(Place::new(&String::from_utf8_lossy(name), 0)?.file)
}

/// An XA transaction's name as the log's statements spell it, in lower case.
pub(super) fn xa_name(first: &[u8], second: &[u8], format: u64) -> String {
    let hex = |bytes: &[u8]| {
        bytes.iter().fold(String::new(), |mut text, byte| {
            let _ = write!(text, "{byte:02x}");
            text
        })
    };
    format!("x'{}',x'{}',{format}", hex(first), hex(second))
}

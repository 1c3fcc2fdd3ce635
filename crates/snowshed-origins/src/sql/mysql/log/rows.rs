//! The events that describe a table, and those that hold its changed rows.

use std::sync::Arc;

use super::bytes::{Bitmap, Bytes};
use super::catalog::{Catalog, ColumnType, Table};
use super::cells::Stored;
use crate::follow::change::{Change, Logged, LoggedRow};

/// A watched table, as one statement's events store it.
pub(super) struct MappedTable {
    pub(super) table: Arc<Table>,
    /// `None` if its rows can't be read.
    columns: Option<Vec<Stored>>,
}

/// What kind of event holds some rows.
#[derive(Clone, Copy)]
pub(super) struct RowsKind {
    has_old: bool,
    has_new: bool,
    has_extra_header: bool,
    is_compressed: bool,
    /// MySQL may give only what changed in a JSON value.
    has_json_diffs: bool,
}

impl RowsKind {
    pub(super) fn of(code: u8) -> Option<Self> {
        // Each format has three codes in a row: insert, update and delete.
        let first = match code {
            23..=25 => 23,
            30..=32 => 30,
            39 => 38,
            166..=168 => 166,
            169..=171 => 169,
            _ => return None,
        };
        Some(Self {
            has_old: code > first,
            has_new: code < first + 2,
            has_extra_header: !matches!(first, 23 | 166),
            is_compressed: first >= 166,
            has_json_diffs: code == 39,
        })
    }
}

/// The number by which a statement's events know their table.
pub(super) fn table_number(event: &mut Bytes) -> Option<u64> {
    let number = event.little_endian(6)?;
    let _flags = event.take(2)?;
    Some(number)
}

impl MappedTable {
    /// Reads a table map from after its number. It gives `Some(None)` for a table that is not watched.
    pub(super) fn read(mut event: Bytes, catalog: &Catalog) -> Option<Option<Self>> {
        let mut name = || event.counted(1).filter(|_| event.byte().is_some());
        let (schema, name) = (name()?, name()?);
        let Some(table) = catalog.find(schema, name) else { return Some(None) };
        let mut run = || event.packed().and_then(|count| event.take(count));
        let (codes, mut about) = (run()?, Bytes(run()?));
        let columns: Option<Vec<_>> =
            codes.iter().map(|code| Stored::new(*code, &mut about)).collect();
        // Hidden columns can follow those of the catalog.
        let columns = columns.filter(|columns| columns.len() >= table.types.len());
        Some(Some(Self { table: table.clone(), columns }))
    }

    /// Reads a rows event from after its table's number.
    pub(super) fn changes(&self, kind: RowsKind, mut event: Bytes) -> Option<Vec<Change>> {
        let columns = self.columns.as_deref()?;
        if kind.has_extra_header {
            let size = event.little_endian(2)?.checked_sub(2)?;
            event.take(size as usize)?;
        }
        event.packed().filter(|count| *count == columns.len())?;
        let in_old = event.bitmap(columns.len())?;
        let in_new =
            if kind.has_old && kind.has_new { event.bitmap(columns.len())? } else { in_old };
        let unpacked = if kind.is_compressed { event.unpack()? } else { Vec::new() };
        let mut rows = if kind.is_compressed { Bytes(&unpacked) } else { event };

        let (mut changes, mut text) = (Vec::new(), Vec::new());
        while !rows.0.is_empty() {
            let mut change = Change { old: None, new: None };
            if kind.has_old {
                change.old = Some(self.row(columns, in_old, &mut rows, &mut text)?);
            }
            if kind.has_json_diffs && rows.packed()? & 1 == 1 {
                rows.bitmap(columns.iter().filter(|it| matches!(it, Stored::Json(_))).count())?;
            }
            if kind.has_new {
                change.new = Some(self.row(columns, in_new, &mut rows, &mut text)?);
            }
            if self.table.keeps_history && kind.has_old && kind.has_new {
                changes.push(Change { old: change.old.take(), new: None });
            }
            changes.push(change);
        }
        Some(changes)
    }

    fn row(
        &self,
        columns: &[Stored],
        given: Bitmap,
        rows: &mut Bytes,
        text: &mut Vec<u8>,
    ) -> Option<LoggedRow> {
        let count = (0..columns.len()).filter(|at| given.has(*at)).count();
        // A row of no bytes would never end the event.
        let nulls = rows.bitmap((count > 0).then_some(count)?)?;
        let mut nulls = (0..count).map(|bit| nulls.has(bit));
        let mut row = LoggedRow::with_capacity(self.table.types.len(), 32);
        for (at, stored) in columns.iter().enumerate() {
            let column = self.table.types.get(at);
            let cell = match given.has(at).then(|| nulls.next()).flatten() {
                None => Logged::Unknown,
                Some(true) if column == Some(&ColumnType::Virtual) => Logged::Unknown,
                Some(true) => Logged::Null,
                Some(false) => {
                    let value = stored.take(rows)?;
                    column.map_or(Logged::Unknown, |column| stored.show(column, value, text))
                }
            };
            if column.is_some() {
                row.push(cell);
            }
        }
        Some(row)
    }
}

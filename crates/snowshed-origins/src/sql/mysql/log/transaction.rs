//! What one transaction did to the watched tables, in bounded memory.

use std::collections::BTreeMap;

use super::catalog::Table;
use crate::follow::change::{Cause, Change, Event, Rows, TableId};

/// Past either, the table that is being added to counts as changed throughout.
const MAX_ROWS: usize = 100_000;
const MAX_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(super) struct Transaction {
    /// Each table's changes, and the memory that they hold.
    rows: Vec<(Rows, usize)>,
    whole_tables: BTreeMap<TableId, Cause>,
}

impl Transaction {
    pub(super) fn wants_rows_of(&self, table: &TableId) -> bool {
        !self.whole_tables.contains_key(table)
    }

    pub(super) fn add_rows(&mut self, table: &Table, changes: Vec<Change>) {
        let rows = changes.iter().flat_map(|change| [&change.old, &change.new]).flatten();
        let bytes = rows.map(|row| row.bytes()).sum();
        match self.rows.iter_mut().find(|(rows, _)| rows.table == table.id) {
            Some((rows, held)) => {
                rows.changes.extend(changes);
                *held += bytes;
            }
            None => {
                let (table, columns) = (table.id.clone(), table.names.clone());
                self.rows.push((Rows { table, columns, changes }, bytes));
            }
        }
        let count: usize = self.rows.iter().map(|(rows, _)| rows.changes.len()).sum();
        if count > MAX_ROWS || self.bytes() > MAX_BYTES {
            self.add_whole(&table.id, Cause::Bulk);
        }
    }

    pub(super) fn add_whole(&mut self, table: &TableId, cause: Cause) {
        self.rows.retain(|(rows, _)| rows.table != *table);
        let known = self.whole_tables.entry(table.clone()).or_insert(cause);
        if cause == Cause::Schema {
            *known = cause;
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.rows.iter().map(|(_, bytes)| bytes).sum::<usize>()
            + self.whole_tables.len() * size_of::<Event>()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.whole_tables.is_empty()
    }

    pub(super) fn changes_a_schema(&self) -> bool {
        self.whole_tables.values().any(|cause| *cause == Cause::Schema)
    }

    /// Rows join those of the same table just before them, so that small commits make few events.
    pub(super) fn append_to(self, events: &mut Vec<Event>) {
        for (rows, _) in self.rows {
            match events.last_mut() {
                Some(Event::Rows(last)) if last.table == rows.table => {
                    last.changes.extend(rows.changes)
                }
                _ => events.push(Event::Rows(rows)),
            }
        }
        events.extend(self.whole_tables.into_iter().map(|(id, cause)| Event::Table(id, cause)));
    }
}

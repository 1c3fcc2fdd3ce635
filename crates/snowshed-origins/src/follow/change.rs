//! What a database's log says, in terms that are the same for every database.

use std::fmt;
use std::sync::Arc;

/// A table or view, spelt as the catalog spells it. On MySQL, the schema is the database.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct TableId {
    pub(crate) schema: String,
    pub(crate) name: String,
}

impl TableId {
    pub(crate) fn new(schema: impl Into<String>, name: impl Into<String>) -> Self {
        Self { schema: schema.into(), name: name.into() }
    }
}

impl fmt::Display for TableId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.schema, self.name)
    }
}

/// Something that has happened, and that a query which starts now will see.
#[derive(Debug)]
pub(crate) enum Event {
    /// Committed changes to one table. One commit may come as several of these, and one of these
    /// may span commits.
    Rows(Rows),
    /// Any row of a watched table or view may have changed.
    Table(TableId, Cause),
    /// Every commit and every change of schema that had returned, or was visible, before the marker with this
    /// number was asked for is in an earlier event.
    Marker(u64),
}

/// Why a whole table counts as changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Truncate,
    /// Its definition or its partitions changed, so the rules must be worked out again.
    Schema,
    /// One transaction changed more rows than are worth keeping.
    Bulk,
    /// The log tells of a write, and not of its rows.
    Unlogged,
}

impl Cause {
    /// As the status and the metrics show it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Truncate => "truncate",
            Self::Schema => "schema",
            Self::Bulk => "bulk",
            Self::Unlogged => "unlogged",
        }
    }
}

#[derive(Debug)]
pub(crate) struct Rows {
    /// A watched table. A partition's rows come under each watched table that they are part of.
    pub(crate) table: TableId,
    /// The names of each row's cells. They may differ from one event to the next.
    pub(crate) columns: Arc<[String]>,
    pub(crate) changes: Vec<Change>,
}

/// An insert has no `old`, and a delete no `new`. An update has both, even if all of `old` is unknown.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub(crate) old: Option<LoggedRow>,
    pub(crate) new: Option<LoggedRow>,
}

/// One column of a changed row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Logged<'a> {
    /// The text that a load gets for this value from the same database.
    Text(&'a [u8]),
    Null,
    /// The log leaves it out, so it may be anything.
    Unknown,
}

/// A row as the log has it. The default one is unknown in every column.
#[derive(Clone, Debug, Default)]
pub(crate) struct LoggedRow {
    text: Vec<u8>,
    cells: Vec<Place>,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Text { start: u32, end: u32 },
    Null,
    Unknown,
}

impl LoggedRow {
    pub(crate) fn with_capacity(columns: usize, bytes: usize) -> Self {
        Self { text: Vec::with_capacity(bytes), cells: Vec::with_capacity(columns) }
    }

    pub(crate) fn push(&mut self, cell: Logged<'_>) {
        self.cells.push(match cell {
            Logged::Text(text) => {
                let start = self.text.len() as u32;
                self.text.extend_from_slice(text);
                Place::Text { start, end: self.text.len() as u32 }
            }
            Logged::Null => Place::Null,
            Logged::Unknown => Place::Unknown,
        });
    }

    pub(crate) fn get(&self, column: usize) -> Logged<'_> {
        match self.cells.get(column) {
            Some(&Place::Text { start, end }) => {
                Logged::Text(&self.text[start as usize..end as usize])
            }
            Some(Place::Null) => Logged::Null,
            Some(Place::Unknown) | None => Logged::Unknown,
        }
    }

    /// The memory that it holds.
    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>() + self.text.capacity() + self.cells.capacity() * size_of::<Place>()
    }
}

impl<'a> FromIterator<Logged<'a>> for LoggedRow {
    fn from_iter<I: IntoIterator<Item = Logged<'a>>>(cells: I) -> Self {
        let mut row = Self::default();
        cells.into_iter().for_each(|cell| row.push(cell));
        row
    }
}

//! SQL origins. A driver connects, binds and hands over rows as text; everything else (pooling,
//! cancelling, matching rows to keys, JSON) is written once, here.

mod array;
mod batch;
mod changes;
mod database;
mod json;
mod key_columns;
mod load;
mod lookup;
#[cfg(feature = "mysql")]
pub(crate) mod mysql;
mod pool;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
mod ready;
mod row;
pub(crate) mod row_security;
mod scan;
pub(crate) mod schema;
mod spelling;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;
pub(crate) mod template;
mod time;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;

pub(crate) use self::changes::ChangeQuery;
pub(crate) use self::database::Database;
pub(crate) use self::lookup::Lookup;
use self::row::{Row, Scalar};
use self::template::Template;
use self::time::Zone;
use crate::Error;
use crate::key::Part;

pub(crate) const BATCH_SIZE: usize = 1000;

type Pending<'a, T> = BoxFuture<'a, Result<T, Error>>;

/// Asks the database to stop whatever one connection is doing.
type Cancel = Box<dyn Fn() -> Pending<'static, ()> + Send + Sync>;

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

/// What holds for one piece of work.
#[derive(Clone, Copy, Default, PartialEq)]
struct Terms {
    refuses_row_security: bool,
}

trait Driver: Send + Sync {
    fn connect(self: Arc<Self>, access: Access) -> Pending<'static, Box<dyn Connection>>;

    /// The query that [`schema::tables`] reads.
    fn schema_query(&self) -> &'static str;

    /// The settings that the URL gives each session.
    fn options(&self) -> &str {
        ""
    }
}

trait Connection: Send {
    /// Comes before each piece of work.
    fn set_terms(&mut self, _: Terms) -> Pending<'_, ()> {
        Box::pin(async { Ok(()) })
    }

    /// Learns about a query with keys of `parts` columns, without running it.
    fn describe(&mut self, query: Arc<Template>, parts: usize) -> Pending<'_, Description>;

    fn query(&mut self, statement: Arc<Statement>, sink: SharedSink) -> Pending<'_, ()>;

    /// Runs plain statements. If they are one query on a server, it returns the first column.
    fn execute(&mut self, script: Arc<str>) -> Pending<'_, Vec<String>>;

    /// Whether the last piece of work was read to its end, so that another can start.
    fn is_idle(&self) -> bool;

    fn canceller(&self) -> Cancel;
}

/// What a query returns, and what it compares keys with.
struct Description {
    names: Vec<String>,
    keys: Vec<KeyColumn>,
}

#[derive(Clone)]
struct KeyColumn {
    scalar: Scalar,
    /// Whether it is known to ignore case.
    caseless: bool,
    /// Whether its collation, or the query, may ignore more than case: accents, widths, trailing spaces.
    loose: bool,
    /// PostgreSQL: the SQL name of the type.
    type_name: String,
}

/// A query and its parameters.
struct Statement {
    query: Arc<Template>,
    /// `:as_of` or `:since`.
    time: Timestamp,
    /// The rule and the column of each part of a key.
    parts: Vec<(Part, KeyColumn)>,
    /// Each key's parts, one key after another.
    cells: Row,
}

impl Statement {
    fn without_keys(query: &Arc<Template>, time: Timestamp) -> Self {
        Self { query: query.clone(), time, parts: Vec::new(), cells: Row::default() }
    }

    fn key_count(&self) -> usize {
        self.cells.len() / self.parts.len().max(1)
    }

    /// For drivers with a placeholder for each key: how many to write. Few counts are used, so few
    /// statements are prepared.
    fn padded_key_count(&self) -> usize {
        let count = self.key_count();
        count.next_power_of_two().min(count.max(BATCH_SIZE))
    }

    /// The cells for those placeholders, each with its column. Keys repeat to fill them.
    fn padded_cells(&self) -> impl Iterator<Item = (&(Part, KeyColumn), &[u8])> {
        let count = self.padded_key_count() * self.parts.len();
        let cells = (0..count).map(|index| self.cells.get(index % self.cells.len()).text);
        self.parts.iter().cycle().zip(cells)
    }
}

/// Receives a query's result as it arrives.
trait Sink: Send + 'static {
    /// Comes before the rows, and again if the query starts over on another connection.
    fn start(&mut self, names: &[String], zone: &Zone) -> Result<(), Error>;

    fn row(&mut self, row: &Row) -> Result<(), Error>;
}

type SharedSink = Arc<Mutex<dyn Sink>>;

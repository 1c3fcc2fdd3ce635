//! SQL origins. A driver connects, binds and hands over rows as text; everything else (pooling,
//! cancelling, matching rows to keys, JSON) is written once, here.

mod array;
mod batch;
mod changes;
pub(crate) mod comparison;
mod database;
mod description;
pub(crate) mod following;
mod identity;
mod json;
mod load;
mod lookup;
#[cfg(feature = "mysql")]
pub(crate) mod mysql;
mod pace;
mod pool;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
pub(crate) mod query;
mod ready;
mod replicas;
pub(crate) mod row;
pub(crate) mod row_security;
mod scan;
pub(crate) mod schema;
pub(crate) mod simple;
mod spelling;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;
pub(crate) mod template;
mod terms;
mod time;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;

pub(crate) use self::changes::ChangeQuery;
pub(crate) use self::database::Database;
pub(crate) use self::lookup::Lookup;
use self::replicas::Standing;
use self::row::{Cell, Row, Scalar};
use self::template::{Piece, Template};
use self::terms::Terms;
use self::time::Zone;
use crate::Error;
use crate::KeyPart;
use crate::follow::stream::ChangeLog;

const BATCH_SIZE: usize = 1000;

type Pending<'a, T> = BoxFuture<'a, Result<T, Error>>;

/// How to ask the database to stop whatever one connection is doing.
enum Cancel {
    Request(Box<dyn Fn() -> Pending<'static, ()> + Send + Sync>),
    /// A statement for another connection, to be run only if `check` gives what is expected there.
    Statement {
        statement: Arc<str>,
        check: Arc<str>,
        expected: Arc<[String]>,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

trait Driver: Send + Sync {
    fn connect(self: Arc<Self>, access: Access) -> Pending<'static, Box<dyn Connection>>;

    fn change_log(self: Arc<Self>) -> Result<Arc<dyn ChangeLog>, Error> {
        Err(Error::new("this kind of database can't be followed"))
    }

    /// The query that [`schema::tables`] reads.
    fn schema_query(&self) -> &'static str;

    /// A query for the [`Connection::session`] of each session that waits for its client.
    fn waiting_sessions_query(&self) -> &'static str {
        ""
    }

    /// What the database at the other end of `connection` says of itself.
    fn identify<'a>(&self, connection: &'a mut dyn Connection) -> Pending<'a, String>;

    /// When the client certificate that the URL names ends.
    fn certificate_end(&self) -> Option<jiff::Timestamp> {
        None
    }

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

    /// Learns how the one column of `select` compares with keys, without reading any row.
    fn describe_column(&mut self, select: Arc<str>) -> Pending<'_, KeyColumn>;

    /// Learns about a query without running it.
    fn describe(&mut self, query: Arc<Template>, slots: Vec<Slot>) -> Pending<'_, Prepared>;

    fn query(&mut self, statement: Arc<Statement>, sink: SharedSink) -> Pending<'_, ()>;

    /// Runs plain statements. On a server, it returns the first column of their rows.
    fn execute(&mut self, script: Arc<str>) -> Pending<'_, Vec<String>>;

    /// What the server is, and how far it has got.
    fn standing(&mut self) -> Pending<'_, Standing> {
        Box::pin(async { Err(Error::new("this kind of database has no replicas")) })
    }

    /// Asks whether the server is a replica, unless each query will show that anyway.
    fn is_replica(&mut self) -> Pending<'_, bool> {
        Box::pin(async { Ok(false) })
    }

    /// Whether the last query showed the server to be a replica.
    fn ran_on_a_replica(&self) -> bool {
        false
    }

    /// Whether the last piece of work was read to its end, so that another can start.
    fn is_idle(&self) -> bool;

    fn canceller(&self) -> Cancel;

    /// Whether a server is at its other end.
    fn is_remote(&self) -> bool {
        true
    }

    /// What tells the server's session from all others. Behind a pooler, it has none of its own.
    fn session(&self) -> Option<Arc<str>> {
        None
    }
}

/// What a database says of a query.
struct Prepared {
    /// Of its columns.
    names: Vec<String>,
    /// With the types that the database wants, where they had none.
    slots: Vec<Slot>,
    /// Whether one statement can run it for each of many keys. Each row then ends with its key's
    /// number, from 1.
    repeats: bool,
}

/// A place in a query for one part of a key.
#[derive(Clone)]
struct Slot {
    part: usize,
    rule: KeyPart,
    /// What the part is bound as: the column that it is compared with, if there is one.
    column: KeyColumn,
}

#[derive(Clone, PartialEq)]
struct KeyColumn {
    scalar: Scalar,
    /// Whether it is known to ignore case.
    caseless: bool,
    ignores: Ignores,
    /// The database's name for the type, where its driver needs one.
    type_name: String,
}

/// What a comparison of texts may ignore, besides case.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Ignores {
    Nothing,
    /// Trailing spaces, and differences outside visible ASCII, such as accents.
    Accents,
    Anything,
}

impl KeyColumn {
    fn exact(scalar: Scalar) -> Self {
        Self { scalar, caseless: false, ignores: Ignores::Nothing, type_name: String::new() }
    }
}

/// A query and its parameters.
struct Statement {
    query: Arc<Template>,
    /// `:as_of` or `:since`.
    time: Timestamp,
    slots: Arc<[Slot]>,
    /// Each key's cell for each slot, one key after another.
    cells: Row,
}

impl Statement {
    fn without_keys(query: &Arc<Template>, time: Timestamp) -> Self {
        Self { query: query.clone(), time, slots: Arc::default(), cells: Row::default() }
    }

    fn key_count(&self) -> usize {
        self.cells.len() / self.slots.len().max(1)
    }

    /// For drivers with a placeholder for each key: how many to write. Few counts are used, so few
    /// statements are prepared.
    fn padded_key_count(&self) -> usize {
        let count = self.key_count();
        count.next_power_of_two().min(count.max(BATCH_SIZE))
    }

    /// The cells for a piece's placeholders, each with its slot. Keys repeat to fill a list.
    fn cells_of(&self, piece: &Piece) -> impl Iterator<Item = (&Slot, Cell<'_>)> {
        let indexes = match *piece {
            Piece::Slot(slot) => slot..slot + 1,
            Piece::Keys => 0..self.padded_key_count() * self.slots.len(),
            Piece::Sql(_) | Piece::Time => 0..0,
        };
        indexes
            .map(|at| (&self.slots[at % self.slots.len()], self.cells.get(at % self.cells.len())))
    }
}

/// Receives a query's result as it arrives.
trait Sink: Send + 'static {
    /// Comes before the rows, and again if the query starts over on another connection.
    fn start(&mut self, names: &[String], zone: &Zone) -> Result<(), Error>;

    fn row(&mut self, row: &Row) -> Result<(), Error>;
}

type SharedSink = Arc<Mutex<dyn Sink>>;

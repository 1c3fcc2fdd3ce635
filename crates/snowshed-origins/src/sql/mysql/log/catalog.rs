//! The names and types of the watched tables' columns, which the log leaves out.
//!
//! They are read as a stream opens, so may be newer than its first rows. The statement that changed
//! them then comes later in the log, and cuts over whatever those rows were wrongly taken for.

use std::sync::Arc;

use foldhash::HashMap;
use mysql_async::prelude::Queryable;

use super::connection::{CATALOG_TIMEOUT, LogConnection};
use crate::error::bail;
use crate::follow::change::TableId;
use crate::follow::stream::{Watched, within};
use crate::{Error, Kind};

/// Others, such as MERGE and FEDERATED, show rows that are written elsewhere.
const ENGINES: [&str; 8] =
    ["InnoDB", "MyISAM", "Aria", "ROCKSDB", "MEMORY", "ARCHIVE", "CSV", "TokuDB"];

const TABLE: &str = "SELECT TABLE_NAME, COALESCE(ENGINE, ''), TABLE_TYPE = 'SYSTEM VERSIONED'
    FROM information_schema.TABLES WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?";
const COLUMNS: &str = "SELECT TABLE_NAME, ORDINAL_POSITION, COLUMN_NAME, DATA_TYPE, COLUMN_TYPE,
      COALESCE(CHARACTER_SET_NAME, 'binary'), EXTRA LIKE '%VIRTUAL%'
    FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?";

pub(super) struct Catalog {
    /// By [`Catalog::key`].
    tables: HashMap<Vec<u8>, Arc<Table>>,
    ignores_case: bool,
}

pub(super) struct Table {
    pub(super) id: TableId,
    /// In the log's order. A column that our user can't see has an empty name.
    pub(super) names: Arc<[String]>,
    pub(super) types: Vec<ColumnType>,
    /// MariaDB logs a delete from such a table as an update of a hidden column.
    pub(super) keeps_history: bool,
}

/// What the log doesn't say of a column's type.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum ColumnType {
    Signed,
    Unsigned,
    Text(Charset),
    Binary,
    Uuid,
    /// Each label, if the catalog shows it faithfully.
    Labels(Vec<Option<String>>),
    /// The log's own type says it all.
    Plain,
    /// Its values count as unknown.
    Unread,
    /// So do its nulls, since a server may not work it out for the log.
    Virtual,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Charset {
    Utf8,
    Latin1,
    /// Only its ASCII is understood.
    AsciiAndMore,
}

impl Catalog {
    pub(super) async fn read(on: &mut LogConnection, watched: &Watched) -> Result<Self, Error> {
        let ignores_case = on.one("SELECT @@lower_case_table_names <> 0").await?;
        let mut catalog = Self { tables: HashMap::default(), ignores_case };
        for id in &watched.tables {
            let table = within(CATALOG_TIMEOUT, catalog.read_table(on, id)).await?;
            catalog
                .tables
                .insert(catalog.key(id.schema.as_bytes(), id.name.as_bytes()), table.into());
        }
        Ok(catalog)
    }

    pub(super) fn find(&self, schema: &[u8], name: &[u8]) -> Option<&Arc<Table>> {
        self.tables.get(&self.key(schema, name))
    }

    fn key(&self, schema: &[u8], name: &[u8]) -> Vec<u8> {
        let key = [schema, b"\0", name].concat();
        if self.ignores_case { String::from_utf8_lossy(&key).to_lowercase().into() } else { key }
    }

    async fn read_table(&self, on: &mut LogConnection, id: &TableId) -> Result<Table, Error> {
        // The catalog's own comparison may ignore case where the server doesn't.
        let is_it = |name: &str| self.ignores_case || name == id.name;
        let tables: Vec<(String, String, bool)> =
            on.conn.exec(TABLE, (&id.schema, &id.name)).await?;
        let Some((_, engine, keeps_history)) = tables.into_iter().find(|it| is_it(&it.0)) else {
            let [schema, name] = [&id.schema, &id.name].map(|name| Kind::Mysql.quote(name));
            let account = on.account().await?;
            bail!(
                "the table {id} can't be seen; run `GRANT SELECT ON {schema}.{name} TO {account}`"
            );
        };
        if !ENGINES.iter().any(|known| known.eq_ignore_ascii_case(&engine)) {
            bail!(
                "{id} has the engine {engine}, whose changes may not reach the log; give the caches \
                 that read it `follow = false`"
            );
        }
        let columns: Vec<(String, usize, String, String, String, String, bool)> =
            on.conn.exec(COLUMNS, (&id.schema, &id.name)).await?;
        let (mut names, mut types) = (Vec::new(), Vec::new());
        for (_, place, name, base, full, charset, is_virtual) in
            columns.into_iter().filter(|column| is_it(&column.0))
        {
            names.resize(names.len().max(place), String::new());
            types.resize(names.len(), ColumnType::Unread);
            names[place - 1] = name;
            types[place - 1] = if is_virtual {
                ColumnType::Virtual
            } else {
                ColumnType::new(&base, &full, &charset)
            };
        }
        Ok(Table { id: id.clone(), names: names.into(), types, keeps_history })
    }
}

impl ColumnType {
    fn new(base: &str, full: &str, charset: &str) -> Self {
        match base {
            "tinyint" | "smallint" | "mediumint" | "int" | "bigint" => {
                if full.contains("unsigned") { Self::Unsigned } else { Self::Signed }
            }
            "decimal" if full.contains("zerofill") => Self::Unread,
            "decimal" | "float" | "double" | "bit" | "year" | "date" | "time" | "datetime"
            | "timestamp" => Self::Plain,
            "enum" | "set" => Self::Labels(labels(full)),
            "uuid" => Self::Uuid,
            _ if !["char", "text", "binary", "blob"].iter().any(|end| base.ends_with(end)) => {
                Self::Unread
            }
            _ => match charset {
                "binary" => Self::Binary,
                "utf8mb4" | "utf8mb3" | "utf8" => Self::Text(Charset::Utf8),
                "latin1" => Self::Text(Charset::Latin1),
                "ucs2" | "utf16" | "utf16le" | "utf32" | "swe7" => Self::Unread,
                _ => Self::Text(Charset::AsciiAndMore),
            },
        }
    }
}

/// Reads `enum('a','it''s')`. The catalog writes `?` for what it can't hold, and has escapes of its own.
fn labels(full: &str) -> Vec<Option<String>> {
    let (mut labels, mut label, mut is_inside) = (Vec::new(), String::new(), false);
    let mut letters = full.chars().peekable();
    while let Some(letter) = letters.next() {
        match letter {
            '\'' if is_inside && letters.next_if_eq(&'\'').is_some() => label.push('\''),
            '\'' if is_inside => {
                let label = std::mem::take(&mut label);
                labels.push((!label.contains(['?', '\\'])).then_some(label));
                is_inside = false;
            }
            '\'' => is_inside = true,
            _ if is_inside => label.push(letter),
            _ => {}
        }
    }
    // Binary labels are written in hexadecimal.
    if full.contains("(x'") || full.contains(",x'") { Vec::new() } else { labels }
}

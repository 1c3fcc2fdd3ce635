//! A database's tables, and the key settings that fit their primary keys.

use std::sync::Arc;

use super::Database;
use crate::error::bail;
use crate::{Case, Error, KeySettings, KeyType};

/// A table or view that the origin's user can see.
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    /// Its name, after its schema's and a dot if a query needs that to find it.
    pub name: String,
    /// The same, quoted for a query.
    pub quoted: String,
    /// Whether it is a view, materialized or not. A view's columns are not listed.
    pub is_view: bool,
    /// Its columns, in the table's order.
    pub columns: Vec<Column>,
    /// The names of its primary key's columns, in the key's order.
    pub primary_key: Vec<String>,
    /// The settings for its primary key, if it has one that can be a cache's key.
    pub key: Option<KeySettings>,
}

/// A column of a [`Table`].
#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    /// Its name.
    pub name: String,
    /// Its type, as the database writes it.
    pub sql_type: String,
    /// Whether the origin's user may read it.
    pub is_readable: bool,
}

/// Each driver's query gives one row for each column, in order: the schema if it is needed, the
/// table, the column, its type, its place in the primary key, the kind of key that it makes,
/// whether it may be read, and whether the table is a view. With no column to list, it gives one row.
pub(crate) async fn tables(database: &Arc<Database>) -> Result<Vec<Table>, Error> {
    let rows = database.rows(database.driver.schema_query()).await?;
    rows.chunk_by(|one, next| one[..2] == next[..2]).map(|rows| table(database, rows)).collect()
}

fn table(database: &Database, rows: &[Vec<Option<String>>]) -> Result<Table, Error> {
    let (mut columns, mut key) = (Vec::new(), Vec::new());
    for row in rows.iter().filter(|row| row[2].is_some()) {
        let [_, _, Some(name), Some(sql_type), place, kind, readable, _] = &row[..] else {
            bail!("the database's catalog has a column without a name or a type");
        };
        let is_readable = readable.as_deref() == Some("1");
        columns.push(Column { name: name.clone(), sql_type: sql_type.clone(), is_readable });
        if let Some(place) = place.as_deref().and_then(|place| place.parse::<u32>().ok()) {
            key.push((place, name.clone(), kind.as_deref().and_then(part)));
        }
    }
    key.sort_by_key(|(place, ..)| *place);
    let parts: Option<Vec<_>> = key.iter().map(|(.., part)| part.clone()).collect();
    let names = || rows[0][..2].iter().flatten();
    Ok(Table {
        name: names().cloned().collect::<Vec<_>>().join("."),
        quoted: names().map(|name| database.kind.quote(name)).collect::<Vec<_>>().join("."),
        is_view: rows[0][7].as_deref() == Some("1"),
        columns,
        primary_key: key.into_iter().map(|(_, name, _)| name).collect(),
        key: parts.and_then(|mut parts| match parts.len() {
            0 | 1 => parts.pop(),
            _ => Some(KeySettings { parts: Some(parts), ..KeySettings::default() }),
        }),
    })
}

fn part(kind: &str) -> Option<KeySettings> {
    let (kind, case) = match kind {
        "int" => (KeyType::Int, None),
        "uuid" => (KeyType::Uuid, None),
        "text" => (KeyType::Text, None),
        "caseless" => (KeyType::Text, Some(Case::Insensitive)),
        _ => return None,
    };
    Some(KeySettings { kind: Some(kind), case, ..KeySettings::default() })
}

//! SQLite's values, to and from the text of a [`Row`].

use jiff::Timestamp;
use jiff::tz::TimeZone;
use rusqlite::types::ValueRef;
use uuid::Uuid;

use super::operand::{TimeSql, time_sql};
use crate::Error;
use crate::KeyPart;
use crate::error::bail;
use crate::sql::row::{Cell, Row, Scalar};
use crate::sql::template::{KEY_COLUMN, Piece, Use, placeholders};
use crate::sql::time::Zone;
use crate::sql::{Ignores, KeyColumn, SharedSink, Slot, Statement};

const TIME: &str = "time";

/// The statement's SQL, with the placeholders that [`bind`] fills.
pub(super) fn render(statement: &Statement, zone: &TimeZone) -> String {
    let query = &statement.query;
    let text = |(index, piece): (usize, &Piece)| match piece {
        Piece::Sql(sql) => sql.clone(),
        Piece::Slot(slot) => match collation(statement, *slot) {
            "" => "?".into(),
            collation => format!("(?{collation})"),
        },
        Piece::Keys => in_keys(statement),
        Piece::Time => time_at(statement, index, zone).sql,
    };
    query.pieces.iter().enumerate().map(text).collect()
}

fn in_keys(statement: &Statement) -> String {
    let values = placeholders(statement.padded_key_count(), statement.slots.len());
    match statement.slots.len() {
        1 => format!("IN ({values})"),
        // SQLite uses an index for rows from a `SELECT`, but not for a bare `VALUES`.
        _ => format!("IN (SELECT * FROM (VALUES {values}))"),
    }
}

/// How to compare a part that its column's own collation would not match to its row.
fn collation(statement: &Statement, slot: usize) -> &'static str {
    let Slot { rule, column, .. } = &statement.slots[slot];
    let text = String::from_utf8_lossy(statement.cells.get(slot).text);
    let is_cased = |letter: char| !letter.is_ascii() && letter.is_lowercase();
    if column.type_name == TIME && text.parse::<Timestamp>().is_ok() {
        " COLLATE instant"
    } else if column.caseless && rule.is_caseless() && text.contains(is_cased) {
        // `NOCASE` knows only ASCII, so it would not match the row `Émile` to our lower-case key.
        " COLLATE caseless"
    } else {
        ""
    }
}

/// Any column can hold any value, so none is known to refuse a key.
pub(super) fn key_column(declared_type: Option<&str>) -> KeyColumn {
    let name = declared_type.unwrap_or("").to_ascii_uppercase();
    let untyped = KeyColumn::exact(Scalar::Other);
    if ["CHAR", "TEXT", "CLOB"].iter().any(|word| name.contains(word)) {
        KeyColumn::exact(Scalar::Text)
    } else if name.contains("BLOB") {
        KeyColumn::exact(Scalar::Bytes)
    } else if declared(declared_type) == Scalar::Time {
        KeyColumn { type_name: TIME.into(), ignores: Ignores::Anything, ..untyped }
    } else {
        untyped
    }
}

pub(super) fn bind(
    prepared: &mut rusqlite::Statement<'_>,
    statement: &Statement,
    zone: &TimeZone,
) -> Result<(), Error> {
    let mut bound = 0;
    for (index, piece) in statement.query.pieces.iter().enumerate() {
        let mut next = |value: ValueRef<'_>| {
            bound += 1;
            prepared.raw_bind_parameter(bound, value)
        };
        match piece {
            Piece::Sql(_) => {}
            Piece::Time => {
                let params = time_at(statement, index, zone).params;
                params.iter().try_for_each(|value| next(value.into()))?
            }
            Piece::Slot(_) | Piece::Keys => statement
                .cells_of(piece)
                .try_for_each(|(slot, cell)| next(key_value(slot, cell, &mut [0; 16])))?,
        }
    }
    if bound != prepared.parameter_count() {
        bail!("the query has a parameter of its own, such as `?`, which nothing fills");
    }
    Ok(())
}

/// The time that is the piece at `index`.
fn time_at(statement: &Statement, index: usize, zone: &TimeZone) -> TimeSql {
    let sql = |index: usize| match &statement.query.pieces[index] {
        Piece::Sql(sql) => sql.as_str(),
        _ => "",
    };
    time_sql(sql(index - 1), sql(index + 1), statement.query.purpose, statement.time, zone)
}

fn key_value<'a>(
    Slot { rule, column, .. }: &Slot,
    cell @ Cell { text, .. }: Cell<'a>,
    uuid: &'a mut [u8; 16],
) -> ValueRef<'a> {
    let number = str::from_utf8(text).ok().and_then(|text| text.parse::<i64>().ok());
    let number = number.filter(|number| itoa::Buffer::new().format(*number).as_bytes() == text);
    match (rule, column.scalar, number) {
        _ if cell.is(Scalar::Null) => ValueRef::Null,
        (KeyPart::Uuid, Scalar::Bytes, _) => {
            *uuid = Uuid::try_parse_ascii(text).unwrap_or_default().into_bytes();
            ValueRef::Blob(uuid)
        }
        (_, Scalar::Bytes, _) => ValueRef::Blob(text),
        (KeyPart::Int(_), Scalar::Int | Scalar::Other, Some(number)) => ValueRef::Integer(number),
        // A column that is declared as a number reads this as one.
        _ => ValueRef::Text(text),
    }
}

pub(super) fn read(
    prepared: &mut rusqlite::Statement<'_>,
    purpose: Use,
    sink: &SharedSink,
    zone: &Zone,
) -> Result<(), Error> {
    let scalar = |column: &rusqlite::Column<'_>| {
        let is_key =
            matches!(purpose, Use::Scan | Use::Changes) || column.name().starts_with(KEY_COLUMN);
        match declared(column.decl_type()) {
            // The keys that find such rows are `0` and `1`.
            Scalar::Bool if is_key => Scalar::Text,
            scalar => scalar,
        }
    };
    let columns = |prepared: &rusqlite::Statement<'_>| -> (Vec<String>, Vec<Scalar>) {
        prepared.columns().map(|column| (column.name().into(), scalar(&column))).unzip()
    };
    let (names, mut scalars) = columns(prepared);
    let (mut sink, mut row, mut first) = (sink.lock(), Row::default(), true);
    sink.start(&names, zone)?;
    let mut rows = prepared.raw_query();
    while let Some(found) = rows.next()? {
        // The first step prepares the statement again if the schema has changed.
        if std::mem::take(&mut first) {
            let names;
            (names, scalars) = columns(found.as_ref());
            sink.start(&names, zone)?;
        }
        row.clear();
        for (index, scalar) in scalars.iter().enumerate() {
            match (found.get_ref(index)?, *scalar) {
                (ValueRef::Null, _) => row.push(Scalar::Null, b""),
                (ValueRef::Integer(0), Scalar::Bool) => row.push(Scalar::Bool, b"f"),
                (ValueRef::Integer(1), Scalar::Bool) => row.push(Scalar::Bool, b"t"),
                (ValueRef::Integer(number), _) => row.push_int(number),
                (ValueRef::Real(f64::INFINITY), _) => row.push(Scalar::Float, b"Infinity"),
                (ValueRef::Real(f64::NEG_INFINITY), _) => row.push(Scalar::Float, b"-Infinity"),
                (ValueRef::Real(number), _) => {
                    row.push_display(Scalar::Float, format_args!("{number:?}"))
                }
                (ValueRef::Text(text), Scalar::Json | Scalar::Time) => row.push(*scalar, text),
                (ValueRef::Text(text), _) => row.push(Scalar::Text, text),
                (ValueRef::Blob(bytes), _) => row.push(Scalar::Bytes, bytes),
            }
        }
        sink.row(&row)?;
    }
    Ok(())
}

/// What a column's declared type adds to the type of its values.
fn declared(name: Option<&str>) -> Scalar {
    match name.unwrap_or("").to_ascii_uppercase() {
        name if name.starts_with("BOOL") => Scalar::Bool,
        name if name.starts_with("JSON") => Scalar::Json,
        name if name.starts_with("DATETIME") || name.starts_with("TIMESTAMP") => Scalar::Time,
        _ => Scalar::Text,
    }
}

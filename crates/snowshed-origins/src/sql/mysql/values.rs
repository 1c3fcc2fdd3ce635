//! MySQL's values, to and from the text of a [`Row`].

use jiff::civil::DateTime;
use jiff::tz::Offset;
use mysql_async::consts::{ColumnFlags, ColumnType::*};
use mysql_async::{Column, Value};
use uuid::Uuid;

use crate::KeyPart;
use crate::sql::row::{Cell, Row, Scalar};
use crate::sql::template::Piece;
use crate::sql::{KeyColumn, Slot, Statement};

const BINARY_CHARSET: u16 = 63;
const TIMESTAMP: &str = "timestamp";

pub(super) fn scalar(column: &Column) -> Scalar {
    match column.column_type() {
        MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG
        | MYSQL_TYPE_LONGLONG | MYSQL_TYPE_YEAR | MYSQL_TYPE_BIT => Scalar::Int,
        MYSQL_TYPE_DECIMAL | MYSQL_TYPE_NEWDECIMAL => Scalar::Decimal,
        MYSQL_TYPE_FLOAT | MYSQL_TYPE_DOUBLE => Scalar::Float,
        MYSQL_TYPE_DATE | MYSQL_TYPE_NEWDATE => Scalar::Date,
        MYSQL_TYPE_DATETIME | MYSQL_TYPE_TIMESTAMP => Scalar::Time,
        MYSQL_TYPE_TIME => Scalar::Other,
        MYSQL_TYPE_JSON => Scalar::Json,
        _ if column.character_set() == BINARY_CHARSET => Scalar::Bytes,
        // MariaDB's UUID and INET types come as strings that are marked unsigned.
        MYSQL_TYPE_STRING if column.flags().contains(ColumnFlags::UNSIGNED_FLAG) => {
            if column.column_length() == 36 * 4 { Scalar::Uuid } else { Scalar::Other }
        }
        _ => Scalar::Text,
    }
}

pub(super) fn key_column(column: &Column) -> KeyColumn {
    let type_name = if column.column_type() == MYSQL_TYPE_TIMESTAMP { TIMESTAMP } else { "" };
    KeyColumn { type_name: type_name.into(), ..KeyColumn::exact(scalar(column)) }
}

/// Whether this could be MariaDB's `JSON`, which is `LONGTEXT` with a binary collation and a check.
pub(super) fn may_be_json(column: &Column) -> bool {
    scalar(column) == Scalar::Text
        && column.flags().contains(ColumnFlags::BLOB_FLAG | ColumnFlags::BINARY_FLAG)
        && !column.org_table_ref().is_empty()
}

/// Adds a value to `row`. The session shows `TIMESTAMP` columns at `offset`.
pub(super) fn push(row: &mut Row, column: &Column, scalar: Scalar, value: &Value, offset: Offset) {
    match *value {
        Value::NULL | Value::Date(0, 0, 0, ..) => row.push(Scalar::Null, b""),
        Value::Int(number) => row.push_int(number),
        Value::UInt(number) => row.push_int(number),
        Value::Float(number) => row.push_display(scalar, format_args!("{number:?}")),
        Value::Double(number) => row.push_display(scalar, format_args!("{number:?}")),
        Value::Bytes(ref bits) if column.column_type() == MYSQL_TYPE_BIT => {
            row.push_int(bits.iter().fold(0u64, |number, byte| number << 8 | u64::from(*byte)));
        }
        Value::Bytes(ref bytes) => row.push(scalar, bytes),
        Value::Date(year, month, day, ..) if scalar == Scalar::Date => {
            row.push_display(scalar, format_args!("{year:04}-{month:02}-{day:02}"));
        }
        Value::Date(year, month, day, hour, minute, second, micros) => {
            let date = format_args!("{year:04}-{month:02}-{day:02}");
            let time = format_args!("{hour:02}:{minute:02}:{second:02}.{micros:06}");
            match column.column_type() {
                MYSQL_TYPE_TIMESTAMP => {
                    row.push_display(scalar, format_args!("{date} {time}{offset}"))
                }
                _ => row.push_display(scalar, format_args!("{date} {time}")),
            }
        }
        Value::Time(negative, days, hours, minute, second, micros) => {
            let (sign, hours) = (if negative { "-" } else { "" }, days * 24 + u32::from(hours));
            let time = format_args!("{sign}{hours:02}:{minute:02}:{second:02}");
            match micros {
                0 => row.push_display(scalar, time),
                _ => row.push_display(scalar, format_args!("{time}.{micros:06}")),
            }
        }
    }
}

pub(super) fn parameters(statement: &Statement, offset: Offset) -> Vec<Value> {
    let mut values = Vec::new();
    for piece in &statement.query.pieces {
        values.extend((*piece == Piece::Time).then(|| time(offset.to_datetime(statement.time))));
        values.extend(statement.cells_of(piece).map(|(slot, cell)| key(slot, cell, offset)));
    }
    values
}

/// A key's part in its column's type. MySQL compares a string with a number as doubles, which would
/// confuse large ids and cost a text column its index.
fn key(Slot { rule, column, .. }: &Slot, cell: Cell<'_>, offset: Offset) -> Value {
    let text = str::from_utf8(cell.text).unwrap_or_default();
    let typed = match (rule, column.scalar) {
        _ if cell.is(Scalar::Null) => Some(Value::NULL),
        // A double holds it, and it is still right if the column has since become text.
        (KeyPart::Text { .. }, Scalar::Int) if text.len() < 16 => None,
        (_, Scalar::Int | Scalar::Decimal) => {
            text.parse().map(Value::Int).or_else(|_| text.parse().map(Value::UInt)).ok()
        }
        (KeyPart::Uuid, Scalar::Bytes) => {
            Uuid::try_parse(text).ok().map(|id| id.as_bytes()[..].into())
        }
        (_, Scalar::Time) if column.type_name == TIMESTAMP => {
            text.parse().ok().map(|instant| time(offset.to_datetime(instant)))
        }
        (_, Scalar::Time) => text.parse().ok().map(time),
        _ => None,
    };
    typed.unwrap_or_else(|| cell.text.into())
}

fn time(time: DateTime) -> Value {
    let [month, day, hour, minute, second] =
        [time.month(), time.day(), time.hour(), time.minute(), time.second()].map(i8::unsigned_abs);
    let micros = time.subsec_nanosecond().unsigned_abs() / 1000;
    Value::Date(time.year().unsigned_abs(), month, day, hour, minute, second, micros)
}

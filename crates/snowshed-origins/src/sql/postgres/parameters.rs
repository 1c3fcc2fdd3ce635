//! A statement's SQL and parameters. Many keys go as one array for each slot, so the text doesn't
//! grow with the batch.

use crate::sql::row::Scalar;
use crate::sql::template::{Piece, Template};
use crate::sql::{Slot, Statement, array};

/// The SQL, and the values of `$1` and the rest. `$1` is the time.
pub(super) fn bind(statement: &Statement) -> (String, Vec<Vec<u8>>) {
    let Statement { query, slots, cells, .. } = statement;
    let mut values = vec![format!("{:.6}", statement.time).into_bytes()];
    if statement.key_count() > 1 {
        values.extend((0..slots.len()).map(|slot| {
            array::literal(cells.iter().skip(slot).step_by(slots.len()).map(|cell| cell.text))
        }));
        let is_listed = query.pieces.contains(&Piece::Keys);
        return (if is_listed { listed(query, slots) } else { repeated(query, slots) }, values);
    }
    let mut bound = Vec::new();
    let sql = render(query, slots, |slot| {
        if cells.get(slot).is(Scalar::Null) {
            return "NULL".into();
        }
        let number = bound.iter().position(|other| *other == slot).unwrap_or_else(|| {
            bound.push(slot);
            values.push(cells.get(slot).text.into());
            bound.len() - 1
        });
        format!("${}", number + 2)
    });
    (sql, values)
}

/// The query with `$2` for its first slot and so on, and no cast where a slot has no type yet.
pub(super) fn to_describe(query: &Template, slots: &[Slot]) -> String {
    render(query, slots, |slot| format!("${}", slot + 2))
}

/// Runs a query for each key by itself. `OFFSET 0` keeps the planner from merging it with the keys,
/// which could lose the order of its rows.
pub(super) fn repeated(query: &Template, slots: &[Slot]) -> String {
    format!(
        "SELECT snowshed_rows.*, snowshed_number FROM unnest({}) WITH ORDINALITY snowshed_keys({}, \
         snowshed_number), LATERAL (SELECT * FROM (\n{}\n) snowshed_rows OFFSET 0) snowshed_rows",
        each(slots, array_of),
        each(slots, |slot, _| element(slot)),
        render(query, slots, element)
    )
}

fn listed(query: &Template, slots: &[Slot]) -> String {
    let list = match slots {
        [only] if only.column.scalar != Scalar::Label => format!("= ANY({})", array_of(0, only)),
        _ => format!(
            "IN (SELECT {} FROM unnest({}) snowshed_keys({}))",
            each(slots, |index, slot| typed(&element(index), slot)),
            each(slots, array_of),
            each(slots, |index, _| element(index)),
        ),
    };
    query.render(|piece| if *piece == Piece::Keys { list.clone() } else { "$1".into() })
}

fn render(query: &Template, slots: &[Slot], mut value: impl FnMut(usize) -> String) -> String {
    query.render(|piece| {
        let Piece::Slot(index) = *piece else { return "$1".into() };
        let slot = &slots[index];
        if slot.column.type_name.is_empty() {
            return value(index);
        }
        // An expression in `GROUP BY` must have the very same parameter as in the columns.
        let is_alike = |other: &Slot| other.part == slot.part && other.column == slot.column;
        typed(&value(slots.iter().position(is_alike).unwrap_or(index)), slot)
    })
}

fn typed(value: &str, slot: &Slot) -> String {
    let name = &slot.column.type_name;
    match slot.column.scalar {
        // A cast would fail on a key that is no label.
        Scalar::Label => format!(
            "(SELECT e FROM unnest(enum_range(NULL::{name})) e WHERE e::text = {value}::text)"
        ),
        _ => format!("({value}::{name})"),
    }
}

fn array_of(index: usize, slot: &Slot) -> String {
    let name = if slot.column.scalar == Scalar::Label { "text" } else { &slot.column.type_name };
    format!("${}::{name}[]", index + 2)
}

fn element(index: usize) -> String {
    format!("snowshed_key{index}")
}

fn each(slots: &[Slot], text: impl Fn(usize, &Slot) -> String) -> String {
    let texts = slots.iter().enumerate().map(|(index, slot)| text(index, slot));
    texts.collect::<Vec<_>>().join(", ")
}

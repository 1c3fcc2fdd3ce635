//! What the database says of a cache's query: the type of each slot, how loosely it compares, and
//! in which ways keys may share a statement.

use std::sync::Arc;
use std::time::Instant;

use snowshed::{Call, Letters};

use super::comparison::Comparison;
use super::row::Scalar;
use super::simple::SimpleQuery;
use super::template::{Piece, Template};
use super::time::Zone;
use super::{Ignores, KeyColumn, Lookup, Slot};
use crate::KeyPart;
use crate::error::Fault;
use crate::{Case, Error, KeyRule, Kind};

pub(super) struct Description {
    /// When the database was asked.
    pub(super) asked: Instant,
    /// The query to run for one key.
    pub(super) one_key: Arc<Template>,
    /// A simple query's form for many keys. Both forms then end with the key's columns.
    pub(super) all_keys: Option<Arc<Template>>,
    /// Whether a key's answer is one row of a simple query, so that a second row would be an error.
    pub(super) is_one_row: bool,
    /// See [`Prepared::repeats`](super::Prepared::repeats).
    pub(super) repeats: bool,
    pub(super) slots: Arc<[Slot]>,
    pub(super) columns: Vec<ComparedColumn>,
    /// The text parts that go where no column shows how they are matched, as into a function.
    pub(super) unseen: Vec<usize>,
    /// For parts that are times.
    pub(super) zone: Zone,
}

impl Description {
    /// Whether an invalidation of any spelling that the query matches to this key reaches it.
    pub(super) fn is_plain(&self, rule: &KeyRule, key: &[u8]) -> bool {
        let keeps_case =
            |it: &ComparedColumn| !it.column.caseless && it.column.ignores != Ignores::Anything;
        let is_sensitive = self.unseen.is_empty() && self.columns.iter().all(keeps_case);
        let case = if is_sensitive { Case::Sensitive } else { Case::Insensitive };
        rule.plain_spelling(key, case).is_some_and(|plain| plain == key)
            && !(self.may_equate_letters() && Letters::of(key) == Letters::Rare)
    }

    /// Whether the query may ignore more than case.
    pub(super) fn may_equate_letters(&self) -> bool {
        !self.unseen.is_empty()
            || self.columns.iter().any(|it| it.column.ignores != Ignores::Nothing)
    }
}

/// A column that the query compares with a part of the key.
pub(super) struct ComparedColumn {
    pub(super) part: usize,
    pub(super) name: String,
    pub(super) column: KeyColumn,
    /// The query for its rows' spellings, if they may differ from a text part's.
    pub(super) spellings: Option<Arc<Template>>,
}

impl Lookup {
    pub(super) async fn ask_for_description(&self, call: &Call) -> Result<Description, Error> {
        let (asked, query) = (Instant::now(), &self.query);
        let mut slots: Vec<_> = query.parts.iter().map(|part| self.untyped_slot(*part)).collect();
        let (mut columns, mut unseen) = (Vec::new(), Vec::new());
        for comparison in &query.comparisons {
            let slot = &mut slots[comparison.slot];
            let Some(column) = self.compared_column(comparison, call).await? else {
                unseen.push(slot.part);
                continue;
            };
            if comparison.is_direct {
                slot.column = column.clone();
            }
            let is_exact = comparison.is_direct && column.is_exact();
            let may_differ = matches!(slot.rule, KeyPart::Text { .. }) && !is_exact;
            let spellings = may_differ.then(|| comparison.spellings.clone());
            let name = comparison.column.to_string().replace(['`', '"'], "");
            columns.push(ComparedColumn { part: slot.part, name, column, spellings });
        }
        let simple = query.simple.as_ref().filter(|_| columns.len() == slots.len());
        let one_key = simple.map_or(&query.template, |simple| &simple.one_key).clone();
        let prepared = self.database.describe(&one_key, slots, call).await.map_err(|error| {
            // A database's own words for a key of the wrong width are obscure.
            let context = match self.rule.parts().len() {
                1 => "the database refused the query (its key has 1 part)".into(),
                parts => format!("the database refused the query (its key has {parts} parts)"),
            };
            if error.fault == Fault::Invalid { error.context(context) } else { error }
        })?;
        let added = simple.map_or(0, |_| columns.len());
        self.check_columns(&prepared.names[..prepared.names.len() - added])?;

        let slots = prepared.slots;
        unseen.extend((0..self.rule.parts().len()).filter(|&part| {
            let is_open = |slot: &Slot| {
                slot.part == part && (!slot.column.is_exact() || slot.column.scalar == Scalar::Text)
            };
            if columns.iter().any(|column| column.part == part) {
                return query.arguments.iter().any(|slot| is_open(&slots[*slot]));
            }
            !query.searches.iter().any(|slot| slots[*slot].part == part)
                && slots.iter().any(is_open)
        }));
        unseen.retain(|part| matches!(self.rule.parts()[*part], KeyPart::Text { .. }));
        let has_time = slots.iter().any(|slot| slot.column.scalar == Scalar::Time);
        Ok(Description {
            asked,
            one_key,
            all_keys: simple.map(|SimpleQuery { all_keys, .. }| all_keys.clone()),
            is_one_row: simple.is_some_and(|simple| !simple.merges_rows) && !self.many,
            repeats: prepared.repeats,
            slots: slots.into(),
            columns,
            unseen,
            zone: if has_time { self.database.own_zone(call).await? } else { Zone::default() },
        })
    }

    fn untyped_slot(&self, part: usize) -> Slot {
        let rule = self.rule.parts()[part].clone();
        let scalar = if matches!(rule, KeyPart::Int(_)) { Scalar::Int } else { Scalar::Text };
        Slot { part, rule, column: KeyColumn::exact(scalar) }
    }

    /// `None` if the column means nothing outside the whole query, as when it is an outer `SELECT`'s.
    async fn compared_column(
        &self,
        comparison: &Comparison,
        call: &Call,
    ) -> Result<Option<KeyColumn>, Error> {
        let is_int =
            |slot: usize| matches!(self.rule.parts()[self.query.parts[slot]], KeyPart::Int(_));
        let select = comparison.shape.render(|piece| match *piece {
            // Only PostgreSQL takes a null for a `LIMIT`.
            Piece::Slot(slot) if is_int(slot) && self.database.kind != Kind::Postgres => "0".into(),
            _ => "NULL".into(),
        });
        let mut column = match self.database.describe_column(select.into(), call).await {
            Err(error) if error.fault == Fault::Invalid => return Ok(None),
            column => column?,
        };
        let is_text = matches!(column.scalar, Scalar::Text | Scalar::Padded | Scalar::Other);
        let is_respelt = comparison.caseless || comparison.ignores != Ignores::Nothing;
        if is_respelt && comparison.is_direct && !is_text {
            // The key meets a function's result, whose type is not the column's.
            return Ok(None);
        }
        if is_respelt && self.database.kind == Kind::Sqlite && comparison.is_direct {
            column.scalar = Scalar::Text;
        }
        if is_text || !comparison.is_direct {
            column.caseless |= comparison.caseless;
            column.ignores = column.ignores.max(comparison.ignores);
        }
        Ok(Some(column))
    }
}

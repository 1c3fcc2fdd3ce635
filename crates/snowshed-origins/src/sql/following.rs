//! What the rules of a followed cache ask of its query and its database.

use std::sync::Arc;

use snowshed::Call;
use sqlparser::ast;

use super::query::{parse, slot_name};
use super::row::{Row, Scalar};
use super::template::{Piece, Template};
use super::time::Zone;
use super::{Database, KeyColumn, Lookup, Sink, Slot, Statement};
use crate::{Error, KeyPart, Kind};

/// Rows of bytes, in which `None` is a null.
pub(crate) type RawRows = Vec<Vec<Option<Vec<u8>>>>;

/// How a load binds one part of its key.
pub(crate) struct Parameter {
    pub(crate) part: usize,
    pub(crate) scalar: Scalar,
    pub(crate) type_name: String,
    /// Whether loads know of a comparison here, and so look at how loosely it matches.
    pub(crate) is_compared: bool,
}

impl Lookup {
    /// The query's text and, if it can be parsed, its syntax.
    pub(crate) fn syntax(&self) -> (String, Option<ast::Query>) {
        let text = self.query.template.render(|piece| match piece {
            Piece::Slot(slot) => format!(":{}", slot_name(*slot)),
            _ => ":as_of".into(),
        });
        (text, parse(&self.query.template, self.database.kind))
    }

    /// One for each slot. It fails if the database refuses the query.
    pub(crate) async fn parameters(&self, call: &Call) -> Result<Vec<Parameter>, Error> {
        let description = self.describe_anew(call).await?;
        let parameter = |(slot, Slot { part, column, .. }): (usize, &Slot)| Parameter {
            part: *part,
            scalar: column.scalar,
            type_name: column.type_name.clone(),
            is_compared: self.query.comparisons.iter().any(|comparison| comparison.slot == slot),
        };
        Ok(description.slots.iter().enumerate().map(parameter).collect())
    }

    /// The query for PostgreSQL, with a null of the right type in place of each parameter.
    pub(crate) fn with_nulls(&self, parameters: &[Parameter]) -> String {
        self.query.template.render(|piece| match piece {
            Piece::Slot(slot) => format!("(NULL::{})", parameters[*slot].type_name),
            _ => "(NULL::timestamptz)".into(),
        })
    }
}

/// The syntax of a query with no parameter, if it can be parsed.
pub(crate) fn parse_plain(sql: &str, kind: Kind) -> Option<ast::Query> {
    parse(&Template::plain(sql), kind)
}

impl Database {
    /// The rows of a plain query. A null is empty.
    pub(crate) async fn texts(
        self: &Arc<Self>,
        sql: &str,
        call: &Call,
    ) -> Result<Vec<Vec<String>>, Error> {
        let statement = Statement::without_keys(&Arc::new(Template::plain(sql)), call.as_of());
        let rows: Vec<Vec<Option<String>>> = self.query(statement, Vec::new(), call).await?;
        let without_nulls = |row: Vec<_>| row.into_iter().map(Option::unwrap_or_default).collect();
        Ok(rows.into_iter().map(without_nulls).collect())
    }

    /// Runs `before IN (values) after`. Each value has a cell for each of `types`, which are a scalar
    /// and the database's name for it.
    pub(crate) async fn rows_among(
        self: &Arc<Self>,
        [before, after]: [&str; 2],
        types: &[(Scalar, &str)],
        values: &[Vec<Vec<u8>>],
        call: &Call,
    ) -> Result<RawRows, Error> {
        let pieces = vec![Piece::Sql(before.into()), Piece::Keys, Piece::Sql(after.into())];
        let query = Arc::new(Template { pieces, ..Template::plain(before) });
        let slots = types.iter().enumerate().map(|(part, &(scalar, name))| Slot {
            part,
            // Under this rule, a cell is bound just as its column's type says.
            rule: KeyPart::Int(i128::MIN..=i128::MAX),
            column: KeyColumn { type_name: name.into(), ..KeyColumn::exact(scalar) },
        });
        let mut cells = Row::default();
        // A driver takes a lone value for the key of a one-key query, so that is given twice.
        for value in values.iter().cycle().take(values.len().max(2)) {
            types.iter().zip(value).for_each(|((scalar, _), text)| cells.push(*scalar, text));
        }
        let statement = Statement { query, time: call.as_of(), slots: slots.collect(), cells };
        self.query(statement, RawRows::new(), call).await
    }
}

impl Sink for RawRows {
    fn start(&mut self, _: &[String], _: &Zone) -> Result<(), Error> {
        self.clear();
        Ok(())
    }

    fn row(&mut self, row: &Row) -> Result<(), Error> {
        let cells = row.iter().map(|cell| (!cell.is(Scalar::Null)).then(|| cell.text.into()));
        self.push(cells.collect());
        Ok(())
    }
}

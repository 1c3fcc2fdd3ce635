//! A cache's query, and what its text shows before any database is asked. The SQL that runs is always
//! the user's own text; the parse only ever lets keys share a statement, or more values be kept.

use std::sync::Arc;

use sqlparser::ast;
use sqlparser::dialect::{Dialect, MySqlDialect, PostgreSqlDialect, SQLiteDialect};
use sqlparser::parser::Parser;

use super::comparison::{Comparison, KeyUses};
use super::simple::SimpleQuery;
use super::template::{Piece, Template};
use crate::{Error, KeyRule, Kind};

/// A syntax tree is walked by recursion, so a longer query is left unparsed.
const MAX_PARSED_BYTES: usize = 16 << 10;

pub(crate) struct Query {
    /// For one key.
    pub(crate) template: Arc<Template>,
    /// The part of the key that goes in each slot.
    pub(super) parts: Vec<usize>,
    /// Where the query chooses rows that have a part of the key.
    pub(super) comparisons: Vec<Comparison>,
    /// The slots that are a term or a bound to search by, and so name no row.
    pub(super) searches: Vec<usize>,
    /// The other slots that go into a function.
    pub(super) arguments: Vec<usize>,
    pub(super) simple: Option<SimpleQuery>,
}

impl Query {
    pub(super) fn new(text: &str, kind: Kind, rule: &KeyRule) -> Result<Self, Error> {
        let (template, parts) = Template::for_one_key(text, kind, rule)?;
        let (mut uses, mut simple) = (KeyUses::default(), None);
        if let Some(syntax) = parse(&template, kind) {
            let rules: Vec<_> = parts.iter().map(|part| &rule.parts()[*part]).collect();
            uses = KeyUses::find(&syntax, kind, &rules);
            if parts.len() == rule.parts().len() && parts.len() == uses.comparisons.len() {
                simple = SimpleQuery::new(&template, &syntax, &uses.comparisons, kind);
            }
        }
        let KeyUses { comparisons, searches, arguments } = uses;
        Ok(Self { template: template.into(), parts, comparisons, searches, arguments, simple })
    }
}

/// The syntax of a query, in which [`slot_of`] finds the slots.
pub(super) fn parse(template: &Template, kind: Kind) -> Option<ast::Query> {
    let sql = template.render(|piece| match piece {
        Piece::Slot(slot) => format!(":{}", slot_name(*slot)),
        _ => ":as_of".into(),
    });
    // MySQL runs what is in such comments.
    if sql.len() > MAX_PARSED_BYTES || sql.contains("/*!") || sql.contains("/*M!") {
        return None;
    }
    let dialect: &dyn Dialect = match kind {
        Kind::Postgres => &PostgreSqlDialect {},
        Kind::Mysql => &MySqlDialect {},
        _ => &SQLiteDialect {},
    };
    match <[_; 1]>::try_from(Parser::parse_sql(dialect, &sql).ok()?) {
        Ok([ast::Statement::Query(query)]) => Some(*query),
        _ => None,
    }
}

pub(super) fn slot_name(slot: usize) -> String {
    format!("slot{slot}")
}

pub(crate) fn slot_of(value: &ast::Value) -> Option<usize> {
    let ast::Value::Placeholder(name) = value else { return None };
    name.strip_prefix(":slot")?.parse().ok()
}

/// The conditions that `AND` joins in a `WHERE`.
pub(super) fn conditions(filter: &ast::Expr) -> Vec<&ast::Expr> {
    match filter {
        ast::Expr::Nested(inner) => conditions(inner),
        ast::Expr::BinaryOp { left, op: ast::BinaryOperator::And, right } => {
            [conditions(left), conditions(right)].concat()
        }
        _ => vec![filter],
    }
}

/// Whether a function is one of `names`, which spaces separate.
pub(crate) fn is_named(function: &ast::Function, names: &str) -> bool {
    let name = function.name.to_string();
    names.split_whitespace().any(|known| known.eq_ignore_ascii_case(&name))
}

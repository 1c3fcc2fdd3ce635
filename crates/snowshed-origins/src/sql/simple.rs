//! Simple queries: those in which no row of one key can affect another key's, so that one `IN` can
//! load a batch. Whatever is not known to be harmless makes a query not simple.
//!
//! A view is harmless whatever it does, because it can't see which keys were asked for. A function
//! that isn't listed here may be an aggregate, or may remember earlier rows.

use std::ops::ControlFlow;
use std::sync::Arc;

use sqlparser::ast::{
    self, BinaryOperator, Distinct, Expr, GroupByExpr, SelectItem, SetExpr, TableFactor, Visit,
    Visitor,
};

use super::Ignores;
use super::comparison::{Comparison, slots_in};
use super::query::{conditions, is_named};
use super::template::{KEY_COLUMN, Template};
use crate::Kind;

/// Their result depends only on their arguments, or on the time at which the statement began.
pub(crate) const ROW_FUNCTIONS: &str = "abs array_length bin_to_uuid btrim cardinality char_length coalesce \
    concat concat_ws current_date current_timestamp date date_format date_trunc datetime encode \
    format greatest hex if ifnull iif json json_array json_build_array json_build_object \
    json_extract json_object json_unquote jsonb_build_array jsonb_build_object least left length \
    lower lpad ltrim md5 now nullif repeat replace right round row_to_json rpad rtrim split_part \
    strftime substr to_char to_json to_jsonb trim unix_timestamp unixepoch upper";
const AGGREGATES: &str = "array_agg avg bool_and bool_or count group_concat json_agg json_arrayagg \
    json_group_array jsonb_agg max min string_agg sum";

/// A simple query, which also returns each column that it compares with the key, after its own.
pub(super) struct SimpleQuery {
    pub(super) one_key: Arc<Template>,
    pub(super) all_keys: Arc<Template>,
    /// Whether it has a `GROUP BY`.
    pub(super) merges_rows: bool,
}

impl SimpleQuery {
    /// `template` must have one slot for each part of the key.
    pub(super) fn new(
        template: &Template,
        syntax: &ast::Query,
        comparisons: &[Comparison],
        kind: Kind,
    ) -> Option<Self> {
        if !is_simple(syntax, comparisons, kind) {
            return None;
        }
        let columns: Vec<_> = comparisons.iter().map(|it| it.column.to_string()).collect();
        let named = columns.iter().zip(0..).map(|(it, slot)| format!("{it} AS {KEY_COLUMN}{slot}"));
        let one_key = template.with_columns(&named.collect::<Vec<_>>().join(", "), kind)?;
        let all_keys = one_key.with_all_keys(&columns.join(", "))?;
        let groups = syntax.body.as_select().map(|select| &select.group_by);
        let merges_rows =
            !matches!(groups, Some(GroupByExpr::Expressions(none, _)) if none.is_empty());
        Some(Self { one_key: one_key.into(), all_keys: all_keys.into(), merges_rows })
    }
}

fn is_simple(query: &ast::Query, comparisons: &[Comparison], kind: Kind) -> bool {
    let SetExpr::Select(select) = &*query.body else { return false };
    let GroupByExpr::Expressions(groups, rollup) = &select.group_by else { return false };
    let (is_grouped, is_distinct) = (!groups.is_empty(), select.distinct.is_some());
    // The parts are compared all at once, or each by itself.
    let required = select.selection.iter().flat_map(conditions);
    let places = required.filter(|condition| !slots_in(condition).is_empty()).count();
    let keeps_keys_apart = |comparison: &Comparison| {
        let Comparison { column, is_direct, is_required, caseless, ignores, .. } = comparison;
        let is_group = groups.iter().any(|group| resolved(group, select) == Some(column));
        *is_direct
            && *is_required
            && *ignores == Ignores::Nothing
            && !(*caseless && (is_grouped || is_distinct || places > 1))
            && !column.to_string().contains(":as_of")
            && (is_group || !is_grouped)
    };
    !comparisons.is_empty()
        && comparisons.iter().map(|it| it.slot).eq(0..comparisons.len())
        && (places == 1 || places == comparisons.len())
        && comparisons.iter().all(keeps_keys_apart)
        && (query.limit_clause.is_none() && query.fetch.is_none() && query.locks.is_empty())
        && (rollup.is_empty() && !matches!(select.distinct, Some(Distinct::On(_))))
        && (is_grouped || select.having.is_none())
        && query.visit(&mut Harmless { kind, is_grouped, queries: 0 }).is_continue()
}

/// What a `GROUP BY` names, by itself or by its number.
fn resolved<'a>(group: &'a Expr, select: &'a ast::Select) -> Option<&'a Expr> {
    let Ok(number) = group.to_string().parse::<usize>() else { return Some(group) };
    let columns = select.projection.iter().map_while(|item| match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr),
        _ => None,
    });
    columns.take(number).nth(number.checked_sub(1)?)
}

/// Stops at the first thing through which one row could see another.
struct Harmless {
    kind: Kind,
    is_grouped: bool,
    queries: usize,
}

impl Visitor for Harmless {
    type Break = ();

    fn pre_visit_query(&mut self, _: &ast::Query) -> ControlFlow<()> {
        self.queries += 1;
        go_on_if(self.queries == 1)
    }

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<()> {
        go_on_if(matches!(
            table,
            TableFactor::Table { args: None, sample: None, .. } | TableFactor::NestedJoin { .. }
        ))
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        go_on_if(match expr {
            Expr::Function(call) => {
                let is_aggregate = self.is_grouped && is_named(call, AGGREGATES);
                call.over.is_none() && (is_aggregate || is_named(call, ROW_FUNCTIONS))
            }
            // MySQL's variables outlive a row.
            Expr::Identifier(name) => !name.value.starts_with(['@', '$']),
            // In MySQL these bind more loosely than `AND`, and the parser doesn't know.
            Expr::BinaryOp { op: BinaryOperator::StringConcat, .. } => self.kind != Kind::Mysql,
            Expr::BinaryOp { op, .. } => {
                !matches!(op, BinaryOperator::Xor | BinaryOperator::Assignment)
            }
            _ => !matches!(expr, Expr::Rollup(_) | Expr::Cube(_) | Expr::GroupingSets(_)),
        })
    }
}

fn go_on_if(is_harmless: bool) -> ControlFlow<()> {
    if is_harmless { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}

//! Builds a query's [`Graph`], with its views and CTEs written out in place. Only the shapes that are
//! listed here give an edge, and a table in a place that isn't walked makes the whole proof fail.

mod conditions;
mod from;

use std::ops::ControlFlow;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use sqlparser::ast::{
    self, Distinct, Expr, GroupByExpr, Ident, OrderBy, Select, SelectItem,
    SelectItemQualifiedWildcardKind, SetExpr, TableFactor, Visit, Visitor,
};

use self::conditions::Term;
use super::catalog::{Catalog, Relation};
use super::graph::{Graph, Link, Node};
use super::scope::{Columns, Field, Scope, Tables};
use super::text::{Text, Token, any_expr, any_expr_by_depth, column_name, each_table, spelt};
use crate::sql::following::Parameter;
use crate::sql::query::is_named;
use crate::sql::simple::ROW_FUNCTIONS;
use crate::{KeyRule, Kind};

/// Subqueries, views and CTEs, one inside another.
const MAX_DEPTH: usize = 24;
/// The same in all, with each counted as often as it is used.
const MAX_QUERIES: usize = 500;

/// What the query has that no rule can be proved for, to follow "the query".
pub(super) type Doubt = String;

pub(super) struct Proof {
    pub(super) graph: Graph,
    pub(super) views: Vec<Arc<Relation>>,
}

pub(super) fn prove(
    text: &Text,
    catalog: &Catalog,
    rule: &KeyRule,
    parameters: &[Parameter],
) -> Result<Proof, Doubt> {
    let mut prover = Prover {
        kind: catalog.kind,
        catalog,
        rule,
        parameters,
        graph: Graph::default(),
        views: Vec::new(),
        walked: HashSet::default(),
        is_in_view: false,
        depth: 0,
        queries: 0,
    };
    prover.text(text)?;
    Ok(Proof { graph: prover.graph, views: prover.views })
}

struct Prover<'a> {
    kind: Kind,
    catalog: &'a Catalog,
    rule: &'a KeyRule,
    parameters: &'a [Parameter],
    graph: Graph,
    views: Vec<Arc<Relation>>,
    walked: HashSet<*const TableFactor>,
    is_in_view: bool,
    depth: usize,
    queries: usize,
}

/// What a query gives.
#[derive(Default)]
struct Output {
    columns: Columns,
    /// Equalities that hold whenever it gives any row.
    implies: Vec<[Term; 2]>,
}

/// The outputs of the subqueries in some syntax.
type Subqueries = HashMap<*const ast::Query, Output>;

impl Prover<'_> {
    fn text(&mut self, text: &Text) -> Result<Columns, Doubt> {
        let Some(syntax) = &text.syntax else { return Err("can't be parsed".into()) };
        // Through these, one row's result depends on rows that no condition ties to it.
        let sees_other_rows =
            |token: &Token| *token == Token::Sign('@') || token.is("rownum") || token.is("against");
        if self.kind == Kind::Mysql && text.tokens.iter().any(sees_other_rows) {
            return Err("has a variable, `ROWNUM` or a full-text search".into());
        }
        let output = self.query(syntax, &Scope::default())?;
        let mut missed = None;
        each_table(syntax, |table| {
            if !self.walked.contains(&std::ptr::from_ref(table)) {
                missed.get_or_insert_with(|| table.to_string());
            }
        });
        match missed {
            Some(table) => Err(format!("reads `{table:.60}` in an unused CTE or an unusual place")),
            None => Ok(output.columns),
        }
    }

    fn query(&mut self, query: &ast::Query, outer: &Scope) -> Result<Output, Doubt> {
        self.queries += 1;
        if self.depth >= MAX_DEPTH || self.queries > MAX_QUERIES {
            return Err(format!(
                "has more than {MAX_QUERIES} subqueries and views, or nests them {MAX_DEPTH} deep"
            ));
        }
        let ctes = match &query.with {
            Some(with) if with.recursive => return Err("has `WITH RECURSIVE`".into()),
            Some(with) => &with.cte_tables[..],
            None => &[],
        };
        let scope = Scope { outer: Some(outer), ctes, ..Scope::default() };
        self.depth += 1;
        let mut output = self.body(&query.body, query.order_by.as_ref(), &scope)?;
        self.depth -= 1;
        let has_window = query.order_by.as_ref().is_some_and(has_window);
        if query.limit_clause.is_some() || query.fetch.is_some() || has_window {
            // Leaving out a row would let another in.
            for field in &mut output.columns.fields {
                field.node = field.node.map(|node| self.copy(node, None));
            }
        }
        Ok(output)
    }

    fn body(
        &mut self,
        body: &SetExpr,
        order: Option<&OrderBy>,
        scope: &Scope,
    ) -> Result<Output, Doubt> {
        let columns = match body {
            SetExpr::Select(select) => return self.select(select, order, scope),
            SetExpr::Query(query) => self.query(query, scope)?.columns,
            SetExpr::SetOperation { .. } => self.set_operation(body, scope)?,
            _ => Columns::unknown(),
        };
        Ok(Output { columns, implies: Vec::new() })
    }

    /// Leaving rows of one value out of a union, intersection or difference is leaving them out of
    /// each of its sides.
    fn set_operation(&mut self, body: &SetExpr, scope: &Scope) -> Result<Columns, Doubt> {
        let (mut rest, mut sides) = (vec![body], Vec::new());
        while let Some(body) = rest.pop() {
            match body {
                SetExpr::SetOperation { left, right, .. } => rest.extend([&**right, &**left]),
                _ => sides.push(self.body(body, None, scope)?.columns),
            }
        }
        let ordered: Option<Vec<_>> = sides.iter().map(Columns::in_order).collect();
        let mut columns = sides.swap_remove(0);
        for (at, field) in columns.fields.iter_mut().enumerate() {
            let nodes: Option<Vec<Node>> =
                ordered.as_ref().and_then(|sides| sides.iter().map(|it| *it.get(at)?).collect());
            field.node = nodes.and_then(|nodes| {
                let equality = self.graph.equality(nodes[0]).clone();
                if nodes.iter().any(|node| *self.graph.equality(*node) != equality) {
                    return None;
                }
                let merged = self.graph.add_node(equality);
                nodes.iter().for_each(|node| self.graph.add_edge(*node, merged, Link::Equal));
                Some(merged)
            });
        }
        Ok(columns)
    }

    fn select(
        &mut self,
        select: &Select,
        order: Option<&OrderBy>,
        outer: &Scope,
    ) -> Result<Output, Doubt> {
        let first = self.graph.next_node();
        let aliases: Vec<_> = select.projection.iter().filter_map(|it| self.alias(it)).collect();
        let aliases = if self.kind == Kind::Mysql { &aliases[..] } else { &[] };
        let outer = Scope { outer: Some(outer), aliases, ..Scope::default() };
        let tables = self.from(&select.from, &outer)?;
        let scope = outer.with_tables(&tables);
        let own = first..self.graph.next_node();
        let mut implies = match &select.selection {
            Some(condition) => self.condition(condition, own.clone(), &scope)?,
            None => Vec::new(),
        };

        // Outside `WHERE`, an alias can also come before a table's column.
        let beside = Scope { outer: Some(&scope), aliases, ..Scope::default() };
        self.subqueries(&select.projection, &beside)?;
        self.subqueries(&select.group_by, &beside)?;
        self.subqueries(&select.having, &beside)?;
        order.map(|order| self.subqueries(order, &beside)).transpose()?;

        let mut columns = self.projection(&select.projection, &tables, &scope);
        let GroupByExpr::Expressions(groups, modifiers) = &select.group_by else {
            return Err("has `GROUP BY ALL`".into());
        };
        let has_totals = !modifiers.is_empty()
            || groups.iter().any(|group| {
                matches!(group, Expr::Rollup(_) | Expr::Cube(_) | Expr::GroupingSets(_))
            });
        let is_grouped = !groups.is_empty()
            || select.having.is_some()
            || self.may_aggregate(&select.projection, &tables)
            || order.is_some_and(|order| self.may_aggregate(order, &tables));
        // PostgreSQL returns a plain column only if it is the same in all the rows of a group.
        let constant = (is_grouped && self.kind == Kind::Mysql)
            .then(|| self.grouping_nodes(groups, &columns, aliases, &scope));
        let link = match select.distinct {
            _ if has_window(&select.projection) => None,
            Some(Distinct::On(_)) => None,
            Some(Distinct::Distinct) => Some(Link::Equal),
            _ if is_grouped => Some(Link::Equal),
            _ => Some(Link::Same),
        };
        for field in &mut columns.fields {
            let is_constant = |node: &Node| constant.as_ref().is_none_or(|it| it.contains(node));
            let node = field.node.filter(|node| !has_totals && is_constant(node));
            field.node = node.map(|node| self.copy(node, link.filter(|_| own.contains(&node))));
        }
        if is_grouped {
            implies.clear();
        }
        Ok(Output { columns, implies })
    }

    /// A node with the values of `source`. With a `link`, whatever may be left out of the copy may be
    /// left out of the source too.
    fn copy(&mut self, source: Node, link: Option<Link>) -> Node {
        let copy = self.graph.add_node(self.graph.equality(source).clone());
        self.graph.add_edge(copy, source, Link::Same);
        if let Some(link) = link {
            self.graph.add_edge(source, copy, link);
        }
        copy
    }

    fn projection(&mut self, items: &[SelectItem], tables: &Tables, scope: &Scope) -> Columns {
        let mut columns = Columns::default();
        for item in items {
            match item {
                SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => {
                    let own_name =
                        path_of(expr).and_then(<[_]>::last).map(|it| self.column_name(it));
                    let name = self.alias(item).or(own_name);
                    columns.fields.push(Field::new(name, self.column(expr, scope)));
                    // `(row).*` is any number of columns.
                    columns.is_partial |=
                        matches!(item, SelectItem::UnnamedExpr(Expr::CompoundFieldAccess { .. }));
                }
                SelectItem::Wildcard(_) => {
                    for read in tables.items.iter().filter_map(|item| item.read) {
                        self.graph.reads[read].uses_all_columns = true;
                    }
                    columns.append(tables.columns.visible());
                }
                SelectItem::QualifiedWildcard(
                    SelectItemQualifiedWildcardKind::ObjectName(name),
                    _,
                ) => {
                    let parts = name.0.iter().filter_map(|part| part.as_ident());
                    let path: Vec<_> = parts.map(|part| spelt(part, self.kind)).collect();
                    let item = tables.item(&path);
                    columns.append(item.map_or_else(Columns::unknown, |it| it.columns.visible()));
                }
                _ => columns.is_partial = true,
            }
        }
        columns
    }

    /// The plain columns that a MySQL `GROUP BY` names, by themselves, an alias or a number.
    fn grouping_nodes(
        &self,
        groups: &[Expr],
        columns: &Columns,
        aliases: &[String],
        scope: &Scope,
    ) -> Vec<Node> {
        let node = |group: &Expr| match (group, group.to_string().parse::<usize>()) {
            (_, Ok(number)) => *columns.in_order()?.get(number.checked_sub(1)?)?,
            (Expr::Identifier(name), _) if aliases.contains(&self.column_name(name)) => {
                let name = self.column_name(name);
                let aliased = columns.clone().take(&name)?;
                let own = &scope.tables?.columns;
                let is_alone = own.fields.iter().all(|it| it.name.as_ref() != Some(&name));
                (is_alone && !own.is_partial || self.column(group, scope) == Some(aliased))
                    .then_some(aliased)
            }
            _ => self.column(group, scope),
        };
        groups.iter().filter_map(node).collect()
    }

    /// Walks the subqueries in `syntax` that are inside no other.
    fn subqueries(&mut self, syntax: &impl Visit, scope: &Scope) -> Result<Subqueries, Doubt> {
        struct Outermost<F>(usize, F);
        impl<F: FnMut(&ast::Query) -> Result<(), Doubt>> Visitor for Outermost<F> {
            type Break = Doubt;
            fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<Doubt> {
                self.0 += 1;
                let doubt = if self.0 == 1 { (self.1)(query).err() } else { None };
                doubt.map_or(ControlFlow::Continue(()), ControlFlow::Break)
            }
            fn post_visit_query(&mut self, _: &ast::Query) -> ControlFlow<Doubt> {
                self.0 -= 1;
                ControlFlow::Continue(())
            }
        }
        let mut outputs = Subqueries::default();
        let walk = |query: &ast::Query| {
            outputs.insert(std::ptr::from_ref(query), self.query(query, scope)?);
            Ok(())
        };
        let doubt = syntax.visit(&mut Outermost(0, walk)).break_value();
        doubt.map_or(Ok(outputs), Err)
    }

    /// Whether `syntax` may have an aggregate over `tables`. One in a subquery is theirs too, if it
    /// names their columns.
    fn may_aggregate(&self, syntax: &impl Visit, tables: &Tables) -> bool {
        const MYSQL_AGGREGATES: &str = "avg bit_and bit_or bit_xor count group_concat json_arrayagg \
            json_objectagg max min st_collect std stddev stddev_pop stddev_samp sum var_pop var_samp \
            variance";
        let is_aggregate = |expr: &Expr| match expr {
            Expr::Function(call) if call.over.is_none() => match self.kind {
                Kind::Mysql if !self.catalog.has_functions => is_named(call, MYSQL_AGGREGATES),
                _ => !is_named(call, ROW_FUNCTIONS),
            },
            _ => false,
        };
        let may_be_theirs = |expr: &Expr| match path_of(expr) {
            Some([.., table, _]) => tables.named(&table.value).next().is_some(),
            path => path.is_some(),
        };
        any_expr_by_depth(syntax, |expr, depth| {
            is_aggregate(expr) && (depth == 0 || any_expr(expr, may_be_theirs))
        })
    }

    fn alias(&self, item: &SelectItem) -> Option<String> {
        let SelectItem::ExprWithAlias { alias, .. } = item else { return None };
        Some(self.column_name(alias))
    }

    fn column_name(&self, name: &Ident) -> String {
        column_name(&spelt(name, self.kind), self.kind)
    }
}

fn has_window(syntax: &impl Visit) -> bool {
    any_expr_by_depth(syntax, |expr, depth| {
        depth == 0 && matches!(expr, Expr::Function(call) if call.over.is_some())
    })
}

/// The name of a column, with those of its table and schema if it has them.
fn path_of(expr: &Expr) -> Option<&[Ident]> {
    match expr {
        Expr::Identifier(name) => Some(std::slice::from_ref(name)),
        Expr::CompoundIdentifier(path) => Some(path),
        _ => None,
    }
}

//! The tables, views and joins of a `FROM`.

use std::sync::Arc;

use sqlparser::ast::{
    JoinConstraint, JoinOperator, ObjectName, TableAlias, TableFactor, TableWithJoins,
};

use super::conditions::Term;
use super::{Doubt, Prover};
use crate::Kind;
use crate::follow::rules::catalog::Relation;
use crate::follow::rules::graph::Read;
use crate::follow::rules::scope::{Columns, Field, Item, Scope, Tables};
use crate::follow::rules::text::{Name, spelt};

/// The sides of a join that lose their rows with no match.
#[derive(Clone, Copy, PartialEq)]
enum Filtered {
    Both,
    Left,
    Right,
    Neither,
}

impl Prover<'_> {
    pub(super) fn from(&mut self, list: &[TableWithJoins], outer: &Scope) -> Result<Tables, Doubt> {
        let mut tables = Tables::default();
        for joins in list {
            let joined = self.joins(joins, outer, &outer.with_tables(&tables))?;
            tables.append(joined);
        }
        Ok(tables)
    }

    /// `lateral` also has the items that come before these.
    fn joins(
        &mut self,
        joins: &TableWithJoins,
        outer: &Scope,
        lateral: &Scope,
    ) -> Result<Tables, Doubt> {
        use JoinOperator::*;
        let first = self.graph.next_node();
        let mut tables = self.factor(&joins.relation, outer, lateral)?;
        for join in &joins.joins {
            let middle = self.graph.next_node();
            let mut right = self.factor(&join.relation, outer, &lateral.with_tables(&tables))?;
            let end = self.graph.next_node();
            let (filtered, constraint) = match &join.join_operator {
                Join(on) | Inner(on) | CrossJoin(on) | StraightJoin(on) => (Filtered::Both, on),
                Left(on) | LeftOuter(on) => (Filtered::Right, on),
                Right(on) | RightOuter(on) => (Filtered::Left, on),
                FullOuter(on) if self.kind == Kind::Postgres => (Filtered::Neither, on),
                _ => return Err("has an unusual kind of join".into()),
            };
            let nodes = match filtered {
                Filtered::Both => first..end,
                Filtered::Left => first..middle,
                Filtered::Right => middle..end,
                Filtered::Neither => end..end,
            };
            match constraint {
                JoinConstraint::None => tables.append(right),
                JoinConstraint::On(condition) => {
                    tables.append(right);
                    self.condition(condition, nodes, &outer.with_tables(&tables))?;
                }
                JoinConstraint::Using(names) => {
                    // Each database has an order of its own for the columns.
                    let mut merged = Columns::unknown();
                    for name in names.iter().filter_map(|name| name.0.last()?.as_ident()) {
                        let name = self.column_name(name);
                        let pair = tables.columns.take(&name).zip(right.columns.take(&name));
                        let node = pair.and_then(|(left, right)| {
                            let sides = [Term::Column(left), Term::Column(right)];
                            self.equate(sides, |node| nodes.contains(&node));
                            let is_alike = self.graph.equality(left) == self.graph.equality(right);
                            let kept = if filtered == Filtered::Left { right } else { left };
                            (is_alike && filtered != Filtered::Neither).then_some(kept)
                        });
                        merged.fields.push(Field::new(Some(name), node));
                    }
                    tables.append(right);
                    tables.columns.append(merged);
                }
                _ => return Err("has a `NATURAL` join, or an alias after `USING`".into()),
            }
        }
        Ok(tables)
    }

    fn factor(
        &mut self,
        factor: &TableFactor,
        outer: &Scope,
        lateral: &Scope,
    ) -> Result<Tables, Doubt> {
        self.walked.insert(std::ptr::from_ref(factor));
        let unnamed = |columns| Item { name: None, schema: None, columns, read: None };
        let (item, alias) = match factor {
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                return self.joins(table_with_joins, outer, lateral);
            }
            TableFactor::Table { name, alias, args: None, sample: None, version: None, .. } => {
                (self.named(name, outer)?, alias)
            }
            TableFactor::Derived { lateral: is_lateral, subquery, alias, sample: None } => {
                let scope = if *is_lateral { lateral } else { outer };
                (unnamed(self.query(subquery, scope)?.columns), alias)
            }
            TableFactor::Table { alias, args: Some(_), .. }
            | TableFactor::Function { alias, .. }
            | TableFactor::UNNEST { alias, .. }
            | TableFactor::JsonTable { alias, .. } => {
                self.subqueries(factor, lateral)?;
                (unnamed(Columns::unknown()), alias)
            }
            _ => return Err(format!("reads `{:.60}`", factor.to_string())),
        };
        let Some(alias) = alias else { return Ok(Tables::of(item)) };
        let name = spelt(&alias.name, self.kind);
        if let Some(read) = item.read {
            let read = &mut self.graph.reads[read];
            read.alias.clone_from(&name);
            read.uses_all_columns |= !alias.columns.is_empty();
        }
        let columns = item.columns.renamed(self.column_aliases(alias));
        Ok(Tables::of(Item { name: Some(name), schema: None, columns, ..item }))
    }

    /// A CTE, a view or a table.
    fn named(&mut self, written: &ObjectName, scope: &Scope) -> Result<Item, Doubt> {
        let unknown = || format!("reads `{written}`, which the catalog doesn't show");
        let name = Name::of(written, self.kind).ok_or_else(unknown)?;
        let item =
            |schema, columns, read| Item { name: Some(name.name.clone()), schema, columns, read };
        if let Some((cte, scope)) = scope.cte(&name.name).filter(|_| name.schema.is_none()) {
            if spelt(&cte.alias.name, self.kind) != name.name {
                return Err(format!("spells `{written}` in two ways"));
            }
            let columns = self.query(&cte.query, &scope)?.columns;
            return Ok(item(None, columns.renamed(self.column_aliases(&cte.alias)), None));
        }
        let relation = self.catalog.get(&name).ok_or_else(unknown)?;
        let schema = Some(relation.id.schema.clone());
        let names: Vec<_> = relation.columns.iter().map(|column| column.name.clone()).collect();
        if relation.is_materialized {
            self.views.push(relation.clone());
            let fields = names.into_iter().map(|name| Field::new(Some(name), None)).collect();
            return Ok(item(schema, Columns { fields, is_partial: false }, None));
        }
        let Some(view) = &relation.view else {
            let columns = self.read(relation, &name.name);
            return Ok(item(schema, columns, Some(self.graph.reads.len() - 1)));
        };
        self.views.push(relation.clone());
        let was_in_view = std::mem::replace(&mut self.is_in_view, true);
        let columns = self.text(&view.text);
        self.is_in_view = was_in_view;
        let columns = columns.map_err(|doubt| format!("reads `{}`, which {doubt}", name.name))?;
        Ok(item(schema, columns.renamed(names), None))
    }

    fn read(&mut self, table: &Arc<Relation>, alias: &str) -> Columns {
        let fields = table.columns.iter().map(|column| Field {
            name: Some(column.name.clone()),
            node: column.equality.clone().map(|equality| self.graph.add_node(equality)),
            is_hidden: column.is_hidden,
        });
        let fields: Vec<_> = fields.collect();
        self.graph.reads.push(Read {
            table: table.clone(),
            alias: alias.into(),
            nodes: fields.iter().map(|field| field.node).collect(),
            is_in_view: self.is_in_view,
            uses_all_columns: false,
        });
        Columns { fields, is_partial: false }
    }

    fn column_aliases(&self, alias: &TableAlias) -> Vec<String> {
        alias.columns.iter().map(|column| self.column_name(&column.name)).collect()
    }
}

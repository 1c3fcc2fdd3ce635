//! The equalities that a `WHERE` or an `ON` requires.

use std::ops::Range;

use sqlparser::ast::{self, BinaryOperator, Expr, InTarget};

use super::{Doubt, Prover, Subqueries, path_of};
use crate::follow::rules::graph::{Link, Node};
use crate::follow::rules::scope::Scope;
use crate::follow::rules::text::{Token, tokenize};
use crate::sql::comparison::{only_argument, without_brackets};
use crate::sql::query::{is_named, slot_of};
use crate::sql::row::Scalar;
use crate::{KeyPart, Kind};

/// One side of an equality.
#[derive(Clone, Copy)]
pub(super) enum Term {
    Column(Node),
    /// In `lower` or `upper`.
    CaselessColumn(Node),
    Slot(usize),
}

impl Prover<'_> {
    /// Adds the edges of a condition, and returns its equalities. The rows that fail it are left out
    /// of `filtered`.
    pub(super) fn condition(
        &mut self,
        condition: &Expr,
        filtered: Range<Node>,
        scope: &Scope,
    ) -> Result<Vec<[Term; 2]>, Doubt> {
        let first_in_subqueries = self.graph.next_node();
        let subqueries = self.subqueries(condition, scope)?;
        let mut equalities = Vec::new();
        let mut required = vec![condition];
        required.retain(|condition| self.is_conjunction(condition));
        while let Some(condition) = required.pop() {
            match condition {
                Expr::Nested(inner) if self.is_conjunction(inner) => required.push(inner),
                Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                    required.extend([&**left, right]);
                }
                _ => equalities.extend(self.equalities(condition, &subqueries, scope)),
            }
        }
        for sides in &equalities {
            self.equate(*sides, |node| filtered.contains(&node) || node >= first_in_subqueries);
        }
        Ok(equalities)
    }

    /// Whether no operator outside brackets binds more loosely than `AND`. The parser isn't trusted
    /// to rank those as each database does.
    fn is_conjunction(&self, condition: &Expr) -> bool {
        let tokens = tokenize(&condition.to_string(), self.kind);
        let mut depth = 0;
        tokens.iter().enumerate().all(|(at, token)| {
            depth += i32::from(*token == Token::Sign('(')) - i32::from(*token == Token::Sign(')'));
            let is_bars = tokens[at..].starts_with(&[Token::Sign('|'), Token::Sign('|')]);
            depth > 0 || !(token.is("or") || token.is("xor") || is_bars && self.kind == Kind::Mysql)
        })
    }

    /// What must be equal for `condition` to be true.
    fn equalities(
        &mut self,
        condition: &Expr,
        subqueries: &Subqueries,
        scope: &Scope,
    ) -> Vec<[Term; 2]> {
        let output = |query: &ast::Query| &subqueries[&std::ptr::from_ref(query)];
        let among = |query: &ast::Query| -> Vec<_> {
            let nodes = output(query).columns.in_order().unwrap_or_default();
            nodes.into_iter().map(|node| node.map(Term::Column)).collect()
        };
        let (left, right) = match condition {
            Expr::Exists { subquery, negated: false } => return output(subquery).implies.clone(),
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
                let mut terms = |side: &Expr| match without_brackets(side) {
                    // A second row is an error, whatever its value, so none may be left out.
                    Expr::Subquery(query) => {
                        let nodes = output(query).columns.in_order().unwrap_or_default();
                        let mut copy = |node| Term::Column(self.copy(node, None));
                        nodes.into_iter().map(|node| node.map(&mut copy)).collect()
                    }
                    _ => self.terms(side, scope),
                };
                (terms(left), terms(right))
            }
            Expr::In { expr, target: InTarget::List(list), negated: false, .. }
                if list.len() == 1 =>
            {
                (self.terms(expr, scope), self.terms(&list[0], scope))
            }
            Expr::In { expr, target: InTarget::Subquery(query), negated: false, .. } => {
                (self.terms(expr, scope), among(query))
            }
            Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. } => match &**right {
                Expr::Subquery(query) => (self.terms(left, scope), among(query)),
                _ => return Vec::new(),
            },
            _ => return Vec::new(),
        };
        let pairs = left.iter().zip(&right).filter(|_| left.len() == right.len());
        pairs.filter_map(|(left, right)| Some([(*left)?, (*right)?])).collect()
    }

    /// Adds an edge from each side whose rows are left out if the two differ.
    pub(super) fn equate(&mut self, [left, right]: [Term; 2], is_filtered: impl Fn(Node) -> bool) {
        for sides in [(left, right), (right, left)] {
            match sides {
                (Term::Column(from), Term::Column(to)) if is_filtered(from) => {
                    self.graph.add_edge(from, to, Link::Equal);
                }
                (Term::Column(node) | Term::CaselessColumn(node), Term::Slot(slot))
                    if is_filtered(node) && self.spells_part(node, slot) =>
                {
                    self.graph.add_part(node, self.parameters[slot].part);
                }
                _ => {}
            }
        }
    }

    /// Whether the text of a column that equals a slot leads to each key that is cached for it. Under
    /// a loose collation, loads see to that by keeping only the spellings that it leads to.
    fn spells_part(&self, node: Node, slot: usize) -> bool {
        use Scalar::*;
        let (equality, parameter) = (self.graph.equality(node), &self.parameters[slot]);
        let scalar = equality.scalar;
        parameter.scalar == scalar
            && match self.rule.parts()[parameter.part] {
                KeyPart::Int(_) => matches!(scalar, Int | Decimal | Text | Padded),
                KeyPart::Uuid => matches!(scalar, Uuid | Bytes | Text | Padded),
                KeyPart::Text { .. } => {
                    matches!(scalar, Text | Padded | Label | Bytes | Int | Uuid | Date)
                        && (equality.loose_collation.is_none() || parameter.is_compared)
                }
            }
    }

    /// One for each value of a row, or for a single value.
    fn terms(&self, expr: &Expr, scope: &Scope) -> Vec<Option<Term>> {
        match without_brackets(expr) {
            Expr::Tuple(items) => items.iter().map(|item| self.term(item, scope)).collect(),
            _ => vec![self.term(expr, scope)],
        }
    }

    pub(super) fn column(&self, expr: &Expr, scope: &Scope) -> Option<Node> {
        if let Term::Column(node) = self.term(expr, scope)? { Some(node) } else { None }
    }

    fn term(&self, expr: &Expr, scope: &Scope) -> Option<Term> {
        match without_brackets(expr) {
            Expr::Value(value) => slot_of(&value.value).map(Term::Slot),
            Expr::Cast { expr, data_type, .. } if self.kind == Kind::Postgres => {
                let term = self.term(expr, scope)?;
                let own = match term {
                    Term::Column(node) | Term::CaselessColumn(node) => {
                        &self.graph.equality(node).type_name
                    }
                    Term::Slot(slot) => &self.parameters[slot].type_name,
                };
                (widest(own) == widest(&data_type.to_string().to_lowercase())).then_some(term)
            }
            Expr::Function(call) if is_named(call, "lower upper") => {
                match self.term(only_argument(call)?, scope)? {
                    Term::Column(node) if self.graph.equality(node).scalar == Scalar::Text => {
                        Some(Term::CaselessColumn(node))
                    }
                    Term::Slot(slot) if self.parameters[slot].scalar == Scalar::Text => {
                        Some(Term::Slot(slot))
                    }
                    _ => None,
                }
            }
            expr => scope.column(path_of(expr)?, self.kind).map(Term::Column),
        }
    }
}

/// A cast between two PostgreSQL types that give the same here changes no value.
fn widest(type_name: &str) -> &str {
    match type_name {
        "smallint" | "int" | "integer" | "bigint" | "int2" | "int4" => "int8",
        "varchar" | "character varying" => "text",
        other => other,
    }
}

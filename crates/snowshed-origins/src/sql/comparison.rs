//! Finds where a query compares its key with a column. Each such place gives a small query of its
//! own, which tells the column's type, and how the rows that match a key spell it.

use std::ops::ControlFlow;
use std::sync::Arc;

use sqlparser::ast::{
    self, BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, InTarget, Visit,
    Visitor,
};

use super::Ignores;
use super::query::{conditions, is_named, slot_name, slot_of};
use super::template::{KEY_COLUMN, Piece, Template, Use};
use crate::KeyPart;
use crate::Kind;

/// The most rows that are read to learn how they spell a key.
const MAX_SPELLINGS: usize = 1000;

/// Functions whose result is a value of its own. Any other is taken to respell its argument.
const NEW_VALUES: &str = "abs bin_to_uuid date hex inet_aton inet_ntoa length md5 month sha1 sha256 \
    to_tsvector unhex uuid_to_bin year";

/// An equality, or a `LIKE` whose whole pattern is the key, between a slot and a column.
pub(super) struct Comparison {
    pub(super) slot: usize,
    /// The column or expression, without any function that only respells it.
    pub(super) column: Expr,
    /// Whether the slot stands by itself, with no cast or function around it.
    pub(super) is_direct: bool,
    /// Whether it is one of the conditions that `AND` joins in its `WHERE`.
    pub(super) is_required: bool,
    /// What the functions on either side make it ignore.
    pub(super) caseless: bool,
    pub(super) ignores: Ignores,
    /// Returns the column, of no row.
    pub(super) shape: Template,
    /// Returns the column, of the rows that match a key.
    pub(super) spellings: Arc<Template>,
}

#[derive(Default)]
pub(super) struct KeyUses {
    pub(super) comparisons: Vec<Comparison>,
    /// The slots that are a term or a bound to search by.
    pub(super) searches: Vec<usize>,
    /// The slots that are neither of those, and go into a function, which may match them in any way.
    pub(super) arguments: Vec<usize>,
}

impl KeyUses {
    /// `rules` has the rule of each slot.
    pub(super) fn find(query: &ast::Query, kind: Kind, rules: &[&KeyPart]) -> Self {
        let with = query.with.as_ref().map_or(String::new(), |with| format!("{with} "));
        let mut finder = Finder { kind, rules, with, scopes: Vec::new(), found: Self::default() };
        let _ = query.visit(&mut finder);
        let KeyUses { comparisons, searches, arguments } = &mut finder.found;
        arguments.retain(|slot| {
            !searches.contains(slot) && comparisons.iter().all(|it| it.slot != *slot)
        });
        finder.found
    }
}

struct Finder<'a> {
    kind: Kind,
    rules: &'a [&'a KeyPart],
    with: String,
    /// One for each query and `SELECT` around the expression at hand.
    scopes: Vec<Scope>,
    found: KeyUses,
}

#[derive(Default)]
struct Scope {
    tables: Vec<String>,
    /// The comparisons that every row of the `SELECT` must meet.
    required: Vec<String>,
}

/// One side of a comparison.
struct Side<'a> {
    inner: &'a Expr,
    caseless: bool,
    ignores: Ignores,
}

impl Visitor for Finder<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, _: &ast::Query) -> ControlFlow<()> {
        self.scopes.push(Scope::default());
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &ast::Query) -> ControlFlow<()> {
        self.scopes.pop();
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<()> {
        let required = select.selection.iter().flat_map(conditions);
        let required = required.filter(|condition| !pairs(condition).is_empty());
        self.scopes.push(Scope {
            tables: select.from.iter().map(ToString::to_string).collect(),
            required: required.map(ToString::to_string).collect(),
        });
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, _: &ast::Select) -> ControlFlow<()> {
        self.scopes.pop();
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, condition: &Expr) -> ControlFlow<()> {
        let pairs = pairs(condition);
        if pairs.is_empty() {
            self.found.searches.extend(search_slots(condition));
        }
        if matches!(condition, Expr::Function(_) | Expr::Position { .. }) {
            self.found.arguments.extend(slots_in(condition));
        }
        for (column, key) in pairs {
            self.found.comparisons.extend(self.comparison(condition, column, key));
        }
        ControlFlow::Continue(())
    }
}

impl Finder<'_> {
    fn comparison(&self, condition: &Expr, column: &Expr, key: &Expr) -> Option<Comparison> {
        let scope = self.scopes.last().filter(|scope| !scope.tables.is_empty())?;
        let (slot, key_side) = (*slots_in(key).first()?, Side::of_key(key));
        let is_text = matches!(self.rules[slot], KeyPart::Text { .. });
        let column = if is_text { Side::of_column(column) } else { Side::bare(column) };
        let is_like = matches!(condition, Expr::Like { .. } | Expr::ILike { .. });
        let like = if is_like { Ignores::Anything } else { Ignores::Nothing };

        let own = [condition.to_string()];
        let is_required = scope.required.contains(&own[0]);
        let filter = if is_required { &scope.required[..] } else { &own }.join(") AND (");
        let select = format!(
            "{}SELECT {} AS {KEY_COLUMN}0 FROM {}",
            self.with,
            column.inner,
            scope.tables.join(", ")
        );
        let spellings = format!("{select} WHERE ({filter}) LIMIT {}", MAX_SPELLINGS + 1);
        Some(Comparison {
            slot,
            column: column.inner.clone(),
            is_direct: matches!(without_brackets(key), Expr::Value(_)),
            is_required,
            caseless: column.caseless || key_side.caseless,
            ignores: column.ignores.max(key_side.ignores).max(like),
            shape: self.template(&format!("{select} LIMIT 0"))?,
            spellings: self.template(&spellings)?.into(),
        })
    }

    fn template(&self, sql: &str) -> Option<Template> {
        let slots = (0..self.rules.len()).map(|slot| (slot_name(slot), Piece::Slot(slot)));
        let parameters: Vec<_> = slots.chain([("as_of".into(), Piece::Time)]).collect();
        Template::cut(sql, self.kind, Use::Load, &parameters).ok()
    }
}

impl<'a> Side<'a> {
    fn bare(inner: &'a Expr) -> Self {
        Self { inner: without_brackets(inner), caseless: false, ignores: Ignores::Nothing }
    }

    /// Looks inside the functions that only respell a text.
    fn of_column(side: &'a Expr) -> Self {
        let (inner, caseless, ignores) = match without_brackets(side) {
            Expr::Trim { expr, trim_what: None, trim_characters: None, .. } => {
                (&**expr, false, Ignores::Anything)
            }
            Expr::Function(call) if !is_named(call, NEW_VALUES) => match only_argument(call) {
                Some(inner) if is_named(call, "lower upper") => (inner, true, Ignores::Nothing),
                Some(inner) if is_named(call, "unaccent rtrim") => (inner, false, Ignores::Accents),
                Some(inner) => (inner, false, Ignores::Anything),
                None => return Self::bare(side),
            },
            _ => return Self::bare(side),
        };
        Self::of_column(inner).loosened(caseless, ignores)
    }

    /// Also looks inside casts and collations, which no column would show.
    fn of_key(side: &'a Expr) -> Self {
        let outer = Self::of_column(side);
        match outer.inner {
            Expr::Cast { expr, .. } | Expr::Collate { expr, .. } | Expr::Convert { expr, .. } => {
                Self::of_key(expr).loosened(outer.caseless, Ignores::Anything)
            }
            _ => outer,
        }
    }

    fn loosened(self, caseless: bool, ignores: Ignores) -> Self {
        Self { caseless: self.caseless || caseless, ignores: self.ignores.max(ignores), ..self }
    }
}

/// The columns that a condition compares with a slot, each with the side that has the slot.
fn pairs(condition: &Expr) -> Vec<(&Expr, &Expr)> {
    let sides: Vec<(&Expr, &Expr)> = match condition {
        Expr::BinaryOp { left, op: BinaryOperator::Eq | BinaryOperator::Spaceship, right }
        | Expr::IsNotDistinctFrom(left, right)
        | Expr::Like { expr: left, pattern: right, negated: false, .. }
        | Expr::ILike { expr: left, pattern: right, negated: false, .. } => vec![(left, right)],
        Expr::In { expr, target: InTarget::List(list), negated: false, .. } => {
            list.iter().map(|item| (&**expr, item)).collect()
        }
        _ => Vec::new(),
    };
    let sides = sides.into_iter().flat_map(|sides| match sides {
        (Expr::Tuple(left), Expr::Tuple(right)) => left.iter().zip(right).collect(),
        _ => vec![sides],
    });
    let is_key = |side: &Expr| matches!(Side::of_key(side).inner, Expr::Value(value) if slot_of(&value.value).is_some());
    let is_column =
        |side: &Expr| !matches!(side, Expr::Value(_) | Expr::Tuple(_)) && slots_in(side).is_empty();
    let either_way = sides.flat_map(|(left, right)| [(left, right), (right, left)]);
    either_way.filter(|(column, key)| is_key(key) && is_column(column)).collect()
}

/// The slots that a condition takes as a search term or a bound.
fn search_slots(condition: &Expr) -> Vec<usize> {
    use BinaryOperator::*;
    match condition {
        Expr::BinaryOp { left, op: Lt | LtEq | Gt | GtEq, right } => {
            [bounds(left), bounds(right)].concat()
        }
        Expr::Between { expr, low, high, .. } => [bounds(expr), bounds(low), bounds(high)].concat(),
        Expr::BinaryOp { op: AtAt | Match, .. } | Expr::MatchAgainst { .. } => slots_in(condition),
        Expr::Like { pattern, .. } | Expr::ILike { pattern, .. }
            if pattern.to_string().contains('%') =>
        {
            slots_in(condition)
        }
        _ => Vec::new(),
    }
}

/// The slots that one side of an inequality is reckoned from. One in a subquery, or in a call with
/// other arguments, is no bound: `find_in_set(:key, names) > 0` names rows.
fn bounds(side: &Expr) -> Vec<usize> {
    match Side::of_key(side).inner {
        Expr::Value(value) => slot_of(&value.value).into_iter().collect(),
        Expr::BinaryOp { left, op, right } if *op != BinaryOperator::Eq => {
            [bounds(left), bounds(right)].concat()
        }
        Expr::Tuple(items) => items.iter().flat_map(bounds).collect(),
        Expr::Function(call) => only_argument(call).map(bounds).unwrap_or_default(),
        _ => Vec::new(),
    }
}

pub(super) fn slots_in(expr: &Expr) -> Vec<usize> {
    struct Slots(Vec<usize>);
    impl Visitor for Slots {
        type Break = ();
        fn pre_visit_value(&mut self, value: &ast::ValueWithSpan) -> ControlFlow<()> {
            self.0.extend(slot_of(&value.value));
            ControlFlow::Continue(())
        }
    }
    let mut slots = Slots(Vec::new());
    let _ = expr.visit(&mut slots);
    slots.0
}

pub(crate) fn only_argument(call: &ast::Function) -> Option<&Expr> {
    let FunctionArguments::List(list) = &call.args else { return None };
    match &list.args[..] {
        [FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))] => Some(argument),
        _ => None,
    }
}

pub(crate) fn without_brackets(expr: &Expr) -> &Expr {
    if let Expr::Nested(inner) = expr { without_brackets(inner) } else { expr }
}

//! Which column a name means. Where the database might read it in another way, it means none.

use sqlparser::ast::{Cte, Ident};

use super::graph::Node;
use super::text::{column_name, spelt};
use crate::Kind;

/// The columns of a table, a join or a query.
#[derive(Clone, Default)]
pub(super) struct Columns {
    pub(super) fields: Vec<Field>,
    /// Whether it may have others, or have them in another order.
    pub(super) is_partial: bool,
}

#[derive(Clone)]
pub(super) struct Field {
    /// `None` if the database makes one up.
    pub(super) name: Option<String>,
    /// `None` if nothing is known of its values.
    pub(super) node: Option<Node>,
    /// Whether `*` leaves it out.
    pub(super) is_hidden: bool,
}

impl Field {
    pub(super) fn new(name: Option<String>, node: Option<Node>) -> Self {
        Self { name, node, is_hidden: false }
    }
}

/// What a name means in one place.
enum Meaning {
    Column(Option<Node>),
    Unsure,
    /// It must be looked for further out.
    Nothing,
}

impl Columns {
    pub(super) fn unknown() -> Self {
        Self { fields: Vec::new(), is_partial: true }
    }

    pub(super) fn append(&mut self, other: Self) {
        self.fields.extend(other.fields);
        self.is_partial |= other.is_partial;
    }

    /// What `*` gives.
    pub(super) fn visible(&self) -> Self {
        let fields = self.fields.iter().filter(|field| !field.is_hidden).cloned().collect();
        Self { fields, ..*self }
    }

    /// The nodes by position, if the positions are known.
    pub(super) fn in_order(&self) -> Option<Vec<Option<Node>>> {
        (!self.is_partial).then(|| self.fields.iter().map(|field| field.node).collect())
    }

    /// With new names for the first columns.
    pub(super) fn renamed(mut self, names: Vec<String>) -> Self {
        if self.is_partial && !names.is_empty() {
            return Self::unknown();
        }
        self.fields.iter_mut().zip(names).for_each(|(field, name)| field.name = Some(name));
        self
    }

    /// Removes the column of this name.
    pub(super) fn take(&mut self, name: &str) -> Option<Node> {
        let found = self.find(name);
        self.fields.retain(|field| field.name.as_deref() != Some(name));
        if let Meaning::Column(node) = found { node } else { None }
    }

    /// If a column that isn't known had the name too, the database would have refused the query.
    fn find(&self, name: &str) -> Meaning {
        let mut named = self.fields.iter().filter(|field| field.name.as_deref() == Some(name));
        match (named.next(), named.next()) {
            (Some(field), None) => Meaning::Column(field.node),
            (None, _) if !self.is_partial && self.fields.iter().all(|it| it.name.is_some()) => {
                Meaning::Nothing
            }
            _ => Meaning::Unsure,
        }
    }
}

/// The items of a `FROM`, or of a part of one.
#[derive(Clone, Default)]
pub(super) struct Tables {
    pub(super) items: Vec<Item>,
    /// Those that need no table's name before theirs.
    pub(super) columns: Columns,
}

#[derive(Clone)]
pub(super) struct Item {
    /// Its alias or its own name. `None` if the database makes one up.
    pub(super) name: Option<String>,
    /// Of a table or view with no alias.
    pub(super) schema: Option<String>,
    pub(super) columns: Columns,
    /// Its number, if it is a table.
    pub(super) read: Option<usize>,
}

impl Tables {
    pub(super) fn of(item: Item) -> Self {
        Self { columns: item.columns.clone(), items: vec![item] }
    }

    pub(super) fn append(&mut self, other: Self) {
        self.items.extend(other.items);
        self.columns.append(other.columns);
    }

    /// The items that may have this name. MySQL may or may not ignore its case.
    pub(super) fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Item> {
        let may_be = move |item: &&Item| {
            item.name.as_ref().is_none_or(|own| own.to_lowercase() == name.to_lowercase())
        };
        self.items.iter().filter(may_be)
    }

    /// The item that `path` is sure to name.
    pub(super) fn item(&self, path: &[String]) -> Option<&Item> {
        let (name, schema) = path.split_last()?;
        let is_it = |item: &&Item| {
            item.name.as_ref() == Some(name)
                && schema.last().is_none_or(|schema| item.schema.as_ref() == Some(schema))
        };
        let mut found = self.items.iter().filter(is_it);
        found.next().filter(|_| found.next().is_none())
    }

    fn find(&self, table: &[String], column: &str) -> Meaning {
        let Some(name) = table.last() else { return self.columns.find(column) };
        match self.item(table).map(|item| item.columns.find(column)) {
            Some(Meaning::Column(node)) => Meaning::Column(node),
            _ if self.named(name).next().is_none() => Meaning::Nothing,
            _ => Meaning::Unsure,
        }
    }
}

/// What can be named at one place in a query.
#[derive(Clone, Copy, Default)]
pub(super) struct Scope<'a> {
    pub(super) outer: Option<&'a Scope<'a>>,
    pub(super) ctes: &'a [Cte],
    pub(super) tables: Option<&'a Tables>,
    /// The aliases of a `SELECT`'s own columns, which MySQL lets its subqueries use.
    pub(super) aliases: &'a [String],
}

impl<'a> Scope<'a> {
    pub(super) fn with_tables(&'a self, tables: &'a Tables) -> Self {
        Self { outer: Some(self), tables: Some(tables), ..Self::default() }
    }

    pub(super) fn column(&self, path: &[Ident], kind: Kind) -> Option<Node> {
        let (column, table) = path.split_last()?;
        let column = column_name(&spelt(column, kind), kind);
        let table: Vec<_> = table.iter().map(|part| spelt(part, kind)).collect();
        for scope in std::iter::successors(Some(self), |scope| scope.outer) {
            if table.is_empty() && scope.aliases.contains(&column) {
                return None;
            }
            match scope.tables.map(|tables| tables.find(&table, &column)) {
                Some(Meaning::Column(node)) => return node,
                Some(Meaning::Unsure) => return None,
                Some(Meaning::Nothing) | None => {}
            }
        }
        None
    }

    /// The nearest CTE that has this name in any case, and the scope of its own query.
    pub(super) fn cte(&self, name: &str) -> Option<(&'a Cte, Scope<'a>)> {
        let is_it = |cte: &Cte| cte.alias.name.value.to_lowercase() == name.to_lowercase();
        match self.ctes.iter().position(is_it) {
            Some(at) => Some((&self.ctes[at], Scope { ctes: &self.ctes[..at], ..*self })),
            None => self.outer?.cte(name),
        }
    }
}

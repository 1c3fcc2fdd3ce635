//! Which logged changes set a row on its route. That is a write to the route's own table or, where
//! the log leaves cascades out, one to a table that cascades to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::catalog::{Action, Catalog, ForeignKey, Relation};
use super::route::{Goal, Route};
use crate::error::bail;
use crate::follow::change::TableId;
use crate::{Error, KeyPart, KeyRule};

#[derive(Debug, PartialEq)]
pub(super) struct Trigger {
    pub(super) when: When,
    pub(super) route: usize,
    /// The logged row's columns that hold the route's. `None` if it lacks some.
    pub(super) columns: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum When {
    /// On an insert, a delete, or an update of any of these columns. `None` is all of them.
    Written(Option<Vec<String>>),
    Deleted,
    Updated(Vec<String>),
}

/// A change to some table, and what it shows of the rows of a route's table that change with it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Cause {
    table: TableId,
    when: When,
    columns: Option<Vec<String>>,
}

/// Adds the triggers of one route, by the table whose changes they wait for. `used` is the columns of
/// its table that the query uses, or `None` for all.
pub(super) fn add(
    triggers: &mut BTreeMap<TableId, Vec<Trigger>>,
    catalog: &Catalog,
    rule: &KeyRule,
    (number, route): (usize, &Route),
    table: &Arc<Relation>,
    used: Option<Vec<String>>,
) -> Result<(), Error> {
    let names: Vec<_> = route.columns.iter().map(|column| column.name.clone()).collect();
    let own = Cause { table: table.id.clone(), when: When::Written(used), columns: Some(names) };
    // A parent's text equals its child's, but may not be spelt as the child's key is.
    let mut parts = route.columns.iter().zip(rule.parts());
    let needs_spelling = route.goal == Goal::Key
        && parts.any(|(column, part)| column.is_loose() && matches!(part, KeyPart::Text { .. }));

    let (mut causes, mut open) = (BTreeSet::new(), vec![(table, own)]);
    while let Some((child, effect)) = open.pop() {
        if !causes.insert(effect.clone()) {
            continue;
        }
        for key in &child.foreign_keys {
            for when in parent_changes(key, &effect.when) {
                let parent = catalog.get(&key.parent).filter(|it| it.refusal.is_none());
                let Some(parent) = parent else {
                    bail!(
                        "changes to `{}` cascade to `{}`, so the role needs SELECT on it",
                        key.parent.name,
                        child.id.name
                    );
                };
                let in_parent = |name: &String| {
                    key.referenced.get(key.columns.iter().position(|own| own == name)?).cloned()
                };
                let known = effect.columns.as_ref().filter(|_| !needs_spelling);
                let columns = known.and_then(|names| names.iter().map(in_parent).collect());
                open.push((parent, Cause { table: parent.id.clone(), when, columns }));
            }
        }
    }
    for Cause { table, when, columns } in causes {
        triggers.entry(table).or_default().push(Trigger { when, route: number, columns });
    }
    Ok(())
}

/// The changes to a key's parent that can make `effect` happen to its child.
fn parent_changes(key: &ForeignKey, effect: &When) -> Vec<When> {
    let has_key = |columns: &[String]| key.columns.iter().any(|own| columns.contains(own));
    let (by_delete, by_update) = match effect {
        When::Written(columns) => (true, columns.as_deref().is_none_or(has_key)),
        When::Deleted => (true, false),
        When::Updated(columns) => (false, has_key(columns)),
    };
    let on_delete = match key.on_delete {
        Action::Nothing => false,
        Action::Cascade => by_delete,
        Action::SetNull => by_update,
    };
    let on_update = by_update && key.on_update != Action::Nothing;
    let changes = [(on_delete, When::Deleted), (on_update, When::Updated(key.referenced.clone()))];
    changes.into_iter().filter_map(|(happens, when)| happens.then_some(when)).collect()
}

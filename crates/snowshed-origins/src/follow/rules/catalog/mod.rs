//! What a database's catalog says of the tables, views and functions that a query names.

mod mysql;
mod postgres;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use snowshed::Call;

pub(super) use self::postgres::locked_by;
use super::text::{Name, Text};
use crate::error::bail;
use crate::follow::change::TableId;
use crate::sql::Database;
use crate::sql::row::Scalar;
use crate::{Error, Kind};

/// With its views, their tables and, on MySQL, the tables that cascade to those.
const MAX_RELATIONS: usize = 1000;

pub(super) struct Relation {
    pub(super) id: TableId,
    pub(super) columns: Vec<Column>,
    /// Why its changes can't be followed.
    pub(super) refusal: Option<String>,
    pub(super) view: Option<View>,
    /// Whether it is a materialized view. The stream takes its refresh for a change of definition.
    pub(super) is_materialized: bool,
    pub(super) security: Option<RowSecurity>,
    /// Its foreign keys, if the log leaves out what they do.
    pub(super) foreign_keys: Vec<ForeignKey>,
}

pub(super) struct View {
    pub(super) text: Text,
    /// Whether its owner is exempt from all row-level security.
    pub(super) sees_all_rows: bool,
}

pub(super) struct RowSecurity {
    /// Whether it applies to our own role.
    pub(super) is_active: bool,
    /// A query with the conditions of its policies.
    pub(super) policies: Text,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Column {
    /// As [`column_name`](super::text::column_name) gives it.
    pub(super) name: String,
    /// `None` if its text doesn't say what it equals, or the log may lack it.
    pub(super) equality: Option<Equality>,
    pub(super) is_generated: bool,
    /// Whether `*` leaves it out.
    pub(super) is_hidden: bool,
    pub(super) is_readable: bool,
    /// Whether an index starts with it.
    pub(super) is_indexed: bool,
}

/// How a column compares. Two columns that have the same are compared with no conversion.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Equality {
    pub(super) scalar: Scalar,
    /// A type that holds each of its values.
    pub(super) type_name: String,
    /// Its collation, if that takes different texts for equal.
    pub(super) loose_collation: Option<String>,
}

impl Column {
    pub(super) fn is_loose(&self) -> bool {
        self.equality.as_ref().is_none_or(|it| it.loose_collation.is_some())
    }
}

pub(super) struct ForeignKey {
    pub(super) columns: Vec<String>,
    pub(super) parent: Name,
    pub(super) referenced: Vec<String>,
    pub(super) on_delete: Action,
    pub(super) on_update: Action,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Nothing,
    Cascade,
    SetNull,
}

/// What has been read of each relation, so that caches which are inferred together read it once. It goes by
/// the address of the database too, since origins may have different roles and search paths.
#[derive(Default)]
pub(crate) struct Definitions(BTreeMap<(usize, Name), Option<Arc<Relation>>>);

/// The relations that have been asked for, and all those that they name in turn.
pub(super) struct Catalog {
    pub(super) kind: Kind,
    /// Whether the query or its views may call a function of the user's, which may be an aggregate.
    pub(super) has_functions: bool,
    database: Arc<Database>,
    relations: BTreeMap<Name, Option<Arc<Relation>>>,
}

impl Catalog {
    pub(super) fn new(database: &Arc<Database>) -> Self {
        let (kind, database) = (database.kind, database.clone());
        Self { kind, has_functions: true, database, relations: BTreeMap::new() }
    }

    pub(super) fn views(&self) -> Vec<&Text> {
        let views = self.relations.values().flatten().flat_map(|relation| &relation.view);
        views.map(|view| &view.text).collect()
    }

    pub(super) fn get(&self, name: &Name) -> Option<&Arc<Relation>> {
        self.relations.get(name)?.as_ref()
    }

    pub(super) async fn learn(
        &mut self,
        mut names: Vec<Name>,
        known: &mut Definitions,
        call: &Call,
    ) -> Result<(), Error> {
        while let Some(name) = names.pop() {
            if self.relations.contains_key(&name) {
                continue;
            }
            if self.relations.values().flatten().count() >= MAX_RELATIONS {
                bail!("the query depends on more than {MAX_RELATIONS} tables and views");
            }
            let relation = match known.0.entry((Arc::as_ptr(&self.database).addr(), name.clone())) {
                Entry::Occupied(known) => known.get().clone(),
                Entry::Vacant(unknown) => {
                    let relation = match self.kind {
                        Kind::Postgres => postgres::relation(&self.database, &name, call).await?,
                        _ => mysql::relation(&self.database, &name, call).await?,
                    };
                    unknown.insert(relation.map(Arc::new)).clone()
                }
            };
            if let Some(Relation { view, security, foreign_keys, .. }) = relation.as_deref() {
                names.extend(view.iter().flat_map(|view| view.text.relations(self.kind)));
                names.extend(security.iter().flat_map(|it| it.policies.relations(self.kind)));
                names.extend(foreign_keys.iter().map(|key| key.parent.clone()));
            }
            self.relations.insert(name, relation);
        }
        Ok(())
    }

    /// The functions that `query` or `stored` (views and policies) may call, and that may read tables.
    pub(super) async fn functions(
        &self,
        query: &Text,
        stored: &[&Text],
        call: &Call,
    ) -> Result<BTreeSet<String>, Error> {
        match self.kind {
            Kind::Postgres => {
                postgres::functions(&self.database, &[&[query], stored].concat(), call).await
            }
            _ => mysql::functions(&self.database, query, stored, call).await,
        }
    }
}

//! From a cache's query to what each changed row must invalidate. Being unsure costs a cutover, and
//! never a stale value.
//!
//! [`infer`] reads the [`catalog`], has [`proof`] turn the query into a [`graph`] of equalities, and
//! gives each table a [`route`] along them to the key. A [`trigger`] says which logged changes start
//! on a route, and [`effects`] takes them to its end.

mod catalog;
mod effects;
mod explain;
mod graph;
mod infer;
pub(crate) mod part_tags;
mod proof;
mod route;
mod scope;
mod text;
mod trigger;

use std::collections::BTreeMap;
use std::sync::Arc;

use snowshed::Call;

pub(crate) use self::catalog::Definitions;
pub(crate) use self::effects::{Effects, Pending};
pub use self::explain::TableRule;
use self::route::Route;
use self::trigger::Trigger;
use super::change::TableId;
use super::stream::Watched;
use crate::sql::Lookup;
use crate::{Error, Kind, Source};

/// One cache's rules. They hold until the definition of something [watched](Self::watched) changes.
pub(crate) struct Rules {
    lookup: Arc<Lookup>,
    plan: Plan,
}

#[derive(Default, PartialEq)]
struct Plan {
    watched: Watched,
    routes: Vec<Route>,
    triggers: BTreeMap<TableId, Vec<Trigger>>,
    materialized: Vec<TableId>,
}

impl Rules {
    /// Fails if the query depends on something whose changes the log doesn't show. On SQLite, where
    /// any write is a cutover, there are no rules.
    pub(crate) async fn infer(
        source: &Source,
        has_filter: bool,
        known: &mut Definitions,
        call: &Call,
    ) -> Result<Self, Error> {
        let lookup = source.sql_lookup()?.clone();
        // A purge announces no key, so a filter would go on hiding a new row.
        let has_tags = lookup.followed_as.is_some() && !has_filter;
        let plan = match lookup.database.kind {
            Kind::Sqlite => Plan::default(),
            _ => infer::infer(&lookup, has_tags, known, call).await?,
        };
        Ok(Self { lookup, plan })
    }

    pub(crate) fn watched(&self) -> &Watched {
        &self.plan.watched
    }

    /// The steps of the longest join. For each, a `sync` must wait for the changes that were committed
    /// before the last queries back ended.
    pub(crate) fn rounds(&self) -> usize {
        self.plan.routes.iter().map(|route| route.steps).max().unwrap_or(0)
    }
}

impl PartialEq for Rules {
    fn eq(&self, other: &Self) -> bool {
        self.plan == other.plan
    }
}

#[cfg(all(test, feature = "mysql", feature = "postgres"))]
mod tests;

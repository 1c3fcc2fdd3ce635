//! Chooses, for each read of a table, the best way from one of its rows to the keys that it matters to.

use super::catalog::Column;
use super::graph::{Graph, Link, Read};
use super::part_tags::best_tagged;
use crate::follow::change::TableId;
use crate::sql::row::Scalar;
use crate::{KeyPart, KeyRule, Kind};

#[derive(Debug, PartialEq)]
pub(super) struct Route {
    pub(super) table: TableId,
    /// What it needs of a row.
    pub(super) columns: Vec<Column>,
    pub(super) goal: Goal,
    /// The number of queries back from a row to its keys.
    pub(super) steps: usize,
}

#[derive(Debug, PartialEq)]
pub(super) enum Goal {
    /// The columns are the parts of the key.
    Key,
    /// The columns are these parts of the key, which has others too.
    Parts(Vec<usize>),
    /// The columns equal these of another route's table, whose rows go on by that route.
    Join {
        route: usize,
        columns: Vec<Column>,
    },
    Cutover(Reason),
}

/// Why a changed row gives a cutover.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Reason {
    /// No path of equalities leads to the key.
    Untied,
    /// One leads to some parts of the key, but the cache has a filter, or its values lack the tags.
    OnlyParts,
    /// One leads through this table, which the role can't read as the query does.
    Unreadable(TableId),
    /// The proof [failed](super::proof::Doubt).
    Doubt(String),
    /// It is in `reads`, or the database says that the query reads it.
    Function,
    /// The row-level security of this table reads it.
    Policy(TableId),
}

impl Route {
    pub(super) fn cutover(table: TableId, reason: Reason) -> Self {
        Self { table, columns: Vec::new(), goal: Goal::Cutover(reason), steps: 0 }
    }
}

/// One for each read. A join only leads to a route that was chosen before, so none goes in a circle.
pub(super) fn choose(graph: &Graph, rule: &KeyRule, kind: Kind, has_tags: bool) -> Vec<Route> {
    let parts = graph.reads.iter().map(|read| columns_of_parts(graph, read, rule)).collect();
    let routes = graph.reads.iter().map(|_| None).collect();
    let mut chooser = Chooser { graph, kind, parts, routes };
    chooser.add_direct(|known| (known.len() == rule.parts().len()).then(|| known.to_vec()));
    chooser.add_joins(Joins::BeyondTheKey);
    if has_tags {
        chooser.add_direct(|known| best_tagged(rule.parts().len(), known));
        chooser.add_joins(Joins::BeyondTheKey);
    }
    chooser.add_joins(Joins::Any);
    let reasons: Vec<_> = (0..graph.reads.len()).map(|read| chooser.reason(read)).collect();
    let each = chooser.routes.into_iter().zip(&graph.reads).zip(reasons);
    each.map(|((route, read), why)| route.unwrap_or(Route::cutover(read.table.id.clone(), why)))
        .collect()
}

/// For each part of the key, a column of the read that spells it.
fn columns_of_parts(graph: &Graph, read: &Read, rule: &KeyRule) -> Vec<Option<Column>> {
    let column_of = |(part, rule): (usize, &KeyPart)| {
        let mut columns = read.table.columns.iter().zip(&read.nodes);
        let found = columns.find(|(column, node)| {
            // A key may be cached in the spelling of its own row, which an equal text may not reach.
            let is_spelt = column.is_loose() && matches!(rule, KeyPart::Text { .. });
            let reached = node.map(|node| graph.reach(node, is_spelt.then_some(Link::Same)));
            reached.into_iter().flatten().any(|node| graph.parts(node).contains(&part))
        });
        found.map(|(column, _)| column.clone())
    };
    rule.parts().iter().enumerate().map(column_of).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Joins {
    /// Those on some column that is no part of the key. Others only list what a tag reaches for free.
    BeyondTheKey,
    Any,
}

struct Chooser<'a> {
    graph: &'a Graph,
    kind: Kind,
    parts: Vec<Vec<Option<Column>>>,
    routes: Vec<Option<Route>>,
}

impl Chooser<'_> {
    /// `usable` picks from the parts that a read has.
    fn add_direct(&mut self, usable: impl Fn(&[usize]) -> Option<Vec<usize>>) {
        for ((read, route), own) in self.graph.reads.iter().zip(&mut self.routes).zip(&self.parts) {
            let known: Vec<_> = (0..own.len()).filter(|part| own[*part].is_some()).collect();
            if let (None, Some(parts)) = (&route, usable(&known)) {
                let columns = parts.iter().filter_map(|part| own[*part].clone()).collect();
                let goal = if parts.len() == own.len() { Goal::Key } else { Goal::Parts(parts) };
                *route = Some(Route { table: read.table.id.clone(), columns, goal, steps: 0 });
            }
        }
    }

    fn add_joins(&mut self, joins: Joins) {
        loop {
            let open = (0..self.routes.len()).filter(|read| self.routes[*read].is_none());
            let found: Vec<_> =
                open.filter_map(|read| Some((read, self.best_join(read, joins)?))).collect();
            if found.is_empty() {
                return;
            }
            found.into_iter().for_each(|(read, route)| self.routes[read] = Some(route));
        }
    }

    fn best_join(&self, read: usize, joins: Joins) -> Option<Route> {
        let is_part = |column: &Column| self.parts[read].iter().flatten().any(|it| it == column);
        let candidates = self.joins(read).filter(|(target, own, theirs)| {
            (joins == Joins::Any || !own.iter().all(is_part)) && self.can_ask(*target, theirs)
        });
        let steps = |target: usize| self.routes[target].as_ref().map_or(0, |it| it.steps) + 1;
        let (route, own, columns) = candidates.min_by_key(|(target, _, theirs)| {
            (!theirs.iter().any(|column| column.is_indexed), steps(*target))
        })?;
        let table = self.graph.reads[read].table.id.clone();
        Some(Route {
            table,
            columns: own,
            goal: Goal::Join { route, columns },
            steps: steps(route),
        })
    }

    /// Each read with a route that `read` is joined to, with the columns of both.
    fn joins(&self, read: usize) -> impl Iterator<Item = (usize, Vec<Column>, Vec<Column>)> {
        let own = &self.graph.reads[read];
        // MySQL's zero dates equal each other, but are read as nulls.
        let is_exact = |column: &Column| {
            self.kind != Kind::Mysql
                || column.equality.as_ref().is_some_and(|it| it.scalar != Scalar::Date)
        };
        let columns = own.table.columns.iter().zip(&own.nodes).filter(|it| is_exact(it.0));
        let reached: Vec<_> = columns
            .filter_map(|(column, node)| Some((column, self.graph.reach((*node)?, None))))
            .collect();
        let targets = (0..self.routes.len()).filter(|target| self.routes[*target].is_some());
        targets.filter_map(move |target| {
            let Read { table, nodes, .. } = &self.graph.reads[target];
            let pairs = reached.iter().filter_map(|(column, reached)| {
                let at = nodes.iter().position(|it| it.is_some_and(|it| reached.contains(&it)))?;
                Some(((*column).clone(), table.columns[at].clone()))
            });
            let (own, theirs): (Vec<_>, Vec<_>) = pairs.unzip();
            (!own.is_empty()).then_some((target, own, theirs))
        })
    }

    /// Whether a query back sees each row of `target` that the cache's own query does.
    fn can_ask(&self, target: usize, columns: &[Column]) -> bool {
        let Read { table, is_in_view, .. } = &self.graph.reads[target];
        let wanted = self.routes[target].iter().flat_map(|route| &route.columns);
        let hides_rows = table.security.as_ref().is_some_and(|it| it.is_active);
        wanted.chain(columns).all(|column| column.is_readable) && !(hides_rows && *is_in_view)
    }

    fn reason(&self, read: usize) -> Reason {
        match self.joins(read).next() {
            Some((target, ..)) => Reason::Unreadable(self.graph.reads[target].table.id.clone()),
            None if self.parts[read].iter().any(Option::is_some) => Reason::OnlyParts,
            None => Reason::Untied,
        }
    }
}

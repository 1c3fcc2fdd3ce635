//! Works out a cache's rules. Each table that the query depends on gets a route: the one that is
//! proved for it, or else a cutover.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use snowshed::Call;
use sqlparser::ast::Expr;

use super::catalog::{Catalog, Definitions, Relation, locked_by};
use super::graph::Read;
use super::proof::prove;
use super::route::{self, Reason, Route};
use super::text::{Name, Text, any_expr, column_name};
use super::{Plan, trigger};
use crate::error::bail;
use crate::follow::change::TableId;
use crate::follow::stream::Watched;
use crate::sql::Lookup;
use crate::{Error, Kind};

pub(super) async fn infer(
    lookup: &Lookup,
    has_tags: bool,
    known: &mut Definitions,
    call: &Call,
) -> Result<Plan, Error> {
    let kind = lookup.database.kind;
    let parameters = lookup.parameters(call).await?;
    let (sql, syntax) = lookup.syntax();
    let query = Text::new(sql, syntax, kind);
    let locked = match kind {
        Kind::Postgres => {
            locked_by(&lookup.database, &lookup.with_nulls(&parameters), call).await?
        }
        _ => Vec::new(),
    };
    let declared = lookup.reads.iter().flatten().map(|text| declared_name(text, kind));
    let declared = declared.collect::<Result<Vec<_>, _>>()?;

    let mut catalog = Catalog::new(&lookup.database);
    let mut named = Vec::from_iter(query.relations(kind));
    if kind == Kind::Postgres && query.syntax.is_none() {
        // There is no need to guess: `locked` has all that the query itself names, but for system tables.
        named.retain(|it| {
            it.name.starts_with("pg_") || it.schema.as_deref() == Some("information_schema")
        });
    }
    catalog.learn([&named[..], &declared, &locked].concat(), known, call).await?;
    if let Some(missing) = declared.iter().find(|name| catalog.get(name).is_none()) {
        bail!("`reads` has `{}`, but the role sees no such table or view", missing.name);
    }
    catalog.has_functions = !catalog.functions(&query, &catalog.views(), call).await?.is_empty();

    let mut found = Found { catalog: &catalog, routes: Vec::new(), views: BTreeMap::new() };
    let mut reads = Vec::new();
    let mut unseen = Reason::Function;
    match prove(&query, &catalog, &lookup.rule, &parameters) {
        Ok(proof) => {
            let routes = route::choose(&proof.graph, &lookup.rule, kind, has_tags);
            reads = proof.graph.reads;
            found.routes.extend(reads.iter().map(|read| read.table.clone()).zip(routes));
            found.views.extend(proof.views.into_iter().map(|view| (view.id.clone(), view)));
        }
        Err(doubt) => {
            unseen = Reason::Doubt(doubt);
            named.iter().for_each(|name| found.cut_over(name, &unseen));
        }
    }
    declared.iter().for_each(|name| found.cut_over(name, &Reason::Function));
    found.add_policies();
    for name in &locked {
        if !catalog.get(name).is_some_and(|relation| found.has(&relation.id)) {
            found.cut_over(name, &unseen);
        }
    }
    let policies = found.add_policies();

    let views = found.views.values().flat_map(|relation| &relation.view).map(|view| &view.text);
    let policies = policies.iter().flat_map(|table| &table.security).map(|it| &it.policies);
    let stored: Vec<_> = views.chain(policies).collect();
    let functions = catalog.functions(&query, &stored, call).await?;
    if let (Some(function), None) = (functions.first(), &lookup.reads) {
        bail!(
            "the query depends on the function `{function}`, which may read any table; list those \
             that it reads in `reads`, or write `reads = []` if there are none"
        );
    }

    let texts = [&[&query], &stored[..]].concat();
    let mut triggers = BTreeMap::new();
    for (number, (table, route)) in found.routes.iter().enumerate() {
        if let Some(refusal) = &table.refusal {
            bail!("the query can't be followed: `{}` {refusal}", table.id);
        }
        let used = reads.get(number).and_then(|read| used_columns(read, &texts, kind));
        trigger::add(&mut triggers, &catalog, &lookup.rule, (number, route), table, used)?;
    }
    let materialized = found.views.values().filter(|view| view.is_materialized);
    let materialized: Vec<_> = materialized.map(|view| view.id.clone()).collect();
    // A stream tells of a changed function or type only as a change to what is watched.
    if triggers.is_empty() && materialized.is_empty() {
        bail!("the query reads no table, so it can't be followed; give the cache `follow = false`");
    }
    let tables = triggers.keys().cloned().collect();
    let watched = Watched {
        tables,
        views: found.views.into_keys().collect(),
        functions: Vec::from_iter(functions),
    };
    Ok(Plan {
        watched,
        triggers,
        materialized,
        routes: found.routes.into_iter().map(|it| it.1).collect(),
    })
}

fn declared_name(text: &str, kind: Kind) -> Result<Name, Error> {
    let query = Text::plain(format!("SELECT 1 FROM {text}"), kind);
    let mut names = query.relations(kind).into_iter().filter(|_| query.syntax.is_some());
    match (names.next(), names.next()) {
        (Some(name), None) => Ok(name),
        _ => bail!("`{text}` in `reads` is not the name of a table; write it as a query would"),
    }
}

/// What the query has been found to depend on.
struct Found<'a> {
    catalog: &'a Catalog,
    /// The proof's come first, in the order of its reads.
    routes: Vec<(Arc<Relation>, Route)>,
    views: BTreeMap<TableId, Arc<Relation>>,
}

impl Found<'_> {
    fn has(&self, id: &TableId) -> bool {
        self.views.contains_key(id) || self.routes.iter().any(|(table, _)| table.id == *id)
    }

    /// Makes any change a cutover, to this table or to those under this view.
    fn cut_over(&mut self, name: &Name, reason: &Reason) {
        let (mut names, mut seen) = (vec![name.clone()], BTreeSet::new());
        while let Some(name) = names.pop() {
            let Some(relation) = self.catalog.get(&name).filter(|_| seen.insert(name)) else {
                continue;
            };
            if relation.view.is_some() || relation.is_materialized {
                names.extend(
                    relation.view.iter().flat_map(|it| it.text.relations(self.catalog.kind)),
                );
                self.views.insert(relation.id.clone(), relation.clone());
                continue;
            }
            let route = Route::cutover(relation.id.clone(), reason.clone());
            if self.routes.iter().all(|(_, other)| *other != route) {
                self.routes.push((relation.clone(), route));
            }
        }
    }

    /// Adds what row-level security reads, and returns the tables whose policies may apply.
    fn add_policies(&mut self) -> Vec<Arc<Relation>> {
        let mut secured = Vec::new();
        let mut done = 0;
        while let Some((table, _)) = self.routes.get(done) {
            let table = table.clone();
            let mut views = self.views.values().flat_map(|relation| &relation.view);
            if let Some(security) = &table.security
                && (security.is_active || views.any(|view| !view.sees_all_rows))
            {
                for name in security.policies.relations(self.catalog.kind) {
                    self.cut_over(&name, &Reason::Policy(table.id.clone()));
                }
                secured.push(table);
            }
            done += 1;
        }
        secured
    }
}

/// The columns of a read that the query may use, which are those named anywhere in it. `None` if it may
/// use others.
fn used_columns(read: &Read, texts: &[&Text], kind: Kind) -> Option<Vec<String>> {
    const UNDECLARED: [&str; 7] = ["ctid", "xmin", "xmax", "cmin", "cmax", "tableoid", "_rowid"];
    let columns = &read.table.columns;
    let is_column = |name: &str| columns.iter().any(|it| it.name == column_name(name, kind));
    let is_table = |name: &str| name.to_lowercase() == read.alias.to_lowercase();
    // As in `film.*`, `film.some_function` and `to_jsonb(film)`.
    let uses_whole_row = |text: &&Text| {
        let is_row = |expr: &Expr| matches!(expr, Expr::Identifier(it) if is_table(&it.value));
        text.qualified().any(|(table, it)| is_table(table) && !it.name().is_some_and(is_column))
            || text.syntax.as_ref().is_none_or(|syntax| any_expr(syntax, is_row))
    };
    let names: BTreeSet<_> =
        texts.iter().flat_map(|text| text.names()).map(|name| column_name(name, kind)).collect();
    let used = columns.iter().filter(|column| names.contains(&column.name));
    let may_use_others = read.uses_all_columns
        || read.table.security.is_some()
        || texts.iter().any(uses_whole_row)
        || UNDECLARED.iter().any(|name| names.contains(*name))
        || used.clone().any(|column| column.is_generated);
    (!may_use_others).then(|| used.map(|column| column.name.clone()).collect())
}

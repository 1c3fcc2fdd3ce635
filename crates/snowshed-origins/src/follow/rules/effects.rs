//! Takes changed rows along their routes, to the keys and tags that must be invalidated.
//!
//! A query back runs later than the change, so it may miss a link that has gone since. That link's own
//! change is then still to come, and its route is shorter.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashSet;
use snowshed::{Call, Letters};
use uuid::Uuid;

use super::catalog::Column;
use super::route::{Goal, Route};
use super::text::column_name;
use super::trigger::When;
use super::{Rules, part_tags};
use crate::follow::change::{Change, Logged, LoggedRow, Rows};
use crate::sql::row::{Scalar, without_padding, without_trailing_zeros};
use crate::{KeyPart, MAX_KEY_BYTES};

/// The memory for one cache's keys, tags and joined values. It holds about 200,000 short ones.
const MAX_PENDING_BYTES: usize = 16 << 20;
const BYTES_PER_ENTRY: usize = 64;
/// How many more rows than they were given the queries back may find.
const MAX_FOUND_ROWS: usize = 10_000;
/// For all the queries back of one batch.
const TIME_LIMIT: Duration = Duration::from_secs(1);
const VALUES_PER_QUERY: usize = 1000;

/// The causes of a cutover, as the status and the metrics show them.
type Cause = &'static str;
const NO_RULE: Cause = "no_rule";
const UNKNOWN_ROW: Cause = "unknown_row";
const CASCADE: Cause = "cascade";
const BULK: Cause = "bulk";
const WIDE_JOIN: Cause = "wide_join";
const SLOW_JOIN: Cause = "slow_join";
const FAILED_JOIN: Cause = "failed_join";

/// What some changes do to one cache.
#[derive(Debug, Default)]
pub(crate) struct Effects {
    /// As their rows spell them, so some may break the cache's key rule.
    pub(crate) keys: Vec<Vec<u8>>,
    pub(crate) tags: Vec<String>,
    /// Its cause. There are then no keys or tags.
    pub(crate) cutover: Option<&'static str>,
}

/// The changes that have been noted for one cache.
#[derive(Default)]
pub(crate) struct Pending {
    keys: HashSet<Vec<u8>>,
    tags: HashSet<String>,
    /// The values to look up, by their route's steps and number.
    joins: BTreeMap<(usize, usize), HashSet<Vec<Vec<u8>>>>,
    bytes: usize,
    cutover: Option<Cause>,
}

impl Pending {
    pub(crate) fn needs_queries(&self) -> bool {
        !self.joins.is_empty()
    }
}

impl Rules {
    pub(crate) fn note(&self, rows: &Rows, pending: &mut Pending) {
        if pending.cutover.is_none()
            && let Err(cause) = self.try_note(rows, pending)
        {
            *pending = Pending { cutover: Some(cause), ..Pending::default() };
        }
    }

    fn try_note(&self, rows: &Rows, pending: &mut Pending) -> Result<(), Cause> {
        let Some(triggers) = self.plan.triggers.get(&rows.table) else { return Ok(()) };
        let kind = self.lookup.database.kind;
        let logged: Vec<_> = rows.columns.iter().map(|name| column_name(name, kind)).collect();
        // A place past the end is unknown in every row.
        let place = |name| logged.iter().position(|it| it == name).unwrap_or(usize::MAX);
        for trigger in triggers {
            let watched: Vec<_> = match &trigger.when {
                When::Written(Some(names)) | When::Updated(names) => {
                    names.iter().map(place).collect()
                }
                When::Written(None) | When::Deleted => vec![usize::MAX],
            };
            let places: Option<Vec<_>> =
                trigger.columns.as_ref().map(|names| names.iter().map(place).collect());
            let mut cells = Vec::new();
            for change in rows.changes.iter().filter(|it| fires(&trigger.when, &watched, it)) {
                let places = places.as_ref().ok_or(CASCADE)?;
                for row in change.old.iter().chain(&change.new) {
                    if read_cells(row, places, &mut cells)? {
                        self.take_step(trigger.route, &cells, pending)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// `cells` has a row's values for the route's columns.
    fn take_step(
        &self,
        number: usize,
        cells: &[&[u8]],
        pending: &mut Pending,
    ) -> Result<(), Cause> {
        let Route { columns, goal, steps, .. } = &self.plan.routes[number];
        let parts = self.lookup.rule.parts();
        let spelt = |at: usize, part: usize| spelling(cells[at], &columns[at], &parts[part]);
        let is_new = match goal {
            Goal::Cutover(_) => return Err(NO_RULE),
            Goal::Key => {
                let key = (0..parts.len()).map(|at| spelt(at, at)).collect::<Vec<_>>().join(&b':');
                key.len() <= MAX_KEY_BYTES && pending.keys.insert(key)
            }
            Goal::Parts(known) => {
                let texts: Vec<_> =
                    known.iter().enumerate().map(|(at, it)| spelt(at, *it)).collect();
                if texts.iter().any(|text| Letters::of(text) != Letters::Common) {
                    pending.tags.insert(Letters::TAG.into());
                }
                let cache = self.lookup.followed_as.as_deref().unwrap_or_default();
                let text_of = |part| Some(&*texts[known.iter().position(|it| *it == part)?]);
                pending.tags.insert(part_tags::tag(cache, parts.len(), text_of))
            }
            Goal::Join { .. } => {
                let values = pending.joins.entry((*steps, number)).or_default();
                values.insert(cells.iter().map(|cell| cell.to_vec()).collect())
            }
        };
        if is_new {
            pending.bytes += BYTES_PER_ENTRY + cells.iter().map(|cell| cell.len()).sum::<usize>();
        }
        if pending.bytes > MAX_PENDING_BYTES { Err(BULK) } else { Ok(()) }
    }

    /// Runs the queries back. The noted changes must be visible by now.
    pub(crate) async fn resolve(&self, mut pending: Pending, call: &Call) -> Effects {
        let asked = tokio::time::timeout(TIME_LIMIT, self.query_back(&mut pending, call)).await;
        match asked.unwrap_or(Err(SLOW_JOIN)).err().or(pending.cutover) {
            None => Effects {
                keys: pending.keys.into_iter().collect(),
                tags: pending.tags.into_iter().collect(),
                cutover: None,
            },
            cutover => Effects { cutover, ..Effects::default() },
        }
    }

    async fn query_back(&self, pending: &mut Pending, call: &Call) -> Result<(), Cause> {
        let database = &self.lookup.database;
        let mut room = MAX_FOUND_ROWS;
        // The longest routes go first, as they add values to the shorter ones.
        while let Some(((_, number), values)) = pending.joins.pop_last() {
            let Goal::Join { route, columns } = &self.plan.routes[number].goal else { continue };
            let select = self.select(&self.plan.routes[*route], columns);
            let types = columns.iter().flat_map(|column| &column.equality);
            let types: Vec<_> = types.map(|it| (it.scalar, &*it.type_name)).collect();
            for values in Vec::from_iter(values).chunks(VALUES_PER_QUERY) {
                room += values.len();
                // Few different limits make few statements to prepare.
                let limit = format!(" LIMIT {}", (room + 1).next_multiple_of(MAX_FOUND_ROWS));
                let rows = database.rows_among([&select, &limit], &types, values, call).await;
                let rows = rows.map_err(|error| {
                    tracing::warn!(%error, query = select, "could not find the keys that a changed row belongs to");
                    FAILED_JOIN
                })?;
                room = room.checked_sub(rows.len()).ok_or(WIDE_JOIN)?;
                for row in &rows {
                    if let Some(cells) =
                        row.iter().map(Option::as_deref).collect::<Option<Vec<_>>>()
                    {
                        self.take_step(*route, &cells, pending)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// The start of a query for what `route` needs of the rows that have some values in `columns`.
    fn select(&self, route: &Route, columns: &[Column]) -> String {
        let kind = self.lookup.database.kind;
        let list = |columns: &[Column]| {
            columns.iter().map(|column| kind.quote(&column.name)).collect::<Vec<_>>().join(", ")
        };
        // It would keep just one of the spellings that a loose collation takes for equal.
        let distinct = if route.columns.iter().any(Column::is_loose) { "" } else { "DISTINCT " };
        format!(
            "SELECT {distinct}{} FROM {}.{} WHERE ({}) ",
            list(&route.columns),
            kind.quote(&route.table.schema),
            kind.quote(&route.table.name),
            list(columns)
        )
    }
}

/// `watched` is the places of the columns that an update must change.
fn fires(when: &When, watched: &[usize], change: &Change) -> bool {
    match (when, &change.old, &change.new) {
        (When::Deleted, _, new) => new.is_none(),
        (_, Some(old), Some(new)) => {
            watched.iter().any(|&at| old.get(at) != new.get(at) || old.get(at) == Logged::Unknown)
        }
        (when, ..) => matches!(when, When::Written(_)),
    }
}

/// Returns `false` if one of the cells is null, and so equals nothing.
fn read_cells<'a>(
    row: &'a LoggedRow,
    places: &[usize],
    cells: &mut Vec<&'a [u8]>,
) -> Result<bool, Cause> {
    cells.clear();
    for place in places {
        match row.get(*place) {
            Logged::Text(text) => cells.push(text),
            Logged::Null => return Ok(false),
            Logged::Unknown => {}
        }
    }
    if cells.len() == places.len() { Ok(true) } else { Err(UNKNOWN_ROW) }
}

/// A cell as a part of a key. An invalidation reaches the other spellings of a text part by itself.
fn spelling<'a>(cell: &'a [u8], column: &Column, part: &KeyPart) -> Cow<'a, [u8]> {
    match (column.equality.as_ref().map(|it| it.scalar), part) {
        (Some(Scalar::Bytes), KeyPart::Uuid) => {
            Uuid::from_slice(cell).map_or(cell.into(), |id| id.to_string().into_bytes().into())
        }
        (Some(Scalar::Decimal), _) => without_trailing_zeros(cell).into(),
        (Some(Scalar::Text | Scalar::Padded), KeyPart::Int(_) | KeyPart::Uuid) => {
            part_tags::plain(cell).into()
        }
        (Some(Scalar::Padded), _) => without_padding(cell).into(),
        _ => cell.into(),
    }
}

//! One node's term as leader. Three loops run side by side: one turns the log into effects, one gives
//! those to the fleet, and one sends markers round. A position is acknowledged, and a marker counts as
//! reached, only once the fleet has all that came before it.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesOrdered;
use snowshed::{BoxError, Lead, Start, SyncPoint};
use tokio::sync::{mpsc, watch};

use super::change::{Cause, Event, TableId};
use super::follower::{DatabaseFollower, FollowedCache};
use super::place;
use super::rules::{Effects, Pending, Rules};
use super::stream::{Batch, Control, Reader, Stream, Versions, Watched};
use crate::source::unbudgeted;

/// How many batches may wait for the fleet at once. Behind them, the next one grows.
const OVERLAP: usize = 4;

/// A stream, for as long as the schema stays the same.
struct Pipeline<'a> {
    lead: &'a Lead,
    place: &'a place::Watch<'a>,
    caches: &'a [FollowedCache],
    /// For each cache, unless the database refuses its query.
    rules: &'a [Option<Rules>],
    control: &'a dyn Control,
    reached: watch::Sender<u64>,
    /// How often a query back along joins has ended.
    queries_back: AtomicU64,
}

/// What one batch comes to.
struct Step {
    /// For each cache.
    effects: Vec<Effects>,
    marker: Option<u64>,
    position: Vec<u8>,
    /// For each cache, whether a change of schema has outdated its rules.
    outdated: Vec<bool>,
    /// Whether the stream must be opened again.
    is_last: bool,
}

/// What a stream has still to answer for when it is opened again.
struct Owed {
    /// A point that has been taken, and not yet reached.
    sync: Option<SyncPoint>,
    /// The last that the caches have been cut over for.
    versions: Versions,
}

pub(super) async fn run(
    follower: &DatabaseFollower,
    lead: &Lead,
    place: &place::Watch<'_>,
) -> Result<Infallible, BoxError> {
    let (mut stream, mut rules) = follower.open(lead.handover()).await?;
    let mut owed = Owed { sync: None, versions: stream.control.versions().await? };
    let has_no_gap = match stream.control.has_positions() {
        true => stream.is_resumed && (owed.versions.is_empty() || lead.overlap().await?),
        false => lead.handover().is_some() && lead.overlap().await?,
    };
    lead.begin(if has_no_gap { Start::Resumed } else { Start::Fresh }).await?;
    let caches = follower.caches();
    loop {
        let last = follow(lead, place, caches, &rules, &mut stream, &mut owed).await?;
        let (next, new_rules) = follower.open(Some(&last.position)).await?;
        // It may be on another server. That needs a fresh start, for which every node reconnects.
        if next.control.has_positions() && !next.is_resumed {
            return Err("could not go on from the same place after a change of schema".into());
        }
        let before = std::mem::replace(&mut owed.versions, next.control.versions().await?);
        let after = stream.control.versions().await.unwrap_or_default();
        let is_outdated = |at: usize| {
            last.outdated[at]
                || rules[at] != new_rules[at]
                || is_altered(&rules[at], &before, &after)
        };
        // Only now: a cutover under the old rules could be followed by a change that they miss.
        let cutovers: Vec<_> = (0..caches.len())
            .filter(|&at| !next.is_resumed || is_outdated(at))
            .map(|at| lead.cutover(&caches[at].name, Cause::Schema.name()))
            .collect();
        try_join_all(cutovers).await?;
        (stream, rules) = (next, new_rules);
    }
}

/// Returns the first step that changes the schema.
async fn follow(
    lead: &Lead,
    place: &place::Watch<'_>,
    caches: &[FollowedCache],
    rules: &[Option<Rules>],
    Stream { reader, control, .. }: &mut Stream,
    owed: &mut Owed,
) -> Result<Step, BoxError> {
    let (reached, queries_back) = Default::default();
    let pipeline =
        Pipeline { lead, place, caches, rules, control: &**control, reached, queries_back };
    let (sender, steps) = mpsc::channel(1);
    tokio::select! {
        Err(error) = pipeline.read(&mut **reader, sender) => Err(error),
        last = pipeline.publish(steps) => last,
        Err(error) = pipeline.synchronise(owed) => Err(error),
    }
}

impl Pipeline<'_> {
    async fn read(
        &self,
        reader: &mut dyn Reader,
        steps: mpsc::Sender<Step>,
    ) -> Result<(), BoxError> {
        while let Ok(room) = steps.reserve().await {
            let step = self.work_out(reader.next().await?).await;
            let is_last = step.is_last;
            room.send(step);
            if is_last {
                break;
            }
        }
        Ok(())
    }

    /// Queries back run one at a time, so they take one connection, and never wait for a permit.
    async fn work_out(&self, Batch { events, position }: Batch) -> Step {
        let marker = events.iter().rev().find_map(|event| match event {
            Event::Marker(number) => Some(*number),
            _ => None,
        });
        let is_last = events.iter().any(|event| matches!(event, Event::Table(_, Cause::Schema)));
        let mut step =
            Step { effects: Vec::new(), marker, position, outdated: Vec::new(), is_last };
        for (cache, rules) in self.caches.iter().zip(self.rules) {
            let (effects, is_outdated) = match rules {
                Some(rules) => {
                    let redefines = |event: &Event| matches!(event, Event::Table(table, Cause::Schema) if reads(rules, table));
                    (self.effects(rules, &events).await, events.iter().any(redefines))
                }
                // Its query may work at any moment, and nothing says what it will read.
                None if marker.is_some() => {
                    (cutover("invalid_query"), cache.infer(&mut Default::default()).await.is_ok())
                }
                None => (Effects::default(), false),
            };
            step.effects.push(effects);
            step.outdated.push(is_outdated);
            step.is_last |= is_outdated;
        }
        step
    }

    async fn effects(&self, rules: &Rules, events: &[Event]) -> Effects {
        let mut pending = Pending::default();
        for event in events {
            match event {
                Event::Rows(rows) => rules.note(rows, &mut pending),
                Event::Table(table, cause) if *cause != Cause::Schema && reads(rules, table) => {
                    return cutover(cause.name());
                }
                Event::Table(..) | Event::Marker(_) => {}
            }
        }
        let queries_back = u64::from(pending.needs_queries());
        let effects = rules.resolve(pending, &unbudgeted()).await;
        self.queries_back.fetch_add(queries_back, Relaxed);
        effects
    }

    async fn publish(&self, mut steps: mpsc::Receiver<Step>) -> Result<Step, BoxError> {
        let mut running = FuturesOrdered::new();
        loop {
            tokio::select! {
                Some(step) = steps.recv(), if running.len() < OVERLAP => {
                    running.push_back(self.invalidate(step));
                }
                Some(step) = running.next() => {
                    let step = step?;
                    if step.is_last {
                        return Ok(step);
                    }
                    self.control.acknowledge(&step.position);
                    self.lead.offer_handover(step.position);
                    if let Some(number) = step.marker {
                        self.reached.send_replace(number);
                    }
                }
                // Reading has failed, and its error ends the pipeline.
                else => return std::future::pending().await,
            }
        }
    }

    async fn invalidate(&self, mut step: Step) -> Result<Step, snowshed::Error> {
        let effects = self.caches.iter().zip(std::mem::take(&mut step.effects));
        let all: Vec<_> =
            effects.map(|(cache, effects)| self.apply(&cache.name, effects)).collect();
        try_join_all(all).await.map(|_| step)
    }

    async fn apply(&self, cache: &str, effects: Effects) -> Result<(), snowshed::Error> {
        let Effects { keys, tags, cutover } = effects;
        if let Some(cause) = cutover {
            return self.lead.cutover(cache, cause).await;
        }
        let tags: Vec<_> = tags.into_iter().map(String::into_bytes).collect();
        let invalidate = async {
            if keys.is_empty() { Ok(()) } else { self.lead.invalidate(cache, keys).await }
        };
        let purge =
            async { if tags.is_empty() { Ok(()) } else { self.lead.purge(cache, tags).await } };
        tokio::try_join!(invalidate, purge).map(drop)
    }

    /// A query back runs later than its change, and misses a link that has gone since. That link's own
    /// change covers the keys, but may lie beyond the marker, and may need a query back itself. So each
    /// step of the longest join can take one more marker.
    async fn synchronise(
        &self,
        Owed { sync, versions }: &mut Owed,
    ) -> Result<Infallible, BoxError> {
        let extra_rounds = self.rules.iter().flatten().map(Rules::rounds).max().unwrap_or(0);
        let (mut reached, mut number) = (self.reached.subscribe(), 0);
        loop {
            if sync.is_none() {
                *sync = Some(self.lead.next_sync().await);
            }
            for _ in 0..=extra_rounds {
                let before = self.queries_back.load(Relaxed);
                number += 1;
                self.control.mark(number).await?;
                reached.wait_for(|reached| *reached >= number).await?;
                if self.queries_back.load(Relaxed) == before {
                    break;
                }
            }
            self.compare(versions).await?;
            self.place.check_if_in_doubt().await?;
            if let Some(point) = sync.take() {
                self.lead.synced(point).await?;
            }
        }
    }

    /// Cuts over the caches whose tables have been altered since `versions`, and brings that up to date.
    async fn compare(&self, versions: &mut Versions) -> Result<(), BoxError> {
        let now = self.control.versions().await?;
        for (cache, rules) in self.caches.iter().zip(self.rules) {
            if is_altered(rules, versions, &now) {
                self.lead.cutover(&cache.name, Cause::Schema.name()).await?;
            }
        }
        *versions = now;
        Ok(())
    }
}

fn is_altered(rules: &Option<Rules>, before: &Versions, after: &Versions) -> bool {
    let mut altered = before.iter().filter(|(table, version)| after.get(table) != Some(version));
    altered.any(|(table, _)| rules.as_ref().is_some_and(|rules| reads(rules, table)))
}

fn cutover(cause: &'static str) -> Effects {
    Effects { cutover: Some(cause), ..Effects::default() }
}

/// SQLite's log names no table, and its rules none, so there every event is every cache's.
fn reads(rules: &Rules, table: &TableId) -> bool {
    let watched = rules.watched();
    *watched == Watched::default()
        || watched.tables.contains(table)
        || watched.views.contains(table)
}

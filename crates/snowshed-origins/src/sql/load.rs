//! Loads a batch, and gives each key what the query gives for that key alone. Keys share a statement
//! in two ways only: a simple query takes keys that the database can't confuse in one `IN`, and
//! PostgreSQL repeats any query for each key of an array. Every other key has a statement to itself.
//!
//! An answer is kept only if invalidating any row that it has, or may come to have, would reach it. Where
//! the database matches keys loosely, that is so for the plain spelling, which is invalidated with each of
//! the others or ends by the tag for [rare letters](Letters); and for the spelling of a key's one row, if it can't have a second.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use jiff::Timestamp;
use snowshed::{Call, Letters, Loaded};

use super::batch::{Batch, Owners};
use super::description::Description;
use super::replicas::Reader;
use super::row::{Row, Scalar};
use super::template::Template;
use super::time::Zone;
use super::{Ignores, Lookup, Sink, Statement, spelling};
use crate::Error;
use crate::KeyPart;
use crate::error::Fault;

/// The end of life of an answer that an invalidation could miss.
const NEVER_KEPT: Timestamp = Timestamp::UNIX_EPOCH;

type Outcome = Loaded<Vec<u8>>;

impl Lookup {
    pub(crate) async fn load(
        self: &Arc<Self>,
        keys: &[Vec<u8>],
        call: &Call,
    ) -> Result<Vec<Outcome>, Error> {
        let load = |reader: Reader| async move {
            let outcomes = self.load_with(&reader, keys, call).await?;
            if !reader.may_be_behind() {
                return Ok(outcomes);
            }
            self.replica_warning.call_once(|| tracing::warn!("{}", self.database.is_a_replica()));
            Ok(outcomes.into_iter().map(never_kept).collect())
        };
        self.database.load_from_any(call, load).await
    }

    async fn load_with(
        self: &Arc<Self>,
        reader: &Reader,
        keys: &[Vec<u8>],
        call: &Call,
    ) -> Result<Vec<Outcome>, Error> {
        let started = Instant::now();
        let mut description = self.describe(call).await?;
        loop {
            // A column's type may have changed. The database says so if it can't take the old one,
            // but not if that type makes us refuse or respell a key.
            let is_fresh = description.asked >= started;
            let load = Load::new(self, reader, description, keys, call);
            if is_fresh || load.keys.iter().all(|key| key.fit == Fit::AsItIs) {
                match load.run().await {
                    Err(error) if error.fault == Fault::Invalid && !is_fresh => {}
                    outcomes => return outcomes,
                }
            }
            description = self.describe_anew(call).await?;
        }
    }
}

fn never_kept(outcome: Outcome) -> Outcome {
    match outcome {
        Loaded::Row(json) | Loaded::RowUntil(json, _) => Loaded::RowUntil(json, NEVER_KEPT),
        Loaded::Absent | Loaded::AbsentUntil(_) => Loaded::AbsentUntil(NEVER_KEPT),
        Loaded::Tagged(outcome, _) => never_kept(*outcome),
        Loaded::Failed(error) => Loaded::Failed(error),
    }
}

/// How a key fits the types of the query's slots.
#[derive(Clone, Copy, PartialEq, PartialOrd, Ord, Eq)]
enum Fit {
    AsItIs,
    /// Some slot can't take its part and gets a null, as for `tea` in `id = :key OR name = :key`.
    Partly,
    /// Some column writes its part in another way.
    Respelt,
    /// No slot can take one of its parts.
    NotAtAll,
}

struct Key<'a> {
    text: &'a [u8],
    fit: Fit,
    /// Its cell for each slot, as that slot's column writes it.
    cells: Vec<Option<Cow<'a, [u8]>>>,
    spelling: Spelling,
    outcome: Outcome,
}

/// How the rows that the database matches to a key spell it.
#[derive(Clone, Copy, PartialEq)]
enum Spelling {
    /// It matches no other spelling.
    Exact,
    /// Some row spells it in another way.
    Other,
    /// None is known to, but one that is added may.
    Unsure,
}

/// Keys that share a statement, by their places in the batch.
struct Set {
    places: Vec<usize>,
    /// Whether they go in one `IN`.
    is_listed: bool,
}

/// One batch on its way to an outcome for every key.
struct Load<'a> {
    lookup: &'a Arc<Lookup>,
    reader: &'a Reader,
    description: Arc<Description>,
    call: &'a Call,
    keys: Vec<Key<'a>>,
}

impl<'a> Load<'a> {
    fn new(
        lookup: &'a Arc<Lookup>,
        reader: &'a Reader,
        description: Arc<Description>,
        keys: &'a [Vec<u8>],
        call: &'a Call,
    ) -> Self {
        let keys = keys.iter().map(|key| Key::new(lookup, &description, key)).collect();
        Self { lookup, reader, description, call, keys }
    }

    async fn run(mut self) -> Result<Vec<Outcome>, Error> {
        let mut sets = self.first_sets();
        let _timer = match &sets[..] {
            [] => None,
            [Set { is_listed: true, .. }] => {
                self.lookup.pace.allow_full_batches();
                None
            }
            _ => Some(self.lookup.pace.time(sets.iter().map(|set| set.places.len()).sum())),
        };
        for place in 0..self.keys.len() {
            self.keys[place].spelling = self.spelling_in_rows(place).await?;
        }
        while let Some(mut set) = sets.pop() {
            if !self.settle(&set).await? {
                let places = set.places.split_off(set.places.len() / 2);
                sets.extend([Set { places, ..set }, set]);
            }
        }
        Ok(self.keys.into_iter().map(|key| key.outcome).collect())
    }

    fn first_sets(&self) -> Vec<Set> {
        let (mut marks, mut repeated, mut sets) = (HashMap::default(), Vec::new(), Vec::new());
        let mut listed = Vec::new();
        for (place, key) in self.keys.iter().enumerate().filter(|(_, key)| key.fit < Fit::NotAtAll)
        {
            let mark = self.description.all_keys.as_ref().and_then(|_| self.mark(key));
            if mark.is_some_and(|mark| marks.insert(mark, ()).is_none()) {
                listed.push(place);
            } else if self.description.repeats && key.cells.iter().all(Option::is_some) {
                repeated.push(place);
            } else {
                sets.push(Set { places: vec![place], is_listed: false });
            }
        }
        sets.push(Set { places: repeated, is_listed: false });
        sets.push(Set { places: listed, is_listed: true });
        sets.retain(|set| !set.places.is_empty());
        sets
    }

    fn mark(&self, key: &Key) -> Option<Vec<u8>> {
        let mut mark = Vec::new();
        for (slot, cell) in self.description.slots.iter().zip(&key.cells) {
            slot.mark(self.lookup.database.kind, cell.as_ref()?, &mut mark)?;
        }
        Some(mark)
    }

    /// Gives each key of `set` its outcome, or returns `false` if the set has to be halved first.
    async fn settle(&mut self, set: &Set) -> Result<bool, Error> {
        let (lookup, description) = (self.lookup, &self.description);
        let keys = || set.places.iter().map(|place| &self.keys[*place]);
        let (query, owners) = match &description.all_keys {
            _ if set.places.len() == 1 => (&description.one_key, Owners::Single),
            Some(all_keys) if set.is_listed => {
                (all_keys, Owners::Marked(keys().flat_map(|key| self.mark(key)).zip(0..).collect()))
            }
            _ => (&description.one_key, Owners::Numbered),
        };
        let batch = Batch::new(lookup, description, keys().map(|key| key.text), owners, self.call);
        let statement = self.statement(query, &set.places);
        let batch = match self.reader.query(statement, batch, self.call).await {
            Ok(batch) if batch.has_strays => return Ok(false),
            Ok(batch) => batch,
            Err(error) if !matches!(error.fault, Fault::Key | Fault::Character) => {
                return Err(error);
            }
            Err(error) => {
                let [place] = set.places[..] else { return Ok(false) };
                // With a part in two slots, the other might have found a row.
                let has_no_row = error.fault == Fault::Character
                    && !self.keys[place].text.is_ascii()
                    && description.slots.len() == lookup.rule.parts().len();
                if !has_no_row {
                    self.keys[place].outcome = Loaded::Failed(error.into());
                }
                return Ok(true);
            }
        };
        for (place, value) in set.places.iter().zip(batch.values) {
            let key = &mut self.keys[*place];
            let is_the_one_row = description.is_one_row && value.shows_spelling;
            let needs_tag = key.spelling == Spelling::Unsure
                && !is_the_one_row
                && description.may_equate_letters();
            let is_kept = match key.spelling {
                _ if value.is_respelt => false,
                Spelling::Exact => true,
                Spelling::Other => false,
                Spelling::Unsure => is_the_one_row || description.is_plain(&lookup.rule, key.text),
            };
            key.outcome = match value.into_outcome(lookup.many) {
                outcome @ Loaded::Failed(_) => outcome,
                outcome if is_kept => outcome.tagged(needs_tag.then_some(Letters::TAG)),
                outcome @ (Loaded::Row(_) | Loaded::RowUntil(..)) => {
                    lookup.warn_of_spelling();
                    never_kept(outcome)
                }
                outcome => never_kept(outcome),
            };
        }
        Ok(true)
    }

    fn statement(&self, query: &Arc<Template>, places: &[usize]) -> Statement {
        let Description { slots, zone, .. } = &*self.description;
        let mut cells = Row::default();
        let texts = places.iter().flat_map(|place| &self.keys[*place].cells);
        for (slot, text) in slots.iter().cycle().zip(texts) {
            match (text, slot.column.scalar) {
                (None, _) => cells.push(Scalar::Null, b""),
                (Some(text), Scalar::Time) => cells.push(Scalar::Time, &with_offset(text, zone)),
                (Some(text), scalar) => cells.push(scalar, text),
            }
        }
        Statement { query: query.clone(), time: self.call.as_of(), slots: slots.clone(), cells }
    }

    /// Asks how the key's rows spell it, where its columns leave that open. This comes before the
    /// load, so that a row which goes in between is not overlooked.
    async fn spelling_in_rows(&self, place: usize) -> Result<Spelling, Error> {
        let (key, rule) = (&self.keys[place], &self.lookup.rule);
        if key.fit >= Fit::Respelt {
            return Ok(Spelling::Other);
        }
        let mut is_exact = self.description.unseen.is_empty();
        for column in &self.description.columns {
            let Some(query) = &column.spellings else { continue };
            if column.column.ignores == Ignores::Nothing
                && self.lookup.matches_only_itself(column, key.text)
            {
                continue;
            }
            is_exact = false;
            if self.description.all_keys.is_some() {
                // A simple query's own rows will show it.
                return Ok(Spelling::Unsure);
            }
            if !self.description.is_plain(rule, key.text) {
                // Its answer won't be kept, whatever the rows show.
                break;
            }
            let found = Spellings::new(&rule.parts()[column.part]);
            let statement = self.statement(query, &[place]);
            let found = match self.reader.query(statement, found, self.call).await {
                Ok(found) => found.texts,
                Err(error) if matches!(error.fault, Fault::Final | Fault::Lost) => {
                    return Err(error);
                }
                Err(_) => return Ok(Spelling::Other),
            };
            let mut parts: Vec<_> = rule.split(key.text).collect();
            for text in &found {
                parts[column.part] = text;
                if !self.lookup.spells(&parts.join(&b':'), key.text) {
                    return Ok(Spelling::Other);
                }
            }
        }
        Ok(if is_exact { Spelling::Exact } else { Spelling::Unsure })
    }
}

impl<'a> Key<'a> {
    fn new(lookup: &Lookup, description: &Description, text: &'a [u8]) -> Self {
        let Description { slots, zone, .. } = description;
        let (mut cells, mut fit, mut taken) = (Vec::with_capacity(slots.len()), Fit::AsItIs, 0u32);
        for slot in slots.iter() {
            let part = lookup.rule.split(text).nth(slot.part);
            let admit =
                |part| spelling::admit(lookup.database.kind, slot.column.scalar, zone, part);
            let cell = part.and_then(admit);
            fit = fit.max(match cell.as_deref() {
                None => Fit::Partly,
                written if written == part => Fit::AsItIs,
                Some(_) => Fit::Respelt,
            });
            taken |= u32::from(cell.is_some()) << slot.part;
            cells.push(cell);
        }
        if (taken.count_ones() as usize) < lookup.rule.parts().len() {
            fit = Fit::NotAtAll;
        }
        Self { text, fit, cells, spelling: Spelling::Unsure, outcome: Loaded::Absent }
    }
}

/// A time in the database's zone, with the offset: a column without a zone reads only the local part.
fn with_offset(time: &[u8], zone: &Zone) -> Vec<u8> {
    let (Ok(Some(time)), Ok(zone)) = (zone.parse(time), &zone.0) else { return time.into() };
    time.display_with_offset(zone.to_offset(time)).to_string().into()
}

/// Takes each row's spelling of one part.
struct Spellings {
    part: KeyPart,
    zone: Zone,
    texts: Vec<Vec<u8>>,
}

impl Spellings {
    fn new(part: &KeyPart) -> Self {
        Self { part: part.clone(), zone: Zone::default(), texts: Vec::new() }
    }
}

impl Sink for Spellings {
    fn start(&mut self, _: &[String], zone: &Zone) -> Result<(), Error> {
        self.zone.clone_from(zone);
        self.texts.clear();
        Ok(())
    }

    fn row(&mut self, row: &Row) -> Result<(), Error> {
        let text = row.get(0).spelling(&self.part, &self.zone);
        self.texts.push(text[..text.len().min(crate::MAX_KEY_BYTES + 1)].into());
        Ok(())
    }
}

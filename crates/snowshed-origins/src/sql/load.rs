//! Loads a batch of keys. It takes one query, unless the answer leaves in doubt which key a row is
//! for, or the database refuses some key. Those keys are asked for again in smaller sets, a bounded
//! number of times. A key in doubt is never reported absent.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use snowshed::{Call, Loaded};

use super::batch::Batch;
use super::row::{Row, Scalar};
use super::{Description, Lookup, Statement, spelling};
use crate::Error;
use crate::error::Fault;
use crate::key::Part;

/// The most queries for one batch.
const MAX_QUERIES: usize = 32;

pub(super) const NOT_THE_KEY: &str =
    "the query's first column is not the key that it was asked for";

impl Lookup {
    pub(crate) async fn load(
        self: &Arc<Self>,
        keys: &[Vec<u8>],
        call: &Call,
    ) -> Result<Vec<Loaded<Vec<u8>>>, Error> {
        let mut load = Load::new(self, self.describe(call).await?, keys);
        for _ in 0..MAX_QUERIES {
            let Some(set) = load.open.pop_front() else { break };
            let (statement, batch) = load.prepare(&set, call);
            match self.database.query(statement, batch, call).await {
                Ok(batch) => load.settle(&set, batch),
                Err(error) if error.fault == Fault::Key => load.refused(set, error),
                Err(error) => {
                    self.forget_description();
                    return Err(error);
                }
            }
        }
        Ok(load.finish())
    }
}

/// A key that its columns can hold.
struct Admitted {
    /// Its place in the batch.
    place: usize,
    folded: Range<usize>,
    plain: bool,
}

/// One batch on its way to an outcome for every key.
struct Load<'a> {
    lookup: &'a Arc<Lookup>,
    description: Arc<Description>,
    keys: &'a [Vec<u8>],
    outcomes: Vec<Loaded<Vec<u8>>>,
    admitted: Vec<Admitted>,
    /// The parts of the admitted keys, as they are bound.
    cells: Row,
    folds: Vec<u8>,
    /// Sets of admitted keys that still need a query.
    open: VecDeque<Vec<usize>>,
    refusal: Option<Error>,
}

impl<'a> Load<'a> {
    fn new(lookup: &'a Arc<Lookup>, description: Arc<Description>, keys: &'a [Vec<u8>]) -> Self {
        let (mut admitted, mut cells, mut folds) = (Vec::new(), Row::default(), Vec::new());
        let mut parts = Vec::new();
        for (place, key) in keys.iter().enumerate() {
            parts.clear();
            parts.extend(description.keys.iter().zip(lookup.rule.split(key)).map_while(
                |(column, part)| {
                    Some((
                        column.scalar,
                        spelling::admit(lookup.database.kind, column.scalar, part)?,
                    ))
                },
            ));
            if parts.len() < lookup.rule.parts() {
                continue;
            }
            let start = folds.len();
            for (scalar, part) in &parts {
                cells.push(*scalar, part);
                spelling::fold(part, &mut folds);
            }
            let plain = parts.iter().all(|(scalar, part)| spelling::is_plain(*scalar, part));
            admitted.push(Admitted { place, folded: start..folds.len(), plain });
        }
        let outcomes = keys.iter().map(|_| Loaded::Absent).collect();
        let open =
            (!admitted.is_empty()).then(|| (0..admitted.len()).collect()).into_iter().collect();
        Self { lookup, description, keys, outcomes, admitted, cells, folds, open, refusal: None }
    }

    fn prepare(&self, set: &[usize], call: &Call) -> (Statement, Batch) {
        let rule = &self.lookup.rule;
        let mut statement = Statement::without_keys(&self.lookup.query, call.as_of());
        statement.parts = rule.parts.iter().cloned().zip(self.description.keys.clone()).collect();
        let mut batch = Batch::new(self.lookup, &self.description);
        for &index in set {
            let key = &self.admitted[index];
            batch.expect(index, &self.keys[key.place], &self.folds[key.folded.clone()]);
            for part in 0..rule.parts() {
                let cell = self.cells.get(index * rule.parts() + part);
                statement.cells.push(cell.kind, cell.text);
            }
        }
        (statement, batch)
    }

    /// Gives an outcome to each key of `set` that the answer leaves in no doubt.
    fn settle(&mut self, set: &[usize], batch: Batch) {
        let Batch { groups, strays, unusual, .. } = batch;
        let all_plain = !unusual && set.iter().all(|&index| self.admitted[index].plain);
        if strays && all_plain && (set.len() == 1 || self.compares_exactly()) {
            // A row that seems to be some key's may then be another's.
            for &index in set {
                self.outcomes[self.admitted[index].place] = Loaded::Failed(NOT_THE_KEY.into());
            }
            return;
        }
        let any_row = strays || groups.iter().any(|group| group.rows > 0);
        let (mut unmatched, mut tangled) = (Vec::new(), Vec::new());
        for group in groups {
            let first = &self.admitted[group.keys[0]];
            let plain = !unusual && group.keys.iter().all(|&index| self.admitted[index].plain);
            if group.rows == 0 && strays {
                tangled.extend(group.keys);
            } else if group.rows == 0 && any_row && !plain {
                // The database may have matched it to a row that another key has claimed.
                unmatched.extend(group.keys);
            } else if group.rows > 0
                && set.len() > 1
                && (group.keys.len() > 1 || strays && self.lookup.many)
            {
                tangled.extend(group.keys);
            } else if group.rows > 0 {
                if group.respelt {
                    self.warn_of_spelling();
                }
                self.outcomes[first.place] = group.into_outcome(self.lookup.many);
            }
        }
        if !unmatched.is_empty() {
            self.open.push_front(unmatched);
        }
        // Dealing them out in turn parts the keys that fold alike.
        let hands =
            [0, 1].map(|first| tangled.iter().copied().skip(first).step_by(2).collect::<Vec<_>>());
        self.open.extend(hands.into_iter().filter(|hand| !hand.is_empty()));
    }

    /// Whether no rounding or collation lets one caller's odd key fetch a row that folds otherwise.
    fn compares_exactly(&self) -> bool {
        let mut parts = self.lookup.rule.parts.iter().zip(&self.description.keys);
        parts.all(|(part, column)| match column.scalar {
            Scalar::Float => false,
            Scalar::Decimal | Scalar::Other => matches!(part, Part::Int(_)),
            _ => !column.loose,
        })
    }

    fn refused(&mut self, set: Vec<usize>, error: Error) {
        if let [only] = set[..] {
            self.outcomes[self.admitted[only].place] = Loaded::Failed(error.into());
            return;
        }
        self.refusal = Some(error);
        // The usual cause is a character that the column's encoding lacks.
        let is_ascii = |index: &usize| self.keys[self.admitted[*index].place].is_ascii();
        let (mut first, mut second): (Vec<_>, Vec<_>) = set.into_iter().partition(is_ascii);
        if first.is_empty() || second.is_empty() {
            first.append(&mut second);
            second = first.split_off(first.len() / 2);
        }
        self.open.extend([first, second]);
    }

    fn warn_of_spelling(&self) {
        self.lookup.respelt_warning.call_once(|| {
            tracing::warn!(
                query = self.lookup.query.text,
                "the database matched a key to a row that spells it differently; such rows are served \
                 but not cached, unless the key's `type` or `case` makes the spellings one"
            );
        });
    }

    fn finish(mut self) -> Vec<Loaded<Vec<u8>>> {
        for index in self.open.into_iter().flatten() {
            let error = match &self.refusal {
                Some(error) => error.clone().context("too many keys of this batch were refused"),
                None => Error::new(
                    "can't tell which rows of the batch are this key's; the query's first column must \
                     be the key, spelt as callers spell it",
                ),
            };
            self.outcomes[self.admitted[index].place] = Loaded::Failed(error.into());
        }
        self.outcomes
    }
}

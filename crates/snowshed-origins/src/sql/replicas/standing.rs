//! How far a server has got through its history of commits, and whether another has got as far.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::Error;
use crate::error::bail;

/// What a server says of itself at one moment.
pub(crate) struct Standing {
    pub(crate) is_replica: bool,
    /// What else decides a query's rows, such as the database, in words.
    pub(crate) session: String,
    pub(crate) position: Position,
    /// A second measure, by the numbers of transactions: on a primary one past the highest that has
    /// ended, and on a replica the lowest that has not. Either measure proves that a replica has caught up.
    pub(crate) horizon: Option<u64>,
}

/// For each line of history, the numbers in it that a server has applied. A line is a PostgreSQL
/// timeline, or the transactions of one MySQL or MariaDB server.
#[derive(Clone, Debug, Default)]
pub(crate) struct Position(BTreeMap<String, Vec<RangeInclusive<u64>>>);

impl Position {
    /// Adds numbers that are above those that `line` has.
    pub(crate) fn add(&mut self, line: &str, numbers: RangeInclusive<u64>) {
        self.0.entry(line.into()).or_default().push(numbers);
    }

    fn has(&self, line: &str, numbers: &RangeInclusive<u64>) -> bool {
        let mut own = self.0.get(line).into_iter().flatten();
        own.any(|own| own.contains(numbers.start()) && own.contains(numbers.end()))
    }

    fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|(line, runs)| runs.iter().all(|numbers| self.has(line, numbers)))
    }

    /// Whether it has got further than `other` along one of the lines that they share.
    fn passes(&self, other: &Self) -> bool {
        let end = |runs: &[RangeInclusive<u64>]| runs.last().map(|numbers| *numbers.end());
        other.0.iter().any(|(line, runs)| self.0.get(line).is_some_and(|own| end(own) > end(runs)))
    }
}

impl Standing {
    /// Whether this server has every commit that `primary` had. It fails if that could not be trusted.
    pub(super) fn has_caught_up_with(&self, primary: &Self) -> Result<bool, Error> {
        if !self.is_replica {
            bail!("it is not a replica");
        }
        if self.session != primary.session {
            bail!("it has {}, but `url` has {}", self.session, primary.session);
        }
        if !primary.position.0.keys().any(|line| self.position.0.contains_key(line)) {
            bail!(
                "it has no commit of `url`'s: it replicates another server, or is behind a failover"
            );
        }
        let has_ended_them_all =
            self.horizon.zip(primary.horizon).is_some_and(|(own, its)| own >= its);
        Ok(has_ended_them_all || self.position.covers(&primary.position))
    }

    pub(super) fn is_ahead_of(&self, primary: &Self) -> bool {
        self.horizon > primary.horizon || self.position.passes(&primary.position)
    }
}

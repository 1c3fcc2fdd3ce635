//! A cache's queries without keys: the filter's scan, `ready` and `changes`.

use std::sync::Arc;

use jiff::Timestamp;
use snowshed::{Call, Loaded};

use super::batch::NEVER_KEPT;
use super::row::{Row, Scalar};
use super::template::Template;
use super::time::Zone;
use super::{Lookup, Sink, Statement};
use crate::census::Census;
use crate::error::{Fault, bail};
use crate::{Error, KeyRule};

const MAX_CHANGES: usize = 5_000_000;
/// Up to here it is cheaper to read the rows of `ready` than to cancel it and connect again.
const MAX_READY_ROWS: usize = 10_000;

impl Lookup {
    pub(crate) async fn scan(
        self: &Arc<Self>,
        query: &Arc<Template>,
        census: Census,
        call: &Call,
    ) -> Result<(), Error> {
        // The filter lets every other spelling of these through.
        let description = self.describe(call).await?;
        let exact =
            description.keys.iter().all(|key| matches!(key.scalar, Scalar::Int | Scalar::Uuid));
        let statement = Statement::without_keys(query, call.as_of());
        let Keys { census, .. } =
            self.database.query(statement, Keys { census, key: Vec::new() }, call).await?;
        census.finish()?;
        match &census.lettered {
            Some(key) if !exact => self.refuse_caseless_match(key, call).await,
            _ => Ok(()),
        }
    }

    /// A filter holds one spelling of each key, so it would hide a row from the others.
    async fn refuse_caseless_match(self: &Arc<Self>, key: &[u8], call: &Call) -> Result<(), Error> {
        for other in [key.to_ascii_lowercase(), key.to_ascii_uppercase()] {
            let Some(other) = self.rule.canonical(&other).filter(|other| **other != *key) else {
                continue;
            };
            if matches!(self.load(&[other.into()], call).await?[..], [Loaded::RowUntil(_, until)] if until == NEVER_KEPT)
            {
                bail!(
                    "the database matches keys whatever their case, so a filter would hide rows; give the \
                     key `case = \"insensitive\"`, or `type = \"uuid\"` if it is one"
                );
            }
        }
        Ok(())
    }

    pub(crate) async fn ready(&self, query: &Arc<Template>, call: &Call) -> Result<bool, Error> {
        let statement = Statement::without_keys(query, call.as_of());
        Ok(self.database.query(statement, Readiness::default(), call).await?.ready)
    }

    pub(crate) async fn changes(
        &self,
        query: &Arc<Template>,
        since: Timestamp,
        call: &Call,
    ) -> Result<Vec<(Vec<u8>, Timestamp)>, Error> {
        let changes =
            Changes { rule: self.rule.clone(), since, zone: Zone::default(), found: Vec::new() };
        Ok(self.database.query(Statement::without_keys(query, since), changes, call).await?.found)
    }
}

fn enough() -> Error {
    Error::with_fault(Fault::Enough, "no more rows are wanted")
}

struct Keys {
    census: Census,
    key: Vec<u8>,
}

impl Sink for Keys {
    fn start(&mut self, names: &[String], _: &Zone) -> Result<(), Error> {
        let (parts, columns) = (self.census.rule.parts(), names.len());
        if columns != parts {
            bail!(
                "the filter's `keys` must return just the key's {parts} column(s), but returns {columns}"
            );
        }
        Ok(())
    }

    fn row(&mut self, row: &Row) -> Result<(), Error> {
        if row.spell_key(&self.census.rule.parts, &mut self.key) {
            self.census.count(&self.key);
        }
        if self.census.is_full() { Err(enough()) } else { Ok(()) }
    }
}

#[derive(Default)]
struct Readiness {
    ready: bool,
    rows: usize,
}

impl Sink for Readiness {
    fn start(&mut self, _: &[String], _: &Zone) -> Result<(), Error> {
        Ok(())
    }

    fn row(&mut self, row: &Row) -> Result<(), Error> {
        // `SELECT EXISTS (…)`, `count(*)` and `max(…)` return a row even to say no.
        let no = row.len() == 1 && {
            let cell = row.get(0);
            cell.is(Scalar::Null) || cell.is(Scalar::Bool) && cell.text == b"f" || cell.text == b"0"
        };
        self.ready |= !no;
        self.rows += 1;
        if self.ready && self.rows > MAX_READY_ROWS { Err(enough()) } else { Ok(()) }
    }
}

struct Changes {
    rule: KeyRule,
    since: Timestamp,
    zone: Zone,
    found: Vec<(Vec<u8>, Timestamp)>,
}

impl Sink for Changes {
    fn start(&mut self, names: &[String], zone: &Zone) -> Result<(), Error> {
        let (parts, columns) = (self.rule.parts(), names.len());
        if columns != parts + 1 {
            bail!(
                "the `changes` query must return the key's {parts} column(s) and then the time of the \
                 change, but returns {columns} column(s)"
            );
        }
        self.zone = zone.clone();
        self.found.clear();
        Ok(())
    }

    fn row(&mut self, row: &Row) -> Result<(), Error> {
        if self.found.len() == MAX_CHANGES {
            bail!("the `changes` query returned more than {MAX_CHANGES} rows");
        }
        let time = self.zone.instant(row.get(self.rule.parts()));
        let time = time.map_err(|error| error.context("the time of a change"))?;
        let mut key = Vec::new();
        if row.spell_key(&self.rule.parts, &mut key)
            && let Some(key) = self.rule.canonical(&key)
        {
            self.found.push((key.into_owned(), time.unwrap_or(self.since)));
        }
        Ok(())
    }
}

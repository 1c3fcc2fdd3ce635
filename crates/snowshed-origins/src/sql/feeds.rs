//! The queries that watch an origin for a cache: `ready` and `changes`.

use std::sync::Arc;

use jiff::Timestamp;
use snowshed::Call;

use super::row::{Row, Scalar};
use super::template::Template;
use super::time::Zone;
use super::{Lookup, Sink, Statement};
use crate::error::bail;
use crate::{Error, KeyRule};

const MAX_CHANGES: usize = 5_000_000;
/// Up to here it is cheaper to read the rows of `ready` than to cancel it and connect again.
const MAX_READY_ROWS: usize = 10_000;

impl Lookup {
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
        if self.ready && self.rows > MAX_READY_ROWS { Err(Error::enough()) } else { Ok(()) }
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

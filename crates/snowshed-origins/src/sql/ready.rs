//! A cutover's `ready` query.

use std::sync::Arc;

use snowshed::Call;

use super::row::{Row, Scalar};
use super::template::Template;
use super::time::Zone;
use super::{Lookup, Sink, Statement};
use crate::Error;

/// Up to here it is cheaper to read the rows of `ready` than to cancel it and connect again.
const MAX_READY_ROWS: usize = 10_000;

impl Lookup {
    pub(crate) async fn ready(&self, query: &Arc<Template>, call: &Call) -> Result<bool, Error> {
        let statement = Statement::without_keys(query, call.as_of());
        Ok(self.database.query(statement, Readiness::default(), call).await?.ready)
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

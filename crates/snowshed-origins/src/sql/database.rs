//! A database, and the kinds of work that its pool is given.

use std::sync::Arc;

use jiff::tz::TimeZone;
use parking_lot::Mutex;
use snowshed::Call;

use super::pool::Pool;
use super::replicas::Replicas;
use super::row::{Row, Scalar};
use super::template::Template;
use super::time::Zone;
use super::{
    Access, Connection, Driver, KeyColumn, Pending, Prepared, SharedSink, Sink, Slot, Statement,
};
use crate::error::Fault;
use crate::follow::stream::ChangeLog;
use crate::source::unbudgeted;
use crate::{Error, Kind};

pub(crate) struct Database {
    pub(crate) kind: Kind,
    pub(crate) name: String,
    /// The `timezone` setting.
    pub(crate) zone: Option<TimeZone>,
    pub(super) driver: Arc<dyn Driver>,
    pub(super) pool: Arc<Pool>,
    pub(super) replicas: Replicas,
}

impl Database {
    pub(super) fn new(
        kind: Kind,
        name: String,
        zone: Option<TimeZone>,
        driver: Arc<dyn Driver>,
    ) -> Self {
        let pool = Pool::new(name.clone(), driver.clone());
        Self { kind, name, zone, driver, pool, replicas: Replicas::default() }
    }

    pub(super) async fn describe_column(
        &self,
        select: Arc<str>,
        call: &Call,
    ) -> Result<KeyColumn, Error> {
        self.pool.run(Access::Read, call, move |on| on.describe_column(select.clone())).await
    }

    pub(super) async fn describe(
        &self,
        query: &Arc<Template>,
        slots: Vec<Slot>,
        call: &Call,
    ) -> Result<Prepared, Error> {
        let query = query.clone();
        self.pool.run(Access::Read, call, move |on| on.describe(query.clone(), slots.clone())).await
    }

    /// Runs `statement` at `url`, and returns the sink that took its rows.
    pub(super) async fn query<S: Sink>(
        self: &Arc<Self>,
        statement: Statement,
        sink: S,
        call: &Call,
    ) -> Result<S, Error> {
        query_with(&self.pool, statement, sink, call, |on, statement, sink| {
            on.query(statement, sink)
        })
        .await
    }

    pub(crate) async fn identify(self: Arc<Self>, call: Call) -> Result<String, Error> {
        let driver = self.driver.clone();
        self.pool.run(Access::Read, &call, move |connection| driver.identify(connection)).await
    }

    pub(crate) fn change_log(&self) -> Result<Arc<dyn ChangeLog>, Error> {
        self.driver.clone().change_log()
    }

    /// No work that starts from now on uses a connection that is open already.
    pub(crate) fn reconnect(&self) {
        self.pool.retire();
    }

    /// How often [`Self::reconnect`] has been called.
    pub(crate) fn reconnects(&self) -> u64 {
        self.pool.generation()
    }

    pub(crate) fn options(&self) -> &str {
        self.driver.options()
    }

    /// Runs plain statements that only read, and returns the first column of their rows.
    pub(crate) async fn first_column(
        &self,
        script: &str,
        call: &Call,
    ) -> Result<Vec<String>, Error> {
        let script = Arc::<str>::from(script);
        self.pool.run(Access::Read, call, move |on| on.execute(script.clone())).await
    }

    /// Runs plain statements on a connection of their own, and returns the first column of their rows.
    pub(crate) async fn execute(self: &Arc<Self>, script: &str) -> Result<Vec<String>, Error> {
        let script = Arc::<str>::from(script);
        let call = unbudgeted();
        self.pool.run(Access::Write, &call, move |on| on.execute(script.clone())).await
    }

    pub(crate) async fn rows(
        self: &Arc<Self>,
        sql: &str,
    ) -> Result<Vec<Vec<Option<String>>>, Error> {
        let call = unbudgeted();
        let statement = Statement::without_keys(&Arc::new(Template::plain(sql)), call.as_of());
        self.query(statement, Vec::new(), &call).await
    }
}

/// Has `run` give the rows of `statement` to `sink`, on one of the pool's connections.
pub(super) async fn query_with<S: Sink>(
    pool: &Arc<Pool>,
    statement: Statement,
    sink: S,
    call: &Call,
    run: impl Fn(&mut dyn Connection, Arc<Statement>, SharedSink) -> Pending<'_, ()>
    + Send
    + Sync
    + 'static,
) -> Result<S, Error> {
    let (statement, sink) = (Arc::new(statement), Arc::new(Mutex::new(sink)));
    let shared = sink.clone();
    match pool.run(Access::Read, call, move |on| run(on, statement.clone(), shared.clone())).await {
        Err(error) if error.fault != Fault::Enough => Err(error),
        _ => Ok(Arc::into_inner(sink).expect("the work has let go of it").into_inner()),
    }
}

impl Sink for Vec<Vec<Option<String>>> {
    fn start(&mut self, _: &[String], _: &Zone) -> Result<(), Error> {
        self.clear();
        Ok(())
    }

    fn row(&mut self, row: &Row) -> Result<(), Error> {
        let cells = row.iter().map(|cell| {
            (!cell.is(Scalar::Null)).then(|| String::from_utf8_lossy(cell.text).into_owned())
        });
        self.push(cells.collect());
        Ok(())
    }
}

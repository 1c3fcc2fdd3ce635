//! A database's pool of connections. Work whose caller has gone is cancelled at the server, and
//! keeps its permit until it has stopped. A connection that was sent a cancel is never used again,
//! so no cancel can hit a later query.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::TryFutureExt;
use jiff::tz::TimeZone;
use parking_lot::Mutex;
use snowshed::Call;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::row::{Row, Scalar};
use super::template::Template;
use super::time::Zone;
use super::{Access, Cancel, Connection, Description, Driver, Pending, Sink, Statement};
use crate::error::Fault;
use crate::source::unbudgeted;
use crate::{CONNECT_TIMEOUT, Error, Kind};

/// Shorter than firewalls and load balancers remember a silent connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(180);
/// How long a database gets to stop a query, before its connection is closed regardless.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Database {
    pub(crate) kind: Kind,
    pub(crate) name: String,
    /// The `timezone` setting.
    pub(super) zone: Option<TimeZone>,
    pub(super) driver: Arc<dyn Driver>,
    /// The most recently used is last. The origin's budget bounds how many there are.
    idle: Mutex<Vec<(Box<dyn Connection>, Instant)>>,
}

trait Work<T>: Fn(&mut dyn Connection) -> Pending<'_, T> + Send + Sync + 'static {}
impl<T, F: Fn(&mut dyn Connection) -> Pending<'_, T> + Send + Sync + 'static> Work<T> for F {}

/// Ends when the caller's future is dropped.
type Caller = oneshot::Receiver<()>;

impl Database {
    pub(super) fn new(
        kind: Kind,
        name: String,
        zone: Option<TimeZone>,
        driver: Arc<dyn Driver>,
    ) -> Self {
        Self { kind, name, zone, driver, idle: Mutex::default() }
    }

    pub(super) async fn describe(
        self: &Arc<Self>,
        query: &Arc<Template>,
        parts: usize,
        call: &Call,
    ) -> Result<Description, Error> {
        let query = query.clone();
        self.run(Access::Read, call, move |connection| {
            let describing = connection.describe(query.clone(), parts);
            // A database's own words for a key of the wrong width are obscure.
            let context = format!("the query, with a key of {parts} part(s), was refused");
            Box::pin(describing.map_err(|error| {
                if error.fault == Fault::Lost { error } else { error.context(context) }
            }))
        })
        .await
    }

    /// Runs `statement`, and returns the sink that took its rows.
    pub(super) async fn query<S: Sink>(
        self: &Arc<Self>,
        statement: Statement,
        sink: S,
        call: &Call,
    ) -> Result<S, Error> {
        let (statement, sink) = (Arc::new(statement), Arc::new(Mutex::new(sink)));
        let shared = sink.clone();
        let done =
            self.run(Access::Read, call, move |on| on.query(statement.clone(), shared.clone()));
        match done.await {
            Err(error) if error.fault != Fault::Enough => Err(error),
            _ => Ok(Arc::into_inner(sink).expect("the work has let go of it").into_inner()),
        }
    }

    pub(crate) async fn execute(self: &Arc<Self>, script: &str) -> Result<(), Error> {
        let script = Arc::<str>::from(script);
        self.run(Access::Write, &unbudgeted(), move |connection| connection.execute(script.clone()))
            .await
    }

    pub(crate) async fn rows(
        self: &Arc<Self>,
        sql: &str,
    ) -> Result<Vec<Vec<Option<String>>>, Error> {
        let call = unbudgeted();
        let statement = Statement::without_keys(&Arc::new(Template::plain(sql)), call.as_of());
        self.query(statement, Vec::new(), &call).await
    }

    /// Does `work` in a task of its own, which outlives this future for as long as it takes to stop.
    async fn run<T, F>(self: &Arc<Self>, access: Access, call: &Call, work: F) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Fn(&mut dyn Connection) -> Pending<'_, T> + Send + Sync + 'static,
    {
        let (_present, mut caller) = oneshot::channel();
        let (database, call) = (self.clone(), call.clone());
        let task = tokio::spawn(async move {
            let _permit = call;
            if access == Access::Read
                && let Some(connection) = database.take_idle()
            {
                match database.attempt(connection, access, &work, &mut caller).await {
                    // The server has probably restarted, and the other connections are as dead.
                    Err(error) if error.fault == Fault::Lost => database.idle.lock().clear(),
                    result => return result,
                }
            }
            let connection = tokio::select! {
                biased;
                _ = &mut caller => return Err(abandoned()),
                connection = database.connect(access) => connection?,
            };
            database.attempt(connection, access, &work, &mut caller).await
        });
        task.await.map_err(Error::new)?
    }

    fn take_idle(&self) -> Option<Box<dyn Connection>> {
        let mut idle = self.idle.lock();
        idle.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
        idle.pop().map(|(connection, _)| connection)
    }

    async fn connect(&self, access: Access) -> Result<Box<dyn Connection>, Error> {
        let connection = timeout(CONNECT_TIMEOUT, self.driver.clone().connect(access)).await;
        connection
            .unwrap_or_else(|_| Err(Error::new(format!("no answer in {CONNECT_TIMEOUT:?}"))))
            .map_err(|error| Error::new(format!("can't connect to {}: {error}", self.name)))
    }

    async fn attempt<T>(
        &self,
        mut connection: Box<dyn Connection>,
        access: Access,
        work: &impl Work<T>,
        caller: &mut Caller,
    ) -> Result<T, Error> {
        let cancel = connection.canceller();
        let mut running = work(&mut *connection);
        let result = tokio::select! {
            biased;
            result = &mut running => result,
            _ = caller => {
                self.stop(running, &cancel).await;
                return Err(abandoned());
            }
        };
        drop(running);
        let lost = result.as_ref().is_err_and(|error| error.fault == Fault::Lost);
        if connection.is_idle() && !lost && access == Access::Read {
            self.idle.lock().push((connection, Instant::now()));
        } else if !connection.is_idle() && !lost {
            // The rest of the result is not wanted.
            let _ = timeout(STOP_TIMEOUT, cancel()).await;
        }
        result
    }

    /// Cancels until the work ends: a cancel that overtakes its query does nothing.
    async fn stop<T>(&self, mut running: Pending<'_, T>, cancel: &Cancel) {
        let mut failure = None;
        let stopping = async {
            let mut wait = Duration::from_millis(100);
            loop {
                let (sent, ended) = tokio::join!(cancel(), timeout(wait, &mut running));
                failure = sent.err();
                if ended.is_ok() {
                    break;
                }
                wait *= 2;
            }
        };
        if timeout(STOP_TIMEOUT, stopping).await.is_err() {
            let cause = failure.map(tracing::field::display);
            tracing::warn!(origin = self.name, cause, "a cancelled query may still be running");
            // Whatever silenced this connection has probably silenced the others.
            self.idle.lock().clear();
        }
    }
}

fn abandoned() -> Error {
    Error::new("the caller has gone")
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

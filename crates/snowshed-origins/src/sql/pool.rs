//! A database's pool of connections. Work whose caller has gone is cancelled at the server, and
//! keeps its permit until it has stopped. A connection that was sent a cancel is never used again,
//! so no cancel can hit a later query.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use snowshed::Call;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::{Access, Cancel, Connection, Driver, Pending, Terms, row_security};
use crate::error::Fault;
use crate::{CONNECT_TIMEOUT, Error};

/// Shorter than firewalls and load balancers remember a silent connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(180);
/// How long a database gets to stop a query, before its connection is closed regardless.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Pool {
    name: String,
    driver: Arc<dyn Driver>,
    /// The most recently used is last. The origin's budget bounds how many there are.
    idle: Mutex<Vec<(Box<dyn Connection>, Instant)>>,
}

trait Work<T>: Fn(&mut dyn Connection) -> Pending<'_, T> + Send + Sync + 'static {}
impl<T, F: Fn(&mut dyn Connection) -> Pending<'_, T> + Send + Sync + 'static> Work<T> for F {}

/// Ends when the caller's future is dropped.
type Caller = oneshot::Receiver<()>;

impl Pool {
    pub(super) fn new(name: String, driver: Arc<dyn Driver>) -> Arc<Self> {
        Arc::new(Self { name, driver, idle: Mutex::default() })
    }

    /// Does `work` in a task of its own, which outlives this future for as long as it takes to stop.
    pub(super) async fn run<T, F>(
        self: &Arc<Self>,
        access: Access,
        call: &Call,
        work: F,
    ) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Fn(&mut dyn Connection) -> Pending<'_, T> + Send + Sync + 'static,
    {
        let (_present, mut caller) = oneshot::channel();
        let (pool, call) = (self.clone(), call.clone());
        let terms = Terms { refuses_row_security: row_security::is_refused() };
        let task = tokio::spawn(async move {
            let _permit = call;
            if access == Access::Read
                && let Some(connection) = pool.take_idle()
            {
                match pool.attempt(connection, access, terms, &work, &mut caller).await {
                    // The server has probably restarted, and the other connections are as dead.
                    Err(error) if error.fault == Fault::Lost => pool.idle.lock().clear(),
                    result => return result,
                }
            }
            let connection = tokio::select! {
                biased;
                _ = &mut caller => return Err(abandoned()),
                connection = pool.connect(access) => connection?,
            };
            pool.attempt(connection, access, terms, &work, &mut caller).await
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
        terms: Terms,
        work: &impl Work<T>,
        caller: &mut Caller,
    ) -> Result<T, Error> {
        connection.set_terms(terms).await?;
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

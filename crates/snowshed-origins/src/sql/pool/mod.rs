//! A database's pool of connections, and the life of each piece of work on one.
//!
//! A connection is opened only by a call that finds none idle, and has a seat in the origin's
//! budget, which has idle ones closed when another node needs the room.

mod seats;
mod silence;
mod stop;

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use snowshed::Call;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

use self::seats::{Seated, Seating};
use super::{Access, Connection, Driver, Pending, Terms, row_security};
use crate::error::Fault;
use crate::{CONNECT_TIMEOUT, Error};

const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// With the ping or the new connection that it needs.
const ERRAND_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Pool {
    name: String,
    pub(super) driver: Arc<dyn Driver>,
    idle: Mutex<Idle>,
    /// Held for an errand: a question or a cancel about other work. One runs at a time, so together
    /// they need only the one connection that a node may have beyond its permits.
    errand: tokio::sync::Mutex<()>,
    waiting_sessions: silence::WaitingSessions,
    seating: Arc<Seating>,
    /// Its number in the seating. The primary's is 0.
    number: usize,
    /// Only connections of this generation are given work.
    generation: AtomicU64,
}

#[derive(Default)]
struct Idle {
    /// The most recently used is last.
    connections: Vec<Pooled>,
    /// Whether a task is waiting to close them.
    is_tended: bool,
}

struct Pooled {
    connection: Box<dyn Connection>,
    /// After the connection, so that it is given up only once that is closed.
    seat: Option<Seated>,
    /// When it last finished some work, if it ever has.
    used: Option<Instant>,
    /// The pool's, from before it was opened.
    generation: u64,
}

trait Work<T>: Fn(&mut dyn Connection) -> Pending<'_, T> + Send + Sync + 'static {}
impl<T, F: Fn(&mut dyn Connection) -> Pending<'_, T> + Send + Sync + 'static> Work<T> for F {}

/// A piece of work and its circumstances.
struct Job<F> {
    work: F,
    access: Access,
    refuses_row_security: bool,
    call: Call,
    /// Ends when the caller's future is dropped.
    caller: oneshot::Receiver<()>,
}

impl Pool {
    pub(super) fn new(name: String, driver: Arc<dyn Driver>) -> Arc<Self> {
        Self::with_seating(name, driver, Arc::default())
    }

    /// A pool for one of this server's replicas.
    pub(super) fn for_replica(&self, name: String, driver: Arc<dyn Driver>) -> Arc<Self> {
        Self::with_seating(name, driver, self.seating.clone())
    }

    fn with_seating(name: String, driver: Arc<dyn Driver>, seating: Arc<Seating>) -> Arc<Self> {
        let (idle, errand, waiting_sessions, generation) = Default::default();
        Arc::new_cyclic(|pool| {
            let number = seating.add(pool.clone());
            Self { name, driver, idle, errand, waiting_sessions, seating, number, generation }
        })
    }

    /// Gives no more work to the connections that are open now.
    pub(super) fn retire(&self) {
        self.generation.fetch_add(1, SeqCst);
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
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
        let (_present, caller) = oneshot::channel();
        let refuses_row_security = row_security::is_refused();
        let job = Job { work, access, refuses_row_security, call: call.clone(), caller };
        tokio::spawn(self.clone().see_through(job)).await.map_err(Error::new)?
    }

    /// A read gets a second try if its connection has gone bad.
    async fn see_through<T>(self: Arc<Self>, mut job: Job<impl Work<T>>) -> Result<T, Error> {
        let mut may_retry = job.access == Access::Read;
        loop {
            let pooled = tokio::select! {
                biased;
                _ = &mut job.caller => return Err(abandoned()),
                pooled = self.take(job.access, &job.call) => pooled?,
            };
            let is_old = pooled.used.is_some();
            let result = self.attempt(pooled, &mut job).await;
            let fault = result.as_ref().err().map(|error| error.fault);
            if !(may_retry
                && (fault == Some(Fault::Silent) || is_old && fault == Some(Fault::Lost)))
            {
                return result;
            }
            // Whatever happened to this connection has probably happened to the others.
            self.close_idle(usize::MAX);
            may_retry = false;
        }
    }

    async fn attempt<T>(
        self: &Arc<Self>,
        mut pooled: Pooled,
        job: &mut Job<impl Work<T>>,
    ) -> Result<T, Error> {
        let Job { work, access, refuses_row_security, call, caller } = job;
        let connection = &mut *pooled.connection;
        let (cancel, session) = (connection.canceller(), connection.session());
        let terms = Terms::new(call.time_left(), *refuses_row_security);
        let running = async {
            connection.set_terms(terms).await?;
            work(connection).await
        };
        let mut running = Box::pin(self.unless_silent(running, session, call));
        let result = tokio::select! {
            biased;
            result = &mut running => result,
            _ = caller => {
                self.stop(running, &cancel, call).await;
                return Err(abandoned());
            }
        };
        drop(running);
        if result.as_ref().is_err_and(|error| matches!(error.fault, Fault::Lost | Fault::Silent)) {
            return result;
        }
        if !pooled.connection.is_idle() {
            self.decline_the_rest(&cancel, call).await;
        } else if *access == Access::Read {
            self.put_back(pooled);
        }
        result
    }

    /// An idle connection that still answers, or else a new one.
    async fn take(self: &Arc<Self>, access: Access, call: &Call) -> Result<Pooled, Error> {
        let generation = self.generation();
        let idle = (access == Access::Read).then(|| self.pop_idle(generation)).flatten();
        let mut found = None;
        if let Some(mut pooled) = idle {
            if silence::answers(&mut pooled).await {
                found = Some(pooled);
            } else {
                self.close_idle(usize::MAX);
            }
        }
        let mut pooled = match found {
            Some(pooled) => pooled,
            None => Pooled {
                connection: self.connect(access).await?,
                seat: None,
                used: None,
                generation,
            },
        };
        if pooled.seat.is_none() && pooled.connection.is_remote() {
            pooled.seat = self.seating.seat(self.number, call);
        }
        Ok(pooled)
    }

    fn pop_idle(&self, generation: u64) -> Option<Pooled> {
        let mut idle = self.idle.lock();
        idle.connections.retain(|pooled| pooled.generation >= generation);
        idle.connections.pop()
    }

    async fn connect(&self, access: Access) -> Result<Box<dyn Connection>, Error> {
        let connection = timeout(CONNECT_TIMEOUT, self.driver.clone().connect(access)).await;
        connection
            .unwrap_or_else(|_| Err(Error::new(format!("no answer in {CONNECT_TIMEOUT:?}"))))
            .map_err(|error| Error::new(format!("can't connect to {}: {error}", self.name)))
    }

    fn put_back(self: &Arc<Self>, pooled: Pooled) {
        let mut idle = self.idle.lock();
        idle.connections.push(Pooled { used: Some(Instant::now()), ..pooled });
        if !std::mem::replace(&mut idle.is_tended, true) {
            tokio::spawn(close_when_unused(Arc::downgrade(self)));
        }
    }

    /// Closes up to `count` idle connections, the longest unused first.
    fn close_idle(&self, count: usize) {
        let mut idle = self.idle.lock();
        let count = count.min(idle.connections.len());
        idle.connections.drain(..count);
    }

    /// Does a quick `errand` on another connection than the one that `call` is using.
    async fn run_errand<T>(
        self: &Arc<Self>,
        call: &Call,
        errand: impl FnOnce(&mut dyn Connection) -> Pending<'_, T>,
    ) -> Result<T, Error> {
        let _turn = self.errand.lock().await;
        let running = async {
            let mut pooled = self.take(Access::Read, call).await?;
            let outcome = errand(&mut *pooled.connection).await?;
            self.put_back(pooled);
            Ok(outcome)
        };
        timeout(ERRAND_TIMEOUT, running).await.map_err(|_| Error::lost("it fell silent"))?
    }
}

/// Runs for as long as the pool has idle connections.
async fn close_when_unused(pool: Weak<Pool>) {
    let close_those_due = |pool: Arc<Pool>| {
        let mut idle = pool.idle.lock();
        let end = |pooled: &Pooled| pooled.used.map(|used| used + IDLE_TIMEOUT);
        idle.connections.retain(|pooled| end(pooled) > Some(Instant::now()));
        idle.is_tended = !idle.connections.is_empty();
        idle.connections.first().and_then(end)
    };
    while let Some(next) = pool.upgrade().and_then(close_those_due) {
        sleep_until(next).await;
    }
}

fn abandoned() -> Error {
    Error::new("the caller has gone")
}

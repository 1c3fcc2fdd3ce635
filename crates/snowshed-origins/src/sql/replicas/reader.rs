//! Runs one load's statements on one server, and learns what that server is before each.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use snowshed::Call;

use super::Standing;
use crate::Error;
use crate::error::bail;
use crate::sql::database::query_with;
use crate::sql::pool::Pool;
use crate::sql::{Access, Connection, Pending, SharedSink, Sink, Statement};

/// What it learns of a server holds for the commits that had returned before it was made.
pub(in crate::sql) struct Reader {
    pool: Arc<Pool>,
    guard: Arc<Guard>,
}

struct Guard {
    needs: Needs,
    /// The last session that was asked. Behind a pooler there is none, so each statement asks.
    asked: Mutex<Option<Arc<str>>>,
    met_a_replica: AtomicBool,
}

pub(super) enum Needs {
    Nothing,
    /// The server should not be a replica.
    Primary,
    /// The server must have caught up with this one.
    CommitsOf(Arc<Standing>),
}

impl Reader {
    pub(super) fn new(pool: &Arc<Pool>, needs: Needs) -> Self {
        let guard = Guard { needs, asked: Mutex::default(), met_a_replica: AtomicBool::default() };
        Self { pool: pool.clone(), guard: guard.into() }
    }

    /// Runs `statement`, and returns the sink that took its rows.
    pub(in crate::sql) async fn query<S: Sink>(
        &self,
        statement: Statement,
        sink: S,
        call: &Call,
    ) -> Result<S, Error> {
        let guard = self.guard.clone();
        query_with(&self.pool, statement, sink, call, move |on, statement, sink| {
            guard.clone().query(on, statement, sink)
        })
        .await
    }

    /// Whether some rows so far came from a replica that may be behind.
    pub(in crate::sql) fn may_be_behind(&self) -> bool {
        self.guard.met_a_replica.load(Relaxed)
    }

    /// Asks the server now. Statements that get the same session need not ask again.
    pub(super) async fn standing(&self, call: &Call) -> Result<Standing, Error> {
        let guard = self.guard.clone();
        let (standing, session) = self
            .pool
            .run(Access::Read, call, |on| {
                Box::pin(async move { Ok((on.standing().await?, on.session())) })
            })
            .await?;
        if let Needs::CommitsOf(primary) = &guard.needs
            && standing.has_caught_up_with(primary)?
        {
            *guard.asked.lock() = session;
        }
        Ok(standing)
    }
}

impl Guard {
    fn query(
        self: Arc<Self>,
        on: &mut dyn Connection,
        statement: Arc<Statement>,
        sink: SharedSink,
    ) -> Pending<'_, ()> {
        Box::pin(async move {
            let session = on.session();
            // This comes first, since the query may take its snapshot as soon as it starts.
            if session.is_none() || *self.asked.lock() != session {
                self.ask(on).await?;
                *self.asked.lock() = session;
            }
            let outcome = on.query(statement, sink).await;
            if matches!(self.needs, Needs::Primary) && on.ran_on_a_replica() {
                self.met_a_replica.store(true, Relaxed);
            }
            outcome
        })
    }

    async fn ask(&self, on: &mut dyn Connection) -> Result<(), Error> {
        match &self.needs {
            Needs::Nothing => {}
            Needs::Primary => drop(self.met_a_replica.fetch_or(on.is_replica().await?, Relaxed)),
            Needs::CommitsOf(primary) => {
                if !on.standing().await?.has_caught_up_with(primary)? {
                    bail!("its URL leads to several servers, and some lag more than others");
                }
            }
        }
        Ok(())
    }
}

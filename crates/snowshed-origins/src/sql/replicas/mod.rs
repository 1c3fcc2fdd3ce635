//! Chooses the server for a load, so that no replica's old row is ever kept.
//!
//! A load begins once its keys are leased. It asks the primary how far it has got, and goes to a
//! replica only if that has got as far. A commit that the load then misses is a later one, whose
//! invalidation ends the lease. Nothing waits for a replica to catch up: the primary takes the load.

mod reader;
mod standing;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use snowshed::Call;
use tokio::time::{Instant, sleep, timeout};

use self::reader::Needs;
pub(super) use self::reader::Reader;
pub(crate) use self::standing::{Position, Standing};
use super::pool::Pool;
use super::template::Template;
use super::{Database, Statement};
use crate::error::bail;
use crate::source::unbudgeted;
use crate::{Error, Kind};

const MAX_REPLICAS: usize = 16;
/// How long a load looks for a replica, at most.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long a replica that has failed is left alone.
const REST: Duration = Duration::from_secs(5);

/// An origin's `replicas` and `lagging`.
#[derive(Default)]
pub(super) struct Replicas {
    list: Vec<Replica>,
    turn: AtomicUsize,
    pub(super) is_lagging: bool,
}

struct Replica {
    name: String,
    pool: Arc<Pool>,
    /// Is set from a failure until the next success.
    rests_until: Mutex<Option<Instant>>,
}

impl Database {
    pub(crate) fn with_replicas(
        mut self,
        replicas: Vec<Database>,
        is_lagging: bool,
    ) -> Result<Self, Error> {
        if self.kind == Kind::Sqlite && (is_lagging || !replicas.is_empty()) {
            bail!("`replicas` and `lagging` are only for PostgreSQL, MySQL and MariaDB");
        }
        if is_lagging && !replicas.is_empty() {
            bail!("`replicas` needs `url` to be the primary, and `lagging` says that it is not");
        }
        if replicas.len() > MAX_REPLICAS {
            bail!("an origin can have at most {MAX_REPLICAS} replicas");
        }
        for Database { name, driver, .. } in replicas {
            let pool = self.pool.beside(name.clone(), driver);
            self.replicas.list.push(Replica { name, pool, rests_until: Mutex::default() });
        }
        self.replicas.is_lagging = is_lagging;
        Ok(self)
    }

    pub(crate) fn is_lagging(&self) -> bool {
        self.replicas.is_lagging
    }

    /// Does `load` on a replica that has caught up, or else on the primary. If the replica has used
    /// a quarter of the call's time, the primary starts too, and the first answer counts.
    pub(super) async fn load_from_any<T, F: Future<Output = Result<T, Error>>>(
        &self,
        call: &Call,
        load: impl Fn(Reader) -> F,
    ) -> Result<T, Error> {
        let head_start = call.time_left().map_or(PATIENCE, |left| left / 4);
        let head_start_ends = pin!(sleep(head_start));
        let Some((replica, reader)) = self.caught_up(head_start.min(PATIENCE), call).await else {
            return load(self.reader()).await;
        };
        let mut on_replica = Box::pin(load(reader));
        let failure = tokio::select! {
            outcome = &mut on_replica => match outcome {
                Ok(loaded) => return Ok(loaded),
                Err(error) => Some(error),
            },
            () = head_start_ends => None,
        };
        let on_primary = Box::pin(load(self.reader()));
        let loaded = tokio::select! {
            Ok(loaded) = on_replica, if failure.is_none() => return Ok(loaded),
            outcome = on_primary => outcome?,
        };
        // Only now is it plain that the fault was the replica's, and not the query's.
        replica.rest(&failure.unwrap_or_else(|| Error::new("the primary was quicker")));
        Ok(loaded)
    }

    /// Runs a scan or a poll. What a replica leaves out of one would stay unseen, so there it fails.
    pub(super) async fn read_from_primary<S: super::Sink>(
        &self,
        statement: Statement,
        sink: S,
        call: &Call,
    ) -> Result<S, Error> {
        let reader = self.reader();
        let sink = reader.query(statement, sink, call).await?;
        if reader.may_be_behind() { Err(self.is_a_replica()) } else { Ok(sink) }
    }

    /// Fails if `url` is a replica, unless the user has accepted that.
    pub(crate) async fn require_primary(&self, call: &Call) -> Result<(), Error> {
        let nothing = Statement::without_keys(&Arc::new(Template::plain("SELECT 1")), call.as_of());
        self.read_from_primary(nothing, super::following::RawRows::new(), call).await.map(drop)
    }

    pub(super) fn is_a_replica(&self) -> Error {
        let sign = match self.kind {
            Kind::Mysql => " (it is read-only, or has replication set up)",
            _ => "",
        };
        Error::new(format!(
            "{} is a replica{sign}, so its rows are served but not cached; give the primary as `url` \
             and this one in `replicas`, or set `lagging = true` to accept stale rows",
            self.name
        ))
    }

    /// Says how one of the `replicas` stands, or why it can never be used.
    pub(crate) async fn check_replica(&self, index: usize) -> Result<String, Error> {
        let Some(replica) = self.replicas.list.get(index) else {
            bail!("there is no such replica")
        };
        let call = unbudgeted();
        let primary = self.primary_standing(&call).await?;
        let reader = Reader::new(&replica.pool, Needs::CommitsOf(primary.clone()));
        let named = |error: Error| error.context(format_args!("{} can't be used", replica.name));
        let standing = self.standing_of(&reader, &primary, &call).await.map_err(named)?;
        let state = if standing.has_caught_up_with(&primary).map_err(named)? {
            "caught up"
        } else {
            "behind"
        };
        Ok(format!("{}, {state} at this moment", replica.name))
    }

    fn reader(&self) -> Reader {
        let needs = if self.replicas.is_lagging { Needs::Nothing } else { Needs::Primary };
        Reader::new(&self.pool, needs)
    }

    /// The replicas take turns.
    async fn caught_up(&self, patience: Duration, call: &Call) -> Option<(&Replica, Reader)> {
        let Replicas { list, turn, .. } = &self.replicas;
        let first = turn.fetch_add(1, Relaxed).checked_rem(list.len())?;
        let mut ready = list[first..].iter().chain(&list[..first]).filter(|it| it.may_be_tried());
        let mut replica = ready.next()?;
        let primary = match self.primary_standing(call).await {
            Ok(primary) => primary,
            Err(error) => {
                replica.rest(&error);
                return None;
            }
        };
        let give_up = Instant::now() + patience;
        loop {
            let reader = Reader::new(&replica.pool, Needs::CommitsOf(primary.clone()));
            let left = give_up.saturating_duration_since(Instant::now());
            let standing = timeout(left, self.standing_of(&reader, &primary, call)).await;
            let standing = standing.unwrap_or_else(|_| bail!("it was slow to answer"));
            match standing.and_then(|standing| standing.has_caught_up_with(&primary)) {
                Ok(has_caught_up) => {
                    *replica.rests_until.lock() = None;
                    if has_caught_up {
                        return Some((replica, reader));
                    }
                }
                Err(error) => replica.rest(&error),
            }
            replica = (Instant::now() < give_up).then(|| ready.next())??;
        }
    }

    async fn primary_standing(&self, call: &Call) -> Result<Arc<Standing>, Error> {
        let standing = Reader::new(&self.pool, Needs::Nothing).standing(call).await;
        match standing.map_err(|error| error.context("the primary's position is not known"))? {
            standing if standing.is_replica => Err(self.is_a_replica()),
            standing => Ok(standing.into()),
        }
    }

    /// A server that follows another history can count in the same line, as when it has not yet
    /// noted a new timeline. It gives itself away by being ahead of the primary.
    async fn standing_of(
        &self,
        replica: &Reader,
        primary: &Standing,
        call: &Call,
    ) -> Result<Standing, Error> {
        let standing = replica.standing(call).await?;
        if standing.is_ahead_of(primary)
            && standing.is_ahead_of(&*self.primary_standing(call).await?)
        {
            bail!("it has commits that `url` doesn't, so it replicates another server");
        }
        Ok(standing)
    }
}

impl Replica {
    /// After a rest, only one load at a time finds out whether it is back.
    fn may_be_tried(&self) -> bool {
        let (now, mut rests_until) = (Instant::now(), self.rests_until.lock());
        match &mut *rests_until {
            Some(until) if *until > now => return false,
            Some(until) => *until = now + REST,
            None => {}
        }
        true
    }

    fn rest(&self, cause: &Error) {
        if self.rests_until.lock().replace(Instant::now() + REST).is_none() {
            tracing::warn!(replica = self.name, %cause, "loads go elsewhere until the replica is fit");
        }
    }
}

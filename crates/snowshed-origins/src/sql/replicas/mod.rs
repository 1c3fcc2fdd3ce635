//! Chooses the server for a load, so that no replica's old row is ever kept.
//!
//! A load begins once its keys are leased. It asks the primary how far it has got, and goes to a
//! replica only if that has got as far. A commit that the load then misses is a later one, whose
//! invalidation ends the lease. Nothing waits for a replica to catch up: the primary takes the load.

mod reader;
mod standing;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use snowshed::Call;
use tokio::time::{Instant, timeout_at};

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
/// How long the replicas have before the primary gets a load. It is well below the default `queue_wait`,
/// so that the loads which wait for this one's permit don't fail.
const HEAD_START: Duration = Duration::from_secs(1);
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
    /// When the first client certificate ends, of the primary's and the replicas'.
    pub(crate) fn certificate_end(&self) -> Option<jiff::Timestamp> {
        let pools = self.replicas.list.iter().map(|replica| &replica.pool).chain([&self.pool]);
        pools.filter_map(|pool| pool.driver.certificate_end()).min()
    }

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
            let pool = self.pool.for_replica(name.clone(), driver);
            self.replicas.list.push(Replica { name, pool, rests_until: Mutex::default() });
        }
        self.replicas.is_lagging = is_lagging;
        Ok(self)
    }

    pub(crate) fn is_lagging(&self) -> bool {
        self.replicas.is_lagging
    }

    /// Does `load` on a replica that has caught up, or else on the primary. If the replica is slow, the
    /// primary starts too, and the first answer counts.
    pub(super) async fn load_from_any<T, F: Future<Output = Result<T, Error>>>(
        &self,
        call: &Call,
        load: impl Fn(Reader) -> F,
    ) -> Result<T, Error> {
        let head_start = call.time_left().map_or(HEAD_START, |left| HEAD_START.min(left / 4));
        let head_start_ends = Instant::now() + head_start;
        let Some((replica, reader)) = self.caught_up(head_start_ends, call).await else {
            return load(self.reader()).await;
        };
        let mut on_replica = Box::pin(load(reader));
        let failure = match timeout_at(head_start_ends, &mut on_replica).await {
            Ok(Ok(loaded)) => return Ok(loaded),
            Ok(Err(error)) => Some(error),
            Err(_) => None,
        };
        // At once, or more and more of the origin's permits would be waiting for it.
        replica.rest();
        let on_primary = Box::pin(load(self.reader()));
        let outcome = tokio::select! {
            Ok(loaded) = on_replica, if failure.is_none() => {
                replica.end_rest();
                return Ok(loaded);
            }
            outcome = on_primary => outcome,
        };
        match outcome {
            Ok(_) => {
                replica.blame(&failure.unwrap_or_else(|| Error::new("the primary was quicker")))
            }
            // The fault was the query's.
            Err(_) => replica.end_rest(),
        }
        outcome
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
    async fn caught_up(&self, give_up: Instant, call: &Call) -> Option<(&Replica, Reader)> {
        let Replicas { list, turn, .. } = &self.replicas;
        let first = turn.fetch_add(1, Relaxed).checked_rem(list.len())?;
        let mut ready = list[first..].iter().chain(&list[..first]).filter(|it| it.may_be_tried());
        let mut replica = ready.next()?;
        let primary = match self.primary_standing(call).await {
            Ok(primary) => primary,
            Err(error) => {
                replica.blame(&error);
                return None;
            }
        };
        while Instant::now() < give_up {
            let reader = Reader::new(&replica.pool, Needs::CommitsOf(primary.clone()));
            let standing = timeout_at(give_up, self.standing_of(&reader, &primary, call)).await;
            let standing = standing.unwrap_or_else(|_| bail!("it was slow to answer"));
            match standing.and_then(|standing| standing.has_caught_up_with(&primary)) {
                Ok(has_caught_up) => {
                    replica.end_rest();
                    if has_caught_up {
                        return Some((replica, reader));
                    }
                }
                Err(error) => replica.blame(&error),
            }
            replica = ready.next()?;
        }
        None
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

    fn rest(&self) {
        *self.rests_until.lock() = Some(Instant::now() + REST);
    }

    fn end_rest(&self) {
        *self.rests_until.lock() = None;
    }

    fn blame(&self, cause: &Error) {
        self.rest();
        tracing::warn!(replica = self.name, %cause, "a replica is not used for the next {REST:?}");
    }
}

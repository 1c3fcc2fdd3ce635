//! The `SHED.CLAIM`s of one connection that memory could not answer.
//!
//! Each waits in a task of its own, while the connection goes on to its later commands, since one of
//! those may be the fill that it waits for. Only their replies are held back. Whatever a connection has
//! claimed is handed on when it closes.

use std::collections::VecDeque;
use std::io;
use std::mem::replace;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use snowshed::{Allowance, Error, ValueOrGuard};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::replies::{PendingReply, Replies};
use super::session::Session;
use super::socket::READ_BYTES;
use crate::body::Body;
use crate::buffers::{Account, Reservation};
use crate::callers::without_cause;
use crate::limits::{BEHIND_CLAIM_BYTES, CLAIMS, REPLY_BYTES, STALL};
use crate::load_tokens::{Load, LoadToken};
use crate::routes::{Key, Route};

/// How long a right or a value is kept for a claim whose reply can't be written yet. Two connections
/// would otherwise each keep what the other's earlier claim waits for.
const OFFER_LIFE: Duration = Duration::from_millis(50);
/// About what a claim that waits takes, in the server and the library, beyond its key.
const CLAIM_BYTES: usize = 2048;

type Outcome = Result<ValueOrGuard<Body>, Error>;

enum Progress {
    Waiting,
    Offered(Outcome),
    /// The offer was not taken in time. The key is claimed again when its reply is the next.
    Withdrawn,
    Refused,
}

#[derive(Clone)]
struct SharedProgress(Arc<Mutex<Progress>>);

impl SharedProgress {
    fn change<R>(&self, change: impl FnOnce(&mut Progress) -> R) -> R {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

struct Claim {
    route: Arc<Route>,
    key: Key,
    started: Instant,
    progress: SharedProgress,
    task: AbortOnDropHandle<()>,
}

pub struct Claims {
    /// In the order of their replies.
    waiting: VecDeque<Claim>,
    offered: Arc<Notify>,
    /// One for each token that this connection was given, until it is used.
    keepers: JoinSet<()>,
    reservation: Reservation,
}

impl Claims {
    pub fn new(account: &Account) -> Self {
        let (waiting, offered, keepers) = Default::default();
        Self { waiting, offered, keepers, reservation: account.reservation() }
    }

    pub fn are_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether any claim waits, or any token has yet to be used.
    pub fn are_open(&self) -> bool {
        self.are_waiting() || !self.keepers.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.waiting.len() >= CLAIMS
    }

    /// Ends when a claim may have its answer, or a token has been used.
    pub async fn changed(&mut self) {
        tokio::select! {
            biased;
            () = self.offered.notified() => {}
            Some(_) = self.keepers.join_next() => {}
        }
    }

    pub fn push(&mut self, route: Arc<Route>, key: Key, allowance: Option<Allowance>) {
        self.reservation.record(self.reservation.bytes() + CLAIM_BYTES + 3 * key.len());
        let claim = self.start(route, key, allowance);
        self.waiting.push_back(claim);
    }

    fn start(&self, route: Arc<Route>, key: Key, allowance: Option<Allowance>) -> Claim {
        let progress = SharedProgress(Arc::new(Mutex::new(Progress::Waiting)));
        let (cache, own_key) = (route.cache().clone(), key.clone());
        let (shared, offered) = (progress.clone(), self.offered.clone());
        let task = tokio::spawn(async move {
            let outcome = cache.claim(&own_key, allowance.as_ref()).await;
            let holds_nothing = outcome.is_err();
            shared.change(|progress| *progress = Progress::Offered(outcome));
            offered.notify_one();
            if !holds_nothing {
                sleep(OFFER_LIFE).await;
                shared.change(|progress| *progress = Progress::Withdrawn);
            }
        });
        Claim { route, key, started: Instant::now(), progress, task: AbortOnDropHandle::new(task) }
    }

    /// The first claim and its outcome, if that is known.
    fn pop(&mut self) -> Option<(Arc<Route>, Key, Outcome)> {
        let first = self.waiting.pop_front()?;
        let outcome = match first.progress.change(|progress| replace(progress, Progress::Waiting)) {
            Progress::Offered(outcome) => outcome,
            Progress::Refused => Err(Error::Overloaded),
            Progress::Waiting => {
                self.waiting.push_front(first);
                return None;
            }
            Progress::Withdrawn => {
                let again = self.start(first.route, first.key, None);
                self.waiting.push_front(Claim { started: first.started, ..again });
                return None;
            }
        };
        let Claim { route, key, started, .. } = first;
        route.loads.waits.record(started.elapsed(), 1);
        self.reservation.record(self.reservation.bytes() - CLAIM_BYTES - 3 * key.len());
        if self.waiting.is_empty() {
            self.waiting.shrink_to(16);
        }
        Some((route, key, outcome))
    }

    fn refuse_all(&mut self) {
        for claim in &self.waiting {
            claim.task.abort();
            claim.progress.change(|progress| *progress = Progress::Refused);
        }
    }
}

enum ClaimReply {
    Found(Option<snowshed::Cached<Body>>),
    Load(LoadToken),
    Failed(Error),
}

/// Writes every reply that no waiting claim holds back. If the connection holds too much behind one
/// that makes no progress, all of them are refused.
pub async fn flush(session: &mut Session<'_>) -> io::Result<()> {
    let mut stalls_at = None;
    loop {
        let answered = answer_next(session).await;
        session.write_ready().await?;
        if answered {
            stalls_at = None;
            continue;
        }
        let holds_too_much = session.claims.is_full()
            || session.replies.size() > BEHIND_CLAIM_BYTES
            || session.account.is_in_the_way();
        if !session.claims.are_waiting() || !holds_too_much {
            session.replies.note_held_back();
            return Ok(());
        }
        let stalls_at = *stalls_at.get_or_insert_with(|| Instant::now() + STALL);
        if timeout_at(stalls_at, session.claims.changed()).await.is_err() {
            session.claims.refuse_all();
        }
    }
}

/// Answers the claims of a connection that takes no more commands, and so can fill no more.
pub async fn finish(session: &mut Session<'_>) -> io::Result<()> {
    loop {
        session.flush().await?;
        session.claims.keepers.abort_all();
        if !session.claims.are_waiting() {
            return Ok(());
        }
        let mut ignored = Vec::with_capacity(READ_BYTES);
        tokio::select! {
            () = session.claims.changed() => {}
            size = session.socket.read(&mut ignored) => if size? == 0 { return Ok(()) },
        }
    }
}

/// Puts the first claims' replies in their places, and says whether any was known.
async fn answer_next(session: &mut Session<'_>) -> bool {
    let (mut answers, mut size) = (Vec::new(), 0);
    let mut values = session.account.reservation();
    while size < REPLY_BYTES
        && let Some((route, key, outcome)) = session.claims.pop()
    {
        answers.push(match outcome {
            Ok(ValueOrGuard::Value(answer)) => {
                size += answer.value.as_ref().map_or(0, |body| body.plain().len());
                match values.resize(size).await {
                    Ok(()) => ClaimReply::Found(answer.value),
                    Err(_) => ClaimReply::Failed(Error::Overloaded),
                }
            }
            Ok(ValueOrGuard::Guard(guard)) => {
                let load = Load { route, key, guard };
                let (token, keeper) = session.app.load_tokens.issue(load);
                while session.claims.keepers.try_join_next().is_some() {}
                session.claims.keepers.spawn(keeper);
                ClaimReply::Load(token)
            }
            Err(error) => ClaimReply::Failed(match &session.identity {
                Some(identity) => identity.view_of(error),
                None => without_cause(error),
            }),
        });
    }
    if answers.is_empty() {
        return false;
    }
    let mut answers = answers.into_iter();
    session.replies.fill(|replies, pending| {
        debug_assert!(matches!(pending, PendingReply::Claim), "the batch is finished first");
        match answers.next() {
            Some(answer) => write(replies, answer),
            None => replies.pending(pending),
        }
        Ok(())
    });
    true
}

fn write(replies: &mut Replies, reply: ClaimReply) {
    match reply {
        ClaimReply::Found(value) => replies.claimed(value.as_deref()),
        ClaimReply::Load(token) => {
            replies.array(2);
            replies.bulk("load");
            replies.bulk(token.text());
        }
        ClaimReply::Failed(Error::Origin { message, .. }) => {
            replies.error(format_args!("ORIGIN {message}"))
        }
        ClaimReply::Failed(error) => replies.failure(&error),
    }
}

//! One connection's state, and the order of its commands.
//!
//! Misses wait in one batch and deletes in another, and at most one of the two holds anything.
//! Settling it before the other kind begins is what makes a `GET` see an earlier `DEL`.

use std::io::{self, IoSlice};
use std::mem::take;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join;
use tokio::time::timeout;

use super::command::Command;
use super::keys::Run;
use super::link::Link;
use super::parser::Args;
use super::replies::{Later, Replies};
use super::transaction::Transaction;
use crate::app::App;
use crate::batch::{Action, Batch};
use crate::callers::Identity;
use crate::limits::{COMMAND_BYTES, DELETES, SMALL_COMMAND_BYTES};

/// How long the replies in front of a miss wait to share its write.
const HOLD_READY_REPLIES: Duration = Duration::from_millis(1);

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

pub struct Session<'a> {
    pub app: &'a App,
    pub link: Link,
    pub replies: Replies,
    pub identity: Option<Arc<Identity>>,
    pub misses: Batch<'a>,
    pub deletes: Batch<'a>,
    pub transaction: Option<Transaction>,
    pub id: u64,
    pub name: Vec<u8>,
    pub has_quit: bool,
    has_expired: bool,
}

/// Why a command got no answer.
pub enum Failure {
    /// The client gets this error, and the connection goes on.
    Refused(String),
    Io(io::Error),
}

impl From<String> for Failure {
    fn from(error: String) -> Self {
        Self::Refused(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl<'a> Session<'a> {
    pub fn new(app: &'a App, link: Link) -> Self {
        Self {
            app,
            link,
            replies: Replies::default(),
            identity: app.callers.anyone().cloned(),
            misses: Batch::default(),
            deletes: Batch::default(),
            transaction: None,
            id: NEXT_ID.fetch_add(1, Relaxed),
            name: Vec::new(),
            has_quit: false,
            has_expired: false,
        }
    }

    /// Answers the usual `GET` without the general dispatch, or returns false.
    #[inline]
    pub fn quick_get<'k>(
        &mut self,
        run: &mut Run<'a, 'k>,
        mut args: Args<'_>,
        command: &'k [u8],
    ) -> bool {
        let (Some([b'G' | b'g', b'E' | b'e', b'T' | b't']), Some(key), None) =
            (args.next(), args.next_in(command), args.next())
        else {
            return false;
        };
        self.transaction.is_none() && self.deletes.len() == 0 && self.get_in(run, key).is_ok()
    }

    pub async fn execute(&mut self, args: Args<'_>) -> io::Result<()> {
        let mut rest = args.clone();
        let Some(name) = rest.next() else { return Ok(()) };
        let command = Command::find(name, rest.len()).and_then(|command| match command {
            Command::Auth | Command::Hello | Command::Quit => Ok(command),
            _ => self.identity().map(|_| command),
        });
        let outcome = match (command, &mut self.transaction) {
            (Ok(Command::Exec), Some(_)) => Box::pin(self.exec()).await,
            (Ok(command @ (Command::Multi | Command::Discard | Command::Quit)), _)
            | (Ok(command), None) => self.run(command, rest).await,
            (command, Some(transaction)) => transaction
                .queue(command, args)
                .map(|()| self.replies.status("QUEUED"))
                .map_err(Failure::Refused),
            (Err(error), None) => Err(error.into()),
        };
        self.conclude(outcome)
    }

    /// Gives a refusal to the client, and a broken socket to the caller.
    pub fn conclude(&mut self, outcome: Result<(), Failure>) -> io::Result<()> {
        match outcome {
            Ok(()) => {}
            Err(Failure::Refused(error)) => self.replies.error(error),
            Err(Failure::Io(error)) => return Err(error),
        }
        Ok(())
    }

    pub async fn run(&mut self, command: Command, mut args: Args<'_>) -> Result<(), Failure> {
        let must_settle = match command {
            Command::Get | Command::Mget | Command::Exists => self.deletes.len() > 0,
            Command::Del => self.misses.len() > 0,
            Command::Cutover | Command::Admin(_) | Command::Auth | Command::Hello => true,
            _ => false,
        };
        if must_settle {
            self.settle().await?;
        }
        match command {
            Command::Get => self.get(args.next().unwrap_or_default())?,
            Command::Mget => self.mget(args).await?,
            Command::Exists => self.exists(args).await?,
            Command::Del => self.del(args)?,
            Command::Cutover => Box::pin(self.cutover(args.next().unwrap_or_default())).await?,
            Command::Admin(action) => Box::pin(self.admin(action, args)).await?,
            Command::Multi => self.multi()?,
            Command::Exec => Err("ERR EXEC without MULTI".to_owned())?,
            Command::Discard => self.discard()?,
            Command::Auth => self.auth(args)?,
            Command::Hello => self.hello(args)?,
            Command::Quit => self.quit(),
            Command::Ping => self.ping(args)?,
            Command::Echo => self.replies.bulk(args.next().unwrap_or_default()),
            Command::Info => self.info(args),
            Command::Select => self.select(args.next().unwrap_or_default())?,
            Command::Client => self.client(args)?,
            Command::Commands => self.commands(args)?,
            Command::Config => self.config(args)?,
        }
        Ok(())
    }

    pub fn identity(&self) -> Result<&Identity, String> {
        self.identity.as_deref().ok_or_else(|| match self.has_expired {
            true => "NOAUTH The token has expired: send AUTH with a new one.".to_owned(),
            false => "NOAUTH Authentication required.".to_owned(),
        })
    }

    /// Ends the rights of a JWT that has run out.
    pub async fn check_expiry(&mut self) -> io::Result<()> {
        if self.identity.as_ref().is_some_and(|identity| identity.has_expired()) {
            self.settle().await?;
            (self.identity, self.transaction, self.has_expired) = (None, None, true);
        }
        Ok(())
    }

    pub fn command_limit(&self) -> usize {
        match self.identity.is_some() || self.has_expired {
            true => COMMAND_BYTES,
            false => SMALL_COMMAND_BYTES,
        }
    }

    /// The error for a client that has run out of `client_timeout`.
    pub fn impatience(&self) -> &'static str {
        match self.identity {
            Some(_) => "TIMEOUT the rest of the command did not arrive in time",
            None => "NOAUTH the connection did not authenticate in time",
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.misses.len() + self.deletes.len() > 0
    }

    pub fn is_full(&self) -> bool {
        self.replies.is_full() || self.misses.is_full() || self.deletes.len() >= DELETES
    }

    /// Writes every reply so far.
    pub async fn flush(&mut self) -> io::Result<()> {
        self.settle().await?;
        if self.replies.is_empty() { Ok(()) } else { self.write_ready().await }
    }

    async fn write_ready(&mut self) -> io::Result<()> {
        let read_on = self.identity.is_some();
        match self.replies.contiguous() {
            Some(bytes) => self.link.write(&mut [IoSlice::new(bytes)], read_on).await?,
            None => self.link.write(&mut self.replies.ready(), read_on).await?,
        }
        self.replies.drop_ready();
        Ok(())
    }

    async fn settle(&mut self) -> io::Result<()> {
        // Boxed, so that the futures of the hit path stay small.
        if self.is_waiting() { Box::pin(self.run_batches()).await } else { Ok(()) }
    }

    async fn run_batches(&mut self) -> io::Result<()> {
        let identity = self.identity.clone().expect("batches settle before an identity ends");
        let (misses, deletes) = (take(&mut self.misses), take(&mut self.deletes));
        let mut batches = pin!(join(misses.load(&identity), deletes.apply(Action::Invalidate)));
        let (answers, outcomes) = match timeout(HOLD_READY_REPLIES, &mut batches).await {
            Ok(done) => done,
            Err(_) => {
                let (done, written) = join(batches, self.write_ready()).await;
                written.map(|()| done)?
            }
        };
        self.replies.fill(|replies, later| match later {
            Later::Value(ticket) => match answers.value(ticket) {
                Ok(value) => replies.value(value),
                Err(error) => replies.failure(error),
            },
            Later::Exists { found, tickets } => {
                replies.count(answers.count(&tickets).map(|more| found + more));
            }
            Later::Deleted { count, tickets } => {
                replies.count(outcomes.of(&tickets).map(|()| count));
            }
        });
        Ok(())
    }
}

//! One connection's state, and the order of its commands.
//!
//! Misses wait in one batch, deletes and purges in another, and fills in a third. At most one of them
//! holds anything. Running it before another kind begins is what makes a `GET` see an earlier `DEL`.
//! Claims are in no batch, since no later command may wait for them.

use std::io::{self, IoSlice};
use std::mem::take;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::{BoxFuture, join, join_all, join4};
use tokio::time::timeout;

use super::claims::{self, Claims};
use super::replies::{PendingReply, Replies};
use super::socket::ClientSocket;
use super::transaction::Transaction;
use crate::app::App;
use crate::batch::Batch;
use crate::buffers::Account;
use crate::callers::Identity;
use crate::invalidation::{NamedKey, invalidate};
use crate::limits::{COMMAND_BYTES, DELETES, SMALL_COMMAND_BYTES};
use crate::purge::{Tag, purge};
use crate::stream::Stream;

/// How long the replies in front of a miss wait to share its write.
const HOLD_READY_REPLIES: Duration = Duration::from_millis(1);

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// A connection under one config.
pub struct Session<'a> {
    pub app: &'a App,
    pub account: Account,
    pub socket: ClientSocket,
    pub replies: Replies,
    pub identity: Option<Arc<Identity>>,
    pub misses: Batch<'a>,
    pub deletes: Vec<NamedKey<'a>>,
    pub purges: Vec<Tag>,
    /// Whether each was in time.
    pub fills: Vec<BoxFuture<'a, bool>>,
    pub claims: Claims,
    pub transaction: Option<Transaction>,
    pub id: u64,
    pub name: Vec<u8>,
    pub has_quit: bool,
    /// Whether it has seen that the node is closing.
    pub is_stopping: bool,
    /// Its last `AUTH` that passed. Each new config checks that again.
    pub login: Option<Box<Login>>,
}

pub struct Login {
    /// `None` for any.
    pub caller: Option<Vec<u8>>,
    pub token: Vec<u8>,
}

impl Login {
    fn identity(&self, app: &App) -> Option<Arc<Identity>> {
        app.callers.authenticate(self.caller.as_deref(), &self.token).ok()
    }
}

/// The part of a session that outlasts a reload.
pub struct Client {
    pub account: Account,
    socket: ClientSocket,
    replies: Replies,
    claims: Claims,
    transaction: Option<Transaction>,
    id: u64,
    name: Vec<u8>,
    login: Option<Box<Login>>,
}

impl Client {
    pub fn new(app: &App, stream: Stream) -> Self {
        let account = app.buffers.account();
        Self {
            socket: ClientSocket::new(stream, &account, app.client_timeout),
            replies: Replies::new(&account),
            claims: Claims::new(&account),
            account,
            transaction: None,
            id: NEXT_ID.fetch_add(1, Relaxed),
            name: Vec::new(),
            login: None,
        }
    }

    /// Waits for the keys of a `jwks_url` that is new in `app`, if its token may be by one of them.
    pub async fn learn_key(&mut self, app: &App) {
        if let Some(login) = &self.login {
            app.callers.learn_key_of(&login.token).await;
        }
    }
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
    pub fn new(app: &'a App, client: Client) -> Self {
        let Client { account, socket, replies, claims, transaction, id, name, login } = client;
        let identity = app.callers.anyone().cloned().or_else(|| login.as_ref()?.identity(app));
        Self {
            app,
            account,
            socket,
            replies,
            claims,
            transaction: transaction.filter(|_| identity.is_some()),
            identity,
            misses: Batch::default(),
            deletes: Vec::new(),
            purges: Vec::new(),
            fills: Vec::new(),
            id,
            name,
            has_quit: false,
            is_stopping: false,
            login,
        }
    }

    /// Its batch must have been finished.
    pub fn into_client(self) -> Client {
        let Self { account, socket, replies, claims, transaction, id, name, login, .. } = self;
        Client { account, socket, replies, claims, transaction, id, name, login }
    }

    pub fn identity(&self) -> Result<&Identity, String> {
        self.identity.as_deref().ok_or_else(|| match self.login {
            Some(_) => {
                "NOAUTH The token has expired or was revoked: send AUTH with a new one.".to_owned()
            }
            None => "NOAUTH Authentication required.".to_owned(),
        })
    }

    /// Ends the rights of a JWT that has run out, or whose key has been withdrawn.
    pub async fn check_expiry(&mut self) -> io::Result<()> {
        if self.identity.as_ref().is_some_and(|it| it.has_expired() || it.is_withdrawn()) {
            self.finish_batch().await?;
            // The issuer may have published the same key anew, as with a renewed certificate.
            self.identity = self.login.as_ref().and_then(|login| login.identity(self.app));
            self.transaction.take_if(|_| self.identity.is_none());
        }
        Ok(())
    }

    pub fn command_limit(&self) -> usize {
        match self.identity.is_some() || self.login.is_some() {
            true => COMMAND_BYTES,
            false => SMALL_COMMAND_BYTES,
        }
    }

    /// Whether any batch is waiting.
    pub fn has_batch(&self) -> bool {
        !self.misses.is_empty() || self.has_writes()
    }

    #[inline]
    pub fn has_writes(&self) -> bool {
        self.has_invalidations() || !self.fills.is_empty()
    }

    #[inline]
    pub fn has_invalidations(&self) -> bool {
        !self.deletes.is_empty() || !self.purges.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.replies.is_full()
            || self.misses.is_full()
            || self.deletes.len() + self.purges.len() + self.fills.len() >= DELETES
            || self.claims.is_full()
    }

    /// Writes every reply so far, up to a claim that waits.
    pub async fn flush(&mut self) -> io::Result<()> {
        self.finish_batch().await?;
        if self.claims.are_waiting() {
            Box::pin(claims::flush(self)).await
        } else {
            self.write_ready().await
        }
    }

    pub async fn write_ready(&mut self) -> io::Result<()> {
        let read_on = self.identity.is_some();
        self.replies.record_size();
        if !self.replies.has_ready() {
            return Ok(());
        }
        match self.replies.contiguous() {
            Some(bytes) => self.socket.write(&mut [IoSlice::new(bytes)], read_on).await?,
            None => self.socket.write(&mut self.replies.ready(), read_on).await?,
        }
        self.replies.drop_ready();
        Ok(())
    }

    /// Runs the batch that is waiting, and fills in its replies.
    pub async fn finish_batch(&mut self) -> io::Result<()> {
        // Boxed, so that the futures of the hit path stay small.
        if self.has_batch() { Box::pin(self.run_batch()).await } else { Ok(()) }
    }

    async fn run_batch(&mut self) -> io::Result<()> {
        let identity = self.identity.clone().expect("a batch is finished before its identity ends");
        let (misses, deletes) = (take(&mut self.misses), take(&mut self.deletes));
        let (tags, fills) = (take(&mut self.purges), take(&mut self.fills));
        let account = self.account.clone();
        let mut batches = pin!(join4(
            misses.load(&identity, &account),
            invalidate(self.app, &identity, &deletes),
            purge(self.app, &identity, &tags),
            join_all(fills),
        ));
        let (answers, outcomes, purged, filled) =
            match timeout(HOLD_READY_REPLIES, &mut batches).await {
                Ok(done) => done,
                Err(_) => {
                    let (done, written) = join(batches, self.write_ready()).await;
                    written?;
                    done
                }
            };
        self.replies.fill(|replies, pending| {
            match pending {
                PendingReply::Value(key) => replies.value(answers.value(key)?),
                PendingReply::Exists { found, keys } => {
                    replies.integer(found + answers.count(&keys)?)
                }
                PendingReply::Deleted(keys) => super::invalidations::reply(
                    replies,
                    &identity,
                    &deletes[keys.clone()],
                    &outcomes[keys],
                ),
                PendingReply::Purged(tags) => purged.clone().map(|()| replies.integer(tags))?,
                PendingReply::Filled(fill) => replies.integer(u8::from(filled[fill])),
                PendingReply::Claim => replies.pending(pending),
            }
            Ok(())
        });
        Ok(())
    }
}

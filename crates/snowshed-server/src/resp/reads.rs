//! `GET`, `MGET`, `EXISTS` and `SHED.CLAIM`. Hits are answered at once, and misses join the session's
//! batch, or its claims.

use std::io;
use std::mem::take;

use super::access;
use super::parser::Args;
use super::replies::{ArrayState, PendingReply};
use super::session::{Failure, Session};
use crate::batch::Batch;
use crate::callers::Permission;
use crate::limits::REPLY_BYTES;
use crate::routes::Route;

const RUN_KEYS: usize = 32;

/// The commands that read one key.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Read {
    #[default]
    Get,
    Claim,
}

/// Consecutive keys of one cache, which are quicker to read together. Their replies are written
/// once the run is full, or [finished](Self::finish).
#[derive(Default)]
pub struct KeyRun<'a, 'k> {
    read: Read,
    route: Option<&'a Route>,
    /// Whether the caller may read any key of that cache.
    has_every_key: bool,
    keys: [&'k [u8]; RUN_KEYS],
    len: usize,
}

impl<'a, 'k> KeyRun<'a, 'k> {
    /// Adds a `CACHE:KEY`.
    #[inline]
    pub fn push(
        &mut self,
        session: &mut Session<'a>,
        read: Read,
        key: &'k [u8],
    ) -> Result<(), String> {
        // No other command comes within a run, so its cache is still permitted.
        let current = self.route.filter(|_| self.len > 0 && self.read == read);
        let (route, key) = match current.and_then(|route| Some((route, route.own_key(key)?))) {
            Some(same_cache) if self.has_every_key => same_cache,
            _ => {
                let (route, key) = access::route(session, Permission::Read, key)?;
                if read == Read::Claim {
                    access::permit_claim(session, route, key)?;
                }
                self.has_every_key = !session.identity()?.is_bound();
                (route, key)
            }
        };
        // A connection's limits are checked between runs, so a run of large values must be short.
        let is_full = self.len == RUN_KEYS || self.len * route.expected_bytes() > REPLY_BYTES;
        if is_full || !current.is_some_and(|current| std::ptr::eq(current, route)) {
            self.finish(session);
            (self.read, self.route) = (read, Some(route));
        }
        self.keys[self.len] = key;
        self.len += 1;
        Ok(())
    }

    /// Answers the keys, or leaves them to the batch of misses.
    pub fn finish(&mut self, session: &mut Session<'a>) {
        let Some(route) = self.route else { return };
        let keys = &self.keys[..take(&mut self.len)];
        if self.read == Read::Claim {
            return claim_all(session, route, keys);
        }
        route.peek_many(keys, |key, found| {
            // With a hit that there is no room for, the batch waits until there is.
            if found.is_none_or(|value| session.replies.try_value(value).is_err()) {
                session
                    .replies
                    .pending(PendingReply::Value(session.misses.push(route, key.into())));
            }
        });
    }
}

fn claim_all(session: &mut Session<'_>, route: &Route, keys: &[&[u8]]) {
    route.peek_many(keys, |key, found| {
        if let Some(value) = found
            && session.replies.try_reserve(value).is_ok()
        {
            return session.replies.claimed(value);
        }
        let allowance = session.identity.as_ref().and_then(|identity| identity.allowance());
        session.claims.push(session.app.routes.keep(route), key.into(), allowance);
        session.replies.pending(PendingReply::Claim);
    });
}

pub fn one(session: &mut Session<'_>, read: Read, key: &[u8]) -> Result<(), String> {
    let mut run = KeyRun::default();
    run.push(session, read, key)?;
    run.finish(session);
    Ok(())
}

/// If any key fails, the command does. Some clients would take an error in the array for a value.
pub async fn mget(session: &mut Session<'_>, keys: Args<'_>) -> Result<(), Failure> {
    access::check_all(session, Permission::Read, keys.clone())?;
    session.replies.begin_array(keys.len());
    let mut run = KeyRun::default();
    for key in keys {
        run.push(session, Read::Get, key)?;
        if session.misses.is_full() || !session.replies.has_room_for_elements() {
            finish_elements(session).await?;
            if session.replies.array_state() == ArrayState::Failed {
                session.replies.end_array();
                return Ok(());
            }
            if !session.replies.has_room_for_elements() {
                session.replies.stream_array();
                session.flush().await?;
            }
        }
    }
    run.finish(session);
    if session.replies.array_state() == ArrayState::Streaming {
        finish_elements(session).await?;
    }
    session.replies.end_array();
    Ok(())
}

/// Loads the misses of an `MGET` so far. Once a part of its reply has been sent, the only way left
/// to fail is to close the connection.
async fn finish_elements(session: &mut Session<'_>) -> io::Result<()> {
    let was_streaming = session.replies.array_state() == ArrayState::Streaming;
    session.finish_batch().await?;
    if was_streaming && session.replies.array_state() == ArrayState::Failed {
        return Err(io::Error::other("a key failed after a part of its MGET's reply was sent"));
    }
    Ok(())
}

pub async fn exists(session: &mut Session<'_>, keys: Args<'_>) -> Result<(), Failure> {
    let (mut found, mut misses) = (0, Vec::new());
    for (route, key) in access::route_all(session, Permission::Read, keys)? {
        match route.peek(key, |value, _| value.is_some()) {
            Some(exists) => found += usize::from(exists),
            None => misses.push((route, key.to_vec())),
        }
    }
    // Full batches are counted here and now; the rest loads with the pipeline's other misses.
    let (mut batch, mut keys, mut counted) = (Batch::default(), Vec::new(), 0);
    for (route, key) in &misses {
        keys.push(batch.push(route, key.clone()));
        if batch.is_full() {
            let load = take(&mut batch).load(session.identity()?, &session.account);
            let answers = Box::pin(load).await;
            counted += keys.len();
            match answers.count(&take(&mut keys)) {
                Ok(more) => found += more,
                Err(error) => {
                    session.replies.failure(&error);
                    return Ok(());
                }
            }
        }
    }
    let keys: Vec<_> =
        misses.drain(counted..).map(|(route, key)| session.misses.push(route, key)).collect();
    match keys.is_empty() {
        true => session.replies.integer(found),
        false => session.replies.pending(PendingReply::Exists { found, keys }),
    }
    Ok(())
}

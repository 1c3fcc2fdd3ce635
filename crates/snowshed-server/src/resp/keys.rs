//! The commands that take keys. One with a forbidden key or an unknown cache does nothing at all.

use std::mem::take;

use super::command::shown;
use super::parser::Args;
use super::replies::Later;
use super::session::{Failure, Session};
use crate::batch::{Action, Batch, Ticket};
use crate::callers::Permission;
use crate::limits::REPLY_BYTES;
use crate::routes::{Peek, Route};

/// Consecutive keys of one cache, which are quicker to read together.
#[derive(Default)]
pub struct Run<'a, 'k> {
    route: Option<&'a Route>,
    keys: [&'k [u8]; RUN_KEYS],
    len: usize,
}

const RUN_KEYS: usize = 32;

impl<'a> Session<'a> {
    pub fn get(&mut self, key: &[u8]) -> Result<(), String> {
        let mut run = Run::default();
        self.get_in(&mut run, key)?;
        self.end_run(&mut run);
        Ok(())
    }

    /// As `get`, but its reply may wait for [`end_run`](Self::end_run).
    #[inline]
    pub fn get_in<'k>(&mut self, run: &mut Run<'a, 'k>, key: &'k [u8]) -> Result<(), String> {
        // No other command comes within a run, so its cache is still permitted.
        let known =
            run.route.filter(|_| run.len > 0).and_then(|route| Some((route, route.own_key(key)?)));
        let (route, key) = known.map_or_else(|| self.route(Permission::Read, key), Ok)?;
        self.read(run, route, key);
        Ok(())
    }

    pub async fn mget(&mut self, keys: Args<'_>) -> Result<(), Failure> {
        self.check(Permission::Read, keys.clone())?;
        self.replies.array(keys.len());
        let mut run = Run::default();
        for key in keys {
            self.get_in(&mut run, key)?;
            if self.is_full() {
                self.flush().await?;
            }
        }
        self.end_run(&mut run);
        Ok(())
    }

    #[inline]
    fn read<'k>(&mut self, run: &mut Run<'a, 'k>, route: &'a Route, key: &'k [u8]) {
        // Large values are few to a run, so that the limits on a connection hold as closely as they can.
        let is_full = run.len == RUN_KEYS || run.len * route.expected_bytes() > REPLY_BYTES;
        if is_full || !run.route.is_some_and(|current| std::ptr::eq(current, route)) {
            self.end_run(run);
            run.route = Some(route);
        }
        run.keys[run.len] = key;
        run.len += 1;
    }

    /// Answers the keys of a run, or leaves them to the batch of misses.
    pub fn end_run(&mut self, run: &mut Run<'a, '_>) {
        let Some(route) = run.route else { return };
        route.peek_many(&run.keys[..take(&mut run.len)], |found| match found {
            Peek::Hit(value) => self.replies.value(value),
            Peek::Miss(key) => self.replies.later(Later::Value(self.misses.push(route, key))),
        });
    }

    pub async fn exists(&mut self, keys: Args<'_>) -> Result<(), Failure> {
        self.check(Permission::Read, keys.clone())?;
        let (mut found, mut misses) = (0, Vec::new());
        for (route, key) in self.split(keys) {
            match route.peek(key, |value, _| value.is_some()) {
                Peek::Hit(exists) => found += usize::from(exists),
                Peek::Miss(key) => misses.push((route, key)),
            }
        }
        // Full batches are counted here and now; the rest loads with the pipeline's other misses.
        let (mut batch, mut tickets, mut counted) = (Batch::default(), Vec::new(), 0);
        for (route, key) in &misses {
            tickets.push(batch.push(route, key.clone()));
            if batch.is_full() {
                let answers = Box::pin(take(&mut batch).load(self.identity()?)).await;
                counted += tickets.len();
                match answers.count(&take(&mut tickets)) {
                    Ok(more) => found += more,
                    Err(error) => {
                        self.replies.failure(&error);
                        return Ok(());
                    }
                }
            }
        }
        let tickets: Vec<_> =
            misses.drain(counted..).map(|(route, key)| self.misses.push(route, key)).collect();
        match tickets.is_empty() {
            true => self.replies.integer(found),
            false => self.replies.later(Later::Exists { found, tickets }),
        }
        Ok(())
    }

    pub fn del(&mut self, keys: Args<'_>) -> Result<(), String> {
        self.check(Permission::Invalidate, keys.clone())?;
        let count = keys.len();
        let keys = self.split(keys);
        let tickets = enlist(&mut self.deletes, keys);
        match tickets.is_empty() {
            true => self.replies.integer(count),
            false => self.replies.later(Later::Deleted { count, tickets }),
        }
        Ok(())
    }

    pub async fn admin(&mut self, action: Action, keys: Args<'_>) -> Result<(), String> {
        self.check(Permission::Admin, keys.clone())?;
        let (count, mut batch) = (keys.len(), Batch::default());
        let tickets = enlist(&mut batch, self.split(keys));
        self.replies.count(batch.apply(action).await.of(&tickets).map(|()| count));
        Ok(())
    }

    pub async fn cutover(&mut self, cache: &[u8]) -> Result<(), String> {
        let route = self.app.routes.named(cache);
        let route = route.ok_or_else(|| format!("ERR unknown cache '{}'", shown(cache)))?;
        self.permit(Permission::Admin, route)?;
        match route.cutover(self.identity()?).await {
            Ok(()) => self.replies.status("OK"),
            Err(error) => self.replies.failure(&error),
        }
        Ok(())
    }

    fn check(&self, permission: Permission, mut keys: Args<'_>) -> Result<(), String> {
        let mut last = None::<&Route>;
        keys.try_for_each(|key| {
            if last.is_none_or(|route| route.own_key(key).is_none()) {
                last = Some(self.route(permission, key)?.0);
            }
            Ok(())
        })
    }

    /// The cache and key of each argument, once [`check`](Self::check) has passed.
    fn split<'k>(
        &self,
        keys: Args<'k>,
    ) -> impl Iterator<Item = (&'a Route, &'k [u8])> + use<'a, 'k> {
        let routes = &self.app.routes;
        keys.filter_map(|key| routes.split(key))
    }

    #[inline]
    fn route<'k>(&self, to: Permission, key: &'k [u8]) -> Result<(&'a Route, &'k [u8]), String> {
        let (route, key) = self.app.routes.split(key).ok_or_else(|| {
            format!("ERR unknown cache for the key '{}': a key is CACHE:KEY", shown(key))
        })?;
        self.permit(to, route)?;
        Ok((route, key))
    }

    #[inline]
    fn permit(&self, permission: Permission, route: &Route) -> Result<(), String> {
        let identity = self.identity()?;
        match identity.may(permission, route.index()) {
            true => Ok(()),
            false => Err(format!("NOPERM {}", identity.refusal(permission, route.name()))),
        }
    }
}

/// Adds the keys that keep their cache's rules. The others are never cached.
fn enlist<'a, 'k>(
    batch: &mut Batch<'a>,
    keys: impl Iterator<Item = (&'a Route, &'k [u8])>,
) -> Vec<Ticket> {
    keys.filter_map(|(route, key)| Some(batch.push(route, route.canonical(key)?))).collect()
}

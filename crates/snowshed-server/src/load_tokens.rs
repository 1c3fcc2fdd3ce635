//! The rights to load that clients hold, by their tokens. Each holds a permit, so there are never more
//! than the client origins' `max_concurrency`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ring::rand::{SystemRandom, generate};
use snowshed::LoadGuard;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::body::Body;
use crate::routes::{Key, Route};

/// A right is dropped this long after its time has run out. By then its load has failed as any other
/// that times out, and is not taken for one that was handed on.
const AFTER_TIMEOUT: Duration = Duration::from_millis(20);

/// Random, so that only those who were told it can fill.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LoadToken(u128);

impl LoadToken {
    fn random() -> Self {
        let bytes = generate(&SystemRandom::new()).expect("the system has random numbers");
        Self(u128::from_le_bytes(bytes.expose()))
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        u128::from_str_radix(str::from_utf8(text).ok()?, 16).ok().map(Self)
    }

    pub fn text(self) -> String {
        format!("{:032x}", self.0)
    }
}

/// The right to load one key.
pub struct Load {
    /// The cache as it was at the claim. A reload may have changed or removed it since.
    pub route: Arc<Route>,
    pub key: Key,
    pub guard: LoadGuard<Body>,
}

#[derive(Default)]
pub struct LoadTokens {
    /// Dropping the sender tells the token's keeper that it has been used.
    held: Mutex<HashMap<LoadToken, (Load, oneshot::Sender<()>)>>,
    /// Tokens whose time ran out, or whose connection closed.
    pub abandoned: AtomicU64,
    /// Fills, absences and failures that came too late to count.
    pub refused: AtomicU64,
}

impl LoadTokens {
    /// Gives `load` a token, and a keeper to run. The right is handed on if the keeper is dropped, or
    /// its time runs out, before the token is used.
    pub fn issue(self: &Arc<Self>, load: Load) -> (LoadToken, impl Future<Output = ()> + use<>) {
        let (token, time_left) = (LoadToken::random(), load.guard.time_left());
        let (in_use, used) = oneshot::channel();
        self.held().insert(token, (load, in_use));
        let revocation = Revocation { tokens: self.clone(), token };
        let keeper = async move {
            let _revocation = revocation;
            let _ = timeout(time_left.saturating_add(AFTER_TIMEOUT), used).await;
        };
        (token, keeper)
    }

    /// Uses a token up, unless `check` refuses. `None` if there is no such token.
    pub fn take<E>(
        &self,
        token: LoadToken,
        check: impl FnOnce(&Load) -> Result<(), E>,
    ) -> Result<Option<Load>, E> {
        match self.held().entry(token) {
            Entry::Occupied(held) => check(&held.get().0).map(|()| Some(held.remove().0)),
            Entry::Vacant(_) => Ok(None),
        }
    }

    pub fn count(&self) -> usize {
        self.held().len()
    }

    fn held(&self) -> MutexGuard<'_, HashMap<LoadToken, (Load, oneshot::Sender<()>)>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Revocation {
    tokens: Arc<LoadTokens>,
    token: LoadToken,
}

impl Drop for Revocation {
    fn drop(&mut self) {
        let unused = self.tokens.held().remove(&self.token);
        if unused.is_some() {
            self.tokens.abandoned.fetch_add(1, Relaxed);
        }
    }
}

//! Which origin this is. Two nodes can give one name, and even one URL, to different databases, so they
//! share values and filters only if their origins have the same identity.
//!
//! An identity has a fixed part, the address, and may have a part that only the origin can tell. Then
//! no call reaches the origin until it has told, so whatever is loaded has a known identity. Meanwhile
//! the node may read under a guess, but never writes under one. See `tasks/identity.rs`.

use futures_util::future::BoxFuture;
use tokio::sync::SetOnce;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::base::{BoxError, Call, Latch};

/// Asks an origin what it is.
pub(crate) type IdentityQuestion =
    Box<dyn Fn(Call) -> BoxFuture<'static, Result<String, BoxError>> + Send + Sync>;

pub(crate) struct OriginIdentity {
    /// The hash of the fixed part.
    pub address: u64,
    question: Option<IdentityQuestion>,
    /// The hash of both parts. The first answer stays, since a balancer's servers may each give another.
    pub confirmed: SetOnce<u64>,
    /// What to read under until then.
    pub guess: SetOnce<u64>,
    /// Set once the question has had its permit. Until then, a wait says nothing of the origin.
    pub sent: Latch,
    /// Set once the origin has failed the question.
    pub failed: Latch,
    /// Set once the first try at the question has ended, however it did.
    pub asked: Latch,
    /// Held by the one task that asks, of all the origin's caches.
    pub keeper: tokio::sync::Mutex<()>,
}

impl OriginIdentity {
    pub fn new(address: &str, question: Option<IdentityQuestion>) -> Self {
        let address = xxh3_64_with_seed(address.as_bytes(), 0);
        let confirmed = SetOnce::new_with(question.is_none().then_some(address));
        let (guess, sent, failed, asked, keeper) = Default::default();
        Self { address, question, confirmed, guess, sent, failed, asked, keeper }
    }

    pub fn has_question(&self) -> bool {
        self.question.is_some()
    }

    /// What to read under, if there is anything yet.
    pub fn best_known(&self) -> Option<u64> {
        self.confirmed.get().or(self.guess.get()).copied()
    }

    /// Whether the origin is certainly the one that `identity` stands for.
    pub fn is(&self, identity: u64) -> bool {
        self.confirmed.get() == Some(&identity)
    }

    /// Asks the origin what it is. Every call starts with this until it has told.
    pub(super) async fn confirm(&self, call: &Call) -> Result<(), BoxError> {
        if let Some(ask) = &self.question {
            self.sent.set();
            let answer = ask(call.clone()).await.inspect_err(|_| self.failed.set())?;
            let _ = self.confirmed.set(xxh3_64_with_seed(answer.as_bytes(), self.address));
        }
        Ok(())
    }
}

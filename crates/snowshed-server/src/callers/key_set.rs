//! The keys that an issuer publishes at a `jwks_url`. They are fetched on a timer, and when a token names a
//! key that is not among them. While the issuer is down, the last ones stay.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::ArcSwap;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey};
use serde::Deserialize;
use serde_json::Value;
use snowshed::BoxError;
use snowshed_origins::Download;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::limits::{JWKS_BYTES, JWKS_KEYS, JWKS_LIFE, JWKS_PAUSE, JWKS_TIMEOUT};

pub struct KeySet {
    pub url: Download,
    keys: ArcSwap<Vec<Arc<PublishedKey>>>,
    fetching: watch::Sender<Fetching>,
    is_failing: AtomicBool,
}

struct Fetching {
    is_due: bool,
    /// When a token last caused a fetch.
    last_asked: Option<Instant>,
}

/// Only its set keeps it, so a weak reference tells whether it is still published.
pub struct PublishedKey {
    published: Value,
    pub id: Option<String>,
    pub algorithm: Option<Algorithm>,
    pub key: DecodingKey,
}

impl PublishedKey {
    /// `None` for a key of another use or of an unknown kind, and for a secret, which anybody could sign with.
    fn read(published: Value) -> Option<Self> {
        let jwk = Jwk::deserialize(&published).ok()?;
        let key = DecodingKey::from_jwk(&jwk).ok()?;
        let algorithm = Option::deserialize(&published["alg"]).ok()?;
        let signs = published.get("use").is_none_or(|purpose| purpose == "sig");
        (signs && key.family() != AlgorithmFamily::Hmac).then_some(Self {
            published,
            id: jwk.common.key_id,
            algorithm,
            key,
        })
    }
}

impl KeySet {
    /// It has no keys until [`KeySet::keep_fresh`] runs.
    pub fn new(url: Download) -> Self {
        let fetching = watch::Sender::new(Fetching { is_due: true, last_asked: None });
        Self { url, keys: ArcSwap::default(), fetching, is_failing: false.into() }
    }

    /// The keys with this id. A token that names none may be by any.
    pub fn named(&self, id: Option<&str>) -> Vec<Arc<PublishedKey>> {
        let keys = self.keys.load();
        keys.iter().filter(|key| id.is_none() || key.id.as_deref() == id).cloned().collect()
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    /// Waits for the fetch that is under way, or starts one unless a token has just done so.
    pub async fn refresh(&self) {
        self.fetching.send_if_modified(|fetching| {
            let may_ask = !fetching.is_due
                && fetching.last_asked.is_none_or(|last| last.elapsed() >= JWKS_PAUSE);
            if may_ask {
                *fetching = Fetching { is_due: true, last_asked: Some(Instant::now()) };
            }
            may_ask
        });
        let _ = timeout(JWKS_TIMEOUT, self.fetching.subscribe().wait_for(|it| !it.is_due)).await;
    }

    pub async fn keep_fresh(self: Arc<Self>) {
        let mut fetching = self.fetching.subscribe();
        loop {
            self.fetching.send_modify(|fetching| fetching.is_due = true);
            let fetched = self.fetch().await;
            if let Err(error) = &fetched {
                tracing::warn!(url = %self.url, %error, "could not fetch a jwks_url, so its last keys stay");
            }
            self.is_failing.store(fetched.is_err(), Relaxed);
            self.fetching.send_modify(|fetching| fetching.is_due = false);
            let pause = if fetched.is_ok() { JWKS_LIFE } else { JWKS_PAUSE };
            let _ = timeout(pause, fetching.wait_for(|it| it.is_due)).await;
        }
    }

    /// Replaces the keys, and says how many there are.
    pub async fn fetch(&self) -> Result<usize, BoxError> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<Value>,
        }
        let late = |_| format!("no answer in {JWKS_TIMEOUT:?}");
        let text = timeout(JWKS_TIMEOUT, self.url.get(JWKS_BYTES)).await.map_err(late)??;
        let Document { keys } =
            serde_json::from_slice(text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&text))
                .map_err(|_| "the answer is not a JSON object with a list of `keys`")?;
        if keys.len() > JWKS_KEYS {
            return Err(format!("the answer has more than {JWKS_KEYS} keys").into());
        }
        let known = self.keys.load();
        let read = |published: Value| match known.iter().find(|key| key.published == published) {
            Some(kept) => Some(kept.clone()),
            None => PublishedKey::read(published).map(Arc::new),
        };
        let keys: Vec<_> = keys.into_iter().filter_map(read).collect();
        let count = keys.len();
        self.keys.store(keys.into());
        Ok(count)
    }
}

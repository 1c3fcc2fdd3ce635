//! Who is calling, and what they may do.
//!
//! Tokens are compared as digests and against every caller, so the time taken reveals neither a
//! token's bytes nor its length.

mod denied;
mod jwt;
mod key_set;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::future::join_all;
use ring::digest::{SHA256, digest};
use snowshed::{Allowance, Error, MissBudget};
use subtle::ConstantTimeEq;

use crate::limits::{TOKEN_BYTES, VERIFIED_TOKENS};
use denied::Denied;
use jwt::Grant;
pub use jwt::{Jwt, SigningKeys};
pub use key_set::KeySet;

/// What a bound caller gets in place of an origin's own words.
pub const HIDDEN_CAUSE: &str = "the cause is not shown to a caller that is bound to its own keys";

pub fn without_cause(error: Error) -> Error {
    match error {
        Error::Origin { .. } => Error::Origin { message: HIDDEN_CAUSE.into(), source: None },
        error => error,
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Permission {
    Read,
    Invalidate,
    Admin,
    Fill,
}

impl Permission {
    pub const ALL: [(&str, Self); 4] = [
        ("read", Self::Read),
        ("invalidate", Self::Invalidate),
        ("admin", Self::Admin),
        ("fill", Self::Fill),
    ];
}

/// The SHA-256 of a token.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest([u64; 4]);

impl Digest {
    pub fn of(token: &[u8]) -> Self {
        let digest = digest(&SHA256, token);
        let words = digest.as_ref().as_chunks().0;
        Self(std::array::from_fn(|index| u64::from_le_bytes(words[index])))
    }
}

pub enum Credential {
    Token(Digest),
    Jwt(Box<Jwt>),
}

pub struct Caller {
    pub name: String,
    pub can: Vec<Permission>,
    /// Whether each cache is open to this caller, by its place in the config. `None` for all, even those
    /// that only other nodes have.
    pub caches: Option<Vec<bool>>,
    pub misses: Option<MissBudget>,
}

/// A caller whose credential has been checked.
pub struct Identity {
    caller: Arc<Caller>,
    grant: Grant,
}

impl Identity {
    fn without_expiry(caller: Caller) -> Arc<Self> {
        Arc::new(Self { caller: Arc::new(caller), grant: Grant::default() })
    }

    pub fn name(&self) -> &str {
        &self.caller.name
    }

    pub fn sees(&self, cache: usize) -> bool {
        self.caller.caches.as_ref().is_none_or(|open| open[cache])
    }

    /// Whether it has this permission on the whole cache, which a bound caller never has.
    pub fn may(&self, permission: Permission, cache: usize) -> bool {
        self.may_on_own_keys(permission, cache) && !self.is_bound()
    }

    /// The same for the keys that have its [bound parts](Self::bound_parts). Each must then be checked.
    pub fn may_on_own_keys(&self, permission: Permission, cache: usize) -> bool {
        self.sees(cache) && self.caller.can.contains(&permission)
    }

    pub fn may_on_every_cache(&self, permission: Permission) -> bool {
        self.caller.caches.is_none() && self.caller.can.contains(&permission) && !self.is_bound()
    }

    pub fn is_bound(&self) -> bool {
        !self.grant.parts.is_empty()
    }

    /// The name of each key part that it is bound to, and the value that the part must have.
    pub fn bound_parts(&self) -> impl Iterator<Item = (&str, &str)> {
        self.grant.parts.iter().map(|(name, value)| (&**name, &**value))
    }

    /// A load's error, as this caller may see it. Tenants' keys share batches and a breaker, so the origin's
    /// words may quote another tenant's key or row.
    pub fn view_of(&self, error: Error) -> Error {
        if self.is_bound() { without_cause(error) } else { error }
    }

    /// Why [`may`](Self::may) said no.
    pub fn refusal(&self, permission: Permission, cache: &str) -> String {
        let permission = Permission::ALL[permission as usize].0;
        let note = if self.is_bound() { "; it is bound to its own keys" } else { "" };
        format!(
            "caller '{}' lacks the '{permission}' permission on cache '{cache}'{note}",
            self.name()
        )
    }

    /// Says why, if the caller has this permission on no cache at all.
    pub fn check_somewhere(&self, permission: Permission) -> Result<(), String> {
        if self.caller.can.contains(&permission) {
            return Ok(());
        }
        let permission = Permission::ALL[permission as usize].0;
        Err(format!("caller '{}' lacks the '{permission}' permission", self.name()))
    }

    pub fn has_expired(&self) -> bool {
        self.grant.expires.is_some_and(|expires| expires <= jsonwebtoken::get_current_timestamp())
    }

    /// Whether its issuer no longer publishes the key that signed it.
    pub fn is_withdrawn(&self) -> bool {
        self.grant.signed_by.as_ref().is_some_and(|key| key.strong_count() == 0)
    }

    pub fn allowance(&self) -> Option<Allowance> {
        self.caller.misses.as_ref().map(|misses| misses.of(&self.grant.subject))
    }
}

pub struct Callers {
    /// Who everyone is when no caller is configured.
    anyone: Option<Arc<Identity>>,
    tokens: Vec<(Digest, Arc<Identity>)>,
    issuers: Vec<(Box<Jwt>, Arc<Caller>)>,
    verified: quick_cache::sync::Cache<Digest, Arc<Identity>>,
    denied: Arc<AtomicU64>,
}

impl Callers {
    pub fn new(callers: Vec<(Credential, Caller)>, denied: Arc<AtomicU64>) -> Self {
        let anyone = callers.is_empty().then(|| {
            let can = Permission::ALL.map(|(_, permission)| permission).to_vec();
            Identity::without_expiry(Caller {
                name: "default".into(),
                can,
                caches: None,
                misses: None,
            })
        });
        let (mut tokens, mut issuers) = (Vec::new(), Vec::new());
        for (credential, caller) in callers {
            match credential {
                Credential::Token(digest) => {
                    tokens.push((digest, Identity::without_expiry(caller)))
                }
                Credential::Jwt(jwt) => issuers.push((jwt, Arc::new(caller))),
            }
        }
        let verified = quick_cache::sync::Cache::new(VERIFIED_TOKENS);
        Self { anyone, tokens, issuers, verified, denied }
    }

    pub fn anyone(&self) -> Option<&Arc<Identity>> {
        self.anyone.as_ref()
    }

    fn key_sets(&self) -> impl Iterator<Item = &KeySet> {
        self.issuers.iter().filter_map(|(jwt, _)| match &jwt.keys {
            SigningKeys::Published(keys) => Some(&**keys),
            SigningKeys::Fixed(_) => None,
        })
    }

    pub fn has_failing_keys(&self) -> bool {
        self.key_sets().any(KeySet::is_failing)
    }

    /// Call this before [`authenticate`](Self::authenticate). If `token` is a JWT by a key that is not known, it
    /// asks the issuers for their keys again.
    pub async fn learn_key_of(&self, token: &[u8]) {
        if self.key_sets().next().is_none() || self.find(token).err() != Some(Denied::Unknown) {
            return;
        }
        let Ok(header) = jsonwebtoken::decode_header(token) else { return };
        if header.kid.is_none()
            || self.key_sets().all(|keys| keys.named(header.kid.as_deref()).is_empty())
        {
            Box::pin(join_all(self.key_sets().map(KeySet::refresh))).await;
        }
    }

    /// Finds the caller that `token` stands for, which must be `name` if one is given.
    pub fn authenticate(&self, name: Option<&[u8]>, token: &[u8]) -> Result<Arc<Identity>, Denied> {
        let found = self.find(token).and_then(|identity| match name {
            Some(name) if name != identity.name().as_bytes() => Err(Denied::Unknown),
            _ if identity.has_expired() => Err(Denied::Expired),
            _ => Ok(identity),
        });
        if found.is_err() {
            self.denied.fetch_add(1, Relaxed);
        }
        found
    }

    fn find(&self, token: &[u8]) -> Result<Arc<Identity>, Denied> {
        if token.len() > TOKEN_BYTES {
            return Err(Denied::Unknown);
        }
        let digest = Digest::of(token);
        let mut found = None;
        for (expected, identity) in &self.tokens {
            if expected.0.ct_eq(&digest.0).into() {
                found = Some(identity);
            }
        }
        match found.cloned().or_else(|| self.verified.get(&digest).filter(|it| !it.is_withdrawn()))
        {
            Some(identity) => Ok(identity),
            None => self.verify(token).inspect(|found| self.verified.insert(digest, found.clone())),
        }
    }

    fn verify(&self, token: &[u8]) -> Result<Arc<Identity>, Denied> {
        let mut denied = Denied::Unknown;
        for (jwt, caller) in &self.issuers {
            match jwt.verify(token) {
                Ok(grant) => return Ok(Arc::new(Identity { caller: caller.clone(), grant })),
                Err(Denied::Unknown) => {}
                Err(reason) => denied = reason,
            }
        }
        Err(denied)
    }
}

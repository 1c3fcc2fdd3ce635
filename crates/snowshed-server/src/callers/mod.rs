//! Who is calling, and what they may do.
//!
//! Tokens are compared as digests and against every caller, so the time taken reveals neither a
//! token's bytes nor its length.

mod denied;
mod jwt;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ring::digest::{SHA256, digest};
use snowshed::{Allowance, MissBudget};
use subtle::ConstantTimeEq;

use crate::limits::{TOKEN_BYTES, VERIFIED_TOKENS};
use denied::Denied;
pub use jwt::Jwt;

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
    subject: String,
    /// In Unix seconds.
    expires: Option<u64>,
}

impl Identity {
    fn without_expiry(caller: Caller) -> Arc<Self> {
        Arc::new(Self { caller: Arc::new(caller), subject: String::new(), expires: None })
    }

    pub fn name(&self) -> &str {
        &self.caller.name
    }

    pub fn sees(&self, cache: usize) -> bool {
        self.caller.caches.as_ref().is_none_or(|open| open[cache])
    }

    pub fn may(&self, permission: Permission, cache: usize) -> bool {
        self.sees(cache) && self.caller.can.contains(&permission)
    }

    pub fn may_on_every_cache(&self, permission: Permission) -> bool {
        self.caller.caches.is_none() && self.caller.can.contains(&permission)
    }

    /// Why [`may`](Self::may) said no.
    pub fn refusal(&self, permission: Permission, cache: &str) -> String {
        let permission = Permission::ALL[permission as usize].0;
        format!("caller '{}' lacks the '{permission}' permission on cache '{cache}'", self.name())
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
        self.expires.is_some_and(|expires| expires <= jsonwebtoken::get_current_timestamp())
    }

    pub fn allowance(&self) -> Option<Allowance> {
        self.caller.misses.as_ref().map(|misses| misses.of(&self.subject))
    }
}

pub struct Callers {
    /// Who everyone is when no caller is configured.
    anyone: Option<Arc<Identity>>,
    tokens: Vec<(Digest, Arc<Identity>)>,
    issuers: Vec<(Box<Jwt>, Arc<Caller>)>,
    verified: quick_cache::sync::Cache<Digest, Arc<Identity>>,
    denied: AtomicU64,
}

impl Callers {
    pub fn new(callers: Vec<(Credential, Caller)>) -> Self {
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
        Self { anyone, tokens, issuers, verified, denied: AtomicU64::new(0) }
    }

    pub fn anyone(&self) -> Option<&Arc<Identity>> {
        self.anyone.as_ref()
    }

    /// How many tokens have been refused.
    pub fn denied(&self) -> u64 {
        self.denied.load(Relaxed)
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
        match found.cloned().or_else(|| self.verified.get(&digest)) {
            Some(identity) => Ok(identity),
            None => self.verify(token).inspect(|found| self.verified.insert(digest, found.clone())),
        }
    }

    fn verify(&self, token: &[u8]) -> Result<Arc<Identity>, Denied> {
        let mut denied = Denied::Unknown;
        for (jwt, caller) in &self.issuers {
            match jwt.verify(token) {
                Ok((subject, expires)) => {
                    let (caller, expires) = (caller.clone(), Some(expires));
                    return Ok(Arc::new(Identity { caller, subject, expires }));
                }
                Err(Denied::Unknown) => {}
                Err(reason) => denied = reason,
            }
        }
        Err(denied)
    }
}

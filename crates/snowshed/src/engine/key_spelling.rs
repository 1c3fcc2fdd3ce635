//! Which keys a cache has, and the one spelling under which it holds each.

use std::borrow::Cow;
use std::sync::Arc;

use crate::base::{Key, KeyBuf, KeyRule};

pub(crate) type KeyCheck<K> = Arc<dyn Fn(&<K as Key>::Ref) -> bool + Send + Sync>;

/// A cache's `key` and `key_rule` settings.
pub(crate) struct KeySpelling<K: Key> {
    pub rule: Option<Arc<KeyRule>>,
    pub check: Option<KeyCheck<K>>,
}

/// What the settings say of one key.
pub(crate) enum KeyForm<K> {
    Canonical,
    /// It is another spelling of this key.
    Respelt(K),
    Refused,
}

impl<K: Key> KeySpelling<K> {
    #[inline]
    pub fn form(&self, key: &K::Ref) -> KeyForm<K> {
        let by_rule = |rule: &Arc<KeyRule>| {
            K::with_bytes(key, |key| {
                key.with_slice(|bytes| match rule.canonical(bytes) {
                    Some(Cow::Borrowed(_)) => KeyForm::Canonical,
                    Some(Cow::Owned(bytes)) => {
                        K::from_bytes(&bytes).map_or(KeyForm::Refused, KeyForm::Respelt)
                    }
                    None => KeyForm::Refused,
                })
            })
        };
        let form = self.rule.as_ref().map_or(KeyForm::Canonical, by_rule);
        let passes = |key: &K::Ref| self.check.as_ref().is_none_or(|check| check(key));
        match form {
            KeyForm::Canonical if passes(key) => KeyForm::Canonical,
            KeyForm::Respelt(key) if passes(key.borrow()) => KeyForm::Respelt(key),
            _ => KeyForm::Refused,
        }
    }

    /// The key in its canonical spelling, unless it is refused.
    pub fn canonical(&self, key: K) -> Option<K> {
        match self.form(key.borrow()) {
            KeyForm::Canonical => Some(key),
            KeyForm::Respelt(key) => Some(key),
            KeyForm::Refused => None,
        }
    }

    /// The bytes under which the cache holds a key that is known not to be refused.
    pub fn held_as(&self, key: &K::Ref) -> KeyBuf {
        match self.rule.as_ref().filter(|rule| rule.respells()).map(|_| self.form(key)) {
            Some(KeyForm::Respelt(key)) => KeyBuf::of(&key),
            _ => K::with_bytes(key, |bytes| bytes.into()),
        }
    }

    pub fn held_unless_refused(&self, key: &K::Ref) -> Option<KeyBuf> {
        (!matches!(self.form(key), KeyForm::Refused)).then(|| self.held_as(key))
    }

    /// The bytes under which the cache holds a key, unless it can't hold it.
    pub fn accept(&self, key: K) -> Option<KeyBuf> {
        self.canonical(key).map(|key| KeyBuf::of(&key)).filter(|key| !key.bytes().is_too_long())
    }

    /// The key that a stored pin stands for in this cache. Another node may have pinned it under
    /// another rule, or as another type. This runs while the log is applied, so it leaves the user's
    /// `check` out.
    pub fn pinned_key(&self, pin: &KeyBuf) -> Option<KeyBuf> {
        let by_rule = Self { rule: self.rule.clone(), check: None };
        by_rule.accept(pin.bytes().with_slice(K::from_pin).or_else(|| pin.to_key())?)
    }
}

impl<K: Key> Clone for KeySpelling<K> {
    fn clone(&self) -> Self {
        Self { rule: self.rule.clone(), check: self.check.clone() }
    }
}

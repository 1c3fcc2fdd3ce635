//! The names of keys in the store. No cache's name has a slash, so no two things share a key.

use std::fmt::Display;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::base::{KeyBuf, KeyBytes};

/// A key in the store, without the namespace.
pub type StoreKey = Arc<[u8]>;

/// Where the shared tier keeps a key's value and its lease.
pub(crate) fn entry_key(cache: &str, key: &KeyBuf) -> StoreKey {
    let mut whole = SmallVec::<[u8; 128]>::from_slice(b"e/");
    whole.extend_from_slice(cache.as_bytes());
    whole.push(b'/');
    key.bytes().with_slice(|bytes| whole.extend_from_slice(bytes));
    whole[..].into()
}

/// The cache and key from which [`entry_key`] made this, if it did.
pub(crate) fn split_entry_key(whole: &[u8]) -> Option<(&str, KeyBuf)> {
    let mut parts = whole.strip_prefix(b"e/")?.splitn(2, |&byte| byte == b'/');
    Some((str::from_utf8(parts.next()?).ok()?, KeyBytes::from(parts.next()?).into()))
}

/// Where the fleet records what it knows of the origin at an address.
pub(crate) fn origin_key(address: u64, part: &str) -> StoreKey {
    format!("origin/{address:016x}/{part}").as_bytes().into()
}

/// Where a cache keeps something else: `kind` is `pins`, `filter` or `changes`.
pub(crate) fn cache_key(kind: &str, cache: &str, rest: impl Display) -> StoreKey {
    format!("{kind}/{cache}/{rest}").as_bytes().into()
}

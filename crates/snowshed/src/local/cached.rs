//! The handle that a read returns.

use std::any::Any;
use std::fmt;
use std::ops::Deref;

use serde::{Serialize, Serializer};
use triomphe::Arc;

use super::entry::LocalEntry;
use crate::base::KeyBuf;

/// A value that was read from a cache. Like an `Arc<V>`, it derefs to `V`, is cheap to clone, and
/// can be kept for any time: it stays as it was read, whatever becomes of its key.
pub struct Cached<V>(pub(crate) Arc<LocalEntry<V>>);

/// A [`Cached`] of any value type.
pub(crate) type AnyCached = std::sync::Arc<dyn Any + Send + Sync>;

impl<V: Send + Sync + 'static> Cached<V> {
    pub(crate) fn erase(key: &KeyBuf, value: V) -> AnyCached {
        std::sync::Arc::new(Self(Arc::new(LocalEntry::new(key.clone(), value))))
    }

    pub(crate) fn of(value: &AnyCached) -> Self {
        value.downcast_ref::<Self>().expect("a cache has one value type").clone()
    }
}

/// For a default or a test, where there is no cache.
impl<V> From<V> for Cached<V> {
    fn from(value: V) -> Self {
        Self(Arc::new(LocalEntry::new(KeyBuf::Plus(0), value)))
    }
}

impl<V> Deref for Cached<V> {
    type Target = V;

    #[inline(always)]
    fn deref(&self) -> &V {
        &self.0.value
    }
}

impl<V> AsRef<V> for Cached<V> {
    fn as_ref(&self) -> &V {
        self
    }
}

impl<V> Clone for Cached<V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<V: PartialEq> PartialEq for Cached<V> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<V: Eq> Eq for Cached<V> {}

impl<V: fmt::Debug> fmt::Debug for Cached<V> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        V::fmt(self, formatter)
    }
}

impl<V: fmt::Display> fmt::Display for Cached<V> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        V::fmt(self, formatter)
    }
}

impl<V: Serialize> Serialize for Cached<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        V::serialize(self, serializer)
    }
}

//! The engine's view of a typed loader: names in, objects and their encodings out.

use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use jiff::Timestamp;

use crate::key::key_of;
use crate::local::Object;
use crate::name::Name;
use crate::{BadKey, BoxError, Cached, Call, Error, Key, Loaded, Loader, MAX_VALUE_BYTES, Value};

const MAX_BATCH: usize = 10_000;

/// A row or an absence, as the origin just gave it.
pub(crate) struct Fresh {
    pub value: Option<(Object, Vec<u8>)>,
    pub until: Option<Timestamp>,
}

type Batch = Result<Vec<Result<Fresh, Error>>, BoxError>;

pub(crate) trait Rows: Send + Sync {
    /// One outcome for each name.
    fn load<'a>(&'a self, names: &'a [&'a Name], call: &'a Call) -> BoxFuture<'a, Batch>;
    fn decode(&self, name: &Name, bytes: &[u8]) -> Option<Object>;
    /// Whether the name is a key of this cache's type that keeps its rule.
    fn accepts(&self, name: &Name) -> bool;
    fn batch_size(&self) -> usize;
    fn takes_as_of(&self) -> bool;
}

pub(super) type Rule<K> = Arc<dyn Fn(&<K as Key>::Ref) -> bool + Send + Sync>;
pub(super) type ValidUntil<V> = Box<dyn Fn(&V) -> Option<Timestamp> + Send + Sync>;

pub(super) struct Typed<K: Key, V, L> {
    pub loader: L,
    pub rule: Option<Rule<K>>,
    pub valid_until: Option<ValidUntil<V>>,
    pub types: PhantomData<fn(K) -> V>,
}

impl<K: Key, V: Value, L: Loader<K, V>> Typed<K, V, L> {
    /// Halves a batch that has a bad key, until that key is alone.
    async fn load_keys(&self, keys: &[K], call: &Call) -> Result<Vec<Loaded<V>>, BoxError> {
        let mut rows = Vec::with_capacity(keys.len());
        let mut parts = vec![keys];
        while let Some(part) = parts.pop() {
            match self.loader.load(part, call).await.map_err(|error| error.downcast::<BadKey>()) {
                Ok(loaded) if loaded.len() == part.len() => rows.extend(loaded),
                Ok(loaded) => {
                    return Err(format!(
                        "the loader gave {} rows for {} keys",
                        loaded.len(),
                        part.len()
                    )
                    .into());
                }
                Err(Ok(bad)) if part.len() == 1 => rows.push(Loaded::Failed(bad.0)),
                Err(Ok(_)) => parts.extend([&part[part.len() / 2..], &part[..part.len() / 2]]),
                Err(Err(error)) => return Err(error),
            }
        }
        Ok(rows)
    }

    fn fresh(&self, name: &Name, loaded: Loaded<V>) -> Result<Fresh, Error> {
        let (row, until) = match loaded {
            Loaded::Row(row) => (row, None),
            Loaded::RowUntil(row, until) => (row, Some(until)),
            Loaded::Absent => return Ok(Fresh { value: None, until: None }),
            Loaded::AbsentUntil(until) => return Ok(Fresh { value: None, until: Some(until) }),
            Loaded::Failed(error) => return Err(Error::origin(error)),
        };
        let until =
            until.into_iter().chain(self.valid_until.as_ref().and_then(|of| of(&row))).min();
        let bytes = row.encode().map_err(Error::origin)?.into_owned();
        if bytes.len() > MAX_VALUE_BYTES {
            let size = bytes.len();
            return Err(Error::origin(format!(
                "the value has {size} bytes, over the limit of {MAX_VALUE_BYTES}"
            )));
        }
        Ok(Fresh { value: Some((Cached::object(name, row), bytes)), until })
    }
}

impl<K: Key, V: Value, L: Loader<K, V>> Rows for Typed<K, V, L> {
    fn load<'a>(&'a self, names: &'a [&'a Name], call: &'a Call) -> BoxFuture<'a, Batch> {
        Box::pin(async move {
            let keys: Option<Vec<K>> = names.iter().map(|name| key_of(name)).collect();
            let keys = keys.ok_or("the key type can't read its own bytes back")?;
            let rows = names.iter().zip(self.load_keys(&keys, call).await?);
            Ok(rows.map(|(name, row)| self.fresh(name, row)).collect())
        })
    }

    fn decode(&self, name: &Name, bytes: &[u8]) -> Option<Object> {
        Some(Cached::object(name, V::decode(bytes).ok()?))
    }

    fn accepts(&self, name: &Name) -> bool {
        let keeps_rule = |key: K| self.rule.as_ref().is_none_or(|rule| rule(key.borrow()));
        !name.bytes().is_too_long() && key_of::<K>(name).is_some_and(keeps_rule)
    }

    fn batch_size(&self) -> usize {
        self.loader.batch_size().clamp(1, MAX_BATCH)
    }

    fn takes_as_of(&self) -> bool {
        self.loader.takes_as_of()
    }
}

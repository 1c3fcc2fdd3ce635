//! The user's loader with its key and value types hidden, so that the engine is compiled only once.

use futures_util::future::BoxFuture;
use jiff::Timestamp;

use super::handoff::Unclaimed;
use crate::base::{
    BadKey, BoxError, Call, Error, Key, KeyBuf, Loaded, Loader, MAX_VALUE_BYTES, Value,
};
use crate::local::{AnyCached, Cached};

const MAX_BATCH: usize = 10_000;

/// A row or an absence, as the origin has just given it.
pub(crate) struct FreshRow {
    /// The value, and its encoding for the shared tier.
    pub value: Option<(AnyCached, Vec<u8>)>,
    /// The instant from which it must not be served.
    pub until: Option<Timestamp>,
    /// The tags that its loader or its cache's settings gave it.
    pub tags: Vec<Vec<u8>>,
}

impl FreshRow {
    pub fn size(&self) -> usize {
        self.value.as_ref().map_or(0, |(_, encoding)| encoding.len())
    }
}

type FreshRows = Result<Vec<Result<FreshRow, Error>>, BoxError>;

pub(crate) trait AnyLoader: Send + Sync {
    /// One outcome for each key.
    fn load<'a>(&'a self, keys: &'a [&'a KeyBuf], call: &'a Call) -> BoxFuture<'a, FreshRows>;

    /// The value with this encoding, if there is one.
    fn decode(&self, key: &KeyBuf, bytes: &[u8]) -> Option<AnyCached>;

    fn batch_size(&self) -> usize;
}

pub(crate) type ValidUntil<V> = Box<dyn Fn(&V) -> Option<Timestamp> + Send + Sync>;

pub(crate) type TagsOf<K, V> = Box<dyn Fn(&K, Option<&V>) -> Vec<Vec<u8>> + Send + Sync>;

pub(crate) struct TypedLoader<K: Key, V, L> {
    pub loader: L,
    pub valid_until: Option<ValidUntil<V>>,
    pub tags: Option<TagsOf<K, V>>,
}

impl<K: Key, V: Value, L: Loader<K, V>> TypedLoader<K, V, L> {
    /// Halves a batch that has a bad key, until that key is alone.
    async fn load_keys(&self, keys: &[K], call: &Call) -> Result<Vec<Loaded<V>>, BoxError> {
        let mut rows = Vec::with_capacity(keys.len());
        let mut parts = vec![keys];
        while let Some(part) = parts.pop() {
            match self.loader.load(part, call).await.map_err(|error| error.downcast::<BadKey>()) {
                Ok(loaded) if loaded.len() == part.len() => rows.extend(loaded),
                Ok(loaded) => {
                    let (rows, keys) = (loaded.len(), part.len());
                    return Err(format!("the loader gave {rows} rows for {keys} keys").into());
                }
                Err(Ok(bad)) if part.len() == 1 => rows.push(Loaded::Failed(bad.0)),
                Err(Ok(_)) => parts.extend([&part[part.len() / 2..], &part[..part.len() / 2]]),
                Err(Err(error)) => return Err(error),
            }
        }
        Ok(rows)
    }

    fn fresh_row(&self, (key, typed): (&KeyBuf, &K), loaded: Loaded<V>) -> Result<FreshRow, Error> {
        let (row, until) = match loaded {
            Loaded::Row(row) => (Some(row), None),
            Loaded::RowUntil(row, until) => (Some(row), Some(until)),
            Loaded::Absent => (None, None),
            Loaded::AbsentUntil(until) => (None, Some(until)),
            Loaded::Failed(error) if error.is::<Unclaimed>() => return Err(Error::NotCached),
            Loaded::Failed(error) => return Err(Error::origin(error)),
            Loaded::Tagged(loaded, tags) => {
                let mut row = self.fresh_row((key, typed), *loaded)?;
                row.tags.extend(tags);
                return Ok(row);
            }
        };
        let tags = self.tags.as_ref().map(|of| of(typed, row.as_ref())).unwrap_or_default();
        let Some(row) = row else { return Ok(FreshRow { value: None, until, tags }) };
        let by_setting = self.valid_until.as_ref().and_then(|of| of(&row));
        let until = until.into_iter().chain(by_setting).min();
        let bytes = row.encode().map_err(Error::origin)?.into_owned();
        if bytes.len() > MAX_VALUE_BYTES {
            let size = bytes.len();
            return Err(Error::origin(format!(
                "the value has {size} bytes, over the limit of {MAX_VALUE_BYTES}"
            )));
        }
        Ok(FreshRow { value: Some((Cached::erase(key, row), bytes)), until, tags })
    }
}

impl<K: Key, V: Value, L: Loader<K, V>> AnyLoader for TypedLoader<K, V, L> {
    fn load<'a>(&'a self, keys: &'a [&'a KeyBuf], call: &'a Call) -> BoxFuture<'a, FreshRows> {
        Box::pin(async move {
            let typed: Option<Vec<K>> = keys.iter().map(|key| key.to_key()).collect();
            let typed = typed.ok_or("the key type can't read its own bytes back")?;
            let rows = keys.iter().copied().zip(&typed).zip(self.load_keys(&typed, call).await?);
            Ok(rows.map(|(key, row)| self.fresh_row(key, row)).collect())
        })
    }

    fn decode(&self, key: &KeyBuf, bytes: &[u8]) -> Option<AnyCached> {
        Some(Cached::erase(key, V::decode(bytes).ok()?))
    }

    fn batch_size(&self) -> usize {
        self.loader.batch_size().clamp(1, MAX_BATCH)
    }
}

//! Loaders made from closures.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use jiff::Timestamp;

use super::{Cache, CacheBuilder};
use crate::base::{BoxError, Call, Key, Loaded, Loader, Value};
use crate::engine::{KeySpelling, LoadScope};

struct Closure<F> {
    load: F,
    batch_size: usize,
    takes_as_of: bool,
}

impl<K: Key, V, F, Fut> Loader<K, V> for Closure<F>
where
    F: Fn(Vec<K>, Call) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<Vec<Loaded<V>>, BoxError>> + Send,
{
    fn load(&self, keys: &[K], call: &Call) -> impl Future<Output = Fut::Output> + Send {
        (self.load)(keys.to_vec(), call.clone())
    }

    fn batch_size(&self) -> usize {
        self.batch_size
    }

    fn takes_as_of(&self) -> bool {
        self.takes_as_of
    }
}

impl<K: Key, V: Value> CacheBuilder<K, V> {
    /// Builds the cache on a function that loads one row, or `None` if there is none.
    #[track_caller]
    pub fn build<F, E>(self, load: impl Fn(K) -> F + Send + Sync + 'static) -> Cache<K, V>
    where
        F: Future<Output = Result<Option<V>, E>> + Send,
        E: Into<BoxError>,
    {
        self.one_by_one(false, move |key, _| load(key))
    }

    /// As [`CacheBuilder::build`], for a function that loads the row as of a time: the start of the
    /// period. Hot keys are then loaded ahead of each scheduled cutover.
    #[track_caller]
    pub fn build_as_of<F, E>(
        self,
        load: impl Fn(K, Timestamp) -> F + Send + Sync + 'static,
    ) -> Cache<K, V>
    where
        F: Future<Output = Result<Option<V>, E>> + Send,
        E: Into<BoxError>,
    {
        self.one_by_one(true, move |key, call| load(key, call.as_of()))
    }

    /// As [`CacheBuilder::build`], for a function that blocks. It keeps its permit until it returns,
    /// even past the timeout.
    #[track_caller]
    pub fn build_blocking<E: Into<BoxError>>(
        self,
        load: impl Fn(K) -> Result<Option<V>, E> + Send + Sync + 'static,
    ) -> Cache<K, V> {
        let load = Arc::new(load);
        self.one_by_one(false, move |key, call| {
            let (load, scope) = (load.clone(), LoadScope::current());
            let work = tokio::task::spawn_blocking(move || {
                let _call = call;
                LoadScope::run_blocking(scope, || load(key).map_err(Into::into))
            });
            async { work.await.unwrap_or_else(|_| Err("the loader panicked".into())) }
        })
    }

    /// Builds the cache on a function that loads up to 1,000 keys and returns the rows that exist, each
    /// with its key. If one key can fail the whole call, return a [`BadKey`](crate::BadKey).
    #[track_caller]
    pub fn build_batch<F, R, E>(
        self,
        load: impl Fn(Vec<K>) -> F + Send + Sync + 'static,
    ) -> Cache<K, V>
    where
        K: Hash + Eq,
        F: Future<Output = Result<R, E>> + Send,
        R: IntoIterator<Item = (K, V)>,
        E: Into<BoxError>,
    {
        self.in_batches(false, move |keys, _| load(keys))
    }

    /// As [`CacheBuilder::build_batch`], with the time that [`CacheBuilder::build_as_of`] describes.
    #[track_caller]
    pub fn build_batch_as_of<F, R, E>(
        self,
        load: impl Fn(Vec<K>, Timestamp) -> F + Send + Sync + 'static,
    ) -> Cache<K, V>
    where
        K: Hash + Eq,
        F: Future<Output = Result<R, E>> + Send,
        R: IntoIterator<Item = (K, V)>,
        E: Into<BoxError>,
    {
        self.in_batches(true, load)
    }

    #[track_caller]
    fn one_by_one<F, E>(
        self,
        takes_as_of: bool,
        load: impl Fn(K, Call) -> F + Send + Sync + 'static,
    ) -> Cache<K, V>
    where
        F: Future<Output = Result<Option<V>, E>> + Send,
        E: Into<BoxError>,
    {
        let load = move |mut keys: Vec<K>, call| {
            let row = load(keys.swap_remove(0), call);
            async { Ok(vec![row.await.map_err(Into::into)?.into()]) }
        };
        self.build_with(Closure { load, batch_size: 1, takes_as_of })
    }

    #[track_caller]
    fn in_batches<F, R, E>(
        self,
        takes_as_of: bool,
        load: impl Fn(Vec<K>, Timestamp) -> F + Send + Sync + 'static,
    ) -> Cache<K, V>
    where
        K: Hash + Eq,
        F: Future<Output = Result<R, E>> + Send,
        R: IntoIterator<Item = (K, V)>,
        E: Into<BoxError>,
    {
        let spelling = KeySpelling { rule: self.spelling.rule.clone(), check: None };
        let load = move |keys: Vec<K>, call: Call| {
            let (rows, spelling) = (load(keys.clone(), call.as_of()), spelling.clone());
            async move {
                // A row may spell its key in another way than the cache does.
                let rows = rows.await.map_err(Into::into)?.into_iter();
                Ok(in_order(
                    keys,
                    rows.filter_map(|(key, row)| Some((spelling.canonical(key)?, row))),
                ))
            }
        };
        self.build_with(Closure { load, batch_size: 1000, takes_as_of })
    }
}

fn in_order<K: Hash + Eq, V>(
    keys: Vec<K>,
    rows: impl IntoIterator<Item = (K, V)>,
) -> Vec<Loaded<V>> {
    let mut ordered: Vec<_> = keys.iter().map(|_| Loaded::Absent).collect();
    let places: HashMap<_, _, foldhash::fast::RandomState> =
        keys.into_iter().zip(0usize..).collect();
    for (key, row) in rows {
        if let Some(&place) = places.get(&key) {
            ordered[place] = match ordered[place] {
                Loaded::Absent => Loaded::Row(row),
                _ => Loaded::Failed("the loader gave two rows for one key".into()),
            };
        }
    }
    ordered
}

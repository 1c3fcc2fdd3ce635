//! The future of [`Cache::get`]. It is written out because an `async fn`'s state machine would make a
//! hit take a quarter longer.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

use super::Cache;
use crate::base::{Error, Key, Value};
use crate::local::Cached;

pub(super) type Got<V> = Result<Option<Cached<V>>, Error>;

pub(super) struct Get<'a, K: Key, V> {
    pub cache: &'a Cache<K, V>,
    pub key: &'a K::Ref,
    pub missed: Option<BoxFuture<'a, Got<V>>>,
}

impl<K: Key, V: Value> Future for Get<'_, K, V> {
    type Output = Got<V>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Got<V>> {
        if self.missed.is_none()
            && let Some((value, _)) = self.cache.hits.get(self.key)
        {
            return Poll::Ready(Ok(value));
        }
        self.poll_missed(context)
    }
}

impl<K: Key, V: Value> Get<'_, K, V> {
    #[cold]
    #[inline(never)]
    fn poll_missed(&mut self, context: &mut Context<'_>) -> Poll<Got<V>> {
        let Self { cache, key, missed } = self;
        missed.get_or_insert_with(|| Box::pin(cache.get_missed(key))).as_mut().poll(context)
    }
}

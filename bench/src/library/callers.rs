//! Concurrent callers, each a task that makes one call after another.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::task::JoinSet;

use super::Items;
use crate::measure::seconds;

pub const CALLERS: usize = 256;

/// Makes a call for one key, and panics unless it gets the right answer.
pub trait Caller: Clone + Send + 'static {
    fn call(&mut self, id: u64) -> impl Future<Output = ()> + Send;
}

impl Caller for Items {
    async fn call(&mut self, id: u64) {
        assert_eq!(self.get(&id).await.expect("a read").expect("a row").id, id);
    }
}

/// Calls a second, with [`CALLERS`] callers taking `ids` in order.
pub async fn rate(caller: &impl Caller, ids: &[u64]) -> f64 {
    let work = Arc::new((ids.to_vec(), AtomicUsize::new(0)));
    let mut callers = JoinSet::new();
    for _ in 0..CALLERS {
        let (mut caller, work) = (caller.clone(), work.clone());
        callers.spawn(async move {
            let (ids, next) = &*work;
            while let Some(&id) = ids.get(next.fetch_add(1, Relaxed)) {
                caller.call(id).await;
                // A real caller yields between requests, even if each is a local hit.
                tokio::task::coop::consume_budget().await;
            }
        });
    }
    ids.len() as f64 / seconds(callers.join_all()).await
}

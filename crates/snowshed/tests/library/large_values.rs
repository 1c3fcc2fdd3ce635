//! Loads of large values reserve their memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::future::join_all;
use snowshed::{BoxError, Call, Error, Loaded, Loader, Shed, Value};
use tokio::time::sleep;

use crate::fleet::*;

const MIB: usize = 1 << 20;

struct Zeros(Vec<u8>);

impl Value for Zeros {
    fn encode(&self) -> Result<std::borrow::Cow<'_, [u8]>, BoxError> {
        Ok(self.0[..].into())
    }

    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        Ok(Self(bytes.into()))
    }
}

/// Reads rows of 1 MiB one by one. The keys from 1,000 on hang.
#[derive(Clone, Default)]
struct LargeRows {
    held: Arc<AtomicUsize>,
    peak: Arc<AtomicUsize>,
}

impl Loader<u64, Zeros> for LargeRows {
    async fn load(&self, keys: &[u64], call: &Call) -> Result<Vec<Loaded<Zeros>>, BoxError> {
        let (mut rows, mut outcome) = (Vec::new(), Ok(()));
        for key in keys {
            sleep(if *key < 1000 { millis(1) } else { seconds(3600) }).await;
            outcome = call.reserve(MIB);
            if outcome.is_err() {
                break;
            }
            self.peak.fetch_max(self.held.fetch_add(1, SeqCst) + 1, SeqCst);
            rows.push(Loaded::Row(Zeros(vec![0; MIB])));
        }
        self.held.fetch_sub(rows.len(), SeqCst);
        Ok(outcome.map(|()| rows)?)
    }
}

#[tokio::test(start_paused = true)]
async fn the_loads_of_all_caches_hold_about_48_mib_of_rows_and_fail_no_read() {
    let (shed, rows) = (Shed::embedded(), LargeRows::default());
    let read = async |name| {
        let cache = shed.cache(name).build_with(rows.clone());
        let values = cache.get_many(&Vec::from_iter(0..80)).await.unwrap();
        assert!(values.iter().all(|value| value.as_ref().unwrap().0.len() == MIB));
    };
    join_all(["a", "b", "c"].map(read)).await;
    assert!((32..=50).contains(&rows.peak.load(SeqCst)), "{:?}", rows.peak);
}

#[tokio::test(start_paused = true)]
async fn a_cache_of_large_values_that_hangs_leaves_memory_for_another() {
    let shed = Shed::embedded();
    let [stuck, healthy] = ["a", "b"].map(|name| shed.cache(name).build_with(LargeRows::default()));
    stuck.get(&0).await.unwrap();
    let (hanging, keys) = (Vec::from_iter(1000..1100), Vec::from_iter(0..40));
    let later = async {
        sleep(millis(10)).await;
        healthy.get_many(&keys).await
    };
    let (failed, values) = tokio::join!(stuck.get_each(&hanging, None), later);
    assert_eq!(values.unwrap().len(), 40);
    let timeouts = failed.iter().filter(|answer| matches!(answer, Err(Error::Timeout)));
    assert_eq!(timeouts.count(), 32, "only these had memory");
}

#[tokio::test(start_paused = true)]
async fn several_caches_of_large_values_that_hang_leave_memory_for_another() {
    let shed = Shed::embedded();
    let caches = ["a", "b", "c", "d"].map(|name| shed.cache(name).build_with(LargeRows::default()));
    join_all(caches.iter().map(|cache| cache.get(&0))).await;
    let (hanging, keys) = (Vec::from_iter(1000..1100), Vec::from_iter(1..40));
    let stuck = join_all(caches[1..].iter().map(|cache| cache.get_each(&hanging, None)));
    let later = async {
        sleep(millis(10)).await;
        caches[0].get_many(&keys).await
    };
    assert_eq!(tokio::join!(stuck, later).1.unwrap().len(), 39);
}

//! A filter's refusal, beside a local hit in the same cache.

use snowshed::FilterKind;

use super::filtered_node;
use crate::keys::{KEYS, zipf};
use crate::library::local::time_each;
use crate::library::redis;
use crate::measure::medians;
use crate::table::{Row, Unit::Seconds};

const ROWS: u64 = 1_000_000;

pub async fn run() {
    let ids = zipf(KEYS, 1 << 18);
    for kind in FilterKind::ALL {
        let redis = redis();
        let node = filtered_node(&redis, kind, ROWS).await;
        node.items.warm(0..KEYS).await.expect("warming");
        let read = async |id| node.items.get(&id).await.expect("a read");
        let [refusal, hit] = medians(3, async || {
            [
                time_each(&ids, async |id| read(ROWS + id).await.map_or(id, |row| row.id)).await,
                time_each(&ids, async |id| read(id).await.expect("a row").id).await,
            ]
        })
        .await;
        let refused = node.status().reads.filter;
        assert!(refused > 2 * ids.len() as u64, "the filter refused only {refused} reads");
        let what = format!("A refusal by a {kind} filter, `get`");
        Row::new(what, Seconds, refusal).beside("a local hit", hit).times(1.0).print();
    }
}

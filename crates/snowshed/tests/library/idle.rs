//! A node with many caches looks at each one's pins and filter seldom, and still misses nothing.

use std::convert::Infallible;

use snowshed::{Filter, Scan, Shed};
use tokio::time::sleep;

use crate::fleet::*;

const CACHES: usize = 200;
/// The time in which a node looks at the pins and the filter of each of them.
const ROUND: u64 = 21;

async fn node(fleet: &Fleet) -> (Shed, Vec<Rows>) {
    let shed = fleet.shed();
    let cache = |number| {
        let origin = fleet.origin.clone();
        let filter = Filter::new(move |scan: Scan<String>, _| {
            origin.keys().iter().for_each(|key| scan.add(key));
            async { Ok::<_, Infallible>(()) }
        });
        in_batches(shed.cache(&format!("c{number}")).filter(filter), &fleet.origin)
    };
    let caches = ready(&shed, (0..CACHES).map(cache).collect()).await;
    sleep(seconds(4)).await;
    (shed, caches)
}

#[tokio::test(start_paused = true)]
async fn new_filters_reach_the_other_nodes_at_once() {
    let fleet = Fleet::new();
    let ((_one, caches), (other, _caches)) = (node(&fleet).await, node(&fleet).await);
    fleet.origin.set("new", "v");
    for cache in &caches {
        cache.rebuild().await.unwrap();
    }
    sleep(millis(500)).await;
    assert!(other.status().caches.iter().all(|cache| cache.filter.as_ref().unwrap().keys == 2));
}

#[tokio::test(start_paused = true)]
async fn pins_and_filters_come_back_at_once_after_a_flush_and_within_a_round_after_an_eviction() {
    let fleet = Fleet::new();
    let (_shed, caches) = node(&fleet).await;
    for cache in &caches {
        cache.pin(&["k".into()]).await.unwrap();
    }
    let stored = || (fleet.stored("pins/").len(), fleet.stored("/head").len());
    sleep(seconds(5)).await;
    fleet.store.flush();
    sleep(seconds(2)).await;
    assert_eq!(stored(), (CACHES, CACHES));

    sleep(seconds(5)).await;
    fleet.evict("pins/").await;
    fleet.evict("filter/").await;
    assert_eq!(stored(), (0, 0));
    sleep(seconds(ROUND)).await;
    assert_eq!(stored(), (CACHES, CACHES));
}

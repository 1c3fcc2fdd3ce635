//! An on-demand cutover, which should take no longer for a full cache.

use super::origin::Origin;
use super::{Node, redis};
use crate::item::SIZE;
use crate::measure::{medians, seconds};
use crate::table::{Row, Unit::Seconds};

pub async fn run() {
    let (redis, origin) = (redis(), Origin::instant(SIZE));
    let fleet = Node::fleet(2, &redis, &origin).await;
    fleet[0].outwait_epoch().await;
    let [full, nearly_empty] =
        medians(3, async || [cut_over(&fleet, 1_000_000).await, cut_over(&fleet, 10).await]).await;
    Row::new("`cutover` of a million cached keys, 2 nodes", Seconds, full)
        .beside("of ten keys", nearly_empty)
        .times(0.5)
        .print();
}

async fn cut_over(fleet: &[Node], keys: u64) -> f64 {
    let name = format!("of-{keys}");
    let origin = Origin::instant(SIZE);
    let caches: Vec<_> =
        fleet.iter().map(|node| origin.in_batches(node.shed.cache(&name))).collect();
    for cache in &caches {
        cache.warm(0..keys).await.expect("warming");
    }
    let holders = || caches.iter().filter_map(|cache| cache.peek(&(keys - 1), |_, _| ())).count();
    assert_eq!(holders(), fleet.len());
    // Both sizes find the path to Redis equally warm.
    fleet[0].items.cutover().await.expect("a cutover");
    origin.take_loads();
    let time = seconds(async { caches[0].cutover().await.expect("a cutover") }).await;
    caches[1].get(&0).await.expect("a read");
    assert!(origin.take_loads() > 0, "a value outlived the cutover");
    time
}

//! Filters, by themselves and in a cache.

pub mod build;
pub mod lookup;
pub mod refusal;

use std::convert::Infallible;

use snowshed::{Filter, FilterKind, Scan};
use testkit::Redis;

use crate::item::{Item, SIZE};
use crate::library::{Node, on};

/// A node whose origin has the ids below `rows`, once it has scanned them into its filter.
async fn filtered_node(redis: &Redis, kind: FilterKind, rows: u64) -> Node {
    let scan = move |keys: Scan<u64>, _| {
        tokio::task::spawn_blocking(move || (0..rows).for_each(|id| keys.add(&id)))
    };
    let load =
        move |id| async move { Ok::<_, Infallible>((id < rows).then(|| Item::new(id, SIZE))) };
    let node =
        Node::with(on(redis), |cache| cache.filter(Filter::new(scan).kind(kind)).build(load)).await;
    let filter = node.status().filter.expect("a filter");
    assert!(filter.active && filter.keys == rows, "the filter is not whole: {filter:?}");
    node
}

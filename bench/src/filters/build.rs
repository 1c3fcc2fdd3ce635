//! A filter's cost from the scan's start until the node is ready, its snapshot in Redis.

use std::time::Instant;

use snowshed::FilterKind;

use super::filtered_node;
use crate::library::redis;
use crate::machine::Pid;
use crate::measure::apart;
use crate::table::{Row, Unit};

pub async fn run(most_millions: String) {
    let most = most_millions.parse().unwrap_or(10);
    for kind in FilterKind::ALL {
        let mut smaller: Option<[f64; 2]> = None;
        for millions in (0..).map(|power| 10_u64.pow(power)).take_while(|&size| size <= most) {
            let what = format!("Building a {kind} filter of {millions} million keys");
            let figures = apart(&what, build(kind, millions * 1_000_000)).await;
            for (index, (name, unit)) in
                [("time", Unit::Seconds), ("peak memory", Unit::Bytes)].into_iter().enumerate()
            {
                let row = Row::new(format!("{what}, {name}"), unit, figures[index]);
                match smaller {
                    Some(tenth) => row.beside("linear growth", 10.0 * tenth[index]).times(0.67),
                    None => row,
                }
                .print();
            }
            smaller = Some(figures);
        }
    }
}

async fn build(kind: FilterKind, rows: u64) -> [f64; 2] {
    let redis = redis();
    let (before, start) = (Pid::own().rss(), Instant::now());
    let node = filtered_node(&redis, kind, rows).await;
    let figures = [start.elapsed().as_secs_f64(), Pid::own().peak_rss() - before];
    for id in rows..rows + 2000 {
        assert!(node.items.get(&id).await.expect("a read").is_none());
    }
    let sample: Vec<_> = (0..rows).step_by(rows as usize / 1000).collect();
    let found = node.items.get_many(&sample).await.expect("reads");
    assert!(found.iter().all(Option::is_some), "the filter hides a row");
    assert!(node.status().reads.filter > 1900, "the filter refuses too little");
    figures
}

//! Invalidation across a fleet whose every node holds the key. The nodes all share one core, so a
//! large fleet's latency is worse than on machines of their own; Redis's cost is the same.

use super::callers::{Caller, rate};
use super::origin::Origin;
use super::{Items, Node, redis};
use crate::item::SIZE;
use crate::machine::Pid;
use crate::measure::{medians, percentile, seconds};
use crate::table::Row;
use crate::table::Unit::{PerSecond, Seconds};

#[derive(Clone)]
struct Invalidator(Items);

impl Caller for Invalidator {
    async fn call(&mut self, id: u64) {
        self.0.invalidate(&id).await.expect("an invalidation");
    }
}

pub async fn run() {
    // The fleets start together, so that their epochs age together.
    let stores = [2, 8, 64].map(|nodes| (nodes, redis()));
    let origin = Origin::instant(SIZE);
    for (_, redis) in &stores {
        Node::start(super::on(redis), &origin).await.shed.close().await;
    }
    for (nodes, redis) in &stores {
        let fleet = Node::fleet(*nodes, redis, &origin).await;
        fleet[0].outwait_epoch().await;
        let redis = Pid::of(redis);
        let [p50, p99, lone_cpu] = medians(3, async || one_at_a_time(&fleet, redis).await).await;
        let [rate, merged_cpu] = medians(3, async || many_at_once(&fleet, redis).await).await;
        let row =
            |what, unit, ours| Row::new(format!("`invalidate`, {nodes} nodes, {what}"), unit, ours);
        let target = |figure| (*nodes == 8).then_some(figure);
        row("one caller, p50", Seconds, p50).print();
        row("one caller, p99", Seconds, p99).at_most(target(0.005)).print();
        row("one caller, Redis CPU for each", Seconds, lone_cpu).print();
        row("nodes × unmerged calls that fill Redis's core", PerSecond, *nodes as f64 / lone_cpu)
            .print();
        row("256 callers, keys", PerSecond, rate).at_least(target(20_000.0)).print();
        row("256 callers, Redis CPU for each", Seconds, merged_cpu).print();
        for node in fleet {
            node.shed.close().await;
        }
    }
}

async fn one_at_a_time(fleet: &[Node], redis: Pid) -> [f64; 3] {
    let ids = hold(fleet, 200).await;
    let (mut writer, before) = (Invalidator(fleet[0].items.clone()), redis.cpu_seconds());
    let mut times = Vec::new();
    for &id in &ids {
        times.push(seconds(writer.call(id)).await);
        assert_eq!(holders(fleet, id), 0, "a node kept an invalidated key");
    }
    let cpu = (redis.cpu_seconds() - before) / ids.len() as f64;
    [percentile(times.clone(), 50), percentile(times, 99), cpu]
}

async fn many_at_once(fleet: &[Node], redis: Pid) -> [f64; 2] {
    let ids = hold(fleet, (160_000 / fleet.len() as u64).min(20_000)).await;
    let before = redis.cpu_seconds();
    let rate = rate(&Invalidator(fleet[0].items.clone()), &ids).await;
    let cpu = (redis.cpu_seconds() - before) / ids.len() as f64;
    assert!(ids.iter().all(|&id| holders(fleet, id) == 0), "a node kept an invalidated key");
    [rate, cpu]
}

async fn hold(fleet: &[Node], keys: u64) -> Vec<u64> {
    for node in fleet {
        node.items.warm(0..keys).await.expect("warming");
    }
    assert!((0..keys).all(|id| holders(fleet, id) == fleet.len()), "a node lacks a warmed key");
    (0..keys).collect()
}

fn holders(fleet: &[Node], id: u64) -> usize {
    fleet.iter().filter_map(|node| node.items.peek(&id, |_, _| ())).count()
}

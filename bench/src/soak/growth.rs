//! What is sampled between rounds. A figure has grown if its peak in the last third of the run is
//! clearly above its peak until then.

use testkit::Redis;

use super::MEMORY;
use crate::server::Node;
use crate::table::{Row, Unit};

/// Each figure's name and unit, and how far it may wander beyond a tenth.
const FIGURES: [(&str, Unit, f64); 6] = [
    ("the large node's memory", Unit::Bytes, 4e6),
    ("a small node's memory", Unit::Bytes, 4e6),
    ("a node's tasks", Unit::Count, 16.0),
    ("a node's connections", Unit::Count, 2.0),
    ("Redis's connections", Unit::Count, 2.0),
    ("Redis's memory", Unit::Bytes, 4e6),
];

type Sample = [f64; FIGURES.len()];

pub struct Samples {
    idle_memory: [f64; 2],
    rounds: Vec<Sample>,
}

impl Samples {
    pub fn new(nodes: &[Node]) -> Self {
        Self { idle_memory: memory_of(nodes), rounds: Vec::new() }
    }

    /// Takes a sample, and describes it.
    pub async fn take(&mut self, nodes: &[Node], redis: &Redis) -> String {
        let of_nodes = async |metric| {
            let values = nodes.iter().map(|node| node.metric(metric));
            largest(futures_util::future::join_all(values).await)
        };
        let of_redis = |field| redis.info(field).and_then(|value| value.parse().ok()).expect(field);
        let [large, small] = memory_of(nodes);
        let sample = [
            large,
            small,
            of_nodes("snowshed_tasks").await,
            of_nodes("snowshed_connections{").await,
            of_redis("connected_clients"),
            of_redis("used_memory"),
        ];
        self.rounds.push(sample);
        let shown = FIGURES
            .iter()
            .zip(sample)
            .map(|((name, unit, _), it)| format!("{name} {}", unit.show(it)));
        shown.collect::<Vec<_>>().join(", ")
    }

    /// Prints the rows, and says whether every figure stayed flat.
    pub fn report(&self) -> bool {
        let (earlier, last) = self.rounds.split_at(self.rounds.len() * 2 / 3);
        let peak = |rounds: &[Sample], figure: usize| largest(rounds.iter().map(|it| it[figure]));
        let mut flat = true;
        for (figure, (name, unit, slack)) in FIGURES.into_iter().enumerate() {
            let (before, after) = (peak(earlier, figure), peak(last, figure));
            let most = (before * 1.1 + slack).floor();
            flat &= after <= most;
            let row = Row::new(format!("Soak, {name} in the last third"), unit, after);
            row.beside("until then", before).at_most(most).print();
        }
        for (node, idle) in self.idle_memory.into_iter().enumerate() {
            let what = format!("Soak, {} at its peak, above its start", FIGURES[node].0);
            Row::new(what, Unit::Bytes, peak(&self.rounds, node) - idle)
                .beside("its `memory`", MEMORY[node] as f64)
                .times(0.67)
                .print();
        }
        flat
    }
}

/// The first node's, and the most that any of the others has.
fn memory_of(nodes: &[Node]) -> [f64; 2] {
    [&nodes[..1], &nodes[1..]].map(|nodes| largest(nodes.iter().map(|node| node.pid().rss())))
}

fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, f64::max)
}

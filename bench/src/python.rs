//! The Python package beside its peers. `python/peers.py` does the measuring, and gives a line for each row.

use std::process::Command;

use crate::library::redis;
use crate::machine::output;
use crate::table::Row;
use crate::table::Unit::{PerSecond, Seconds};

pub async fn run() {
    let redis = redis();
    let python = std::env::var_os("BENCH_PYTHON").expect("scripts/bench sets BENCH_PYTHON");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/python/peers.py");
    let lines = output(Command::new(python).arg(script).arg(redis.url()));
    for line in String::from_utf8_lossy(&lines).lines() {
        let [what, unit, ours, peer, theirs, target] = line.split('\t').collect::<Vec<_>>()[..]
        else {
            panic!("this is not a row: {line}")
        };
        let figure = |text: &str| text.parse::<f64>().expect("a figure");
        Row::new(what, if unit == "rate" { PerSecond } else { Seconds }, figure(ours))
            .beside(peer, figure(theirs))
            .times(target.parse::<f64>().ok())
            .print();
    }
}

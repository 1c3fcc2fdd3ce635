//! Streams of keys, the same in every run.

use std::process::Command;

use crate::machine;

/// The number of keys, unless a row says otherwise.
pub const KEYS: u64 = 10_000;

/// `reads` ids below `keys`, by Zipf's law with exponent 0.99. An id says nothing of its rank.
pub fn zipf(keys: u64, reads: usize) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(1);
    let by_rank = shuffled(0..keys);
    let mut total = 0.0;
    let add = |rank| {
        total += (rank as f64).powf(-0.99);
        total
    };
    let totals: Vec<_> = (1..=keys).map(add).collect();
    let draws = std::iter::repeat_with(|| random.f64() * total).take(reads);
    draws.map(|draw| by_rank[totals.partition_point(|&sum| sum < draw)]).collect()
}

pub fn shuffled(ids: impl Iterator<Item = u64>) -> Vec<u64> {
    let mut ids: Vec<_> = ids.collect();
    fastrand::Rng::with_seed(2).shuffle(&mut ids);
    ids
}

/// Recorded reads, from an xz file of big-endian 32-bit keys.
pub struct Trace {
    pub name: String,
    pub reads: Vec<u64>,
    pub distinct: Vec<u64>,
}

impl Trace {
    pub fn read(path: &str) -> Self {
        let bytes = machine::output(Command::new("xz").args(["-dc", "--", path]));
        let (keys, rest) = bytes.as_chunks();
        assert!(!keys.is_empty() && rest.is_empty(), "{path} is not a list of 32-bit keys");
        let reads: Vec<u64> = keys.iter().map(|&key| u32::from_be_bytes(key).into()).collect();
        let mut distinct = reads.clone();
        distinct.sort_unstable();
        distinct.dedup();
        let file = path.rsplit('/').next().and_then(|file| file.split('.').next());
        Self { name: format!("`{}`", file.unwrap_or(path)), reads, distinct }
    }
}

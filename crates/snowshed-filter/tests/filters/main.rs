//! The filters, through their public API.

mod format;
mod limits;
mod members;
mod rates;
mod snapshots;

use std::ops::Range;

use snowshed_filter::{KeyHash, MAX_RATE, MIN_RATE};

/// Between them: one to four probes, and odd and even fingerprints in narrow and wide buckets.
const RATES: [f64; 8] = [MAX_RATE, 0.01, 1e-3, 2e-4, 1e-4, 5e-5, 1e-6, MIN_RATE];

/// The hashes of a range of integer keys.
fn hashes(keys: Range<u64>) -> Vec<KeyHash> {
    keys.map(|key| KeyHash::of(&key.to_le_bytes())).collect()
}

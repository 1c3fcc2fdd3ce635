//! The filters, through their public API.

mod members;
mod rates;

use snowshed_filter::KeyHash;

/// The hashes of a range of integer keys.
fn hashes(keys: std::ops::Range<u64>) -> Vec<KeyHash> {
    keys.map(|key| KeyHash::of(&key.to_le_bytes())).collect()
}

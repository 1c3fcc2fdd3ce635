//! Any bytes are refused, or read as a filter that works and writes the same bytes back.

#![no_main]

use snowshed_filter::{Filter, KeyHash};
use xxhash_rust::xxh3::xxh3_64;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    read(data);
    // The fuzzer can't guess a checksum, and rarely a table's exact size. It is given them, to
    // reach the code behind those checks.
    read(&with_checksum(data));
    if let [kind, width, seed, ref table @ ..] = *data {
        read(&with_checksum(&with_header(kind, width, seed, table)));
    }
});

fn with_checksum(body: &[u8]) -> Vec<u8> {
    [body, &xxh3_64(body).to_le_bytes()].concat()
}

/// As many whole blocks or buckets as `table` has, behind a header that counts them.
fn with_header(kind: u8, width: u8, seed: u8, table: &[u8]) -> Vec<u8> {
    let bits_each = match kind {
        1 => 256,
        2 => 4 * 256,
        _ => 4 * usize::from(width.max(1)),
    };
    let len = table.len() * 8 / bits_each;
    let table = &table[..(len * bits_each).div_ceil(8)];
    [b"SHDF", &[1, kind, width, seed][..], &(len as u64).to_le_bytes(), table].concat()
}

fn read(bytes: &[u8]) {
    let Ok(mut filter) = Filter::from_bytes(bytes) else { return };
    assert!(filter.size_in_bytes() < bytes.len());
    assert_eq!(filter.to_bytes(), bytes);

    let hashes = [KeyHash(0), KeyHash(u64::MAX), KeyHash::of(bytes)];
    assert_eq!(filter.contains_many(&hashes), hashes.map(|hash| filter.contains(hash)));
    for hash in hashes {
        let removable = filter.kind().removes() && filter.contains(hash);
        assert_eq!(filter.remove(hash), removable);
        let inserted = match &mut filter {
            Filter::Bloom(bloom) => {
                bloom.insert(hash);
                true
            }
            Filter::Counting(counting) => {
                counting.insert(hash);
                true
            }
            Filter::Cuckoo(cuckoo) => cuckoo.insert(hash).is_ok(),
        };
        assert!(!inserted || filter.contains(hash));
    }
}

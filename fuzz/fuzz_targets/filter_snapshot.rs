//! Any bytes are refused, or read as a filter that works and writes the same bytes back.

#![no_main]

use snowshed_filter::{Filter, KeyHash};
use xxhash_rust::xxh3::xxh3_64;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    read(data);
    // The fuzzer can't guess a checksum, so it is given one to reach the code behind it.
    read(&[data, &xxh3_64(data).to_le_bytes()].concat());
});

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

//! False-positive rates are close to those asked for, whatever the keys look like.

use fastrand::Rng;
use snowshed_filter::{Filter, KeyHash, Kind};

use crate::hashes;

const MEMBERS: usize = 20_000;
const OTHERS: usize = 1_000_000;

/// `key` must give a different key for each number.
fn rates_are_within_one_and_a_half_times(key: impl FnMut(usize) -> String) {
    let all = (0..MEMBERS + OTHERS).map(key).map(|key| KeyHash::of(key.as_bytes()));
    let all: Vec<_> = all.collect();
    let (members, others) = all.split_at(MEMBERS);
    for kind in Kind::ALL {
        for (asked, lookups) in [(0.01, 50_000), (0.001, 200_000), (0.0001, OTHERS)] {
            let filter = Filter::build(kind, members, asked).unwrap();
            let passed = others[..lookups].iter().filter(|&&hash| filter.contains(hash)).count();
            let measured = passed as f64 / lookups as f64;
            assert!((asked / 1.5..=asked * 1.5).contains(&measured), "{kind} {asked}: {measured}");
        }
    }
}

#[test]
fn rates_hold_for_sequential_integers() {
    rates_are_within_one_and_a_half_times(|n| n.to_string());
}

#[test]
fn rates_hold_for_uuids() {
    let mut rng = Rng::with_seed(1);
    rates_are_within_one_and_a_half_times(|n| {
        // Version 7, a thousand each millisecond, so that neighbours share their first half.
        let time = 1_700_000_000_000 + n as u64 / 1_000;
        let (high, low, counter) = (time >> 16, time as u16, n % 1_000);
        let (variant, random) = (rng.u16(0x8000..0xc000), rng.u64(..1 << 48));
        format!("{high:08x}-{low:04x}-7{counter:03x}-{variant:04x}-{random:012x}")
    });
}

#[test]
fn rates_hold_for_text() {
    const WORDS: [&str; 8] = ["the", "long", "winter", "of", "a", "quiet", "café", "雪"];
    rates_are_within_one_and_a_half_times(|n| {
        [0, 3, 6, 9, 12, 15, 18].map(|shift| WORDS[n >> shift & 7]).join(" ")
    });
}

#[test]
fn bloom_and_cuckoo_filters_take_under_twelve_bits_a_key_at_one_percent() {
    for kind in [Kind::Bloom, Kind::Cuckoo] {
        let filter = Filter::build(kind, &hashes(0..10_000), 0.01).unwrap();
        assert!(filter.size_in_bytes() * 8 < 12 * 10_000, "{filter:?}");
    }
}

#[test]
fn an_empty_filter_passes_nothing() {
    for kind in Kind::ALL {
        let filter = Filter::build(kind, &[], 0.5).unwrap();
        assert!(!filter.contains_many(&hashes(0..5_000)).contains(&true), "{filter:?}");
    }
}

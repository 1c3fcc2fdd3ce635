//! No filter loses a member.

use fastrand::Rng;
use snowshed_filter::{Bloom, CountingBloom, Cuckoo, Error, Filter, KeyHash, Kind};

use crate::{RATES, hashes};

fn holds_all(filter: &Filter, members: &[KeyHash]) -> bool {
    members.iter().all(|&hash| filter.contains(hash))
}

fn empty(kind: Kind, keys: usize, rate: f64) -> Filter {
    match kind {
        Kind::Bloom => Filter::Bloom(Bloom::new(keys, rate).unwrap()),
        Kind::Counting => Filter::Counting(CountingBloom::new(keys, rate).unwrap()),
        Kind::Cuckoo => Filter::Cuckoo(Cuckoo::new(keys, rate).unwrap()),
    }
}

fn insert(filter: &mut Filter, hash: KeyHash) -> Result<(), Error> {
    match filter {
        Filter::Bloom(bloom) => bloom.insert(hash),
        Filter::Counting(counting) => counting.insert(hash),
        Filter::Cuckoo(cuckoo) => cuckoo.insert(hash)?,
    }
    Ok(())
}

#[test]
fn a_build_holds_every_key_at_every_size_and_rate() {
    for kind in Kind::ALL {
        for rate in RATES {
            for count in (0..40).chain([100, 1_000, 5_000]) {
                let mut members = hashes(0..count);
                members.sort();
                let filter = Filter::build(kind, &members, rate).unwrap();
                assert!(holds_all(&filter, &members), "{filter:?}");
            }
        }
    }
}

#[test]
fn a_build_holds_hashes_that_are_far_from_uniform() {
    for kind in Kind::ALL {
        for shift in [0, 16, 32, 48] {
            let members: Vec<_> = (0..2_000).map(|n| KeyHash(n << shift)).collect();
            let filter = Filter::build(kind, &members, 0.01).unwrap();
            let read_back = Filter::from_bytes(&filter.to_bytes()).unwrap();
            assert!(holds_all(&filter, &members) && holds_all(&read_back, &members), "{filter:?}");
        }
    }
}

#[test]
fn no_order_of_inserts_removals_and_snapshots_loses_a_member() {
    for kind in Kind::ALL {
        for seed in 0..48 {
            let mut rng = Rng::with_seed(seed);
            // Tiny filters and few keys, so that counters saturate, tables fill and keys repeat.
            let mut filter = empty(kind, rng.usize(0..40), rng.choice(RATES).unwrap());
            let keys = hashes(seed * 1_000..seed * 1_000 + rng.u64(1..200));
            let mut members = Vec::new();
            for step in 0..300 {
                let inserts_in_ten = if step < 150 { 8 } else { 2 };
                if rng.u8(..10) < inserts_in_ten {
                    let hash = keys[rng.usize(..keys.len())];
                    members.extend(insert(&mut filter, hash).map(|()| hash));
                } else if !members.is_empty() {
                    let hash = members.swap_remove(rng.usize(..members.len()));
                    assert_eq!(filter.remove(hash), kind.removes());
                }
                if rng.u8(..20) == 0 {
                    filter = Filter::from_bytes(&filter.to_bytes()).unwrap();
                }
                assert!(holds_all(&filter, &members), "{filter:?}, seed {seed}, step {step}");
            }
        }
    }
}

#[test]
fn removed_keys_stop_passing_and_the_rest_stay() {
    for kind in [Kind::Counting, Kind::Cuckoo] {
        for rate in [0.01, 1e-4, 1e-6] {
            let members = hashes(0..4_000);
            let mut filter = Filter::build(kind, &members, rate).unwrap();
            let (gone, kept) = members.split_at(2_000);
            assert!(gone.iter().all(|&hash| filter.remove(hash)));
            assert!(holds_all(&filter, kept));
            assert!(gone.iter().filter(|&&hash| filter.contains(hash)).count() < 20, "{filter:?}");
            assert!(kept.iter().all(|&hash| filter.remove(hash)));
            assert!(members.iter().all(|&hash| !filter.contains(hash)), "{filter:?}");
        }
    }
}

#[test]
fn removing_a_key_that_does_not_pass_changes_nothing() {
    for kind in Kind::ALL {
        let built = Filter::build(kind, &hashes(0..500), 0.01).unwrap();
        let mut filter = built.clone();
        for hash in hashes(500..1_000).into_iter().filter(|&hash| !built.contains(hash)) {
            assert!(!filter.remove(hash));
        }
        assert_eq!(filter, built);
    }
}

#[test]
fn bloom_filters_keep_ten_times_their_planned_keys_in_the_same_memory() {
    for kind in [Kind::Bloom, Kind::Counting] {
        let mut filter = empty(kind, 1_000, 0.01);
        let size = filter.size_in_bytes();
        let members = hashes(0..10_000);
        members.iter().for_each(|&hash| insert(&mut filter, hash).unwrap());
        let (gone, kept) = members.split_at(9_000);
        assert!(gone.iter().all(|&hash| filter.remove(hash) == kind.removes()));
        assert!(holds_all(&filter, kept));
        assert_eq!(filter.size_in_bytes(), size);
    }
}

#[test]
fn a_counter_counts_seven_keys_exactly_and_sticks_at_eight() {
    let hash = KeyHash::of(b"dune");
    for copies in 1..=20 {
        let mut filter = CountingBloom::new(10, 0.01).unwrap();
        (0..copies).for_each(|_| filter.insert(hash));
        assert!((0..copies).all(|_| filter.remove(hash)));
        assert_eq!(filter.contains(hash), copies >= 8, "{copies} copies");
    }
}

#[test]
fn a_full_cuckoo_filter_refuses_the_insert_and_changes_nothing() {
    for rate in [0.01, 1e-6] {
        let mut filter = Cuckoo::new(1_000, rate).unwrap();
        let mut members = Vec::new();
        for hash in hashes(0..1_300) {
            let before = filter.clone();
            match filter.insert(hash) {
                Ok(()) => members.push(hash),
                Err(error) => assert_eq!((error, &filter), (Error::Full, &before)),
            }
        }
        assert!((1_000..1_300).contains(&members.len()));
        assert_eq!(members[..1_000], hashes(0..1_000));
        assert!(members.iter().all(|&hash| filter.contains(hash)));
    }
}

#[test]
fn a_cuckoo_build_refuses_a_key_repeated_more_often_than_fits() {
    assert_eq!(Cuckoo::build(&[KeyHash::of(b"dune"); 9], 0.01), Err(Error::Full));
}

#[test]
fn a_batch_gets_the_same_answers_as_single_lookups() {
    for kind in Kind::ALL {
        for rate in RATES {
            let filter = Filter::build(kind, &hashes(0..500), rate).unwrap();
            for count in [0, 1, 31, 32, 33, 1_000] {
                let batch = hashes(480..480 + count);
                let singly: Vec<_> = batch.iter().map(|&hash| filter.contains(hash)).collect();
                assert_eq!(filter.contains_many(&batch), singly, "{filter:?}");
            }
        }
    }
}

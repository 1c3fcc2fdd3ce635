//! A snapshot reads back as the same filter, and a damaged one is refused.

use fastrand::Rng;
use snowshed_filter::{Bloom, CountingBloom, Cuckoo, Error, Filter, Kind};
use xxhash_rust::xxh3::xxh3_64;

use crate::{RATES, hashes};

fn snapshot(kind: Kind) -> Vec<u8> {
    Filter::build(kind, &hashes(0..30), 0.01).unwrap().to_bytes()
}

/// A snapshot that was changed and then given the right checksum.
fn forged(kind: Kind, change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = snapshot(kind);
    bytes.truncate(bytes.len() - 8);
    change(&mut bytes);
    bytes.extend(xxh3_64(&bytes).to_le_bytes());
    bytes
}

#[test]
fn a_snapshot_reads_back_as_the_same_filter() {
    for kind in Kind::ALL {
        for rate in RATES {
            for count in [0, 1, 7, 500] {
                let filter = Filter::build(kind, &hashes(0..count), rate).unwrap();
                let bytes = filter.to_bytes();
                assert_eq!((filter.kind(), filter.size_in_bytes() + 24), (kind, bytes.len()));
                assert_eq!(Filter::from_bytes(&bytes), Ok(filter));
            }
        }
    }
}

#[test]
fn each_type_reads_only_its_own_kind() {
    for found in Kind::ALL {
        let bytes = snapshot(found);
        let results = [
            Bloom::from_bytes(&bytes).map(Filter::Bloom),
            CountingBloom::from_bytes(&bytes).map(Filter::Counting),
            Cuckoo::from_bytes(&bytes).map(Filter::Cuckoo),
        ];
        for (expected, result) in Kind::ALL.into_iter().zip(results) {
            if expected == found {
                assert_eq!(result.unwrap().to_bytes(), bytes);
            } else {
                assert_eq!(result, Err(Error::WrongKind { expected, found }));
            }
        }
    }
}

#[test]
fn every_flipped_bit_cut_and_extra_byte_is_refused() {
    for bytes in Kind::ALL.map(snapshot) {
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(Filter::from_bytes(&flipped).is_err(), "bit {bit}");
        }
        assert!((0..bytes.len()).all(|len| Filter::from_bytes(&bytes[..len]).is_err()));
        assert!(Filter::from_bytes(&[&bytes[..], &[0]].concat()).is_err());
    }
}

#[test]
fn a_later_version_is_refused_by_number() {
    let bytes = forged(Kind::Bloom, |bytes| bytes[4] = 2);
    assert_eq!(Filter::from_bytes(&bytes), Err(Error::Version(2)));
}

#[test]
fn a_header_that_claims_a_huge_or_empty_table_is_refused_as_damaged() {
    for kind in Kind::ALL {
        for len in [0, 1 << 40, 1 << 56, 1 << 61, u64::MAX] {
            let bytes = forged(kind, |bytes| {
                bytes.truncate(8);
                bytes.extend(len.to_le_bytes());
            });
            assert!(matches!(Filter::from_bytes(&bytes), Err(Error::Damaged(_))), "{kind} {len}");
        }
    }
}

#[test]
fn mutations_behind_a_right_checksum_are_refused_or_give_a_working_filter() {
    let mut rng = Rng::with_seed(1);
    for kind in Kind::ALL {
        let mut accepted = 0;
        for _ in 0..1_000 {
            let bytes = forged(kind, |bytes| {
                for _ in 0..rng.u8(1..4) {
                    let at = if rng.bool() { rng.usize(4..16) } else { rng.usize(..bytes.len()) };
                    bytes[at] = if rng.bool() { rng.u8(..4) } else { rng.u8(..) };
                }
                if rng.u8(..4) == 0 {
                    bytes.resize(rng.usize(..bytes.len() * 2), 0xff);
                }
            });
            let Ok(mut filter) = Filter::from_bytes(&bytes) else { continue };
            accepted += 1;
            assert_eq!(filter.to_bytes(), bytes);
            for hash in hashes(20..40) {
                let removable = filter.kind().removes() && filter.contains(hash);
                assert_eq!(filter.remove(hash), removable);
            }
        }
        assert!((50..950).contains(&accepted), "{kind}: {accepted} accepted");
    }
}

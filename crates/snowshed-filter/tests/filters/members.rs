//! No filter loses a member.

use snowshed_filter::{Filter, Kind, MAX_RATE, MIN_RATE};

use crate::hashes;

#[test]
fn a_build_holds_every_key_at_every_size_and_rate() {
    for kind in Kind::ALL {
        for rate in [MAX_RATE, 0.01, 0.001, 1e-4, 1e-6, MIN_RATE] {
            for count in (0..40).chain([100, 1_000, 5_000]) {
                let mut members = hashes(0..count);
                members.sort();
                let filter = Filter::build(kind, &members, rate).unwrap();
                assert!(members.iter().all(|&hash| filter.contains(hash)), "{filter:?}");
            }
        }
    }
}

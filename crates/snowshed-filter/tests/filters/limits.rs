//! Bad settings get errors that say what is allowed.

use snowshed_filter::{Bloom, CountingBloom, Cuckoo, Error, Filter, Kind, MAX_KEYS};

#[test]
fn a_rate_out_of_range_is_refused() {
    for kind in Kind::ALL {
        for rate in [0.0, -0.01, 1e-9, 0.51, 1.0, f64::INFINITY, f64::NAN] {
            let expected = format!(
                "a {kind} filter needs a false-positive rate from 0.00000001 to 0.5 \
                 (0.01 means 1%), not {rate}"
            );
            assert_eq!(kind.check_rate(rate).unwrap_err().to_string(), expected);
            assert_eq!(Filter::build(kind, &[], rate).unwrap_err().to_string(), expected);
        }
    }
}

#[test]
fn too_many_keys_are_refused() {
    for keys in [MAX_KEYS as usize + 1, usize::MAX] {
        let expected = Error::TooManyKeys(keys as u64);
        assert_eq!(Bloom::new(keys, 0.01).unwrap_err(), expected);
        assert_eq!(CountingBloom::new(keys, 0.01).unwrap_err(), expected);
        assert_eq!(Cuckoo::new(keys, 0.01).unwrap_err(), expected);
    }
}

#[test]
fn kinds_are_read_by_name() {
    assert_eq!(["bloom", "counting", " Cuckoo\r\n"].map(|name| name.parse()), Kind::ALL.map(Ok));
    assert_eq!(
        "xor".parse::<Kind>().unwrap_err().to_string(),
        r#"unknown filter kind "xor": use "bloom", "counting" or "cuckoo""#
    );
}

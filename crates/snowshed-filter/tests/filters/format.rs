//! Snapshots are what `FORMAT.md` says. If a test here fails, stored filters would hide members:
//! undo the change, or give the format a new version.

use snowshed_filter::{Filter, KeyHash, Kind};

use crate::{RATES, hashes};

const G: u64 = 0x9E37_79B9_7F4A_7C15;

const GOLDEN: [(Kind, &str); 3] = [
    (Kind::Bloom, include_str!("golden/bloom.hex")),
    (Kind::Counting, include_str!("golden/counting.hex")),
    (Kind::Cuckoo, include_str!("golden/cuckoo.hex")),
];

#[test]
fn golden_snapshots_are_written_and_read_unchanged() {
    let members: Vec<_> = (0..20).map(|n| KeyHash::of(format!("book:{n}").as_bytes())).collect();
    for (kind, hex) in GOLDEN {
        let byte = |pair| u8::from_str_radix(pair, 16).unwrap();
        let golden: Vec<_> = hex.split_whitespace().map(byte).collect();
        assert_eq!(Filter::build(kind, &members, 0.0001).unwrap().to_bytes(), golden, "{kind}");
        let filter = Filter::from_bytes(&golden).unwrap();
        assert!(members.iter().all(|&hash| filter.contains(hash)), "{kind}");
    }
}

#[test]
fn bloom_tables_are_laid_out_as_documented() {
    let members = hashes(0..300);
    for rate in RATES {
        let bloom = Filter::build(Kind::Bloom, &members, rate).unwrap().to_bytes();
        let counting = Filter::build(Kind::Counting, &members, rate).unwrap().to_bytes();
        let (width, _, len, table) = fields(&bloom);
        let mut keys_per_bit = vec![0u64; len as usize * 256];
        for &KeyHash(mut h) in &members {
            for _ in 0..width {
                for (word, s) in (0..).zip([27, 59, 17, 49, 22, 54, 12, 44]) {
                    let bit = scale(h, len) * 256 + word * 32 + (h.wrapping_mul(G) >> s & 31);
                    keys_per_bit[bit as usize] += 1;
                }
                h = (h ^ (h >> 32)).wrapping_mul(G);
            }
        }
        let counters = fields(&counting).3.strip_prefix(table).unwrap();
        for (at, keys) in (0..).zip(keys_per_bit) {
            assert_eq!(bit(table, at), keys.min(1));
            let plane = |n| bit(counters, (at / 256 * 3 + n) * 256 + at % 256) << n;
            assert_eq!(plane(0) + plane(1) + plane(2), keys.saturating_sub(1).min(7));
        }
    }
}

#[test]
fn cuckoo_tables_are_laid_out_as_documented() {
    // Consecutive hashes all want one bucket, which makes the build use a seed.
    let crowded: Vec<_> = (0..300).map(KeyHash).collect();
    for (members, seeded) in [(hashes(0..300), false), (crowded, true)] {
        for rate in RATES {
            let bytes = Filter::build(Kind::Cuckoo, &members, rate).unwrap().to_bytes();
            let (width, seed, len, table) = fields(&bytes);
            assert_eq!(seed > 0, seeded);
            let slot = |n| (0..width).map(|i| bit(table, n * width + i) << i).sum::<u64>();
            let holds = |bucket, f| (0..4).any(|n| slot(bucket * 4 + n) == f);
            for member in &members {
                let h = (0..seed).fold(member.0, |h, _| h.wrapping_mul(G));
                let f = 1 + scale(h << 32, (1 << width) - 1);
                let a = scale(h, len);
                let b = (scale(f.wrapping_mul(G).wrapping_pow(2), len) + len - a) % len;
                assert!(holds(a, f) || holds(b, f));
            }
        }
    }
}

/// A snapshot's `width`, `seed`, `len` and table.
fn fields(bytes: &[u8]) -> (u64, u8, u64, &[u8]) {
    let len = u64::from_le_bytes(bytes[8..16].try_into().unwrap());
    (bytes[6].into(), bytes[7], len, &bytes[16..bytes.len() - 8])
}

fn scale(x: u64, n: u64) -> u64 {
    ((u128::from(x) * u128::from(n)) >> 64) as u64
}

fn bit(table: &[u8], at: u64) -> u64 {
    (table[at as usize / 8] >> (at % 8) & 1).into()
}

//! Filters by themselves, at a false-positive rate of 1%. A lookup's time includes hashing its key.

use std::hash::DefaultHasher;
use std::hint::black_box;
use std::time::{Duration, Instant};

use cuckoofilter::CuckooFilter;
use fastbloom::BloomFilter;
use snowshed_filter::{Bloom, CountingBloom, Cuckoo, Filter, KeyHash, Kind};

use crate::keys::KEYS;
use crate::measure::medians;
use crate::table::Row;
use crate::table::Unit::{Bits, Seconds, Share};

const RATE: f64 = 0.01;

pub async fn run() {
    lookups(KEYS, "10,000", Some([3.0, 2.0])).await;
    lookups(5_000_000, "5 million", None).await;
    rates_and_sizes();
}

#[inline]
fn hash(id: u64) -> KeyHash {
    KeyHash::of(&id.to_le_bytes())
}

fn fastbloom(keys: u64) -> BloomFilter {
    let mut filter = BloomFilter::with_false_pos(RATE).expected_items(keys as usize);
    (0..keys).for_each(|id| _ = filter.insert(&id));
    filter
}

fn cuckoofilter(keys: u64) -> CuckooFilter<DefaultHasher> {
    let mut filter = CuckooFilter::with_capacity(keys as usize * 21 / 20);
    (0..keys).for_each(|id| filter.add(&id).expect("room"));
    filter
}

async fn lookups(keys: u64, size: &str, targets: Option<[f64; 2]>) {
    let hashes: Vec<_> = (0..keys).map(hash).collect();
    let bloom = Bloom::build(&hashes, RATE).expect("a filter");
    let counting = CountingBloom::build(&hashes, RATE).expect("a filter");
    let cuckoo = Cuckoo::build(&hashes, RATE).expect("a filter");
    let (fastbloom, cuckoofilter) = (fastbloom(keys), cuckoofilter(keys));
    let mut same_hash = BloomFilter::with_false_pos(RATE).expected_items(keys as usize);
    hashes.iter().for_each(|hash| _ = same_hash.insert_hash(hash.0));

    let probes = Probes::new(keys);
    let in_batches = |ids: &[u64]| {
        let passed = |ids: &[u64]| {
            let hashes: Vec<_> = ids.iter().copied().map(hash).collect();
            bloom.contains_many(&hashes).into_iter().filter(|&passed| passed).count()
        };
        ids.chunks(256).map(passed).sum()
    };
    let [bloom, batched, counting, cuckoo, fastbloom, same_hash, cuckoofilter] =
        medians(3, async || {
            [
                probes.time_each(|id| bloom.contains(hash(id))),
                probes.time(in_batches),
                probes.time_each(|id| counting.contains(hash(id))),
                probes.time_each(|id| cuckoo.contains(hash(id))),
                probes.time_each(|id| fastbloom.contains(&id)),
                probes.time_each(|id| same_hash.contains_hash(hash(id).0)),
                probes.time_each(|id| cuckoofilter.contains(&id)),
            ]
        })
        .await;
    let row = |what, ours| Row::new(format!("{what}, {size} keys"), Seconds, ours);
    let target = |index: usize| targets.map(|targets| targets[index]);
    row("Bloom lookup", bloom).beside("fastbloom", fastbloom).times(target(0)).print();
    row("Bloom lookup", bloom).beside("fastbloom, given our hash", same_hash).print();
    row("Bloom lookup in batches", batched).beside("fastbloom", fastbloom).print();
    row("Counting Bloom lookup", counting).beside("fastbloom", fastbloom).print();
    row("Cuckoo lookup", cuckoo).beside("cuckoofilter", cuckoofilter).times(target(1)).print();
}

/// Random ids, of which about half are members.
struct Probes {
    ids: Vec<u64>,
    members: usize,
}

impl Probes {
    fn new(keys: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(3);
        let ids: Vec<_> = (0..1 << 20).map(|_| random.u64(..2 * keys)).collect();
        Self { members: ids.iter().filter(|&&id| id < keys).count(), ids }
    }

    fn time_each(&self, contains: impl Fn(u64) -> bool) -> f64 {
        self.time(|ids| ids.iter().filter(|&&id| contains(id)).count())
    }

    #[inline(never)]
    fn time(&self, count_passing: impl Fn(&[u64]) -> usize) -> f64 {
        let (start, mut lookups) = (Instant::now(), 0);
        while start.elapsed() < Duration::from_millis(80) {
            let passed = count_passing(black_box(&self.ids));
            assert!((self.members..self.members * 11 / 10).contains(&passed), "wrong answers");
            lookups += self.ids.len();
        }
        start.elapsed().as_secs_f64() / lookups as f64
    }
}

fn rates_and_sizes() {
    const KEYS: u64 = 900_000;
    let measure = |contains: &dyn Fn(u64) -> bool, bytes: usize| {
        assert!((0..KEYS).all(contains), "a filter lost a member");
        let passed = (KEYS..3 * KEYS).filter(|&id| contains(id)).count();
        [passed as f64 / (2 * KEYS) as f64, 8.0 * bytes as f64 / KEYS as f64]
    };
    let (fastbloom, cuckoofilter) = (fastbloom(KEYS), cuckoofilter(KEYS));
    let fastbloom = measure(&|id| fastbloom.contains(&id), fastbloom.num_bits() / 8);
    let cuckoofilter = measure(&|id| cuckoofilter.contains(&id), cuckoofilter.memory_usage());
    let hashes: Vec<_> = (0..KEYS).map(hash).collect();
    for (kind, asked) in Kind::ALL.into_iter().flat_map(|kind| [(kind, RATE), (kind, 0.001)]) {
        let filter = Filter::build(kind, &hashes, asked).expect("a filter");
        let [rate, bits] = measure(&|id| filter.contains(hash(id)), filter.size_in_bytes());
        let what = format!("A {kind} filter at {}%", asked * 100.0);
        let mut rate = Row::new(format!("{what}, false positives"), Share, rate);
        let mut size = Row::new(format!("{what}, size a key"), Bits, bits);
        if asked == RATE && kind != Kind::Counting {
            let is_bloom = kind == Kind::Bloom;
            let (peer, [their_rate, their_bits]) =
                if is_bloom { ("fastbloom", fastbloom) } else { ("cuckoofilter", cuckoofilter) };
            rate = rate.beside(peer, their_rate);
            size = size.beside(peer, their_bits).at_most(is_bloom.then_some(12.0));
        }
        rate.at_most(1.5 * asked).print();
        size.print();
    }
}

//! Local hits, beside moka and quick_cache. The peers hand out an `Arc<Item>`, as `get` does a `Cached<Item>`.

use std::convert::Infallible;
use std::hash::Hash;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use snowshed::{Cache, Cached, Error, Key};

use super::origin::Origin;
use super::{Node, on, redis};
use crate::item::{Item, SIZE};
use crate::keys::{KEYS, zipf};
use crate::machine::{self, Core};
use crate::measure::medians;
use crate::table::{Row, Unit::Seconds};

type Quick<K> = quick_cache::sync::Cache<K, Arc<Item>>;

pub fn moka<K, V>(entries: u64) -> moka::future::Cache<K, V>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    let ttl = Duration::from_secs(300);
    moka::future::Cache::builder().max_capacity(entries).time_to_live(ttl).build()
}

/// The time of one call of `read`, which is given each id and must return it.
#[inline(never)]
pub async fn time_each(ids: &[u64], read: impl AsyncFn(u64) -> u64) -> f64 {
    let (start, mut reads) = (Instant::now(), 0);
    while start.elapsed() < Duration::from_millis(200) {
        for &id in ids {
            assert!(read(id).await == id, "a wrong answer for {id}");
        }
        reads += ids.len();
    }
    start.elapsed().as_secs_f64() / reads as f64
}

#[inline]
fn id_of(read: Result<Option<Cached<Item>>, Error>) -> u64 {
    read.expect("a read").expect("a row").id
}

#[inline]
fn peek<K: Key>(cache: &Cache<K, Item>, key: &K::Ref) -> u64 {
    cache.peek(key, |item, _| item.expect("a row").id).expect("a local hit")
}

pub async fn zipf_keys() {
    let what = "Local hit, Zipf keys";
    let [get, peek, moka, by_ref, quick] = hits(KEYS, 1 << 18, |id| id).await;
    for (call, ours) in [("get", get), ("peek", peek)] {
        Row::new(format!("{what}, `{call}`"), Seconds, ours)
            .beside("moka `get_with`", moka)
            .times(10.0)
            .print();
    }
    print_variant(&format!("{what}, `get`"), [get, peek, moka, by_ref, quick]);
}

pub async fn long_keys() {
    let keys: Vec<_> = (0..KEYS).map(|id| format!("{id:/>200}")).collect();
    let figures = hits::<String, _>(KEYS, 1 << 18, |id| &keys[id as usize]).await;
    print_variant("Local hit, 200-byte text keys, `get`", figures);
}

pub async fn many_keys() {
    print_variant("Local hit, 10 million keys, `get`", hits(10_000_000, 1 << 22, |id| id).await);
}

fn print_variant(what: &str, [get, _, _, by_ref, quick]: [f64; 5]) {
    Row::new(what, Seconds, get).beside("moka `get_with_by_ref`", by_ref).print();
    Row::new(what, Seconds, get).beside("bare quick_cache", quick).print();
}

/// A key that holds its row's id.
trait Numbered: Key + Hash + Eq {
    fn id(&self) -> u64;
}

impl Numbered for u64 {
    fn id(&self) -> u64 {
        *self
    }
}

impl Numbered for String {
    fn id(&self) -> u64 {
        self.trim_start_matches('/').parse().expect("a padded id")
    }
}

/// A hit's time through `get`, `peek`, moka's two calls and quick_cache.
async fn hits<K, B>(keys: u64, reads: usize, key: impl Fn(u64) -> B) -> [f64; 5]
where
    K: Numbered,
    B: std::borrow::Borrow<K>,
{
    // Room to spare, since a peer may evict from one shard before the whole is full.
    let (moka, quick) = (moka::<K, _>(2 * keys), Quick::<K>::new(2 * keys as usize));
    let ids = zipf(keys, reads);
    let redis = redis();
    let shed = on(&redis).memory(keys as usize * 1000).build().expect("valid settings");
    let cache = shed.cache::<K, Item>("item").build_batch(async |keys: Vec<K>| {
        Ok::<_, Infallible>(keys.into_iter().map(|key| (key.clone(), Item::new(key.id(), SIZE))))
    });
    shed.ready().await.expect("the node attaches");
    cache.warm((0..keys).map(|id| key(id).borrow().clone())).await.expect("warming");
    for id in 0..keys {
        moka.insert(key(id).borrow().clone(), Arc::new(Item::new(id, SIZE))).await;
    }
    (0..keys).for_each(|id| quick.insert(key(id).borrow().clone(), Arc::new(Item::new(id, SIZE))));

    let figures = medians(5, async || {
        let missed = async || panic!("moka missed");
        [
            time_each(&ids, async |id| id_of(cache.get(K::borrow(key(id).borrow())).await)).await,
            time_each(&ids, async |id| peek(&cache, K::borrow(key(id).borrow()))).await,
            time_each(&ids, async |id| moka.get_with(key(id).borrow().clone(), missed()).await.id)
                .await,
            time_each(&ids, async |id| {
                moka.get_with_by_ref::<K>(key(id).borrow(), missed()).await.id
            })
            .await,
            time_each(&ids, async |id| quick.get::<K>(key(id).borrow()).expect("a hit").id).await,
        ]
    })
    .await;
    let reads = shed.status().caches[0].reads;
    assert_eq!(reads.shared + reads.origin + reads.merged, 0, "some reads missed");
    figures
}

pub async fn hot_key() {
    let (redis, origin) = (redis(), Origin::instant(SIZE));
    let node = Node::start(on(&redis), &origin).await;
    node.items.warm(0..KEYS).await.expect("warming");
    let quick = Quick::new(2 * KEYS as usize);
    (0..KEYS).for_each(|id| quick.insert(id, Arc::new(Item::new(id, SIZE))));
    let [get, peek, quick] = medians(5, async || {
        [
            on_two_threads(async |id| id_of(node.items.get(&id).await)),
            on_two_threads(async |id| peek(&node.items, &id)),
            on_two_threads(async |id| quick.get(&id).expect("a hit").id),
        ]
    })
    .await;
    assert_eq!(origin.take_loads(), KEYS);
    for (call, ours) in [("get", get), ("peek", peek)] {
        let what = format!("Local hit, one key, two threads, `{call}`");
        Row::new(what, Seconds, ours).beside("bare quick_cache", quick).times(2.0).print();
    }
}

fn on_two_threads(read: impl AsyncFn(u64) -> u64 + Sync) -> f64 {
    let (ids, start) = ([42; 1 << 14], Barrier::new(2));
    let run = |core: Core| {
        core.enter();
        start.wait();
        machine::runtime().block_on(time_each(&ids, &read))
    };
    std::thread::scope(|scope| {
        let threads = [Core::Client, Core::Server].map(|core| scope.spawn(move || run(core)));
        threads.map(|thread| thread.join().expect("right answers")).iter().sum::<f64>() / 2.0
    })
}

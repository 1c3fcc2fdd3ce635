//! What TLS and Cluster cost, beside one plain Redis. All six Cluster nodes share the server's core.

use snowshed::{Shed, ShedBuilder};
use testkit::{Certificates, Cluster, Redis};

use super::cold::load_and_share;
use super::origin::Origin;
use super::shared::read_once;
use super::{Node, on, redis};
use crate::item::SIZE;
use crate::keys::shuffled;
use crate::machine::Core;
use crate::measure::medians;
use crate::table::{Row, Unit::PerSecond};

const KEYS: u64 = 40_000;

pub async fn run() {
    let (plain, tls) = (redis(), Core::Server.start(Redis::with_tls));
    compare("Redis with TLS", || on(&tls).ca_file(Certificates::shared().ca()), &plain).await;
    let cluster = Core::Server.start(Cluster::start);
    compare("Redis Cluster", || Shed::builder().redis(cluster.url()), &plain).await;
}

async fn compare(store: &str, settings: impl Fn() -> ShedBuilder, plain: &Redis) {
    let [cold, shared, plain_cold, plain_shared] = medians(3, async || {
        let ([cold, shared], [plain_cold, plain_shared]) =
            (cold_then_shared(&settings).await, cold_then_shared(|| on(plain)).await);
        [cold, shared, plain_cold, plain_shared]
    })
    .await;
    for (what, ours, plain) in
        [("Cold keys", cold, plain_cold), ("Shared-tier hit", shared, plain_shared)]
    {
        let what = format!("{what}, {store}");
        Row::new(what, PerSecond, ours).beside("on plain Redis", plain).print();
    }
}

async fn cold_then_shared(settings: impl Fn() -> ShedBuilder) -> [f64; 2] {
    let (origin, ids) = (Origin::instant(SIZE), shuffled(0..KEYS));
    let namespace = format!("fleet{}", fastrand::u32(..));
    let node = Node::start(settings().namespace(&namespace), &origin).await;
    let cold = load_and_share(node, &origin, &ids).await;
    [cold, read_once(settings().namespace(namespace), &origin, &ids).await]
}

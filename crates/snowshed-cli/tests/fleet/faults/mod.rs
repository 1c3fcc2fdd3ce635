//! No stale read and a bounded origin through one fault after another, and recovery from each with no help.

mod anywhere;
mod tagged;
mod traffic;

use std::ops::Range;

use testkit::{Cluster, Proxy, Redis, Sentinel};

use self::traffic::{BUSY_KEYS, EVERY_NODE, NO_NODE, QUIET_KEYS, Traffic};

/// The node that a fault strikes, if it strikes only one.
const VICTIM: usize = 2;
const VICTIM_ONLY: Range<usize> = VICTIM..VICTIM + 1;
const OTHERS: Range<usize> = 0..VICTIM;
const CONTROL_KEY: &str = "snowshed:control/fleet";
type Death = fn(&Redis);
const DEATHS: [(&str, Death); 2] = [("killed", Redis::kill), ("paused", Redis::pause)];

/// One test, because the runs mostly wait, and so should overlap however few cores there are.
#[test]
fn the_promises_hold_through_every_fault_on_standalone_sentinel_and_cluster() {
    std::thread::scope(|scope| {
        for run in
            [standalone, standalone_with_bad_links, sentinel, cluster, cluster_changing_shape]
        {
            scope.spawn(run);
        }
    });
}

fn standalone() {
    let redis = Redis::start();
    Traffic::run("standalone", [(); 3].map(|()| redis.url()), |traffic| {
        anywhere::suffer_all(traffic, &[&redis])
    });
}

fn standalone_with_bad_links() {
    let redis = Redis::start();
    let links = [(); 3].map(|()| Proxy::to(redis.port()));
    Traffic::run(
        "standalone",
        links.each_ref().map(|link| redis.url_through(link.port())),
        |traffic| {
            // The victim hears of nothing, and goes on answering from memory for as long as it may.
            let cut_off = |fault, change: &dyn Fn()| {
                traffic.withstand(fault, VICTIM_ONLY, || {
                    links[VICTIM].silence();
                    change();
                    traffic.read_quiet_keys(VICTIM, || ());
                    traffic.keep_working(OTHERS);
                    traffic.keep_answering(VICTIM_ONLY);
                    links[VICTIM].release();
                });
            };
            cut_off("a silent link", &|| traffic.change_quiet_keys());
            cut_off("a silent link and a cutover", &|| traffic.cut_over());
            cut_off("a silent link and FLUSHALL", &|| {
                redis.command(&["FLUSHALL"]);
                traffic.change_quiet_keys();
            });
            traffic.withstand("stranded connections", EVERY_NODE, || {
                links.iter().for_each(Proxy::strand);
                traffic.change_quiet_keys();
            });
        },
    );
}

fn sentinel() {
    let sentinel = Sentinel::start();
    Traffic::run("Sentinel", [(); 3].map(|()| sentinel.url()), |traffic| {
        anywhere::suffer_all(traffic, &[sentinel.primary()]);
        for (how, death) in DEATHS {
            sentinel.heal();
            traffic.withstand(&format!("failover from a {how} primary"), EVERY_NODE, || {
                sentinel.fail_over_by(death);
                traffic.change_quiet_keys();
            });
        }
        traffic.withstand("the old primary's return", EVERY_NODE, || sentinel.heal());
    });
}

fn cluster() {
    let cluster = Cluster::start();
    Traffic::run("Cluster", [(); 3].map(|()| cluster.url()), |traffic| {
        anywhere::suffer_all(traffic, &cluster.primaries());
        let shard = cluster.primary_of(slot_of_another_shard(&cluster));
        anywhere::roll_back(traffic, "one shard's restart from an older snapshot", &[shard]);
    });
}

fn cluster_changing_shape() {
    let cluster = Cluster::start();
    let (control, other) = (cluster.slot_of(CONTROL_KEY), slot_of_another_shard(&cluster));
    Traffic::run("Cluster", [(); 3].map(|()| cluster.url()), |traffic| {
        assert_eq!(cluster.primary_of(control).command(&["EXISTS", CONTROL_KEY]), "1");
        for (shard, slot) in [("the control key's", control), ("another", other)] {
            for (how, death) in DEATHS {
                traffic.withstand(&format!("failover of {shard} shard, {how}"), EVERY_NODE, || {
                    // The replica takes over without having heard of this invalidation.
                    let heir = cluster.stop_replication(slot);
                    traffic.change_quiet_keys();
                    cluster.fail_over_by(slot, death);
                    heir.allow_replication();
                    traffic.recover();
                    cluster.heal();
                });
            }
        }
        traffic.withstand("resharding of entries", NO_NODE, || {
            let slots =
                BUSY_KEYS.chain(QUIET_KEYS).step_by(3).map(|key| slot_of_entry(&cluster, key));
            let migrations: Vec<_> = slots.map(|slot| cluster.begin_migration(slot)).collect();
            migrations.iter().step_by(2).for_each(|migration| _ = migration.move_keys(1));
            traffic.change_quiet_keys();
            traffic.keep_working(EVERY_NODE);
            migrations.into_iter().for_each(|migration| migration.finish());
        });
        traffic.withstand("resharding of the control key", EVERY_NODE, || {
            let migration = cluster.begin_migration(control);
            migration.move_key(CONTROL_KEY);
            traffic.change_quiet_keys();
            traffic.keep_working(EVERY_NODE);
            migration.finish();
        });
    });
}

fn slot_of_entry(cluster: &Cluster, key: u64) -> u16 {
    cluster.slot_of(&format!("snowshed:e/row/{key}"))
}

/// A slot with a quiet key, on a shard that doesn't have the control key.
fn slot_of_another_shard(cluster: &Cluster) -> u16 {
    let control = cluster.primary_of(cluster.slot_of(CONTROL_KEY)).port();
    let mut slots = QUIET_KEYS.map(|key| slot_of_entry(cluster, key));
    slots.find(|&slot| cluster.primary_of(slot).port() != control).unwrap()
}

use testkit::{Cluster, Redis, Sentinel, eventually};

/// `WAIT` counts only its own connection's writes, so compare offsets.
fn write_and_replicate(primary: &Redis, key: &str, value: &str) {
    primary.command(&["SET", key, value]);
    let written: u64 = primary.info("master_repl_offset").unwrap().parse().unwrap();
    eventually("the replica has the write", || {
        let replica = primary.info("slave0").unwrap();
        replica
            .split(',')
            .find_map(|field| field.strip_prefix("offset="))
            .unwrap()
            .parse::<u64>()
            .unwrap()
            >= written
    });
}

#[test]
fn sentinel_fails_over_from_a_killed_primary_and_back_from_a_paused_one() {
    let sentinel = Sentinel::start();
    let first = sentinel.primary();
    write_and_replicate(first, "key", "1");

    sentinel.fail_over();
    assert!(!first.is_running());
    assert_eq!(sentinel.on_primaries(&["INCR", "key"]), ["2"]);
    sentinel.heal();
    assert_eq!(first.command(&["GET", "key"]), "2");

    sentinel.fail_over_by(Redis::pause);
    assert_eq!(first.command(&["INCR", "key"]), "3");
}

#[test]
fn a_cluster_moves_a_slot_step_by_step_and_fails_over() {
    let cluster = Cluster::start();
    let slot = cluster.slot_of("{a}");
    cluster.primary_of(slot).command(&["MSET", "{a}1", "one", "{a}2", "two"]);
    let redirect =
        |node: &Redis| node.query::<()>(&["GET", "{a}1"]).unwrap_err().code().unwrap().to_owned();

    let migration = cluster.begin_migration(slot);
    let (source, target) = (migration.source, migration.target);
    migration.move_key("{a}1");
    assert_eq!(redirect(source), "ASK");
    assert_eq!(source.command(&["GET", "{a}2"]), "two");
    migration.finish();
    assert_eq!(redirect(source), "MOVED");

    write_and_replicate(target, "{a}3", "three");
    cluster.fail_over(slot);
    assert!(!target.is_running());
    assert_eq!(
        cluster.primary_of(slot).command(&["MGET", "{a}1", "{a}2", "{a}3"]),
        "one\ntwo\nthree"
    );
    cluster.heal();
    assert_eq!(target.command(&["DBSIZE"]), "3");
    assert_eq!(cluster.on_primaries(&["PING"]), ["PONG"; 3]);
}

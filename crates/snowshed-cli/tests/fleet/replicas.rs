//! A fleet whose origin has a replica.

use std::time::Duration;

use testkit::{MariaDb, Postgres, Proxy, Redis, SqlServer, eventually};

use crate::node::fleet;

const LAG: Duration = Duration::from_millis(300);

/// `port` is an expression for the server's own port.
fn lags_and_catches_up(server: SqlServer, replica_of: fn(u16) -> SqlServer, port: &str) {
    let (redis, primary) = (Redis::start(), server.database());
    let rows: Vec<_> = (0..10).map(|id| format!("({id}, 0)")).collect();
    primary.execute(&format!(
        "CREATE TABLE stock (id int PRIMARY KEY, units int); INSERT INTO stock VALUES {}",
        rows.join(",")
    ));
    let replication = Proxy::to(server.port());
    let replica = replica_of(replication.port()).copy_of(&primary);
    let link = Proxy::to(replica.port());
    let config = format!(
        "origin.db = {{ url = '{}', replicas = ['{}?sslmode=disable'], max_concurrency = 1, queue_wait = '8s' }}
         [cache.stock]
         origin = 'db'
         key.type = 'int'
         query = 'SELECT units, {port} AS port FROM stock WHERE id = :key'",
        primary.url(),
        replica.url_through(link.port())
    );
    let nodes = fleet::<2>(&redis.url(), &config);
    let mut clients = [nodes[0].client(), nodes[1].client()];
    // Invalidates and reads every key, and counts those that the replica loaded.
    let mut reload = |units: u64| {
        let from_replica = (0..10).filter(|id| {
            clients[id % 2].call(&format!("DEL stock:{id}"));
            let row = clients[(id + 1) % 2].call(&format!("GET stock:{id}"));
            assert_eq!(row.number("units"), units);
            row.number("port") == u64::from(replica.port())
        });
        from_replica.count()
    };
    for units in 0..3 {
        eventually("the replica takes the loads", || reload(units) == 10);
        replication.hold_replies();
        primary.execute("UPDATE stock SET units = units + 1");
        assert_eq!(reload(units + 1), 0);
        std::thread::sleep(LAG);
        assert_eq!(replica.value("SELECT max(units) FROM stock"), units.to_string());
        assert_eq!(reload(units + 1), 0);
        replication.release();
    }
    // A replica that stops answering must not keep the origin's only permit.
    eventually("the replica takes the loads", || reload(3) == 10);
    let question = link.hold_next("the database ");
    assert!(reload(3) < 10 && question.tripped());
}

#[test]
fn a_postgres_replica_gives_no_stale_read_and_takes_the_loads_once_it_has_caught_up() {
    lags_and_catches_up(Postgres::start(), Postgres::replica_of, "inet_server_port()");
}

#[test]
fn a_mariadb_replica_gives_no_stale_read_and_takes_the_loads_once_it_has_caught_up() {
    lags_and_catches_up(MariaDb::start(), MariaDb::replica_of, "@@port");
}

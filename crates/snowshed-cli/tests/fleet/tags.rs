//! What a purge costs the origin of a fleet.

use testkit::{Postgres, Redis, eventually};

use crate::client::{Reply, command};
use crate::node::{Node, fleet};

const FILMS: u64 = 300;

#[test]
fn a_purge_reloads_only_its_values_once_in_the_fleet_and_a_new_node_uses_the_rest() {
    let (redis, database) = (Redis::start(), Postgres::shared().database());
    database.execute(&format!(
        "CREATE TABLE films AS SELECT id, 1 AS edition, ARRAY[id % 10, 10 + id % 3] AS actors
         FROM generate_series(1, {FILMS}) id"
    ));
    let config = format!(
        "origin.shop = {{ url = '{}', timeout = '1m', queue_wait = '1m' }}
         [cache.film]
         origin = 'shop'
         key.type = 'int'
         query = 'SELECT edition, actors FROM films WHERE id = :key'
         tags = ['actor:{{actors}}']",
        database.url()
    );
    let mut nodes = Vec::from(fleet::<3>(&redis.url(), &config));
    let editions = |node: &Node| {
        let films = node.call(&command("MGET", "film", 1..=FILMS)).items();
        Vec::from_iter(films.iter().map(|film| film.number("edition")))
    };
    let loaded = |nodes: &[Node]| {
        nodes.iter().map(|node| node.cache("film")["keys_loaded"].as_u64().unwrap()).sum::<u64>()
    };
    // A purge returns only once the epoch is old enough for tagged values to be kept.
    assert_eq!(nodes[0].call("SHED.PURGE actor:0"), Reply::text(1));
    nodes.iter().for_each(|node| assert_eq!(editions(node), [1; FILMS as usize]));
    assert_eq!(loaded(&nodes), FILMS);

    database.execute("UPDATE films SET edition = 2");
    assert_eq!(nodes[1].call("SHED.PURGE actor:7"), Reply::text(1));
    let edition = |film| if film % 10 == 7 { 2 } else { 1 };
    let expected: Vec<_> = (1..=FILMS).map(edition).collect();
    std::thread::scope(|scope| {
        for node in &nodes {
            scope.spawn(|| assert_eq!(editions(node), expected));
        }
    });
    assert_eq!(loaded(&nodes), FILMS + FILMS / 10);

    // The new node never heard of this purge, and is the first to read its values.
    assert_eq!(nodes[2].call("SHED.PURGE actor:8"), Reply::text(1));
    nodes.push(Node::start(&redis.url(), &config));
    eventually("the new node is ready", || nodes[3].status()["ready"] == true);
    let edition = |film| if film % 10 == 8 { 2 } else { edition(film) };
    assert_eq!(editions(&nodes[3]), Vec::from_iter((1..=FILMS).map(edition)));
    assert_eq!(loaded(&nodes[3..]), FILMS / 10);
}

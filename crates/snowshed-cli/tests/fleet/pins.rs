//! Pins belong to the fleet.

use testkit::{HttpOrigin, Redis, eventually};

use crate::client::{Reply, command};
use crate::node::{Node, fleet, rows_from};

const PINS: usize = 20;

fn wait_until_holding(node: &Node) {
    eventually("a node holds the pinned keys", || {
        let cache = node.cache("row");
        cache["pins"] == PINS && cache["entries"] == PINS
    });
}

#[test]
fn pins_survive_a_flush_and_the_death_of_the_node_that_took_them() {
    let (redis, origin) = (Redis::start(), HttpOrigin::start());
    let config = rows_from(&origin, "");
    (0..PINS).for_each(|key| origin.set(key, "old"));
    let [taker, survivors @ ..] = fleet::<3>(&redis.url(), &config);
    assert_eq!(taker.call(&command("SHED.PIN", "row", 0..PINS)), Reply::text(PINS));
    survivors.iter().for_each(wait_until_holding);
    assert_eq!(origin.total_loads(), PINS);

    (0..PINS).for_each(|key| origin.set(key, "new"));
    taker.process().kill();
    redis.command(&["FLUSHALL"]);

    eventually("the pins are loaded again, with no reader", || origin.total_loads() >= 2 * PINS);
    let newcomer = Node::start(&redis.url(), &config);
    wait_until_holding(&newcomer);
    for node in survivors.iter().chain([&newcomer]) {
        let replies = node.call(&command("MGET", "row", 0..PINS)).items();
        assert_eq!(replies, vec![Reply::text("new"); PINS]);
    }
    assert_eq!(newcomer.cache("row")["reads"]["local"], PINS);
    assert_eq!(origin.total_loads(), 2 * PINS);
}

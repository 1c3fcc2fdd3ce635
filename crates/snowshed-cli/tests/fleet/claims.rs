//! Clients of several processes that load their own values.

use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use testkit::{PATIENCE, Redis};

use crate::client::{Claimed, Client, Reply};
use crate::node::{Node, fleet};
use crate::one_load::{CALLERS, stampede};

const PAGES: &str = "
    origin.app = { url = 'client://', timeout = '1h', queue_wait = '1h' }
    cache.page = { origin = 'app' }";

/// Has every caller claim `key`, and gives `load` each one that is told to load, with its token and the
/// number of its node. Returns the values that the others got.
fn claim_everywhere(
    nodes: &[Node],
    key: &str,
    mut load: impl FnMut(Client, String, usize),
) -> Vec<Option<String>> {
    let (sender, replies) = channel();
    for (caller, mut client) in
        stampede(nodes, &format!("SHED.CLAIM {key}")).into_iter().enumerate()
    {
        let sender = sender.clone();
        thread::spawn(move || sender.send((client.receive(), client, caller)));
    }
    let mut values = Vec::new();
    for _ in 0..CALLERS {
        // The callers of a node that was killed get no reply.
        let (Ok(reply), client, caller) = replies.recv_timeout(PATIENCE).unwrap() else { continue };
        match reply.claimed().unwrap() {
            Claimed::Load(token) => load(client, token, caller % nodes.len()),
            Claimed::Value(value) => values.push(value),
        }
    }
    values
}

fn fill(client: &mut Client, token: &str, rest: &str) -> bool {
    client.call(&format!("SHED.FILL {token} {rest}")) == Reply::text(1)
}

#[test]
fn of_two_hundred_clients_on_four_processes_one_loads_however_long_it_takes() {
    let redis = Redis::start();
    let nodes = fleet::<4>(&redis.url(), PAGES);
    for millis in [0, 7000] {
        let values = claim_everywhere(&nodes, &format!("page:{millis}"), |mut client, token, _| {
            thread::sleep(Duration::from_millis(millis));
            assert!(fill(&mut client, &token, "made"));
        });
        assert_eq!(values, vec![Some("made".into()); CALLERS - 1]);
    }
}

#[test]
fn when_the_loading_client_or_its_node_dies_one_other_takes_over() {
    let redis = Redis::start();
    let nodes = fleet::<4>(&redis.url(), PAGES);
    let (mut loaders, mut died) = (0, Instant::now());
    let values = claim_everywhere(&nodes, "page:1", |mut client, token, node| {
        loaders += 1;
        println!("loader {loaders} began after {:.2?}", died.elapsed());
        match loaders {
            1 | 2 => drop(client),
            3 => nodes[node].process().kill(),
            _ => assert!(fill(&mut client, &token, "made")),
        }
        died = Instant::now();
    });
    assert_eq!(loaders, 4);
    assert!(values.len() >= CALLERS / 4 * 3 - 3, "{}", values.len());
    assert!(values.iter().all(|value| value.as_deref() == Some("made")));
}

#[test]
fn a_fill_is_refused_after_an_invalidation_through_another_node() {
    let redis = Redis::start();
    let nodes = fleet::<2>(&redis.url(), &format!("{PAGES}\ncache.row = {{ origin = 'app' }}"));
    let endings = [
        "DEL page:KEY",
        "SHED.PURGE own:KEY",
        "DEL row:KEY",
        "SHED.CUTOVER page",
        "SHED.CUTOVER row",
    ];
    for (key, ending) in endings.into_iter().enumerate() {
        let claim =
            |client: &mut Client| match client.call(&format!("SHED.CLAIM page:{key}")).claimed() {
                Ok(Claimed::Load(token)) => token,
                other => panic!("after {ending}: {other:?}"),
            };
        let ([mut slow, mut quick], tags) =
            (nodes.each_ref().map(Node::client), format!("TAGS own:{key} row:{key}"));
        let late = claim(&mut slow);
        assert!(!quick.call(&ending.replace("KEY", &key.to_string())).is_error(""));
        assert!(!fill(&mut slow, &late, &format!("old {tags}")), "{ending}");
        nodes.iter().for_each(|node| assert_eq!(node.call(&format!("GET page:{key}")), Reply::Nil));

        let token = claim(&mut quick);
        assert!(fill(&mut quick, &token, &format!("new {tags}")), "{ending}");
        assert_eq!(slow.call(&format!("GET page:{key}")), Reply::text("new"));
    }
}

#[test]
fn a_failure_reaches_a_client_that_waits_on_another_node() {
    let redis = Redis::start();
    let nodes = fleet::<2>(&redis.url(), PAGES);
    let [mut loader, mut waiter] = nodes.each_ref().map(Node::client);
    waiter.send("SHED.CLAIM page:1").unwrap();
    // A claim that comes just after the first failure loads, so the two take turns until one has waited.
    let mut reply = waiter.receive().unwrap().claimed();
    while let Ok(Claimed::Load(token)) = reply {
        std::mem::swap(&mut loader, &mut waiter);
        waiter.send("SHED.CLAIM page:1").unwrap();
        thread::sleep(Duration::from_millis(100));
        assert_eq!(loader.call(&format!("SHED.FAIL {token} 'out of ink'")), Reply::text(1));
        reply = waiter.receive().unwrap().claimed();
    }
    assert_eq!(reply.unwrap_err(), Reply::Error("ORIGIN out of ink".into()));
}

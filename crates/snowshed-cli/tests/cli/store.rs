//! The `[store]` table, as `check` and `serve` both read it.

use testkit::{Certificates, OldRedis, PASSWORD, Process, Redis, Sentinel};

use crate::binary::{Node, Sqlite, run, snowshed};

#[test]
fn check_and_serve_both_say_why_a_redis_can_not_be_used() {
    let (primary, replica, old) = (Redis::start(), Redis::start(), OldRedis::start());
    replica.command(&["REPLICAOF", "127.0.0.1", &primary.port().to_string()]);
    let no_info = Redis::with_acl("~* &* +@all -info");
    let no_scripts = Redis::with_acl("~* &* +@all -@scripting");
    let fails_alike = |url: String, cause| {
        let shop = Sqlite::shop();
        let config = shop.config(&format!("[store]\nurl = {url:?}"));
        let mut serve = snowshed(&["serve", "--resp-port", "0", "--http-port", "0", "--config"]);
        let node = Process::spawn(serve.arg(&config));
        let checked = run(snowshed(&["check", "--config"]).arg(&config));
        assert!(!format!("{:?}", checked.fails_with(cause)).contains(PASSWORD));
        node.wait_for_output(cause);
    };
    std::thread::scope(|scope| {
        for (url, cause) in [
            (old.url(), "needs 7.0 or later"),
            (replica.url(), "is a replica"),
            (no_info.url(), "'info'"),
            (no_scripts.url(), "'evalsha'"),
        ] {
            scope.spawn(move || fails_alike(url, cause));
        }
    });
}

#[test]
fn a_config_gives_a_client_certificate_or_the_sentinels_password() {
    let (tls, primary, ours) = (Redis::with_mutual_tls(), Redis::start(), Certificates::shared());
    let sentinel = Redis::sentinel_with_password(&primary, PASSWORD);
    let (ca, cert, key) = (ours.ca(), ours.cert(), ours.key());
    let by_sentinel = format!("valkey+sentinel://127.0.0.1:{}/{}", sentinel.port(), Sentinel::NAME);
    for (redis, store) in [
        (&tls, format!("url = {:?}\nca_file = {ca:?}\ncert = {cert:?}\nkey = {key:?}", tls.url())),
        (&primary, format!("url = {by_sentinel:?}\nsentinel_password = {PASSWORD:?}")),
    ] {
        let shop = Sqlite::shop();
        let node = Node::serve(&shop.config(&format!("[store]\n{store}")), &[]);
        assert!(node.get("product:7").contains("price"));
        testkit::eventually("the row is shared", || {
            redis.command(&["KEYS", "*product/7"]).contains("product/7")
        });
    }
}

#[test]
fn a_private_key_given_in_place_of_its_path_is_not_repeated() {
    let (shop, key) =
        (Sqlite::shop(), std::fs::read_to_string(Certificates::shared().key()).unwrap());
    let config = shop.config(&format!("[store]\nurl = \"rediss://127.0.0.1:0\"\nkey = {key:?}"));
    let checked = run(snowshed(&["check", "--config"]).arg(&config));
    let secret = key.lines().nth(1).unwrap();
    assert!(!format!("{:?}", checked.fails_with("path of a PEM file")).contains(secret));
}

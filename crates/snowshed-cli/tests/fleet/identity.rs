//! Staging and production on one Redis, with one config but for where the origin is.

use testkit::{
    Database, Folder, HttpOrigin, MariaDb, Postgres, Proxy, Redis, SqlServer, eventually,
};

use crate::client::{Reply, command};
use crate::node::{Node, rows_from, wait_until_whole};

/// Each database has row 1, and one row that the other lacks. Both rows' price is that one's id.
const LIVE: u64 = 100;
const STAGING: u64 = 200;

fn table(name: &str, own: u64) -> String {
    format!(
        "CREATE TABLE {name} (id int PRIMARY KEY, price int);
         INSERT INTO {name} VALUES (1, {own}), ({own}, {own})"
    )
}

fn database(server: &SqlServer, own: u64) -> Database {
    let database = server.database();
    database.execute(&table("items", own));
    database
}

/// Starts a node with three caches on `url`, and waits until it is ready.
fn node(redis: &Redis, url: &str) -> Node {
    let cache = "origin = 'shop', key.type = 'int', ttl = '1h', absent_ttl = '1h', \
                 query = 'SELECT id, price FROM items WHERE id IN (:keys)'";
    let config = format!(
        "origin.shop.url = '{url}'
         cache.item = {{ {cache} }}
         cache.versioned = {{ {cache}, version = 7 }}
         cache.filtered = {{ {cache}, version = 7, filter.keys = 'SELECT id FROM items' }}"
    );
    let node = Node::start(&redis.url(), &config);
    eventually("the node is ready", || node.status()["ready"] == true);
    node
}

#[track_caller]
fn assert_serves(node: &Node, own: u64) {
    let other = LIVE + STAGING - own;
    for cache in ["item", "versioned", "filtered"] {
        // The junk uses up the filter's spot checks, which would find a hidden row.
        let replies = node.call(&command("MGET", cache, (300..320).chain([1, own, other]))).items();
        let price = |reply: &Reply| (*reply != Reply::Nil).then(|| reply.number("price"));
        let prices: Vec<_> = replies[20..].iter().map(price).collect();
        assert_eq!(prices, [Some(own), Some(own), None], "in {cache}");
    }
    assert_eq!(node.cache("filtered")["filter"]["active"], true);
}

/// Also shows that a second node of one database loads nothing.
#[track_caller]
fn assert_apart(redis: &Redis, live_url: &str, staging_url: &str) -> [Node; 3] {
    let nodes = [(live_url, LIVE), (staging_url, STAGING), (live_url, LIVE)].map(|(url, own)| {
        let node = node(redis, url);
        assert_serves(&node, own);
        node
    });
    assert_eq!(nodes[2].cache("item")["reads"]["origin"], 0);
    nodes
}

#[test]
fn each_database_has_its_own_rows_absences_and_filter_and_one_del_reaches_both() {
    let redis = Redis::start();
    let databases = [LIVE, STAGING].map(|own| database(Postgres::shared(), own));
    let nodes = assert_apart(&redis, &databases[0].url(), &databases[1].url());

    wait_until_whole(&nodes);
    databases.iter().for_each(|database| database.execute("UPDATE items SET price = price + 1"));
    assert_eq!(nodes[0].call("DEL item:1"), Reply::text(1));
    let prices = nodes.map(|node| node.call("GET item:1").number("price"));
    assert_eq!(prices, [LIVE + 1, STAGING + 1, LIVE + 1]);
}

#[test]
fn each_search_path_has_its_own_whether_the_url_or_the_database_sets_it() {
    let (redis, database) = (Redis::start(), database(Postgres::shared(), LIVE));
    database.execute(&format!("CREATE SCHEMA staging; {}", table("staging.items", STAGING)));
    let url = database.url();
    let _nodes = assert_apart(&redis, &url, &format!("{url}?options=-csearch_path%3Dstaging"));

    database.execute(&format!("ALTER DATABASE {} SET search_path = staging", database.name()));
    assert_serves(&node(&redis, &url), STAGING);
}

/// The two PostgreSQL servers are copies of one data folder, as staging often is of production.
#[test]
fn each_server_behind_one_url_has_its_own() {
    for servers in
        [[Postgres::shared(), &Postgres::start()], [MariaDb::shared(), &MariaDb::start()]]
    {
        let (redis, live) = (Redis::start(), database(servers[0], LIVE));
        let staging = servers[1].database_named(live.name());
        staging.execute(&table("items", STAGING));
        let proxy = Proxy::to(live.port());
        let url = live.url_through(proxy.port());
        let on_live = node(&redis, &url);
        assert_serves(&on_live, LIVE);

        proxy.redirect(staging.port());
        assert_serves(&node(&redis, &url), STAGING);
    }
}

#[test]
fn each_sqlite_file_at_one_path_has_its_own() {
    let (redis, folder) = (Redis::start(), Folder::new());
    let path = |name: &str| folder.path().join(name);
    let url = |name: &str| format!("sqlite://{}", path(name).display());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for (name, own) in [("shop.db", LIVE), ("staging.db", STAGING)] {
        let file = snowshed_origins::Origin::from_url(&url(name)).unwrap();
        runtime.block_on(file.execute(&table("items", own))).unwrap();
    }
    let _nodes = assert_apart(&redis, &url("shop.db"), &url("staging.db"));

    std::fs::rename(path("staging.db"), path("shop.db")).unwrap();
    assert_serves(&node(&redis, &url("shop.db")), STAGING);
}

#[test]
fn each_token_for_an_http_origin_has_its_own() {
    let (redis, origin) = (Redis::start(), HttpOrigin::start());
    let read_as = |tenant: &str| {
        origin.set(1, tenant);
        let config = rows_from(&origin, &format!("headers.authorization = 'Bearer {tenant}'"));
        let node = Node::start(&redis.url(), &config);
        eventually("the node is attached", || node.status()["attached"] == true);
        assert_eq!(node.call("GET row:1"), Reply::text(tenant));
        node
    };
    let _nodes = ["north", "south", "north"].map(read_as);
    assert_eq!(origin.total_loads(), 2);
}

#[test]
fn a_server_that_refuses_the_question_still_works() {
    let (redis, database) = (Redis::start(), database(Postgres::shared(), LIVE));
    database.execute(
        "SET allow_system_table_mods = on; ALTER FUNCTION pg_control_system RENAME TO gone",
    );
    let nodes = [(); 2].map(|()| node(&redis, &database.url()));
    nodes.iter().for_each(|node| assert_serves(node, LIVE));
    assert_eq!(nodes[1].cache("item")["reads"]["origin"], 0);
}

#[test]
fn a_node_that_starts_while_its_database_is_down_gets_shared_hits_and_later_shares_its_loads() {
    let (redis, server) = (Redis::start(), Postgres::start());
    let url = database(&server, LIVE).url();
    let first = node(&redis, &url);
    assert_serves(&first, LIVE);
    let has_key = |pattern| !redis.query::<Vec<String>>(&["KEYS", pattern]).unwrap().is_empty();
    eventually("the identity is recorded", || has_key("snowshed:origin/*"));

    server.stop();
    let second = node(&redis, &url);
    assert_eq!(second.call("GET item:1").number("price"), LIVE);
    assert_eq!(second.cache("filtered")["filter"]["active"], true);
    assert!(matches!(second.call("GET item:2"), Reply::Error(_)));

    server.restart();
    assert_eq!(second.call("GET item:3"), Reply::Nil);
    assert_eq!(first.call("GET item:3"), Reply::Nil);
    assert_eq!(first.cache("item")["reads"]["shared"], 1);
}

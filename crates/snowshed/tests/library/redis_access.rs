//! Getting in to real Redis: URLs, TLS, logins and rights, and servers that can't serve a node.

use std::path::PathBuf;

use snowshed::{Error, Shed, ShedBuilder};
use testkit::{Certificates, Cluster, Folder, OldRedis, PASSWORD, Proxy, Redis, Sentinel, USER};

use crate::fleet::*;
use crate::redis::{all_read, change_all, node, node_with, origin};

/// The rules that the manual gives.
const ACL: &str = "~snowshed:* &snowshed:* +hello +ping +select +info +time +eval +evalsha +script|load \
    +get +mget +getrange +strlen +set +del +unlink +hget +hset +hdel +hstrlen +publish +subscribe +asking +cluster|slots";

/// Two nodes share loads, and hear of invalidations.
async fn works_as_a_fleet(builder: impl Fn() -> ShedBuilder) {
    let origin = origin();
    let ((_, one), (_, other)) =
        (node_with(builder(), &origin).await, node_with(builder(), &origin).await);
    assert_eq!([read(&one, "k").await, read(&other, "k").await], ["v1"; 2]);
    origin.set("k", "v2");
    one.invalidate("k").await.unwrap();
    assert_eq!([read(&other, "k").await, read(&one, "k").await], ["v2"; 2]);
    assert_eq!(origin.calls(), 2);
    one.pin(&keys(0..1)).await.unwrap();
    other.cutover().await.unwrap();
}

/// Why a node with these settings can't be built, or else can't invalidate.
async fn refusal(builder: ShedBuilder) -> String {
    match builder.build() {
        Ok(shed) => shed.invalidate("rows", &[1]).await.unwrap_err().to_string(),
        Err(error) => error.to_string(),
    }
}

#[track_caller]
fn assert_names(error: impl ToString, cause: &str) {
    let error = error.to_string();
    assert!(error.contains(cause) && !error.contains(PASSWORD), "no {cause:?} in {error:?}");
}

#[tokio::test]
async fn tls_works_and_an_unknown_certificate_does_not() {
    let redis = Redis::with_tls();
    works_as_a_fleet(|| Shed::builder().redis(redis.url()).ca_file(Certificates::shared().ca()))
        .await;
    let untrusting = Shed::builder().redis(redis.url()).liveness(seconds(1)).build().unwrap();
    assert!(untrusting.ready().await.is_err());
}

#[tokio::test]
async fn the_documented_acl_is_enough_and_a_wrong_password_is_named_but_not_shown() {
    let redis = Redis::with_acl(ACL);
    works_as_a_fleet(|| Shed::builder().redis(format!("{}/3", redis.url()))).await;
    assert_eq!(redis.query::<Vec<redis::Value>>(&["ACL", "LOG"]).unwrap(), []);
    let error =
        Shed::connect(&redis.url().replace(testkit::PASSWORD, "hunter2")).await.unwrap_err();
    assert_eq!(error.to_string(), "Redis refused the user name or password");
}

#[tokio::test]
async fn a_user_who_lacks_any_right_that_a_node_needs_is_told_which_at_the_start() {
    let redis = Redis::with_acl(ACL);
    // Redis allows `hello` to all, and only a cluster needs the other two.
    let always_needed = |rule: &&str| !["hello", "asking", "cluster|slots"].contains(rule);
    for command in ACL.split(' ').filter_map(|rule| rule.strip_prefix('+')).filter(always_needed) {
        redis.command(&["ACL", "SETUSER", USER, &format!("-{command}")]);
        let error = Shed::connect(&format!("{}/3", redis.url())).await.expect_err(command);
        assert_names(error, command.split('|').next().unwrap());
        redis.command(&["ACL", "SETUSER", USER, &format!("+{command}")]);
    }
    assert_names(refusal(Shed::builder().redis(redis.url()).namespace("other")).await, "key");
}

#[tokio::test]
async fn a_node_attaches_once_its_user_is_given_the_missing_right() {
    let redis = Redis::with_acl("~* &* +@all -hdel");
    let shed = Shed::builder().redis(redis.url()).build().unwrap();
    let _rows = in_batches(shed.cache("rows"), &origin());
    assert_names(shed.invalidate("rows", &[1]).await.unwrap_err(), "hdel");
    assert!(!shed.status().attached);
    redis.command(&["ACL", "SETUSER", USER, "+hdel"]);
    testkit::eventually_async("it attaches", async || shed.status().attached).await;
}

#[tokio::test]
async fn a_redis_older_than_7_is_refused_by_name() {
    let old = OldRedis::start();
    let error = Shed::connect(&old.url()).await.unwrap_err();
    assert!(matches!(error, Error::Invalid(_)));
    assert_names(error, "needs 7.0 or later");
}

#[tokio::test]
async fn valkey_urls_reach_the_same_fleet() {
    let (plain, tls) = (Redis::start(), Redis::with_tls());
    let valkey = |redis: &Redis| Shed::builder().redis(redis.url().replace("redis", "valkey"));
    let origin = origin();
    read(&node(plain.url(), &origin).await, "k").await;
    read(&node_with(valkey(&plain), &origin).await.1, "k").await;
    assert_eq!(origin.calls(), 1);
    works_as_a_fleet(|| valkey(&tls).ca_file(Certificates::shared().ca())).await;
}

#[tokio::test]
async fn a_client_certificate_is_shown_however_its_files_were_saved() {
    let (redis, ours, folder) = (Redis::with_mutual_tls(), Certificates::shared(), Folder::new());
    let builder = || Shed::builder().redis(redis.url()).ca_file(ours.ca());
    let untidy = |name, path: PathBuf| {
        let text = std::fs::read_to_string(path).unwrap().replace('\n', " \r\n  ");
        folder.write(name, format!("\u{feff}{text}\r\n"))
    };
    let (cert, key) = (untidy("cert", ours.cert()), untidy("key", ours.key()));
    works_as_a_fleet(|| builder().cert(&cert).key(&key)).await;

    let others = Certificates::generate();
    for (builder, cause) in [
        (builder(), "client certificate"),
        (builder().cert(&cert), "cert and key must be given together"),
        (builder().cert(&cert).key(others.key()), "not the key of cert"),
        (builder().cert(&cert).key(&cert), "no unencrypted key"),
        (Shed::builder().redis("redis://127.0.0.1:0").cert(&cert).key(&key), "rediss"),
    ] {
        assert_names(refusal(builder).await, cause);
    }
}

#[tokio::test]
async fn a_client_certificate_may_be_replaced_while_the_node_runs() {
    let (redis, ours, folder) = (Redis::with_mutual_tls(), Certificates::shared(), Folder::new());
    let install = |from: &Certificates| {
        [("cert", from.cert()), ("key", from.key())]
            .map(|(name, path)| folder.write(name, std::fs::read(path).unwrap()))
    };
    let [cert, key] = install(&Certificates::generate());
    let builder = Shed::builder().redis(redis.url()).ca_file(ours.ca());
    let shed = builder.cert(&cert).key(&key).build().unwrap();
    assert!(shed.invalidate("rows", &[1]).await.is_err());
    install(ours);
    let is_let_in = async || shed.invalidate("rows", &[1]).await.is_ok();
    testkit::eventually_async("Redis takes the new certificate", is_let_in).await;
}

#[tokio::test]
async fn sentinels_may_have_a_password_of_their_own() {
    let primary = Redis::with_acl(ACL);
    let sentinel = Redis::sentinel_with_password(&primary, "watchword");
    let (port, name) = (sentinel.port(), Sentinel::NAME);
    let url = format!("redis+sentinel://{USER}:{PASSWORD}@127.0.0.1:{port}/{name}");
    let builder = || Shed::builder().redis(&url);
    works_as_a_fleet(|| builder().sentinel_password("watchword")).await;
    assert_names(refusal(builder()).await, "sentinel_password");
    assert_names(refusal(builder().sentinel_password(PASSWORD)).await, "sentinel_password");

    let as_primary = format!("redis://:watchword@127.0.0.1:{port}");
    assert_names(Shed::connect(&as_primary).await.unwrap_err(), "needs +sentinel");
}

#[tokio::test]
async fn a_cluster_given_as_one_server_is_treated_as_a_cluster() {
    let (cluster, origin) = (Cluster::start(), origin());
    let url = |index: usize| cluster.nodes()[index].url();
    let (one, other) = (node(url(0), &origin).await, node(cluster.url(), &origin).await);
    all_read(&one, "v1").await;
    all_read(&other, "v1").await;
    assert_eq!(origin.total_loads(), 200);
    change_all(&one, &origin, "v2").await;
    all_read(&other, "v2").await;

    // This writer's first call is made before it has heard from the server.
    keys(0..200).iter().for_each(|key| origin.set(key, "v3"));
    let writer = Shed::builder().redis(url(cluster.nodes().len() - 1)).build().unwrap();
    writer.invalidate("rows", &keys(0..200)).await.unwrap();
    all_read(&one, "v3").await;
}

#[tokio::test]
async fn every_script_is_sent_with_a_key() {
    let redis = Redis::with(&["--slowlog-log-slower-than", "0", "--slowlog-max-len", "100000"]);
    let proxy = Proxy::to(redis.port());
    let identifications = proxy.count("Says which primary this is");
    works_as_a_fleet(|| Shed::builder().redis(redis.url_through(proxy.port()))).await;
    assert!(identifications.tripped());

    type Logged = (u64, u64, u64, Vec<Vec<u8>>, String, String);
    let log: Vec<Logged> = redis.query(&["SLOWLOG", "GET", "-1"]).unwrap();
    let commands = log.into_iter().map(|logged| logged.3);
    let scripts: Vec<_> = commands.filter(|words| words[0].starts_with(b"EVAL")).collect();
    assert!(scripts.len() > 10 && scripts.iter().all(|words| words[2] != b"0"));
}

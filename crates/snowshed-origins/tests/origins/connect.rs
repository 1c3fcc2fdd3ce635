//! URLs, TLS, and databases that are down or come back.

use snowshed_origins::{Origin, OriginSettings};
use testkit::{Certificates, MariaDb, PASSWORD, Postgres};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};

use crate::fixture::*;

#[test]
fn a_wrong_url_is_refused_without_showing_its_password() {
    for (url, why) in [
        ("app:SECRET@db/shop", "must start with one of postgres://"),
        ("postgres://app:SECRET/x@db/shop", "percent-encode"),
        ("postgres://app:1/SECRET@db/shop", "percent-encode"),
        ("mysql://app:1?SECRET@db/shop", "percent-encode"),
        ("postgres://app:x@y/SECRET@db/shop", "percent-encode"),
        ("mysql://app:x@y#SECRET@db/shop", "percent-encode"),
        ("postgres://app:SECRET@db/shop?sslmode=on", "verify-full"),
        ("postgres://app:SECRET@db/shop?sslmod=require", "`sslmod`"),
        ("https://db/?token=SECRET", "`path`"),
        ("sqlite://:memory:", "path of a file"),
    ] {
        assert_fails(Origin::from_url(&url.replace("SECRET", PASSWORD)), why);
    }
    let origin =
        Origin::from_url(" postgresql://app@/shop?password=x&host=/run/postgresql\n").unwrap();
    assert_eq!(origin.to_string(), "postgres://app@/run/postgresql:5432/shop");
    let zoned = OriginSettings {
        url: "sqlite://a.db".into(),
        timezone: Some("Mars".into()),
        ..Default::default()
    };
    assert_fails(Origin::open(&zoned), "`Mars` is not a time zone");
}

async fn assert_heals(url: String, stop: impl Fn(), restart: impl Fn()) {
    let db = Db::at(url, ());
    db.run("CREATE TABLE t (k int); INSERT INTO t VALUES (1)").await;
    let source = db.source("SELECT k FROM t WHERE k IN (:keys)", INT);
    let loads =
        async || futures_util::future::join_all((0..4).map(|_| load(&source, &["1"]))).await;
    assert_eq!(loads().await, [[r#"{"k":1}"#]; 4]);
    restart();
    assert_eq!(loads().await, [[r#"{"k":1}"#]; 4]);
    stop();
    assert_fails(
        try_load(&source, &["1"], &call()).await,
        &format!("can't connect to {}", db.origin),
    );
    restart();
    assert_eq!(loads().await, [[r#"{"k":1}"#]; 4]);
}

#[tokio::test]
async fn postgres_may_restart() {
    let server = Postgres::start();
    assert_heals(server.database().url(), || server.stop(), || server.restart()).await;
}

#[tokio::test]
async fn mariadb_may_restart() {
    let server = MariaDb::start();
    assert_heals(server.database().url(), || server.stop(), || server.restart()).await;
}

#[tokio::test]
async fn a_wrong_password_is_named_but_not_shown() {
    for db in [Db::postgres(), Db::pgbouncer(), Db::mariadb()] {
        let origin = Origin::from_url(&db.url.replace(PASSWORD, &format!("{PASSWORD}x"))).unwrap();
        assert_fails(
            origin.rows("SELECT 1").await,
            db.pick("authentication failed", "Access denied", ""),
        );
    }
}

#[tokio::test]
async fn tls_follows_sslmode() {
    let (trusted, stranger) = (Certificates::shared().ca(), Certificates::generate());
    for db in [Db::postgres(), Db::mariadb()] {
        let encrypted = async |parameters: &str| {
            Db::at(format!("{}?{parameters}", db.url), ()).is_encrypted().await
        };
        assert!(!encrypted("sslmode=disable").await.unwrap());
        assert!(encrypted("").await.unwrap());
        assert!(encrypted("sslmode=require").await.unwrap());
        assert!(
            encrypted(&format!("sslmode=verify-full&sslrootcert={}", trusted.display()))
                .await
                .unwrap()
        );
        assert!(
            encrypted(&format!("ssl-mode=VERIFY_CA&ssl-ca={}", trusted.display())).await.unwrap()
        );
        assert_fails(encrypted("sslmode=verify-full").await, "certificate");
        assert_fails(
            encrypted(&format!("sslmode=require&sslrootcert={}", stranger.ca().display())).await,
            "certificate",
        );
        assert_fails(encrypted("sslrootcert=/no/such.pem").await, "/no/such.pem");
    }
    let plain = Db::pgbouncer();
    let origin = Origin::from_url(&format!("{}?sslmode=require", plain.url)).unwrap();
    assert_fails(origin.rows("SELECT 1").await, "doesn't offer TLS");
}

#[tokio::test]
async fn verify_full_checks_the_name() {
    for db in [Db::postgres(), Db::mariadb()] {
        // A relay gives the server a loopback address that its certificate lacks.
        let relay = TcpListener::bind("127.0.0.2:0").await.unwrap();
        let server = db.url.split(['@', '/']).nth(3).unwrap().to_owned();
        let url = db.url.replace(&server, &relay.local_addr().unwrap().to_string());
        tokio::spawn(async move {
            while let Ok((mut client, _)) = relay.accept().await {
                let mut server = TcpStream::connect(&server).await.unwrap();
                tokio::spawn(async move { copy_bidirectional(&mut client, &mut server).await });
            }
        });
        let ca = Certificates::shared().ca();
        let open = |mode| {
            Origin::from_url(&format!("{url}?sslmode={mode}&sslrootcert={}", ca.display())).unwrap()
        };
        assert_fails(open("verify-full").rows("SELECT 1").await, "not valid for name");
        open("verify-ca").rows("SELECT 1").await.unwrap();
    }
}

#[tokio::test]
async fn reads_neither_create_nor_change_an_sqlite_file() {
    let db = Db::sqlite();
    let source = db.source("SELECT k FROM t WHERE k IN (:keys)", INT);
    assert_fails(try_load(&source, &["1"], &call()).await, "no such file");
    assert!(!std::fs::exists(&db.url["sqlite://".len()..]).unwrap());
    db.run("PRAGMA journal_mode = WAL; CREATE TABLE t (k int); INSERT INTO t VALUES (1)").await;
    assert_eq!(load(&source, &["1"]).await, [r#"{"k":1}"#]);
    assert_fails(db.origin.rows("DELETE FROM t").await, "readonly");
}

#[tokio::test]
async fn an_sqlite_file_may_be_replaced() {
    let (old, new) = (Db::sqlite(), Db::sqlite());
    old.run("CREATE TABLE t (k int)").await;
    new.run("CREATE TABLE t (k int); INSERT INTO t VALUES (1)").await;
    let source = old.source("SELECT k FROM t WHERE k IN (:keys)", INT);
    assert_eq!(load(&source, &["1"]).await, ["absent"]);
    std::fs::rename(&new.url["sqlite://".len()..], &old.url["sqlite://".len()..]).unwrap();
    assert_eq!(load(&source, &["1"]).await, [r#"{"k":1}"#]);
}

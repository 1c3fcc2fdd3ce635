//! URLs as frameworks write them.

use std::path::Path;

use snowshed_origins::{Origin, anchor_url};
use testkit::{Certificates, PASSWORD, Postgres, Proxy, USER, free_port};

use crate::fixture::*;

/// The URL of `db` with another scheme, and with parameters.
fn respelt(db: &Db, scheme: &str, parameters: &str) -> Db {
    Db::at(format!("{scheme}:{}?{parameters}", db.url.split_once(':').unwrap().1), ())
}

#[tokio::test]
async fn a_framework_s_url_reaches_the_same_database() {
    let postgres = [
        ("postgresql+psycopg", "keepalives=1&keepalives_idle=30&gssencmode=disable"),
        ("postgis", "target_session_attrs=read-write&connect_timeout=5"),
        ("postgresql", "pgbouncer=true&connection_limit=1&pool_timeout=20"),
        ("jdbc:postgresql", "ApplicationName=shop&prepareThreshold=0&targetServerType=primary"),
    ];
    let mysql = [
        ("mysql2", "encoding=utf8mb4&pool=5&reconnect=true"),
        ("mysql+pymysql", "charset=utf8mb4"),
        ("mysql", "parseTime=true&loc=Local&connection_limit=3"),
        ("jdbc:mariadb", "useUnicode=true&characterEncoding=UTF-8&allowPublicKeyRetrieval=true"),
    ];
    for (db, spellings) in [(Db::postgres(), postgres), (Db::mariadb(), mysql)] {
        db.run("CREATE TABLE t (k int); INSERT INTO t VALUES (7)").await;
        for (scheme, parameters) in spellings {
            let other = respelt(&db, scheme, parameters);
            assert_eq!(other.number("SELECT k FROM t").await, 7, "{scheme}");
            assert_eq!(other.origin.identity(), db.origin.identity());
        }
        let (scheme, place) = db.url.split_once(&format!("{USER}:{PASSWORD}@")).unwrap();
        let jdbc = Db::at(format!("jdbc:{scheme}{place}?user={USER}&password={PASSWORD}"), ());
        assert_eq!(jdbc.number("SELECT k FROM t").await, 7);
        assert!(!jdbc.origin.identity().contains(PASSWORD));
    }
    let go = Origin::from_url("mysql://app:x@tcp(db:3307)/shop?parseTime=true").unwrap();
    assert_eq!(go.to_string(), "mysql://app@db:3307/shop");
}

#[test]
fn what_is_misspelt_or_cannot_be_honoured_is_still_refused() {
    for (url, why) in [
        ("postgres://app@db/shop?shema=sales", "`shema`"),
        ("mysql://app@db/shop?currentSchema=sales", "`currentSchema`"),
        ("mysql://app@db/shop?tls=custom", "`tls`"),
        ("postgres://app@db/shop?sslaccept=strikt", "`sslaccept`"),
        ("postgres://app@db/shop?target_session_attrs=writable", "read-write"),
        ("postgres://app@db/shop?gssencmode=require", "GSSAPI"),
        ("postgres://app@/shop?host=a,b,c&port=1,2", "2 ports for 3 hosts"),
        ("mysql://app@db/shop?serverTimezone=Mars", "not a time zone"),
        ("https://db/?ssl=true", "`ssl`"),
        ("prisma+postgres://db/", "must start with"),
        ("file:shop.db?imutable=1", "`imutable`"),
        ("file:shop?mode=memory", "path of a file"),
    ] {
        assert_fails(Origin::from_url(url), why);
    }
}

#[test]
fn a_password_after_a_semicolon_is_refused_and_not_shown() {
    for before in ["/t?user=a;password", "/t;user=a;Password", ";password", "/t?ssl=true;password"]
    {
        let url = format!("jdbc:mysql://127.0.0.1{before}={PASSWORD}");
        assert_fails(Origin::from_url(&url), "join them with `&`");
    }
}

#[tokio::test]
async fn each_client_s_way_to_ask_for_tls_is_honoured() {
    let ca = Certificates::shared().ca();
    for db in [Db::postgres(), Db::mariadb()] {
        let encrypted = async |parameters: &str| {
            Db::at(format!("{}?{parameters}", db.url), ()).is_encrypted().await
        };
        for parameters in ["ssl=false", "useSSL=false", "tls=false", "sslMode=DISABLED"] {
            assert!(!encrypted(parameters).await.unwrap(), "{parameters}");
        }
        let prisma = format!("sslaccept=strict&sslcert={}", ca.display());
        for parameters in ["ssl=true", "tls=skip-verify", "sslaccept=accept_invalid_certs", &prisma]
        {
            assert!(encrypted(parameters).await.unwrap(), "{parameters}");
        }
        for parameters in [
            "sslaccept=strict",
            "tls=true",
            r#"ssl={"rejectUnauthorized":true}"#,
            "useSSL=true&verifyServerCertificate=true",
        ] {
            assert_fails(encrypted(parameters).await, "certificate");
        }
    }
    let plain = Db::pgbouncer();
    assert_fails(respelt(&plain, "postgres", "ssl=true").is_encrypted().await, "doesn't offer TLS");
}

#[tokio::test]
async fn a_schema_in_the_url_is_searched_also_behind_a_pooler() {
    for db in [Db::postgres(), Db::pgbouncer()] {
        db.run(
            r#"CREATE TABLE t AS SELECT 1 k, 'public' s;
            CREATE SCHEMA sales; CREATE TABLE sales.t AS SELECT 1 k, 'sales' s;
            CREATE SCHEMA "It's"; CREATE TABLE "It's".t AS SELECT 1 k, 'odd' s"#,
        )
        .await;
        for (parameters, found) in [
            ("schema=sales&pgbouncer=true", "sales"),
            ("schema=It's", "odd"),
            ("currentSchema=missing,%20SALES,public", "sales"),
            ("search_path=%22It's%22", "odd"),
            ("", "public"),
        ] {
            let other = respelt(&db, "postgres", parameters);
            let source = other.source("SELECT k, s FROM t WHERE k IN (:keys)", INT);
            for _ in 0..5 {
                assert_eq!(load(&source, &["1"]).await, [format!(r#"{{"k":1,"s":"{found}"}}"#)]);
            }
            other.run(&format!("SELECT 1 / count(*) FROM t WHERE s = '{found}'")).await;
            assert_eq!(other.origin.identity() == db.origin.identity(), parameters.is_empty());
        }
    }
}

#[tokio::test]
async fn the_url_s_time_zone_is_that_of_times_without_one() {
    let db = Db::mariadb();
    db.run("CREATE TABLE t (k int, at datetime); INSERT INTO t VALUES (1, '2030-01-01 08:00')")
        .await;
    for zone in ["serverTimezone=Asia/Shanghai", "serverTimezone=GMT%2B8", "timezone=%2B08:00"] {
        let source =
            respelt(&db, "mysql", zone).source("SELECT k, at FROM t WHERE k IN (:keys)", INT);
        assert_eq!(load(&source, &["1"]).await, [r#"{"k":1,"at":"2030-01-01T00:00:00Z"}"#]);
    }
}

#[tokio::test]
async fn a_host_that_is_down_or_silent_is_passed_over() {
    for db in [Db::postgres(), Db::mariadb()] {
        let server = db.url.split(['@', '/']).nth(3).unwrap();
        let silent = Proxy::to(server.rsplit(':').next().unwrap().parse().unwrap());
        silent.silence();
        let hosts = format!("127.0.0.1:{},127.0.0.1:{},{server}", free_port(), silent.port());
        let several = Db::at(db.url.replace(server, &hosts), ());
        for _ in 0..3 {
            several.run("SELECT 1").await;
        }
        assert_eq!(silent.connections(), 1);
    }
}

#[tokio::test]
async fn target_session_attrs_picks_among_the_hosts() {
    let (reading, writing) = (Postgres::start(), Postgres::shared());
    let database = reading.database();
    database.execute("ALTER DATABASE postgres SET default_transaction_read_only = on");
    let port = async |ports: &[u16], wanted: &str| {
        let ports: Vec<_> = ports.iter().map(u16::to_string).collect();
        let (hosts, ports) = (vec!["127.0.0.1"; ports.len()].join(","), ports.join(","));
        let url = format!(
            "postgres://{USER}:{PASSWORD}@/postgres?host={hosts}&port={ports}&target_session_attrs={wanted}"
        );
        let rows = Origin::from_url(&url)?.rows("SELECT inet_server_port()").await;
        rows.map(|rows| rows[0][0].as_ref().unwrap().parse::<u16>().unwrap())
    };
    let (reading, writing) = (reading.port(), writing.port());
    assert_eq!(port(&[reading, writing], "any").await.unwrap(), reading);
    assert_eq!(port(&[reading, writing], "read-write").await.unwrap(), writing);
    assert_eq!(port(&[writing, reading], "read-only").await.unwrap(), reading);
    assert_eq!(port(&[writing], "prefer-standby").await.unwrap(), writing);
    assert_fails(port(&[reading], "read-write").await, "the server is read-only");
    assert_fails(port(&[reading, writing], "standby").await, "not a standby");
}

#[tokio::test]
async fn an_sqlite_file_may_be_named_in_any_framework_s_way() {
    for (url, path) in [
        ("file:./app.db", "/srv/./app.db"),
        ("file:my%20app.db?mode=ro&cache=shared&_fk=1", "/srv/my app.db"),
        ("file:///data/app.db?connection_limit=1", "/data/app.db"),
        ("jdbc:sqlite:app.db", "/srv/app.db"),
        ("sqlite3:db/app.db", "/srv/db/app.db"),
        ("sqlite:///./app.db", "/srv/./app.db"),
        ("sqlite+aiosqlite:///app.db", "/srv/app.db"),
        ("sqlite:////data/app.db", "/data/app.db"),
        ("sqlite:///data/app.db", "/data/app.db"),
    ] {
        assert_eq!(anchor_url(url, Path::new("/srv")), format!("sqlite://{path}"));
    }
    let db = Db::sqlite();
    db.run("CREATE TABLE t (k int); INSERT INTO t VALUES (7)").await;
    assert_eq!(respelt(&db, "file", "mode=ro").number("SELECT k FROM t").await, 7);
}

use std::net::TcpStream;
use std::process::Command;

use testkit::{Certificates, MariaDb, PASSWORD, PgBouncer, Postgres, Process, USER, Usage};

fn output(command: &mut Command) -> String {
    let client = Process::spawn(command);
    assert!(client.wait().success());
    client.stdout().trim().to_owned()
}

fn psql(url: &str, sql: &str) -> String {
    output(Command::new("psql").args(["-XAt", url, "-c", sql]))
}

#[test]
fn postgres_serves_tls_and_pgbouncer_counts_queries_and_restarts_with_its_data() {
    let postgres = Postgres::start();
    let database = postgres.database();
    database.execute(
        "CREATE TABLE item (id int, name text); INSERT INTO item VALUES (1, E'é\\n'), (2, NULL)",
    );
    database.reset_usage();

    let tls = format!(
        "{}?sslmode=verify-full&sslrootcert={}",
        database.url(),
        Certificates::shared().ca().display()
    );
    assert_eq!(psql(&tls, "SELECT id FROM item"), "1\n2");
    assert_eq!(psql(&PgBouncer::start(&database).url(), "SELECT id FROM item WHERE id = 2"), "2");
    assert_eq!(database.usage("FROM item"), Usage { queries: 2, rows: 3 });

    postgres.stop();
    assert!(TcpStream::connect(("127.0.0.1", postgres.port())).is_err());
    postgres.restart();
    assert_eq!(database.query("SELECT * FROM item"), [["1", "é\n"], ["2", "NULL"]]);
}

#[test]
fn mariadb_serves_tls_and_restarts_with_its_data() {
    let mariadb = MariaDb::start();
    let database = mariadb.database();
    database.execute(
        "CREATE TABLE item (id int, name text); INSERT INTO item VALUES (1, 'é'), (2, NULL)",
    );
    mariadb.restart();
    assert_eq!(database.query("SELECT * FROM item"), [["1", "é"], ["2", "NULL"]]);

    let version = output(
        Command::new("mariadb")
            .args([
                "--no-defaults",
                "-h127.0.0.1",
                &format!("-P{}", mariadb.port()),
                "--ssl-verify-server-cert",
            ])
            .arg(format!("--ssl-ca={}", Certificates::shared().ca().display()))
            .args([
                &format!("-u{USER}"),
                &format!("-p{PASSWORD}"),
                "-NBe",
                "SHOW STATUS LIKE 'Ssl_version'",
            ]),
    );
    assert!(version.contains("TLSv1"), "{version}");
}

//! PostgreSQL with TLS, a password, and its own count of queries.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use crate::port::Port;
use crate::process::{Signal, run};
use crate::server::{Server, program};
use crate::{Certificates, Folder, PASSWORD, USER, sql};

const INITDB: &str = "--pgdata=data --pwfile=password --auth-local=trust --auth-host=scram-sha-256 \
    --encoding=UTF8 --locale=C --no-sync --wal-segsize=1";
const SETTINGS: &str = "listen_addresses=127.0.0.1 max_connections=300 shared_buffers=64MB timezone=UTC \
    fsync=off synchronous_commit=off full_page_writes=off autovacuum=off jit=off dynamic_shared_memory_type=mmap \
    max_wal_size=256MB shared_preload_libraries=pg_stat_statements \
    ssl=on ssl_cert_file=../server.pem ssl_key_file=../server.key";

/// A PostgreSQL server. It takes plain and TLS connections ([`Certificates::shared`]) from the superuser [`USER`].
#[derive(Clone)]
pub struct Postgres(Arc<Server>);

impl Postgres {
    /// Starts a server of the test's own, for a test that stops it. Others use [`shared`](Self::shared).
    pub fn start() -> Self {
        let version = run(Command::new(program("postgres")).arg("--version"));
        let folder = Folder::from_template((version, INITDB, USER, PASSWORD), |folder| {
            folder.write("password", PASSWORD);
            run(folder
                .unprivileged(program("initdb"))
                .args(["--username", USER])
                .args(INITDB.split(' ')));
        });
        Certificates::shared().copy_to(&folder);
        for private in [".", "data", "server.key"] {
            let mode = if private == "server.key" { 0o600 } else { 0o700 };
            std::fs::set_permissions(folder.path().join(private), Permissions::from_mode(mode))
                .expect("chmod");
        }
        let port = Port::claim();
        let mut command = folder.unprivileged(program("postgres"));
        command.args(["-D", "data", "-p", &port.number.to_string(), "-k"]).arg(folder.path());
        command.args(SETTINGS.split(' ').map(|setting| format!("--{setting}")));
        // SIGKILL would leave its shared memory behind.
        let postgres = Self(Arc::new(Server::spawn(command, Signal::QUIT, folder, port)));
        postgres.wait_until_ready();
        postgres.named("postgres").execute("CREATE EXTENSION pg_stat_statements");
        postgres
    }

    /// The one server that this process's tests share.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Postgres> = LazyLock::new(Postgres::start);
        &SHARED
    }

    /// Creates an empty database, which keeps the server alive.
    pub fn database(&self) -> PostgresDatabase {
        let name = sql::fresh_name();
        self.named("postgres").execute(&format!("CREATE DATABASE {name}"));
        self.named(&name)
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.0.port.number
    }

    /// Shuts down, ending every connection.
    pub fn stop(&self) {
        self.0.stop(Signal::INT);
    }

    /// Stops the server if it runs, and starts it on the same port with the same data.
    pub fn restart(&self) {
        self.stop();
        self.0.respawn();
        self.wait_until_ready();
    }

    fn wait_until_ready(&self) {
        self.0.process().wait_for_output("ready to accept connections");
    }

    fn named(&self, name: &str) -> PostgresDatabase {
        PostgresDatabase { server: self.clone(), name: name.to_owned() }
    }
}

/// What PostgreSQL counted for some statements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// How many times they ran to the end.
    pub queries: u64,
    /// How many rows they returned or changed.
    pub rows: u64,
}

/// One database on a [`Postgres`] server.
#[derive(Clone)]
pub struct PostgresDatabase {
    server: Postgres,
    name: String,
}

impl PostgresDatabase {
    /// `postgres://USER:PASSWORD@127.0.0.1:PORT/NAME`.
    pub fn url(&self) -> String {
        self.url_through(self.port())
    }

    /// The URL with another port, such as a proxy's.
    pub fn url_through(&self, port: u16) -> String {
        format!("postgres://{USER}:{PASSWORD}@127.0.0.1:{port}/{}", self.name)
    }

    /// The database's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The server's port.
    pub fn port(&self) -> u16 {
        self.server.port()
    }

    /// Runs one or more statements.
    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.query(sql);
    }

    /// Runs a query, and gives its rows as text. NULL is `"NULL"`.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<Vec<String>> {
        let mut psql = Command::new(program("psql"));
        psql.args("-X -q -A -t -0 -F \x1f -P null=NULL -v ON_ERROR_STOP=1".split(' '));
        psql.args(["-U", USER, "-d", &self.name, "-p", &self.port().to_string(), "-h"]);
        psql.arg(self.server.0.folder.path()).env("PGCLIENTENCODING", "UTF8");
        let output = sql::execute(&mut psql, sql);
        output
            .split_terminator('\0')
            .map(|row| row.split('\x1f').map(str::to_owned).collect())
            .collect()
    }

    /// Runs a query that gives one value.
    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        sql::only_value(self.query(sql))
    }

    /// The `pg_stat_statements` totals of this database's statements that contain `text`, where constants
    /// read `$1`, `$2` and so on.
    pub fn usage(&self, text: &str) -> Usage {
        let totals = self.server.named("postgres").query(&format!(
            "SELECT coalesce(sum(calls), 0), coalesce(sum(rows), 0) FROM pg_stat_statements
             WHERE dbid = ({}) AND strpos(query, '{}') > 0",
            self.oid_query(),
            text.replace('\'', "''"),
        ));
        let total = |column: usize| totals[0][column].parse().expect("a count");
        Usage { queries: total(0), rows: total(1) }
    }

    /// Sets this database's [`usage`](Self::usage) back to zero.
    pub fn reset_usage(&self) {
        self.server
            .named("postgres")
            .execute(&format!("SELECT pg_stat_statements_reset(0, ({}))", self.oid_query()));
    }

    fn oid_query(&self) -> String {
        format!("SELECT oid FROM pg_database WHERE datname = '{}'", self.name)
    }
}

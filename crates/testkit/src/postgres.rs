//! PostgreSQL with TLS, a password, and its own count of queries. `SNOWSHED_TEST_POSTGRES` names
//! the folder of another version's programs.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::LazyLock;

use crate::port::Port;
use crate::process::{Signal, run};
use crate::server::{Server, program};
use crate::sql::{Database, Dialect, SqlServer};
use crate::{Certificates, Folder, PASSWORD, USER};

const INITDB: &str = "--pgdata=data --pwfile=password --auth-local=trust --auth-host=scram-sha-256 \
    --encoding=UTF8 --locale=C --no-sync --wal-segsize=1";
const SETTINGS: &str = "listen_addresses=127.0.0.1 max_connections=300 shared_buffers=64MB timezone=UTC \
    fsync=off synchronous_commit=off full_page_writes=off autovacuum=off jit=off dynamic_shared_memory_type=mmap \
    max_replication_slots=100 max_wal_senders=100 shared_preload_libraries=pg_stat_statements \
    ssl=on ssl_cert_file=../server.pem ssl_key_file=../server.key";
/// These go in a file, so that `ALTER SYSTEM` can change them.
const ALTERABLE: &str = "wal_level = logical\nmax_wal_size = 256MB\n";

static DIALECT: Dialect = Dialect {
    scheme: "postgres",
    system: "postgres",
    stop: Signal::INT,
    ready: "ready to accept",
    client,
    separators: ['\0', '\x1f'],
};

/// PostgreSQL servers.
pub enum Postgres {}

impl Postgres {
    /// Starts a server of the test's own, for a test that stops it. Others use [`shared`](Self::shared).
    pub fn start() -> SqlServer {
        Self::start_with(Certificates::shared())
    }

    /// The same, with certificates of the test's own.
    pub fn start_with(certificates: &Certificates) -> SqlServer {
        let version = run(Command::new(program("postgres")).arg("--version"));
        let folder = Folder::from_template((version, INITDB, USER, PASSWORD), |folder| {
            folder.write("password", PASSWORD);
            run(folder
                .unprivileged(program("initdb"))
                .args(["--username", USER])
                .args(INITDB.split(' ')));
        });
        folder.write("data/postgresql.auto.conf", ALTERABLE);
        let postgres = Self::run_in(folder, certificates);
        postgres.system().execute("CREATE EXTENSION pg_stat_statements");
        postgres
    }

    /// Starts a standby of the server at `port`.
    pub fn replica_of(port: u16) -> SqlServer {
        let folder = Folder::new();
        run(folder
            .unprivileged(program("pg_basebackup"))
            .args("--pgdata=data --checkpoint=fast --no-sync --write-recovery-conf".split(' '))
            .arg(format!(
                "--dbname=postgres://{USER}:{PASSWORD}@127.0.0.1:{port}?sslmode=disable"
            )));
        Self::run_in(folder, Certificates::shared())
    }

    fn run_in(folder: Folder, certificates: &Certificates) -> SqlServer {
        certificates.copy_to(&folder);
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
        SqlServer::once_ready(Server::spawn(command, Signal::QUIT, folder, port), &DIALECT)
    }

    /// The path of one of the programs that come with the server.
    pub fn program(name: &str) -> std::path::PathBuf {
        program(name)
    }

    /// The one server that this process's tests share.
    pub fn shared() -> &'static SqlServer {
        static SHARED: LazyLock<SqlServer> = LazyLock::new(Postgres::start);
        &SHARED
    }
}

fn client(server: &Server, database: &str) -> Command {
    let mut psql = Command::new(program("psql"));
    psql.args("-X -q -A -t -0 -F \x1f -P null=NULL -v ON_ERROR_STOP=1".split(' '));
    psql.args(["-U", USER, "-d", database, "-p", &server.port.number.to_string(), "-h"]);
    psql.arg(server.folder.path()).env("PGCLIENTENCODING", "UTF8");
    psql
}

/// What PostgreSQL counted for some statements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// How many times they ran to the end.
    pub queries: u64,
    /// How many rows they returned or changed.
    pub rows: u64,
}

impl Database {
    /// PostgreSQL's `pg_stat_statements` totals of this database's statements that contain `text`, where constants
    /// read `$1`, `$2` and so on.
    pub fn usage(&self, text: &str) -> Usage {
        let totals = self.server.system().query(&format!(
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
            .system()
            .execute(&format!("SELECT pg_stat_statements_reset(0, ({}))", self.oid_query()));
    }

    fn oid_query(&self) -> String {
        format!("SELECT oid FROM pg_database WHERE datname = '{}'", self.name())
    }
}

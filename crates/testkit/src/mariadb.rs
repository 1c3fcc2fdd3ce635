//! MariaDB with TLS, a password and a binary log. `SNOWSHED_TEST_MYSQL` names a folder of MySQL's programs, to run
//! in its place.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::port::Port;
use crate::process::{Signal, run};
use crate::server::{Server, program};
use crate::sql::{Database, Dialect, SqlServer};
use crate::{Certificates, Folder, PASSWORD, USER};

const STORAGE: &str = "--no-defaults --innodb-buffer-pool-size=32M --innodb-flush-log-at-trx-commit=0 \
    --innodb-flush-method=nosync --innodb-doublewrite=0 --innodb-use-native-aio=0";
const MARIADB: &str = "--innodb-log-file-size=8M --debug-no-sync";
const MYSQL: &str = "--innodb-redo-log-capacity=8M --mysqlx=OFF --user=root \
    --gtid-mode=ON --enforce-gtid-consistency=ON";
// `--user=root` lets root run the server; for anyone else it is a warning.
const SETTINGS: &str = "--user=root --bind-address=127.0.0.1 --skip-name-resolve --max-connections=300 \
    --character-set-server=utf8mb4 --collation-server=utf8mb4_general_ci --default-time-zone=+00:00 \
    --log-bin=binlog --binlog-format=ROW --sync-binlog=0 --log-bin-trust-function-creators=1 --loose-userstat \
    --ssl-cert=../server.pem --ssl-key=../server.key";

static DIALECT: Dialect = Dialect {
    scheme: "mysql",
    system: "mysql",
    stop: Signal::TERM,
    ready: "ready for connections",
    client,
    separators: ['\n', '\t'],
};

/// MariaDB servers. Their default collation ignores case and accents.
pub enum MariaDb {}

impl MariaDb {
    /// Starts a server of the test's own, for a test that stops it. Others use [`shared`](Self::shared).
    pub fn start() -> SqlServer {
        Self::start_with(Certificates::shared())
    }

    /// The same, with certificates of the test's own.
    pub fn start_with(certificates: &Certificates) -> SqlServer {
        let (server, own) = match mysql_program("mysqld") {
            Some(mysqld) => (mysqld, MYSQL),
            None => (program("mariadbd"), MARIADB),
        };
        let storage = || STORAGE.split(' ').chain(own.split(' '));
        let version = run(Command::new(&server).arg("--version"));
        let folder = Folder::from_template((version, STORAGE, own), |folder| {
            let (installer, options) = match Self::is_mysql() {
                true => (server.clone(), "--initialize-insecure"),
                false => (
                    program("mariadb-install-db"),
                    "--skip-test-db --skip-name-resolve --auth-root-authentication-method=normal",
                ),
            };
            run(Command::new(installer)
                .args(storage())
                .args(options.split(' '))
                .args(paths(folder)));
            // Without it, each MySQL server makes a UUID of its own.
            let _ = std::fs::remove_file(folder.path().join("data/auto.cnf"));
        });
        certificates.copy_to(&folder);
        let port = Port::claim();
        let mut command = Command::new(&server);
        command.args(storage()).args(SETTINGS.split(' ')).args(paths(&folder));
        command.arg(format!("--port={}", port.number)).arg(socket(&folder));
        command.arg(format!("--server-id={}", port.number));
        let mariadb =
            SqlServer::once_ready(Server::spawn(command, Signal::KILL, folder, port), &DIALECT);
        mariadb.system().execute(&format!(
            "SET sql_log_bin = 0;
             DROP USER IF EXISTS root@'127.0.0.1';
             CREATE USER {USER}@'%' IDENTIFIED BY '{PASSWORD}';
             GRANT ALL ON *.* TO {USER}@'%' WITH GRANT OPTION"
        ));
        mariadb
    }

    /// Starts a server that replicates the one at `port` from its first write.
    pub fn replica_of(port: u16) -> SqlServer {
        let replica = Self::start();
        replica.system().execute(&Self::replication_from(port));
        replica
    }

    /// The statements that make a server a replica of the one at `port`.
    pub fn replication_from(port: u16) -> String {
        match Self::is_mysql() {
            true => format!(
                "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {port},
                   SOURCE_USER = '{USER}', SOURCE_PASSWORD = '{PASSWORD}', SOURCE_SSL = 1,
                   SOURCE_AUTO_POSITION = 1;
                 START REPLICA"
            ),
            false => format!(
                "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port},
                   MASTER_USER = '{USER}', MASTER_PASSWORD = '{PASSWORD}', MASTER_USE_GTID = slave_pos;
                 START REPLICA"
            ),
        }
    }

    /// Whether the servers are MySQL.
    pub fn is_mysql() -> bool {
        mysql_program("mysqld").is_some()
    }

    /// The one server that this process's tests share.
    pub fn shared() -> &'static SqlServer {
        static SHARED: LazyLock<SqlServer> = LazyLock::new(MariaDb::start);
        &SHARED
    }
}

impl Database {
    /// How many rows of `table` MariaDB or MySQL has read since it started.
    pub fn rows_read(&self, table: &str) -> u64 {
        let counts = match MariaDb::is_mysql() {
            true => {
                "COUNT_FETCH), 0) FROM performance_schema.table_io_waits_summary_by_table WHERE (OBJECT_SCHEMA, OBJECT_NAME)"
            }
            false => {
                "ROWS_READ), 0) FROM information_schema.TABLE_STATISTICS WHERE (TABLE_SCHEMA, TABLE_NAME)"
            }
        };
        let count = self.value(&format!("SELECT coalesce(sum({counts} = (DATABASE(), '{table}')"));
        count.parse().expect("a count")
    }
}

fn mysql_program(name: &str) -> Option<PathBuf> {
    std::env::var_os("SNOWSHED_TEST_MYSQL").map(|folder| PathBuf::from(folder).join(name))
}

/// A starting server deletes the temporary tables it finds, so each needs a `tmpdir` of its own.
fn paths(folder: &Folder) -> [String; 2] {
    let folder = folder.path().display();
    [format!("--datadir={folder}/data"), format!("--tmpdir={folder}")]
}

fn socket(folder: &Folder) -> String {
    format!("--socket={}/socket", folder.path().display())
}

fn client(server: &Server, database: &str) -> Command {
    let mut client = Command::new(mysql_program("mysql").unwrap_or_else(|| program("mariadb")));
    client.args(
        "--no-defaults --user=root --batch --skip-column-names --default-character-set=utf8mb4"
            .split(' '),
    );
    client.arg(socket(&server.folder)).args(["--host=localhost", "--protocol=socket", database]);
    client
}

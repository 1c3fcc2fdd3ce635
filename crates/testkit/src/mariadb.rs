//! MariaDB with TLS and a password.

use std::process::Command;
use std::sync::{Arc, LazyLock};

use crate::port::Port;
use crate::process::{Signal, run};
use crate::server::{Server, program};
use crate::{Certificates, Folder, PASSWORD, USER, sql};

const STORAGE: &str = "--no-defaults --innodb-log-file-size=8M --innodb-buffer-pool-size=32M \
    --innodb-flush-log-at-trx-commit=0 --innodb-flush-method=nosync --innodb-doublewrite=0 --debug-no-sync \
    --innodb-use-native-aio=0";
// `--user=root` lets root run the server; for anyone else it is a warning.
const SETTINGS: &str = "--user=root --bind-address=127.0.0.1 --skip-name-resolve --max-connections=300 \
    --character-set-server=utf8mb4 --collation-server=utf8mb4_general_ci --default-time-zone=+00:00 \
    --ssl-cert=../server.pem --ssl-key=../server.key";

/// A MariaDB server. It takes plain and TLS connections ([`Certificates::shared`]) from [`USER`], who may do anything.
#[derive(Clone)]
pub struct MariaDb(Arc<Server>);

impl MariaDb {
    /// Starts a server of the test's own, for a test that stops it. Others use [`shared`](Self::shared).
    pub fn start() -> Self {
        let version = run(Command::new(program("mariadbd")).arg("--version"));
        let folder = Folder::from_template((version, STORAGE), |folder| {
            run(Command::new(program("mariadb-install-db"))
                .args(STORAGE.split(' '))
                .args([
                    "--skip-test-db",
                    "--skip-name-resolve",
                    "--auth-root-authentication-method=normal",
                ])
                .args(paths(folder)));
        });
        Certificates::shared().copy_to(&folder);
        let port = Port::claim();
        let mut command = Command::new(program("mariadbd"));
        command.args(STORAGE.split(' ')).args(SETTINGS.split(' ')).args(paths(&folder));
        command.arg(format!("--port={}", port.number)).arg(socket(&folder));
        let mariadb = Self(Arc::new(Server::spawn(command, Signal::KILL, folder, port)));
        mariadb.wait_until_ready();
        mariadb.named("mysql").execute(&format!(
            "DROP USER IF EXISTS root@'127.0.0.1';
             GRANT ALL ON *.* TO {USER}@'%' IDENTIFIED BY '{PASSWORD}' WITH GRANT OPTION"
        ));
        mariadb
    }

    /// The one server that this process's tests share.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<MariaDb> = LazyLock::new(MariaDb::start);
        &SHARED
    }

    /// Creates an empty database, which keeps the server alive. Its collation ignores case.
    pub fn database(&self) -> MariaDatabase {
        let name = sql::fresh_name();
        self.named("mysql").execute(&format!("CREATE DATABASE {name}"));
        self.named(&name)
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.0.port.number
    }

    /// Shuts down, ending every connection.
    pub fn stop(&self) {
        self.0.stop(Signal::TERM);
    }

    /// Stops the server if it runs, and starts it on the same port with the same data.
    pub fn restart(&self) {
        self.stop();
        self.0.respawn();
        self.wait_until_ready();
    }

    fn wait_until_ready(&self) {
        self.0.process().wait_for_output("ready for connections");
    }

    fn named(&self, name: &str) -> MariaDatabase {
        MariaDatabase { server: self.clone(), name: name.to_owned() }
    }
}

/// A starting server deletes the temporary tables it finds, so each needs a `tmpdir` of its own.
fn paths(folder: &Folder) -> [String; 2] {
    let folder = folder.path().display();
    [format!("--datadir={folder}/data"), format!("--tmpdir={folder}")]
}

fn socket(folder: &Folder) -> String {
    format!("--socket={}/socket", folder.path().display())
}

/// One database on a [`MariaDb`] server.
#[derive(Clone)]
pub struct MariaDatabase {
    server: MariaDb,
    name: String,
}

impl MariaDatabase {
    /// `mysql://USER:PASSWORD@127.0.0.1:PORT/NAME`.
    pub fn url(&self) -> String {
        self.url_through(self.port())
    }

    /// The URL with another port, such as a proxy's.
    pub fn url_through(&self, port: u16) -> String {
        format!("mysql://{USER}:{PASSWORD}@127.0.0.1:{port}/{}", self.name)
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

    /// Runs a query, and gives its rows as text. NULL is `"NULL"`; tabs, newlines and backslashes are escaped.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<Vec<String>> {
        let mut client = Command::new(program("mariadb"));
        client.args(
            "--no-defaults --user=root --batch --skip-column-names --default-character-set=utf8mb4"
                .split(' '),
        );
        client.arg(socket(&self.server.0.folder)).args([
            "--host=localhost",
            "--protocol=socket",
            &self.name,
        ]);
        sql::execute(&mut client, sql)
            .lines()
            .map(|row| row.split('\t').map(str::to_owned).collect())
            .collect()
    }

    /// Runs a query that gives one value.
    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        sql::only_value(self.query(sql))
    }
}

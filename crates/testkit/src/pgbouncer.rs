//! PgBouncer in transaction mode.

use crate::port::Port;
use crate::process::Signal;
use crate::server::{Server, program};
use crate::{Database, Folder, PASSWORD, USER};

/// PgBouncer in front of one database. It takes its server connections in turn, so a client that relies on session
/// state, such as a named prepared statement, soon fails.
pub struct PgBouncer {
    server: Server,
    database: Database,
}

impl PgBouncer {
    /// Starts a pooler for `database`.
    pub fn start(database: &Database) -> Self {
        let (folder, port) = (Folder::new(), Port::claim());
        folder.write("users", format!("\"{USER}\" \"{PASSWORD}\"\n"));
        let config = [
            "[databases]",
            &format!("{} = host=127.0.0.1 port={}", database.name(), database.port()),
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            &format!("listen_port = {}", port.number),
            "unix_socket_dir =",
            "auth_type = scram-sha-256",
            "auth_file = users",
            "pool_mode = transaction",
            "default_pool_size = 4",
            "server_round_robin = 1",
            "max_client_conn = 500\n",
        ];
        folder.write("pgbouncer.ini", config.join("\n"));
        let mut command = folder.unprivileged(program("pgbouncer"));
        command.arg("pgbouncer.ini");
        let server = Server::spawn(command, Signal::KILL, folder, port);
        server.process().wait_for_output("process up");
        Self { server, database: database.clone() }
    }

    /// The database's URL through the pooler.
    pub fn url(&self) -> String {
        self.database.url_through(self.port())
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.server.port.number
    }
}

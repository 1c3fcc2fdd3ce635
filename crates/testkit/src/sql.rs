//! What PostgreSQL and MariaDB have in common. SQL runs through the server's command-line client.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::process::{Signal, try_run};
use crate::server::Server;
use crate::{PASSWORD, USER};

/// What tells one kind of server from another.
pub(crate) struct Dialect {
    pub scheme: &'static str,
    /// A database that is always there.
    pub system: &'static str,
    /// Asks it to shut down.
    pub stop: Signal,
    /// What it prints once it takes connections.
    pub ready: &'static str,
    /// A client for a database, and the characters with which that ends a row and parts two cells.
    pub client: fn(&Server, &str) -> Command,
    pub separators: [char; 2],
}

/// A database server. It takes plain and TLS connections ([`Certificates::shared`](crate::Certificates::shared))
/// from [`USER`], who may do anything.
#[derive(Clone)]
pub struct SqlServer {
    server: Arc<Server>,
    dialect: &'static Dialect,
}

impl SqlServer {
    pub(crate) fn once_ready(server: Server, dialect: &'static Dialect) -> Self {
        server.process().wait_for_output(dialect.ready);
        Self { server: Arc::new(server), dialect }
    }

    /// Creates an empty database, which keeps the server alive.
    pub fn database(&self) -> Database {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        self.database_named(&format!("test_{}", NEXT.fetch_add(1, Ordering::Relaxed)))
    }

    /// The same, with a name of the test's choosing.
    pub fn database_named(&self, name: &str) -> Database {
        self.system().execute(&format!("CREATE DATABASE {name}"));
        Database { server: self.clone(), name: name.into() }
    }

    /// This replica's copy of a database.
    pub fn copy_of(&self, original: &Database) -> Database {
        Database { server: self.clone(), name: original.name.clone() }
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.server.port.number
    }

    /// Shuts down, ending every connection.
    pub fn stop(&self) {
        self.server.stop(self.dialect.stop);
    }

    /// Stops the server if it runs, and starts it on the same port with the same data.
    pub fn restart(&self) {
        self.stop();
        self.server.respawn();
        self.server.process().wait_for_output(self.dialect.ready);
    }

    pub(crate) fn system(&self) -> Database {
        Database { server: self.clone(), name: self.dialect.system.into() }
    }
}

/// One database on an [`SqlServer`].
#[derive(Clone)]
pub struct Database {
    pub(crate) server: SqlServer,
    name: String,
}

impl Database {
    /// `SCHEME://USER:PASSWORD@127.0.0.1:PORT/NAME`.
    pub fn url(&self) -> String {
        self.url_through(self.port())
    }

    /// The URL with another port, such as a proxy's.
    pub fn url_through(&self, port: u16) -> String {
        format!("{}://{USER}:{PASSWORD}@127.0.0.1:{port}/{}", self.server.dialect.scheme, self.name)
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

    /// Runs a query, and gives its rows as text. NULL is `"NULL"`; MariaDB escapes tabs, newlines and backslashes.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<Vec<String>> {
        match self.try_query(sql) {
            Ok(rows) => rows,
            Err(errors) => panic!("{errors}in: {sql:.500}"),
        }
    }

    /// The same, or the client's errors.
    pub fn try_query(&self, sql: &str) -> Result<Vec<Vec<String>>, String> {
        let SqlServer { server, dialect } = &self.server;
        let [row_end, between] = dialect.separators;
        let cells = |row: &str| row.split(between).map(str::to_owned).collect();
        let output = try_run(&mut (dialect.client)(server, &self.name), sql)?;
        Ok(output.split_terminator(row_end).map(cells).collect())
    }

    /// Runs a query that gives one value.
    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        let mut rows = self.query(sql);
        assert!(rows.len() == 1 && rows[0].len() == 1, "expected one value, got {rows:?}");
        rows.remove(0).remove(0)
    }
}

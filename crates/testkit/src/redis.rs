//! One Redis server. `SNOWSHED_TEST_REDIS` names another binary to run, such as Valkey's.

use std::process::Command;

use redis::{FromRedisValue, RedisResult, Value};

use crate::port::Port;
use crate::process::Signal;
use crate::server::Server;
use crate::{Certificates, Folder, PASSWORD, PATIENCE, USER};

const ADMIN: &str = "testkit";

/// A Redis server that saves nothing unless told to. The test's own commands go over a plain connection, as a user
/// with every right, whatever [`url`](Self::url) needs.
pub struct Redis {
    server: Server,
    tls_port: Option<Port>,
    login: String,
}

impl Redis {
    /// Starts a server with the default settings.
    pub fn start() -> Self {
        Self::with(&[])
    }

    /// Starts a server with more arguments, such as `["--maxmemory", "2mb"]`.
    pub fn with(args: &[&str]) -> Self {
        Self::from_config(
            &format!("save \"\"\nenable-debug-command local\nuser {ADMIN} on nopass ~* &* +@all\n"),
            args,
        )
    }

    /// Starts a server whose [`port`](Self::port) speaks only TLS, with [`Certificates::shared`].
    pub fn with_tls() -> Self {
        let (port, certificates) = (Port::claim(), Certificates::shared());
        let [cert, key] =
            [certificates.cert(), certificates.key()].map(|path| path.display().to_string());
        let number = port.number.to_string();
        let args = [
            "--tls-port",
            &number,
            "--tls-cert-file",
            &cert,
            "--tls-key-file",
            &key,
            "--tls-auth-clients",
            "no",
        ];
        Self { tls_port: Some(port), ..Self::with(&args) }
    }

    /// Starts a server with no default user, where [`USER`] has the ACL `rules`, such as `"~* &* +@all -config"`.
    pub fn with_acl(rules: &str) -> Self {
        let password = format!(">{PASSWORD}");
        let mut args = vec!["--user", "default", "off", "--user", USER, "on", &password];
        args.extend(rules.split_whitespace());
        Self { login: format!("{USER}:{PASSWORD}@"), ..Self::with(&args) }
    }

    pub(crate) fn from_config(config: &str, args: &[&str]) -> Self {
        let (folder, port) = (Folder::new(), Port::claim());
        let mut command =
            Command::new(std::env::var_os("SNOWSHED_TEST_REDIS").unwrap_or("redis-server".into()));
        command
            .arg(
                folder
                    .write("redis.conf", format!("bind 127.0.0.1\nport {}\n{config}", port.number)),
            )
            .args(args);
        let server = Server::spawn(command, Signal::KILL, folder, port);
        let redis = Self { server, tls_port: None, login: String::new() };
        redis.wait_until_ready();
        redis
    }

    /// `redis://127.0.0.1:PORT`, with `rediss` or a login where the server needs it.
    pub fn url(&self) -> String {
        self.url_through(self.port())
    }

    /// The URL with another port, such as a proxy's.
    pub fn url_through(&self, port: u16) -> String {
        let scheme = if self.tls_port.is_some() { "rediss" } else { "redis" };
        format!("{scheme}://{}127.0.0.1:{port}", self.login)
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.tls_port.as_ref().unwrap_or(&self.server.port).number
    }

    /// Runs a command, and gives the reply as `redis-cli` pipes it: an item a line, with nil empty.
    #[track_caller]
    pub fn command(&self, words: &[&str]) -> String {
        match self.query(words) {
            Ok(reply) => text(reply),
            Err(error) => panic!("{words:?} failed on port {}: {error}", self.port()),
        }
    }

    /// Runs a command that may fail, or whose reply is wanted as a type.
    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        let url = format!("redis://{ADMIN}:any@127.0.0.1:{}", self.server.port.number);
        let mut connection = redis::Client::open(url)?.get_connection_with_timeout(PATIENCE)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        redis::Cmd::new().arg(words).query(&mut connection)
    }

    /// A field of `INFO`, such as `master_replid` or `cmdstat_get`.
    #[track_caller]
    pub fn info(&self, field: &str) -> Option<String> {
        let info = self.command(&["INFO", "everything"]);
        info.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.to_owned()))
    }

    /// Ends the server with SIGKILL.
    pub fn kill(&self) {
        self.server.process().kill();
    }

    /// Whether the process lives, paused or not.
    pub fn is_running(&self) -> bool {
        self.server.process().status().is_none()
    }

    /// Saves a snapshot, which later restarts load.
    pub fn save(&self) {
        self.command(&["SAVE"]);
    }

    /// Kills the server if it runs, and starts it on the same port: empty, or rolled back to the last
    /// [`save`](Self::save).
    pub fn restart(&self) {
        self.server.respawn();
        self.wait_until_ready();
    }

    /// Freezes the server with SIGSTOP: connections stay open, and nothing is answered.
    pub fn pause(&self) {
        self.server.process().pause();
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.server.process().resume();
    }

    fn wait_until_ready(&self) {
        self.server.process().wait_until("it answered", || self.query::<()>(&["PING"]).is_ok());
    }
}

fn text(reply: Value) -> String {
    match reply {
        Value::Nil => String::new(),
        Value::BulkString(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Value::Array(items) => items.into_iter().map(text).collect::<Vec<_>>().join("\n"),
        other => redis::from_redis_value(other).expect("a status or a number"),
    }
}

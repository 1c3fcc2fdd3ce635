//! One Redis server. `SNOWSHED_TEST_REDIS` names another binary to run, such as Valkey's.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use redis::{FromRedisValue, RedisResult, Value};

use crate::port::Port;
use crate::process::Signal;
use crate::server::Server;
use crate::{Certificates, Folder, PASSWORD, PATIENCE, Sentinel, StoppedClock, USER};

const ADMIN: &str = "testkit";
const CONFIG_FILE: &str = "redis.conf";
const DEFAULTS: &str = "save \"\"\nenable-debug-command local\nrepl-diskless-sync-delay 0\n";

/// A Redis server that saves nothing unless told to. The test's own commands go over a plain connection, as a user
/// with every right, whatever [`url`](Self::url) needs.
pub struct Redis {
    server: Server,
    tls_port: Option<Port>,
    login: String,
    paused: AtomicBool,
}

fn usual_program() -> OsString {
    std::env::var_os("SNOWSHED_TEST_REDIS").unwrap_or("redis-server".into())
}

impl Redis {
    /// Starts a server with the default settings.
    pub fn start() -> Self {
        Self::with(&[])
    }

    /// The same with another binary.
    pub fn of_program(program: &OsStr) -> Self {
        Self::launch(program, DEFAULTS, |_| {})
    }

    /// Starts a server with more arguments, such as `["--maxmemory", "2mb"]`.
    pub fn with(args: &[&str]) -> Self {
        Self::from_config(DEFAULTS, args)
    }

    /// Starts a server whose [`port`](Self::port) speaks only TLS, with [`Certificates::shared`].
    pub fn with_tls() -> Self {
        Self::with_tls_and(&["--tls-auth-clients", "no"])
    }

    /// As [`with_tls`](Self::with_tls), but clients must show a certificate from the same authority.
    pub fn with_mutual_tls() -> Self {
        Self::with_tls_and(&["--tls-ca-cert-file", &Certificates::shared().ca().to_string_lossy()])
    }

    fn with_tls_and(more: &[&str]) -> Self {
        let (port, certificates) = (Port::claim(), Certificates::shared());
        let [cert, key] =
            [certificates.cert(), certificates.key()].map(|path| path.display().to_string());
        let number = port.number.to_string();
        let args = ["--tls-port", &number, "--tls-cert-file", &cert, "--tls-key-file", &key];
        Self { tls_port: Some(port), ..Self::with(&[&args, more].concat()) }
    }

    /// Starts a sentinel that wants a password, and knows `primary` by [`Sentinel::NAME`].
    pub fn sentinel_with_password(primary: &Self, password: &str) -> Self {
        let (name, port) = (Sentinel::NAME, primary.port());
        let config = format!(
            "user default on >{password} ~* &* +@all\nsentinel monitor {name} 127.0.0.1 {port} 1\n"
        );
        Self::from_config(&config, &["--sentinel"])
    }

    /// Starts a server with no default user, where [`USER`] has the ACL `rules`, such as `"~* &* +@all -config"`.
    pub fn with_acl(rules: &str) -> Self {
        let password = format!(">{PASSWORD}");
        let mut args = vec!["--user", "default", "off", "--user", USER, "on", &password];
        args.extend(rules.split_whitespace());
        Self { login: format!("{USER}:{PASSWORD}@"), ..Self::with(&args) }
    }

    /// Starts a server whose wall clock is `clock`.
    pub fn on_clock(clock: &StoppedClock) -> Self {
        Self::launch(&usual_program(), DEFAULTS, |command| clock.govern(command))
    }

    pub(crate) fn from_config(config: &str, args: &[&str]) -> Self {
        Self::launch(&usual_program(), config, |command| _ = command.args(args))
    }

    fn launch(program: &OsStr, config: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        let (folder, port) = (Folder::new(), Port::claim());
        let mut command = Command::new(program);
        let access =
            format!("bind 127.0.0.1\nport {}\nuser {ADMIN} on nopass ~* &* +@all\n", port.number);
        adjust(command.arg(folder.write(CONFIG_FILE, access + config)));
        let server = Server::spawn(command, Signal::KILL, folder, port);
        let redis =
            Self { server, tls_port: None, login: String::new(), paused: AtomicBool::new(false) };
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
        self.send(redis::Cmd::new().arg(words))
    }

    /// The same, for a command whose arguments are not all text.
    pub fn send<T: FromRedisValue>(&self, command: &redis::Cmd) -> RedisResult<T> {
        let url = format!("redis://{ADMIN}:any@127.0.0.1:{}", self.server.port.number);
        let mut connection = redis::Client::open(url)?.get_connection_with_timeout(PATIENCE)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        command.query(&mut connection)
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
        self.paused.store(false, Ordering::Relaxed);
        self.wait_until_ready();
    }

    /// Freezes the server with SIGSTOP: connections stay open, and nothing is answered.
    pub fn pause(&self) {
        self.paused.store(true, Ordering::Relaxed);
        self.server.process().pause();
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.server.process().resume();
        self.paused.store(false, Ordering::Relaxed);
    }

    /// Undoes [`Cluster::stop_replication`](crate::Cluster::stop_replication).
    pub fn allow_replication(&self) {
        self.command(&["CONFIG", "SET", "masteruser", "", "masterauth", ""]);
    }

    /// Whether it is neither killed nor paused.
    pub(crate) fn is_up(&self) -> bool {
        self.is_running() && !self.paused.load(Ordering::Relaxed)
    }

    /// Whether it is a replica that has caught up with its primary once, and is still linked.
    pub(crate) fn is_following(&self) -> bool {
        let info = self.query::<String>(&["INFO", "replication"]);
        info.is_ok_and(|info| info.contains("master_link_status:up"))
    }

    /// Adds a line to the config that the next start reads.
    pub(crate) fn add_config(&self, line: &str) {
        let file =
            std::fs::File::options().append(true).open(self.server.folder.path().join(CONFIG_FILE));
        writeln!(file.expect("open the config"), "\n{line}").expect("write the config");
    }

    /// Undoes a kill or a pause.
    pub(crate) fn revive(&self) {
        if self.is_running() { self.resume() } else { self.restart() }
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

/// `HOST:PORT,HOST:PORT`, as in the URL of a group of servers.
pub(crate) fn addresses(servers: &[Redis]) -> String {
    servers
        .iter()
        .map(|server| format!("127.0.0.1:{}", server.port()))
        .collect::<Vec<_>>()
        .join(",")
}

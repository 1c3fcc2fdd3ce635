//! One `snowshed serve` process.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, MutexGuard};

use jiff::Timestamp;
use serde_json::Value;
use testkit::{Folder, HttpOrigin, PATIENCE, Process, eventually, free_port};

use crate::client::{Client, Reply};

/// The dynamic loader expands `$LIB`.
const FAKETIME: &str = "/usr/$LIB/faketime/libfaketimeMT.so.1";

pub struct Node {
    pub port: u16,
    pub http_port: u16,
    process: Mutex<Process>,
    command: Mutex<Command>,
    folder: Folder,
    /// The start of its config, which no reload changes.
    settings: String,
}

impl Node {
    /// Starts a node on the Redis at `store`. `config` has its origins and caches.
    pub fn start(store: &str, config: &str) -> Self {
        Self::of_binary(env!("CARGO_BIN_EXE_snowshed"), store, config)
    }

    /// Starts a node of any release.
    pub fn of_binary(path: &str, store: &str, config: &str) -> Self {
        Self::launch(Command::new(path), store, config)
    }

    /// Starts a node whose wall clock is `seconds` ahead. Its monotonic clock is the real one.
    pub fn skewed(store: &str, config: &str, seconds: i64) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_snowshed"));
        command.env("LD_PRELOAD", FAKETIME).env("FAKETIME", format!("{seconds:+}"));
        command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        let node = Self::launch(command, store, config);
        // libfaketime removes these only on a clean exit, and needs them only for child processes.
        for name in ["faketime_shm", "sem.faketime_sem"] {
            let _ = std::fs::remove_file(format!("/dev/shm/{name}_{}", node.process().id()));
        }
        let (before, status, after) = (Timestamp::now(), node.status(), Timestamp::now());
        let shown: Timestamp = status["now"].as_str().unwrap().parse().unwrap();
        let real = shown - jiff::SignedDuration::from_secs(seconds);
        assert!((before..=after).contains(&real), "no libfaketime: scripts/setup installs it");
        node
    }

    /// Starts a node whose standard error goes to `file`.
    pub fn logging_to(file: &Path, store: &str, config: &str) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$@" 2>"$0""#]).arg(file).arg(env!("CARGO_BIN_EXE_snowshed"));
        let node = Self::spawn(command, store, config);
        node.process().wait_until("it listens", || Client::connect(node.port).is_ok());
        node
    }

    fn launch(command: Command, store: &str, config: &str) -> Self {
        let node = Self::spawn(command, store, config);
        node.process().wait_for_output("listening");
        node
    }

    fn spawn(mut command: Command, store: &str, config: &str) -> Self {
        let (port, http_port, folder) = (free_port(), free_port(), Folder::new());
        // No balancer needs time to notice a stop, unless the test has one. An older release lacks the setting.
        let has_no_delay = command.get_program() == env!("CARGO_BIN_EXE_snowshed")
            && !config.contains("shutdown_delay");
        let delay = if has_no_delay { "server.shutdown_delay = '0s'" } else { "" };
        let settings = format!(
            "server.resp = '127.0.0.1:{port}'
             server.http = '127.0.0.1:{http_port}'
             server.threads = 1
             store.url = '{store}'
             {delay}\n"
        );
        command
            .args(["serve", "--config"])
            .arg(folder.write("snowshed.toml", settings.clone() + config));
        let (process, command) = (Process::spawn(&mut command).into(), command.into());
        Self { port, http_port, process, command, folder, settings }
    }

    pub fn process(&self) -> MutexGuard<'_, Process> {
        self.process.lock().unwrap()
    }

    /// Starts it again on the same ports, once it has been killed.
    pub fn restart(&self) {
        *self.process() = Process::spawn(&mut self.command.lock().unwrap());
        self.process().wait_for_output("listening");
    }

    /// Replaces the `config` that it was started with.
    pub fn write_config(&self, config: &str) {
        self.folder.write("snowshed.toml", self.settings.clone() + config);
    }

    pub fn client(&self) -> Client {
        Client::connect(self.port).unwrap()
    }

    #[track_caller]
    pub fn call(&self, command: &str) -> Reply {
        self.client().call(command)
    }

    /// The whole response to an HTTP `GET`.
    pub fn get(&self, path: &str) -> String {
        self.request("GET", path)
    }

    pub fn request(&self, method: &str, path: &str) -> String {
        self.try_request(method, path).unwrap()
    }

    pub fn try_request(&self, method: &str, path: &str) -> std::io::Result<String> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.http_port))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let request =
            format!("{method} {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n");
        stream.write_all(request.as_bytes())?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        Ok(response)
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(self.get("/status").split_once("\r\n\r\n").unwrap().1).unwrap()
    }

    /// The status of one cache.
    pub fn cache(&self, name: &str) -> Value {
        let status = self.status();
        status["caches"]
            .as_array()
            .unwrap()
            .iter()
            .find(|cache| cache["name"] == name)
            .unwrap()
            .clone()
    }
}

/// Starts `N` nodes with one config, and waits until they are a fleet.
pub fn fleet<const N: usize>(store: &str, config: &str) -> [Node; N] {
    let nodes = std::array::from_fn(|_| Node::start(store, config));
    wait_until_whole(&nodes);
    nodes
}

/// Waits until `nodes` are attached, in one epoch, with no other node and no invalidation left to retry.
#[track_caller]
pub fn wait_until_whole(nodes: &[Node]) {
    eventually("the nodes are one fleet", || {
        let epoch = nodes[0].status()["epoch"].take();
        nodes.iter().map(Node::status).all(|status| {
            status["ready"] == true
                && status["attached"] == true
                && status["epoch"] == epoch
                && status["nodes"] == nodes.len()
                && status["pending_invalidations"] == 0
        })
    });
}

/// The config of a cache named `row` on `origin`, which has these further `settings`.
pub fn rows_from(origin: &HttpOrigin, settings: &str) -> String {
    format!(
        "cache.row = {{ origin = 'table', path = '/rows/{{key}}', ttl = '1h', absent_ttl = '1h' }}
         [origin.table]
         url = '{}'
         {settings}",
        origin.url()
    )
}

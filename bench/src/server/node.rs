//! One `snowshed serve` process.

use std::path::{Path, PathBuf};
use std::process::Command;

use redis::aio::MultiplexedConnection;
use testkit::{Certificates, Folder, Process, Redis, eventually_async};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::wire::Port;
use crate::client;
use crate::database::Database;
use crate::machine::{self, Core, Pid};

const CONFIG: &str = "snowshed.toml";

/// A node with the cache `item`. What isn't set here keeps its default.
#[derive(Clone)]
pub struct Setup {
    /// All tables but `server`. The cache's is the last, so more of its settings can follow.
    tables: String,
    server: String,
    core: Core,
    tls: bool,
    program: Option<PathBuf>,
}

impl Setup {
    pub fn new(redis: &Redis, origin_url: &str, cache: &str) -> Self {
        let redis = redis.url();
        let tables = format!(
            "[store]\nurl = {redis:?}\n[origin.shop]\nurl = {origin_url:?}\n\
             [cache.item]\norigin = 'shop'\n{cache}\n"
        );
        Self { tables, server: String::new(), core: Core::Server, tls: false, program: None }
    }

    /// A cache of the table `items`.
    pub fn postgres(redis: &Redis, database: &Database) -> Self {
        Self::selecting("body", redis, database)
    }

    pub fn selecting(columns: &str, redis: &Redis, database: &Database) -> Self {
        let query = format!("SELECT id, {columns} FROM items WHERE id IN (:keys)");
        let cache = format!("query = {query:?}\nkey = {{ type = 'int', min = 0 }}");
        Self::new(redis, &database.postgres.url(), &cache)
    }

    /// Adds settings of the cache, or further tables.
    pub fn with(self, lines: &str) -> Self {
        Self { tables: self.tables + lines + "\n", ..self }
    }

    /// With a `max_lag` so long that a sync can end only by a heartbeat.
    pub fn following(self) -> Self {
        self.origin("follow = true\nmax_lag = '10m'")
    }

    /// Adds settings of the origin.
    pub fn origin(self, lines: &str) -> Self {
        let origin = format!("[origin.shop]\n{lines}");
        Self { tables: self.tables.replace("[origin.shop]", &origin), ..self }
    }

    pub fn memory(self, bytes: usize) -> Self {
        Self { server: format!("{}memory = '{bytes}B'\n", self.server), ..self }
    }

    pub fn tls(self) -> Self {
        let (cert, key) = (Certificates::shared().cert(), Certificates::shared().key());
        let server = format!("{}tls = {{ cert = {cert:?}, key = {key:?} }}\n", self.server);
        Self { server, tls: true, ..self }
    }

    /// A node has a thread for each core that it is given.
    pub fn on(self, core: Core) -> Self {
        Self { core, ..self }
    }

    /// Another binary to run, in place of the one that was built beside this one.
    pub fn program(self, program: Option<PathBuf>) -> Self {
        Self { program, ..self }
    }

    pub async fn start(&self) -> Node {
        let Self { tables, server, core, tls, program } = self;
        let program =
            program.clone().unwrap_or_else(|| machine::this_program().with_file_name("snowshed"));
        let [resp, http] = [(); 2].map(|()| Port { tls: *tls, ..Port::free() });
        let ports =
            format!("resp = '127.0.0.1:{}'\nhttp = '127.0.0.1:{}'", resp.number, http.number);
        let (folder, server) = (Folder::new(), format!("[server]\n{ports}\n{server}"));
        folder.write(CONFIG, server.clone() + tables);
        let node = Node {
            process: spawn(&program, &folder, *core),
            resp,
            http,
            program,
            folder,
            server,
            core: *core,
        };
        node.ready().await;
        node
    }
}

pub struct Node {
    pub process: Process,
    pub resp: Port,
    pub http: Port,
    program: PathBuf,
    folder: Folder,
    /// Its `server` table, which no reload can change.
    server: String,
    core: Core,
}

fn spawn(program: &Path, folder: &Folder, core: Core) -> Process {
    let mut command = Command::new(program);
    command.args(["serve", "--config"]).arg(folder.path().join(CONFIG));
    core.start(|| Process::spawn(&mut command))
}

impl Node {
    pub fn pid(&self) -> Pid {
        Pid(self.process.id())
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.resp.number)
    }

    pub async fn client(&self) -> MultiplexedConnection {
        client::connect(&self.url()).await.expect("connect to the node")
    }

    /// Kills the process, and starts another on its ports.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = spawn(&self.program, &self.folder, self.core);
        self.ready().await;
    }

    pub fn reloader(&self) -> Reloader {
        let file = self.folder.path().join(CONFIG);
        Reloader { file, server: self.server.clone(), http: self.http }
    }

    /// The sum of the samples in `/metrics` whose line contains `text`.
    pub async fn metric(&self, text: &str) -> f64 {
        let page = self.page("/metrics").await.expect("the node's metrics");
        let lines = page.lines().filter(|line| !line.starts_with('#') && line.contains(text));
        let values = lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("no metric has {text}"))
    }

    async fn ready(&self) {
        eventually_async("the node is ready", async || {
            assert_eq!(self.process.status(), None, "the node has ended");
            self.page("/readyz").await.is_some()
        })
        .await;
    }

    /// The `snowshed` command, aimed at this node.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.env("SNOWSHED_URL", format!("http://127.0.0.1:{}", self.http.number));
        command
    }

    async fn page(&self, path: &str) -> Option<String> {
        self.request("GET", path, "").await
    }

    /// The whole reply, if it is a success. Each request has a connection of its own.
    pub async fn request(&self, method: &str, path: &str, body: &str) -> Option<String> {
        request(self.http, method, path, body).await
    }
}

/// Changes one node's config, also after that has been restarted.
pub struct Reloader {
    file: PathBuf,
    server: String,
    http: Port,
}

impl Reloader {
    /// Gives the node the origins and caches of `setup`, and says whether it took them.
    pub async fn reload(&self, setup: &Setup) -> bool {
        // A node that is starting must not find half a file.
        let draft = self.file.with_extension("new");
        std::fs::write(&draft, self.server.clone() + &setup.tables).expect("write a config");
        std::fs::rename(draft, &self.file).expect("replace the config");
        request(self.http, "POST", "/admin/reload", "").await.is_some()
    }
}

async fn request(port: Port, method: &str, path: &str, body: &str) -> Option<String> {
    let (mut stream, mut page) = (port.connect().await.ok()?, String::new());
    let request = format!(
        "{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(request.as_bytes()).await.ok()?;
    stream.read_to_string(&mut page).await.ok()?;
    page.starts_with("HTTP/1.1 20").then_some(page)
}

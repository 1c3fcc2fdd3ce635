//! Running the binary, as a command and as a node.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use snowshed_origins::Origin;
use testkit::{Folder, Process, free_port};

/// The binary, with none of the environment that the tests were started in.
pub fn snowshed(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_snowshed"));
    command.env_clear().args(args);
    command
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command) -> Ran {
    run_on(command, b"")
}

pub fn run_on(command: &mut Command, input: &[u8]) -> Ran {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().expect("scripts/setup installs what the tests need");
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ran { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

impl Ran {
    /// Its standard output.
    #[track_caller]
    pub fn succeeds(&self) -> &str {
        assert_eq!(self.code, Some(0), "{}\n{}", self.stdout, self.stderr);
        &self.stdout
    }

    #[track_caller]
    pub fn fails_with(&self, cause: &str) -> &Self {
        assert!(self.code == Some(1) && self.stderr.contains(cause), "no {cause:?} in {self:#?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("no JSON in {self:#?}"))
    }
}

pub struct Node {
    pub process: Process,
    pub resp: u16,
    pub http: u16,
}

impl Node {
    pub fn serve(config: &Path, env: &[(&str, &str)]) -> Self {
        Self::serve_on(free_port(), config, env)
    }

    pub fn serve_on(http: u16, config: &Path, env: &[(&str, &str)]) -> Self {
        let resp = free_port();
        let mut command = snowshed(&["serve", "--resp-port", &resp.to_string()]);
        command.args(["--http-port", &http.to_string(), "--config"]).arg(config);
        let process = Process::spawn(command.envs(env.iter().copied()));
        process.wait_for_output("ready");
        Self { process, resp, http }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.http)
    }

    /// A command aimed at this node.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = snowshed(args);
        command.env("SNOWSHED_URL", self.url());
        command
    }

    /// What redis-cli prints for `GET key`: nothing for nil.
    pub fn get(&self, key: &str) -> String {
        let port = self.resp.to_string();
        run(Command::new("redis-cli").args(["-p", &port, "GET", key])).succeeds().trim().into()
    }
}

/// A folder with an SQLite file, `shop.db`.
pub struct Sqlite(pub Folder);

impl Sqlite {
    pub fn new(schema: &str) -> Self {
        let sqlite = Self(Folder::new());
        sqlite.execute(schema);
        sqlite
    }

    /// The table `products`, with ids from 1 to 20,000 and a `price` of 1.
    pub fn shop() -> Self {
        Self::new(
            "CREATE TABLE products (id INTEGER PRIMARY KEY, price INTEGER);
            WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 20000)
            INSERT INTO products SELECT id, 1 FROM n",
        )
    }

    /// Writes a config with the cache `product`, which `more` goes on from.
    pub fn config(&self, more: &str) -> PathBuf {
        let product = r#"[origin.shop]
            url = "sqlite://shop.db"
            [cache.product]
            origin = "shop"
            query = "SELECT id, price FROM products WHERE id IN (:keys)"
            key = { type = "int" }"#;
        self.0.write("snowshed.toml", format!("{product}\n{more}"))
    }

    pub fn url(&self) -> String {
        format!("sqlite://{}/shop.db", self.0.path().display())
    }

    pub fn execute(&self, sql: &str) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(Origin::from_url(&self.url()).unwrap().execute(sql)).unwrap();
    }
}

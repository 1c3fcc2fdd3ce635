//! A server on free ports, with a SQLite origin `db` and an HTTP origin `api`.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde_json::Value;
use snowshed_origins::Origin;
use snowshed_server::{Config, Server};
use testkit::{Folder, HttpOrigin, eventually};
use tokio::runtime::{Builder, Runtime};

use crate::client::{Reply, Resp, request};

const BASE: &str = r#"
[origin.db]
url = "sqlite://shop.db"
queue_wait = "1m"

[origin.api]
url = "${API}"

[cache.item]
origin = "db"
query = "SELECT id, name FROM items WHERE id IN (:keys)"
key = { type = "int", min = 1 }

[cache.row]
origin = "api"
path = "/rows/{key}"

[server]
resp = "127.0.0.1:0"
http = "127.0.0.1:0"
threads = 2
"#;

const ITEMS: &str = "
PRAGMA synchronous = OFF;
CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT);
WITH RECURSIVE ids (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < 3000)
INSERT INTO items SELECT id, 'n' || id FROM ids;
";

/// The value of `item:ID`.
pub fn item(id: usize) -> String {
    format!(r#"{{"id":{id},"name":"n{id}"}}"#)
}

pub struct Node {
    pub server: Option<Server>,
    pub resp_addr: SocketAddr,
    pub http_addr: SocketAddr,
    pub api: HttpOrigin,
    pub runtime: Runtime,
    db: Origin,
    folder: Folder,
}

pub fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}

fn write_config(folder: &Folder, api: &HttpOrigin, more: &str) -> PathBuf {
    folder.write("snowshed.toml", format!("{BASE}{more}").replace("${API}", &api.url()))
}

impl Node {
    /// Starts with `more` added to the config, where it continues the `server` table.
    pub fn start(more: &str) -> Self {
        let (folder, api, runtime) = (Folder::new(), HttpOrigin::start(), runtime());
        let db =
            Origin::from_url(&format!("sqlite://{}/shop.db", folder.path().display())).unwrap();
        runtime.block_on(db.execute(ITEMS)).unwrap();
        let config = Config::read(&write_config(&folder, &api, more)).unwrap();
        let server = runtime.block_on(Server::start(config)).unwrap();
        runtime.block_on(server.shed().ready()).unwrap();
        let (resp_addr, http_addr) = (server.resp_addr(), server.http_addr());
        Self { server: Some(server), resp_addr, http_addr, api, runtime, db, folder }
    }

    /// Replaces what was added to the config.
    pub fn write_config(&self, more: &str) {
        write_config(&self.folder, &self.api, more);
    }

    pub fn reload(&self, more: &str) -> Reply {
        self.write_config(more);
        self.post("/admin/reload", "")
    }

    pub fn sql(&self, statements: &str) {
        self.runtime.block_on(self.db.execute(statements)).unwrap();
    }

    pub fn resp(&self) -> Resp {
        Resp::connect(self.resp_addr)
    }

    /// `line` is a method and a path, then any headers, a line each.
    pub fn http(&self, line: &str) -> Reply {
        request(self.http_addr, line, "")
    }

    pub fn post(&self, path: &str, body: &str) -> Reply {
        request(self.http_addr, &format!("POST {path}"), body)
    }

    /// What the library says about one cache.
    pub fn cache(&self, name: &str) -> Value {
        let status = self.server.as_ref().unwrap().shed().status();
        serde_json::json!(status.caches.iter().find(|cache| cache.name == name))
    }

    /// The value of the sample that `/metrics` calls `name`.
    pub fn metric(&self, name: &str) -> f64 {
        let text = self.http("GET /metrics").body;
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {name} in {text}")).parse().unwrap()
    }

    pub fn await_metric(&self, name: &str, value: f64) {
        eventually(name, || self.metric(name) == value);
    }
}

//! What a node writes to its log.

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use testkit::{CountingOrigin, Folder, HttpOrigin, Process, Signal};

use crate::binary::{Node, Sqlite, run, snowshed};

fn lines(log: &str) -> Vec<Value> {
    log.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[test]
fn slow_loads_are_logged_as_json_without_their_keys_and_repeats_are_counted() {
    let table = CountingOrigin::new();
    table.set_delay(Duration::from_millis(1050));
    let (folder, api) = (Folder::new(), HttpOrigin::serving(table));
    let config = format!(
        "server.log = 'json'
        origin.api = {{ url = '{}', timeout = '1m' }}
        cache.session = {{ origin = 'api', path = '/rows/{{key}}' }}",
        api.url()
    );
    let node = Node::serve(&folder.write("snowshed.toml", config), &[]);
    let keys = (0..8).map(|number| format!("hush{number}"));
    run(node.command(&["warm", "session"]).args(keys)).succeeds();
    node.process.signal(Signal::INT);
    assert!(node.process.wait().success());

    let log = node.process.stderr();
    assert!(!log.contains("hush"), "{log}");
    let mut slow = lines(&log);
    slow.retain(|line| line["message"].as_str().unwrap().ends_with("a load was slow"));
    let [first, _, _, counted] = &slow[..] else { panic!("{log}") };
    assert_eq!(
        json!([first["level"], first["cache"], first["origin"], first["keys"]]),
        json!(["WARN", "session", "api", 1])
    );
    assert!(first["ms"].as_u64().unwrap() >= 1050 && first["timestamp"].is_string());
    assert_eq!(json!([counted["cache"], counted["repeats"]]), json!(["session", 5]));
}

#[test]
fn a_sighup_while_the_config_is_first_read_is_logged_as_a_reload() {
    let (folder, config) =
        (Folder::new(), "origin.app.url = 'client://'\ncache.page.origin = 'app'");
    // A pipe in the file's place holds the node up.
    let file = folder.path().join("snowshed.toml");
    run(Command::new("mkfifo").arg(&file)).succeeds();
    let mut serve = snowshed(&["serve", "--resp-port", "0", "--http-port", "0", "--config"]);
    let node = Process::spawn(serve.arg(&file));
    let mut pipe = File::create(&file).unwrap();
    node.signal(Signal::HUP);
    std::fs::rename(folder.write("next.toml", config), &file).unwrap();
    pipe.write_all(config.as_bytes()).unwrap();
    drop(pipe);
    node.wait_for_output("reloaded the config");
}

#[test]
fn a_failure_to_start_is_json_too_and_an_unknown_format_is_refused() {
    let (shop, taken) = (Sqlite::shop(), TcpListener::bind("127.0.0.1:0").unwrap());
    let serve = |format: &str| {
        let address = taken.local_addr().unwrap();
        let server =
            format!("[server]\nlog = '{format}'\nresp = '{address}'\nhttp = '127.0.0.1:0'");
        run(snowshed(&["serve", "--config"]).arg(shop.config(&server)))
    };
    let ran = serve("json");
    assert_eq!(lines(&ran.fails_with("in use").stderr).last().unwrap()["level"], "ERROR");
    serve("xml").fails_with("server.log");
}

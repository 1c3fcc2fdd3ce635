//! HTTP hits beside nginx and Varnish, by the server's CPU time for each request.

use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::hmac;
use testkit::{Folder, Process};

use super::exchange::{CONNECTIONS, Exchange, Load, Script};
use super::rows::Rows;
use super::wire::Port;
use crate::library::redis;
use crate::machine::{Core, Pid};
use crate::measure::medians;
use crate::table::{Row, Unit::Seconds};

const SECRET: &str = "a secret that signs the benchmark's tokens";
const SUBJECTS: usize = 1000;

pub async fn run() {
    let (rows, store) = (Rows::usual(), redis());
    let node = rows.setup(&store).start().await;
    let callers = format!("[caller.web]\njwt = {{ secret = {SECRET:?} }}");
    let guarded = rows.setup(&store).with(&callers).start().await;
    let (nginx, varnish) = (Peer::nginx(&rows), Peer::varnish(&rows));

    let plain = gets(&rows, |_| String::new());
    let tokens: Vec<_> = (0..SUBJECTS).map(token).collect();
    let signed = gets(&rows, |row| format!("Authorization: Bearer {}\r\n", tokens[row % SUBJECTS]));
    let mut sides = Vec::new();
    for (port, pid, script) in [
        (node.http, node.pid(), &plain),
        (guarded.http, guarded.pid(), &signed),
        (nginx.port, Pid(nginx.process.id()), &plain),
        (varnish.port, Pid(varnish.process.id()), &plain),
    ] {
        let mut load = Load::open(port, pid, CONNECTIONS).await;
        // The second round has nginx open its files.
        load.prime(script).await;
        load.prime(script).await;
        sides.push((load, script));
    }
    let passes = medians(5, async || {
        let mut figures = [0.0; 4];
        for (figure, (load, script)) in figures.iter_mut().zip(&mut sides) {
            *figure = load.cpu_per_request(script).await;
        }
        figures
    });
    let [ours, with_jwt, nginx, varnish] = rows.without_loads(passes).await;
    Row::new("HTTP hit", Seconds, ours).beside("nginx", nginx).times(1.4).print();
    Row::new("HTTP hit", Seconds, ours).beside("Varnish", varnish).times(3.0).print();
    Row::new("HTTP hit, JWTs of 1,000 subjects", Seconds, with_jwt)
        .beside("no callers", ours)
        .print();
}

fn gets(rows: &Rows, headers: impl Fn(usize) -> String) -> Script {
    let pairs = rows.pairs.iter().enumerate();
    pairs
        .map(|(row, (key, value))| Exchange::http(&format!("/v1/item/{key}"), &headers(row), value))
        .collect()
}

fn token(subject: usize) -> String {
    let expiry = SystemTime::UNIX_EPOCH.elapsed().expect("the time") + Duration::from_secs(3600);
    let claims = format!(r#"{{"sub":"user-{subject}","exp":{}}}"#, expiry.as_secs());
    let parts = [r#"{"alg":"HS256","typ":"JWT"}"#, &claims];
    let text = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".");
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), text.as_bytes());
    format!("{text}.{}", BASE64_URL_SAFE_NO_PAD.encode(tag))
}

struct Peer {
    process: Process,
    port: Port,
    _folder: Folder,
}

impl Peer {
    fn nginx(rows: &Rows) -> Self {
        Self::start(rows, include_str!("nginx.conf"), "nginx -p FOLDER -c FOLDER/config -e stderr")
    }

    fn varnish(rows: &Rows) -> Self {
        let command = "varnishd -F -j none -T none -a 127.0.0.1:LISTEN_PORT -n FOLDER/work \
            -f FOLDER/config -s malloc,256m -p thread_pools=1 -p timeout_idle=300";
        Self::start(rows, include_str!("varnish.vcl"), command)
    }

    fn start(rows: &Rows, config: &str, command: &str) -> Self {
        let (folder, port) = (Folder::new(), Port::free());
        let fill = |text: &str| {
            text.replace("LISTEN_PORT", &port.number.to_string())
                .replace("ORIGIN_PORT", &rows.origin.port().to_string())
                .replace("FOLDER", &folder.path().to_string_lossy())
        };
        folder.write("config", fill(config));
        let words: Vec<_> = command.split(' ').map(fill).collect();
        let process =
            Core::Server.start(|| Process::spawn(Command::new(&words[0]).args(&words[1..])));
        process.wait_until("it listens", || TcpStream::connect(("127.0.0.1", port.number)).is_ok());
        Self { process, port, _folder: folder }
    }
}

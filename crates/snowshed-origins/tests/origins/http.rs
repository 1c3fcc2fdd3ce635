//! HTTP origins, against a loopback server that gives canned answers.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use snowshed::{Loader, RetryAfter, Timestamp};
use snowshed_origins::{Origin, OriginSettings, Source, SourceSettings};
use testkit::{Certificates, PASSWORD};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use crate::fixture::*;

type Answer = fn(&str) -> String;

struct Server {
    url: String,
    /// The head of each request.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    async fn start(answer: Answer) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            requests: Arc::default(),
        };
        let requests = server.requests.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                serve(stream, answer, &requests).await;
            }
        });
        server
    }

    fn source(&self, path: &str, key: &str) -> Source {
        source(&Origin::from_url(&self.url).unwrap(), path, key)
    }
}

fn source(origin: &Origin, path: &str, key: &str) -> Source {
    origin
        .source(&SourceSettings { path: Some(path.into()), key: rule(key), ..Default::default() })
        .unwrap()
}

/// Answers one request, and notes its head.
async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    answer: Answer,
    requests: &Mutex<Vec<String>>,
) -> Option<()> {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head).await.ok()? > 2 {}
    requests.lock().push(head.clone());
    stream.write_all(answer(head.split(' ').nth(1)?).as_bytes()).await.ok()
}

fn reply(status: &str, body: &str) -> String {
    format!(
        "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

fn echo(target: &str) -> String {
    reply("200 OK", target)
}

#[tokio::test]
async fn only_200_is_a_value_and_only_404_and_410_are_absence() {
    let server = Server::start(|target| match &target[1..] {
        "empty" => reply("200 OK", ""),
        "cut" => reply("200 OK", "whole").replace("whole", "who"),
        "huge" => reply("200 OK", &"x".repeat((16 << 20) + 1)),
        status => reply(&format!("{status} Status\r\nlocation: /200"), " not json\n"),
    })
    .await;
    let source = server.source("/{key}", TEXT);
    assert_eq!(source.batch_size(), 1);
    assert_eq!(
        load(&source, &["200", "empty", "404", "410"]).await,
        [" not json\n", "", "absent", "absent"]
    );
    for (key, why) in
        [("302", "redirects are not followed"), ("400", "400"), ("206", "206"), ("huge", "16 MiB")]
    {
        let outcome = &load(&source, &[key]).await[0];
        assert!(outcome.starts_with("failed") && outcome.contains(why), "{outcome:.99}");
    }
    for (key, why) in [("500", "500"), ("401", "401"), ("429", "429"), ("cut", "broke off")] {
        assert_fails(try_load(&source, &[key], &call()).await, why);
    }
    assert_eq!(server.requests.lock().len(), 12);
}

#[tokio::test]
async fn retry_after_is_passed_on() {
    let server = Server::start(|target| match target {
        "/seconds" => reply("429 Busy\r\nretry-after: 120", ""),
        _ => {
            let date =
                (Timestamp::now() + Duration::from_secs(120)).strftime("%a, %d %b %Y %T GMT");
            reply(&format!("503 Busy\r\nretry-after: {date}"), "")
        }
    })
    .await;
    for key in ["seconds", "date"] {
        let error = server.source("/{key}", TEXT).load(&[key.into()], &call()).await.unwrap_err();
        assert!((60..=120).contains(&error.downcast_ref::<RetryAfter>().unwrap().pause.as_secs()));
    }
}

#[tokio::test]
async fn no_key_leaves_its_place() {
    let server = Server::start(echo).await;
    let source = server.source("/p/{key}/v", TEXT);
    assert_eq!(
        load(&source, &["a/b?c#d", "%2e%2e", "a\r\nb é", "{as_of}", "v1..2"]).await,
        [
            "/p/a%2Fb%3Fc%23d/v",
            "/p/%252e%252e/v",
            "/p/a%0D%0Ab%20%C3%A9/v",
            "/p/%7Bas_of%7D/v",
            "/p/v1..2/v"
        ]
    );
    assert_eq!(load(&source, &["", ".", "..", "../x", "x\\..", "..;x", "/"]).await, ["absent"; 7]);
    assert_eq!(server.requests.lock().len(), 5);

    let source = server.source("/p?id={key}&at={as_of}", TEXT);
    assert!(source.takes_as_of());
    let outcomes = try_load(&source, &["..&a=+"], &call_at("2030-01-01T00:00:00Z")).await.unwrap();
    assert_eq!(outcomes, ["/p?id=..%26a%3D%2B&at=2030-01-01T00%3A00%3A00Z"]);
}

#[tokio::test]
async fn headers_and_the_url_s_login_are_sent_but_never_shown() {
    let server = Server::start(|_| reply("500 Oops", "")).await;
    let mut settings = OriginSettings {
        url: format!("{}/{PASSWORD}/", server.url.replace("//", "//app:p%40ss@")),
        headers: [("X-Token".into(), format!("{PASSWORD}\n"))].into(),
        ..Default::default()
    };
    let source = source(&Origin::open(&settings).unwrap(), "/{key}", TEXT);
    assert_fails(try_load(&source, &["k"], &call()).await, "500");
    let head = server.requests.lock()[0].clone();
    for line in [
        &*format!("GET /{PASSWORD}/k "),
        &format!("x-token: {PASSWORD}\r\n"),
        "authorization: Basic YXBwOnBAc3M=",
    ] {
        assert_says(&head, line);
    }
    settings.headers.insert("X-Token".into(), format!("{PASSWORD}\r\nHost: b"));
    assert_fails(Origin::open(&settings), "line break");
}

#[tokio::test]
async fn a_scan_reads_lines_as_people_save_them() {
    let server = Server::start(|target| match target {
        "/keys" => reply("200 OK", "\u{feff}1\r\n\r\n 02 \nx\n3"),
        "/json" => reply("200 OK", "[\"1\",\"2\"]"),
        "/cut" => reply("200 OK", "1\n2\n").replace("2\n", ""),
        _ => reply("404 Not Found", ""),
    })
    .await;
    let source = server.source("/{key}", INT);
    assert_eq!(scan(&source, "/keys").await.unwrap(), ["1", "2", "3"]);
    for (path, why) in [
        ("/json", "JSON"),
        ("/cut", "broke off"),
        ("/gone", "404"),
        ("/{key}", "{key}"),
        ("keys", "`/`"),
    ] {
        assert_fails(scan(&source, path).await, why);
    }
    assert!(source.ready_check("/keys").unwrap().run(call()).await.unwrap());
    assert!(!source.ready_check("/gone/{as_of}").unwrap().run(call()).await.unwrap());
}

#[tokio::test]
async fn https_trusts_only_the_given_authority() {
    let certificates = Certificates::shared();
    let chain = vec![CertificateDer::from_pem_file(certificates.cert()).unwrap()];
    let key = PrivateKeyDer::from_pem_file(certificates.key()).unwrap();
    #[allow(deprecated, reason = "`ring` is the only provider here")]
    let config =
        rustls::ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key).unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            if let Ok(stream) = acceptor.accept(stream).await {
                serve(stream, echo, &Mutex::default()).await;
            }
        }
    });
    let trusting =
        Origin::from_url(&format!("{url}?sslrootcert={}", certificates.ca().display())).unwrap();
    assert_eq!(load(&source(&trusting, "/{key}", TEXT), &["k"]).await, ["/k"]);
    let doubting = source(&Origin::from_url(&url).unwrap(), "/{key}", TEXT);
    assert_fails(try_load(&doubting, &["k"], &call()).await, "certificate");
}

//! What an HTTP answer's headers say about its body and its life.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use snowshed::{Loaded, Loader, Shed, Timestamp};
use snowshed_origins::{Origin, Source, SourceSettings};
use testkit::{Redis, eventually_async};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use crate::fixture::*;

/// A source whose origin always gives one answer, and the count of its requests.
pub async fn answering(head: &str, body: &[u8]) -> (Source, Arc<AtomicUsize>) {
    let head =
        format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    let answer = [head.as_bytes(), body].concat();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = Origin::from_url(&format!("http://{}", listener.local_addr().unwrap())).unwrap();
    let requests = Arc::new(AtomicUsize::new(0));
    let count = requests.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let mut stream = BufReader::new(stream);
            while stream.read_line(&mut String::new()).await.unwrap() > 2 {}
            count.fetch_add(1, SeqCst);
            let _ = stream.write_all(&answer).await;
        }
    });
    let settings = SourceSettings { path: Some("/{key}".into()), ..Default::default() };
    (origin.source(&settings).unwrap(), requests)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn a_packed_body_is_unpacked_within_the_limit_on_values() {
    let outcome = async |encoding: &str, body: &[u8]| {
        let (source, _) = answering(&format!("200 OK\r\ncontent-encoding: {encoding}"), body).await;
        load(&source, &["k"]).await.remove(0)
    };
    let (hello, mebibyte) = (gzip(b"hello"), gzip(&vec![b'x'; 1 << 20]));
    assert_eq!(outcome("gzip", &hello).await, "hello");
    assert_eq!(outcome("X-Gzip", &hello.repeat(2)).await, "hellohello");
    assert_eq!(outcome("identity", b"hello").await, "hello");
    assert_eq!(outcome("gzip", b"").await, "");
    assert_eq!(outcome("gzip", &mebibyte.repeat(16)).await.len(), 16 << 20);
    assert_says(
        &outcome("gzip", &mebibyte.repeat(1000)).await,
        "failed: the origin's answer is larger",
    );
    assert_says(&outcome("gzip", &hello[..hello.len() - 3]).await, "not valid gzip");
    assert_says(&outcome("gzip", b"hello, in the clear").await, "not valid gzip");
    assert_says(&outcome("br", b"\x0b\x02\x80hello\x03").await, "the encoding br");

    let (source, _) = answering("200 OK\r\ncontent-encoding: gzip", &gzip(b"a\nb\n")).await;
    assert_eq!(scan(&source, "/keys").await.unwrap(), ["a", "b"]);
}

#[tokio::test]
async fn an_answer_lives_as_long_as_its_headers_let_a_shared_cache_keep_it() {
    const DATE: &str = "date: Mon, 01 Jan 2001 00:00:00 GMT";
    for (headers, seconds) in [
        ("cache-control: public", None),
        ("cache-control: no-cache=\"set-cookie\"", None),
        ("cache-control: No-Store", Some(0)),
        ("cache-control: max-age=600, private", Some(0)),
        ("cache-control: max-age=600\r\ncache-control: no-cache", Some(0)),
        ("cache-control: max-age=0", Some(0)),
        ("cache-control: max-age=soon", Some(0)),
        ("cache-control: max-age=\"600\"", Some(600)),
        ("cache-control: max-age=0, s-maxage=600", Some(600)),
        ("cache-control: max-age=600\r\nage: 400", Some(200)),
        ("cache-control: max-age=600\r\nage: 900", Some(0)),
        ("cache-control: max-age=99999999999999999999999", Some(u32::MAX.into())),
        ("cache-control: no-store\r\ncdn-cache-control: max-age=600", Some(600)),
        ("cache-control: private\r\nsurrogate-control: content=\"ESI/1.0\"", Some(0)),
        (&format!("{DATE}\r\nexpires: Mon, 01 Jan 2001 00:10:00 GMT"), Some(600)),
        ("expires: 0", Some(0)),
        ("expires: 0\r\ncache-control: max-age=600", Some(600)),
    ] {
        for status in ["200 OK", "404 Not Found"] {
            let (source, _) = answering(&format!("{status}\r\n{headers}"), b"value").await;
            let before = Timestamp::now();
            let until = match source.load(&[b"k".into()], &call()).await.unwrap().remove(0) {
                Loaded::RowUntil(_, until) | Loaded::AbsentUntil(until) => Some(until),
                _ => None,
            };
            let is_right = match (until, seconds.map(Duration::from_secs)) {
                (Some(until), Some(Duration::ZERO)) => until < before,
                (Some(until), Some(life)) => (before..=Timestamp::now()).contains(&(until - life)),
                (until, life) => until.is_none() && life.is_none(),
            };
            assert!(is_right, "{status}, {headers}: {until:?}");
        }
    }
}

#[tokio::test]
async fn neither_tier_keeps_what_the_origin_forbids() {
    let redis = Redis::start();
    let shed = Shed::connect(&redis.url()).await.unwrap();
    for (name, status, value) in
        [("row", "200 OK", Some(&b"v"[..])), ("gap", "404 Not Found", None)]
    {
        let (source, requests) =
            answering(&format!("{status}\r\ncache-control: no-store"), b"v").await;
        assert_says(&source.check().await.unwrap()[0], "forbids caching");
        let cache = shed.cache(name).build_with(source);
        for asked in 2..5 {
            let got = cache.get(&b"k"[..]).await.unwrap();
            assert_eq!((got.as_ref().map(|it| &it[..]), requests.load(SeqCst)), (value, asked));
        }

        let (source, requests) =
            answering(&format!("{status}\r\ncache-control: max-age=1"), b"v").await;
        let cache = shed.cache(&format!("{name}1")).build_with(source);
        let mut reads = 0;
        eventually_async("it is loaded again, after some hits", async || {
            cache.get(&b"k"[..]).await.unwrap();
            reads += 1;
            (2..reads).contains(&requests.load(SeqCst))
        })
        .await;
    }
}

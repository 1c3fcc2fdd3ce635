//! Keys that must stay apart, and values that must come back as they were, through real Redis.

use std::borrow::Cow;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use snowshed::{
    BadKey, BoxError, Cache, Error, Key, MAX_KEY_BYTES, MAX_VALUE_BYTES, Shed, Source, Value,
};
use testkit::Redis;

use crate::fleet::*;

async fn counted<K: Key, V: Value>(
    redis: &Redis,
    (name, version): (&str, &str),
    calls: &Arc<AtomicUsize>,
    load: impl Fn(K) -> Option<V> + Send + Sync + 'static,
) -> Cache<K, V> {
    let (shed, calls) = (Shed::connect(&redis.url()).await.unwrap(), calls.clone());
    let cache = shed.cache(name).version(version).build(move |key| {
        calls.fetch_add(1, SeqCst);
        std::future::ready(Ok::<_, Infallible>(load(key)))
    });
    ready(&shed, cache).await
}

#[tokio::test]
async fn no_two_keys_or_caches_share_an_entry() {
    let (redis, calls) = (Redis::start(), Arc::default());
    let keys = [
        "", "c", "b:c", "b/c", "{", "}", "{c}", " ", "c ", "\0", "c\0", "7", "07", "+7", "-0", "0",
    ];
    let keys = keys.map(String::from);
    for round in 0..2 {
        for name in ["a", "a:b"] {
            let cache = counted(&redis, (name, ""), &calls, move |key: String| {
                Some(format!("{name}|{key}"))
            })
            .await;
            for (key, row) in keys.iter().zip(cache.get_many(&keys).await.unwrap()) {
                assert_eq!(*row.unwrap(), format!("{name}|{key}"), "round {round}");
            }
        }
    }
    assert_eq!(calls.load(SeqCst), 2 * keys.len());
}

#[derive(Debug, PartialEq)]
struct Raw(Vec<u8>);

impl Value for Raw {
    fn encode(&self) -> Result<Cow<'_, [u8]>, BoxError> {
        Ok(Cow::Borrowed(&self.0))
    }

    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        Ok(Self(bytes.into()))
    }
}

#[tokio::test]
async fn a_value_that_is_empty_null_or_like_a_marker_is_not_an_absence() {
    let (redis, calls) = (Redis::start(), Arc::default());
    let keys =
        [&b""[..], b"null", b"\0", b"\x01", b"\x02", &[0; 56], b"absent"].map(<[u8]>::to_vec);
    for _ in 0..2 {
        let raw = counted(&redis, ("raw", ""), &calls, |key: Vec<u8>| {
            (key != b"absent").then_some(Raw(key))
        })
        .await;
        for (key, row) in keys.iter().zip(raw.get_many(&keys).await.unwrap()) {
            assert_eq!(row.as_deref().map(|row| &row.0), Some(key).filter(|key| *key != b"absent"));
        }
        let null = counted(&redis, ("null", ""), &calls, |_: u8| Some(None::<u8>)).await;
        assert_eq!(null.get(&0).await.unwrap().as_deref(), Some(&None));
    }
    assert_eq!(calls.load(SeqCst), keys.len() + 1);
}

#[tokio::test]
async fn old_and_new_value_types_run_side_by_side_with_or_without_a_new_version() {
    for new_version in ["2", "1"] {
        let (redis, calls, row) = (Redis::start(), Arc::default(), Arc::new(AtomicUsize::new(7)));
        let mut nodes = Vec::new();
        for _ in 0..2 {
            let (as_number, as_text) = (row.clone(), row.clone());
            let old =
                counted(&redis, ("rows", "1"), &calls, move |_: u8| Some(as_number.load(SeqCst)))
                    .await;
            let new = counted(&redis, ("rows", new_version), &calls, move |_: u8| {
                Some(as_text.load(SeqCst).to_string())
            })
            .await;
            nodes.push((old, new));
        }
        for expected in [7, 8] {
            for (old, new) in &nodes {
                assert_eq!(*old.get(&1).await.unwrap().unwrap(), expected);
                assert_eq!(*new.get(&1).await.unwrap().unwrap(), expected.to_string());
            }
            assert_eq!(calls.swap(0, SeqCst), 2, "one load for each type");
            row.store(8, SeqCst);
            nodes[0].0.invalidate(&1).await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_the_origin_cannot_take_fails_alone_and_the_breaker_stays_shut() {
    let shed = Shed::embedded();
    let rows = shed.cache::<u32, u32>("rows").build_batch(async |keys: Vec<u32>| {
        match keys.iter().any(|key| key % 10 == 3) {
            true => Err(BadKey("out of range".into())),
            false => Ok(keys.into_iter().map(|key| (key, key))),
        }
    });
    let keys: Vec<_> = (0..200).collect();
    for (key, answer) in keys.iter().zip(rows.get_each(&keys, None).await) {
        match answer {
            Ok(answer) => assert!(answer.value.as_deref() == Some(key) && key % 10 != 3),
            Err(error) => assert!(key % 10 == 3 && error.to_string().contains("out of range")),
        }
    }
    for key in (1003..1203).step_by(10) {
        assert!(rows.get(&key).await.is_err());
    }
    assert!(!shed.status().origins[0].breaker_open);
}

#[tokio::test(start_paused = true)]
async fn a_key_or_value_past_its_limit_is_that_keys_error() {
    let rows =
        Shed::embedded().cache::<String, Raw>("rows").build_batch(async |keys: Vec<String>| {
            let size = |key: &str| if key == "huge" { MAX_VALUE_BYTES + 1 } else { 1 };
            Ok::<_, Infallible>(
                keys.into_iter().map(move |key| (key.clone(), Raw(vec![0; size(&key)]))),
            )
        });
    let keys = ["k".repeat(MAX_KEY_BYTES), "k".repeat(MAX_KEY_BYTES + 1), "huge".into()];
    let answers = rows.get_each(&keys, None).await;
    assert!(answers[0].is_ok() && matches!(answers[1], Err(Error::Invalid(_))));
    assert!(answers[2].as_ref().unwrap_err().to_string().contains("over the limit"));
}

#[tokio::test]
async fn a_key_that_breaks_the_rule_is_absent_at_once_even_with_no_redis() {
    let shed = Shed::builder()
        .redis(format!("redis://127.0.0.1:{}", testkit::free_port()))
        .build()
        .unwrap();
    let rows =
        shed.cache::<i64, i64>("rows").key_rule(|id| *id > 0).build(async |_| Err("never called"));
    assert_eq!(
        rows.peek(&-10, |row, source| (row.copied(), source)),
        Some((None, Source::KeyRule))
    );
    assert_eq!(rows.get(&0).await.unwrap(), None);
}

#[test]
fn a_wrong_setting_is_named() {
    let error = |builder: snowshed::ShedBuilder| builder.build().unwrap_err().to_string();
    assert!(error(Shed::builder().namespace("a/b")).contains("the namespace \"a/b\""));
    assert!(error(Shed::builder().liveness(millis(1))).contains("liveness"));
    assert!(
        error(Shed::builder().redis("rediss://a").ca_file("/no/such/file"))
            .contains("ca_file /no/such/file")
    );
}

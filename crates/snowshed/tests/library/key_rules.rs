//! Key rules, which make several spellings one key.

use std::convert::Infallible;

use snowshed::{Cache, Case, Filter, KeyRule, KeySettings, Scan, Source};

use crate::fleet::*;

fn caseless() -> KeyRule {
    let settings =
        KeySettings { case: Some(Case::Insensitive), max_length: Some(5), ..Default::default() };
    KeyRule::new(&settings).unwrap()
}

async fn read(rows: &Rows, key: &str) -> (Option<String>, Source) {
    let answer = rows.get_each(&[key.into()], None).await.remove(0).unwrap();
    (answer.value.as_deref().cloned(), answer.source)
}

#[tokio::test(start_paused = true)]
async fn every_spelling_is_one_key_to_reads_batch_loaders_and_filters() {
    let shed = Fleet::new().shed();
    let scan = Filter::new(async |scan: Scan<String>, _| {
        scan.add("Bob");
        Ok::<_, Infallible>(())
    });
    let rows = shed.cache("rows").key(caseless()).filter(scan).build_batch(async |keys| {
        Ok::<_, Infallible>((keys == ["bob"]).then(|| ("Bob".to_owned(), "row".to_owned())))
    });
    let rows = ready(&shed, rows).await;
    assert_eq!(read(&rows, "BOB").await, (Some("row".into()), Source::Origin));
    assert_eq!(read(&rows, "bOb").await, (Some("row".into()), Source::Local));
    assert_eq!(read(&rows, "Robert").await, (None, Source::KeyRule));
    assert_eq!(
        shed.status().caches[0].filter.as_ref().unwrap().announced,
        0,
        "a spot check found it"
    );
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_a_running_node_adds_is_known_before_its_first_load() {
    let fleet = Fleet::new();
    let (writer, shed) = (fleet.shed(), fleet.shed());
    let _other = ready(&shed, one_by_one(shed.cache("other"), &fleet.origin)).await;
    writer.invalidate("rows", &["K".to_owned()]).await.unwrap();

    let rows = one_by_one(shed.cache("rows").key(caseless()), &fleet.origin);
    assert_eq!(read(&rows, "K").await.0.unwrap(), "v1");
    fleet.origin.set("k", "v2");
    writer.invalidate("rows", &["K".to_owned()]).await.unwrap();
    assert_eq!(read(&rows, "K").await.0.unwrap(), "v2");
}

#[tokio::test(start_paused = true)]
async fn a_pin_holds_under_another_nodes_rule_and_key_type() {
    let fleet = Fleet::new();
    fleet.origin.set("7:A:B", "row");
    let as_given = fleet.node().await;
    let lowered = fleet.node_with(|settings| settings.key(caseless())).await;
    let shed = fleet.shed();
    let tuples: Cache<(u8, String), String> = shed
        .cache("rows")
        .version("tuples")
        .build(async |(_, text)| Ok::<_, Infallible>(Some(text)));
    shed.ready().await.unwrap();

    as_given.pin(&["K".into(), "7:A:B".into()]).await.unwrap();
    tokio::time::sleep(seconds(2)).await;
    assert_eq!(read(&lowered, "k").await.1, Source::Local);
    assert_eq!(
        tuples.peek(&(7, "A:B".into()), |value, _| value.cloned()),
        Some(Some("A:B".into()))
    );

    lowered.unpin(&["K".into()]).await.unwrap();
    lowered.invalidate("K").await.unwrap();
    tokio::time::sleep(seconds(2)).await;
    assert_eq!(lowered.peek("k", |_, _| ()), None);
    assert_eq!(as_given.peek("K", |_, _| ()), None, "the spelling that was pinned still is");
}

#[tokio::test(start_paused = true)]
async fn a_node_with_a_new_rule_does_not_find_what_an_earlier_invalidation_could_not_reach() {
    let fleet = Fleet::new();
    fleet.origin.set("7", "old");
    let plain = fleet.node().await;
    assert_eq!(try_read(&plain, "7").await.unwrap().unwrap(), "old");
    fleet.origin.set("7", "new");
    plain.invalidate("07").await.unwrap();

    let settings =
        snowshed::KeySettings { kind: Some(snowshed::KeyType::Int), ..Default::default() };
    let rule = snowshed::KeyRule::new(&settings).unwrap();
    let with_rule = fleet.node_with(|rows| rows.key(rule)).await;
    assert_eq!(try_read(&with_rule, "07").await.unwrap().unwrap(), "new");
}

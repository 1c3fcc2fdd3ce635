use std::collections::HashSet;

use crate::node::Node;

#[test]
fn metrics_say_where_each_read_was_answered_and_name_no_key() {
    let node = Node::start("");
    let mut client = node.resp();
    for command in
        ["GET item:2718", "GET item:2718", "GET item:2718", "GET item:tea", "GET row:secret"]
    {
        client.run(command);
    }
    node.http("GET /v1/item/2718");
    let reads =
        |source| node.metric(&format!(r#"snowshed_reads_total{{cache="item",source="{source}"}}"#));
    assert_eq!(["origin", "local", "key_rule", "shared"].map(reads), [1.0, 3.0, 1.0, 0.0]);
    assert_eq!(node.metric(r#"snowshed_reads_spared_total{cache="item"}"#), 4.0);
    // The load, and asking the database what it is.
    assert_eq!(node.metric(r#"snowshed_origin_calls_total{origin="db"}"#), 2.0);
    assert_eq!(node.metric(r#"snowshed_miss_wait_seconds_bucket{cache="item",le="+Inf"}"#), 1.0);
    assert_eq!(node.metric(r#"snowshed_connections{protocol="resp"}"#), 1.0);
    assert!(node.metric("snowshed_tasks") >= 4.0);
    assert!(!node.http("GET /metrics").body.contains("secret"));
}

#[test]
fn the_dashboard_and_the_alerts_name_only_metrics_that_exist() {
    let node = Node::start(
        "[cache.full]
        origin = 'api'
        path = '/rows/{key}'
        filter.keys = '/keys'
        cutover = { schedule = '0 0 1 1 *', timezone = 'UTC' }",
    );
    let text = node.http("GET /metrics").body;
    // A metric has its HELP line even while it has no sample.
    let name = |line| str::trim_start_matches(line, "# HELP ").split(['{', ' ']).next();
    let served: HashSet<_> = text.lines().filter_map(name).collect();
    let dashboard = include_str!("../../../../deploy/grafana-dashboard.json");
    serde_json::from_str::<serde_json::Value>(dashboard).unwrap();
    for file in [dashboard, include_str!("../../../../deploy/prometheus-alerts.yml")] {
        let words = file.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let named: HashSet<_> = words
            .filter(|word| word.starts_with("snowshed_") || word.starts_with("process_"))
            .collect();
        assert!(named.len() > 5);
        assert_eq!(&named - &served, HashSet::new());
    }
}

#[test]
fn a_poll_for_changes_that_fails_shows_until_it_works() {
    let node = Node::start(
        "[cache.polled]
        origin = 'db'
        query = 'SELECT name FROM items WHERE id = :key'
        key = { type = 'int' }
        changes = { query = 'SELECT id, at FROM edits WHERE at >= :since', every = '50ms' }",
    );
    let failing = r#"snowshed_changes_failing{cache="polled"}"#;
    node.await_metric(failing, 1.0);
    let inspection = node.http("GET /admin/polled/inspect?key=1").json();
    assert!(inspection["changes_error"].as_str().unwrap().contains("edits"), "{inspection}");
    node.sql("CREATE TABLE edits (id INTEGER, at TEXT)");
    node.await_metric(failing, 0.0);
}

use crate::client::assert_starts;
use crate::node::{Node, item};

#[test]
fn reads_load_once_and_absent_or_rule_breaking_keys_are_nil() {
    let node = Node::start("");
    let mut client = node.resp();
    for key in ["item:7", "item:7", "item:007"] {
        assert_eq!(client.run(&format!("get {key}")), item(7));
    }
    assert_eq!(client.run("GET item:-10"), "$-1");
    assert_eq!(node.cache("item")["keys_loaded"], 1);
    assert_eq!(
        client.run("MGET item:8 item:9999 item:tea item:7"),
        format!("[{}, $-1, $-1, {}]", item(8), item(7))
    );
    assert_eq!(client.run("EXISTS item:7 item:7 item:9 item:9998 item:tea"), ":3");
}

#[test]
fn the_misses_of_a_pipeline_load_in_one_query_and_keep_their_order() {
    let node = Node::start("");
    let mut client = node.resp();
    client.run("GET item:50");
    let mut commands: Vec<_> = (1..=100).map(|id| format!("GET item:{id}")).collect();
    let mut expected: Vec<_> = (1..=100).map(item).collect();
    commands.splice(9..9, ["PING", "MGET item:200 item:201", "EXISTS item:202"].map(String::from));
    expected.splice(9..9, ["+PONG".into(), format!("[{}, {}]", item(200), item(201)), ":1".into()]);
    assert_eq!(client.pipeline(&commands), expected);
    assert_eq!(node.cache("item")["origin_calls"], 2);
}

#[test]
fn a_slow_miss_does_not_hold_up_the_replies_before_it() {
    let node = Node::start("");
    let large = "x".repeat(50_000);
    node.api.set("large", &large);
    node.api.set("slow", "at last");
    let mut client = node.resp();
    client.run("MGET item:1 row:large");
    let gate = node.api.gate();
    client.send("GET row:large\nGET item:1\nGET row:slow\nGET row:large\nPING\n");
    assert!([client.reply(), client.reply()] == [&*large, &item(1)]);
    gate.release();
    assert!([client.reply(), client.reply(), client.reply()] == ["at last", &large, "+PONG"]);
}

#[test]
fn commands_with_more_misses_than_a_batch_are_answered_in_full() {
    let node = Node::start("");
    let keys =
        |ids: std::ops::Range<usize>| ids.map(|id| format!(" item:{id}")).collect::<String>();
    let values: Vec<_> = (1..1300).map(item).collect();
    let replies = node
        .resp()
        .pipeline(&[format!("MGET{}", keys(1..1300)), format!("EXISTS{}", keys(1..3500))]);
    assert_eq!(replies, [format!("[{}]", values.join(", ")), ":3000".into()]);
}

#[test]
fn a_get_after_a_del_in_one_pipeline_sees_the_new_row() {
    let node = Node::start("");
    let mut client = node.resp();
    client.run("MGET item:1 item:2 item:5000");
    node.sql(
        "UPDATE items SET name = 'new' WHERE id < 3; INSERT INTO items VALUES (5000, 'n5000')",
    );
    let replies = client.pipeline(&[
        "GET item:1",
        "DEL item:01",
        "UNLINK item:2 item:tea item:5000",
        "GET item:1",
        "MGET item:2 item:5000",
    ]);
    let new = |id| format!(r#"{{"id":{id},"name":"new"}}"#);
    assert_eq!(
        replies,
        [item(1), ":1".into(), ":2".into(), new(1), format!("[{}, {}]", new(2), item(5000))]
    );
}

#[test]
fn consecutive_dels_are_one_record_in_the_log() {
    let node = Node::start("");
    let position = || node.server.as_ref().unwrap().shed().status().log_position;
    let before = position();
    let commands: Vec<_> = (1..=50).map(|id| format!("DEL item:{id}")).collect();
    assert_eq!(node.resp().pipeline(&commands), [":1"; 50]);
    assert_eq!(position(), before + 1);
}

#[test]
fn hello_switches_between_resp2_and_resp3() {
    let node = Node::start("");
    let mut client = node.resp();
    let replies = client.pipeline(&["GET item:9991", "HELLO 3 SETNAME web", "GET item:9992"]);
    assert_eq!([&replies[0], &replies[2]], ["$-1", "_"]);
    assert_starts(&replies[1], "{server, redis, version, 7.0.0, proto, :3, id, :");
    assert_eq!(client.run("CLIENT GETNAME"), "web");
    assert_eq!(client.run("CONFIG GET data*"), "{databases, 1}");
    assert_starts(client.run("HELLO 4"), "-NOPROTO");
    assert_starts(client.run("HELLO 2"), "[server, redis");
    assert_eq!(client.run("GET item:9992"), "$-1");
}

#[test]
fn the_connection_commands_answer_as_clients_expect() {
    let node = Node::start("");
    let mut client = node.resp();
    for (command, start) in [
        ("PING hi", "hi"),
        ("ECHO there", "there"),
        ("SELECT 0", "+OK"),
        ("SELECT 1", "-ERR"),
        ("CLIENT SETINFO lib-name redis-py", "+OK"),
        ("CLIENT TRACKING on", "-ERR"),
        ("CLIENT ID", ":"),
        ("COMMAND DOCS", "[]"),
        ("COMMAND", "[[get, :2, [+readonly], :1, :1, :1, [], [], [], []], [mget, :-2,"),
        ("COMMAND INFO nothing", "[$-1]"),
        ("CONFIG GET save", "[save, ]"),
        ("CONFIG SET save 1", "-ERR"),
        ("INFO", "# Server\r\nredis_version:7.0.0\r\n"),
        ("INFO persistence", "# Persistence\r\nloading:0\r\n"),
        ("GET", "-ERR wrong number of arguments for 'get'"),
        ("GET nothing:1", "-ERR unknown cache"),
        ("MGET item:1 item", "-ERR unknown cache"),
        ("BAD\r\n+OK", "-ERR unknown command 'BAD  +OK'"),
        ("SET item:1 x", "-ERR 'SET' is a write"),
        ("QUIT", "+OK"),
    ] {
        assert_starts(client.run(command), start);
    }
    assert_eq!(client.reply(), "closed");
}

#[test]
fn inline_commands_and_commands_sent_a_byte_at_a_time_work() {
    let node = Node::start("");
    let mut client = node.resp();
    for byte in b"\r\nget \"item:1\"\n*2\r\n$3\r\nGET\r\n$6\r\nitem:2\r\n" {
        client.send([*byte]);
    }
    assert_eq!([client.reply(), client.reply()], [item(1), item(2)]);
}

#[test]
fn exec_runs_what_multi_queued_unless_any_of_it_was_wrong() {
    let node = Node::start("");
    let mut client = node.resp();
    let replies =
        client.pipeline(&["MULTI", "GET item:1", "DEL item:1", "GET no:1", "PING", "EXEC"]);
    assert_eq!(replies[..5], ["+OK", "+QUEUED", "+QUEUED", "+QUEUED", "+QUEUED"]);
    assert_starts(&replies[5], &format!("[{}, :1, -ERR unknown cache", item(1)));
    assert!(replies[5].ends_with(", +PONG]"));

    let replies = client.pipeline(&["MULTI", "SET item:1 x", "DEL item:1", "EXEC", "EXEC"]);
    assert_starts(&replies[3], "-EXECABORT");
    assert_starts(&replies[4], "-ERR EXEC without MULTI");
    let replies = client.pipeline(&["MULTI", "DEL item:1", "DISCARD", "PING"]);
    assert_eq!(replies, ["+OK", "+QUEUED", "+OK", "+PONG"]);
    assert_eq!(node.cache("item")["invalidations"], 1);
}

#[test]
fn a_failed_load_is_an_error_in_its_place_and_never_nil() {
    let node = Node::start("[cache.slow]\norigin = 'api'\npath = '/rows/{key}'\nmax_wait = '20ms'");
    let mut client = node.resp();
    let gate = node.api.gate();
    assert_starts(client.run("GET slow:a"), "-TIMEOUT");
    drop(gate);
    node.api.set_failing(true);
    assert_starts(client.run("GET row:a"), "-ORIGIN");
    assert_starts(client.run("EXISTS item:1 row:b"), "-ORIGIN");
    assert_eq!(client.run("PING"), "+PONG");
}

#[test]
fn an_mget_with_a_failed_key_fails_as_a_whole_and_its_neighbours_do_not() {
    let node = Node::start("");
    let (mut client, large) = (node.resp(), "x".repeat(1 << 20));
    node.api.set("large", &large);
    client.run("MGET item:1 row:large");
    node.api.set_failing(true);
    let items =
        |ids: std::ops::Range<usize>| ids.map(|id| format!(" item:{id}")).collect::<String>();
    for failing in [
        "MGET row:a".to_owned(),
        "MGET item:1 item:2 row:b item:3".to_owned(),
        "MGET row:large row:large row:c row:large".to_owned(),
        // The failure is in the first of several batches, and then in the last.
        format!("MGET row:d{}", items(5..1500)),
        format!("MGET{} row:e", items(1500..3000)),
    ] {
        client.run("DEL item:4");
        let replies = client.pipeline(&[
            "GET row:f",
            "MGET item:4",
            &failing,
            "MGET item:1 item:4",
            "GET row:g",
            "GET item:1",
        ]);
        for index in [0, 2, 4] {
            assert!(replies[index].starts_with("-O"), "{:.80} after {failing:.40}", replies[index]);
        }
        let expected = [format!("[{}]", item(4)), format!("[{}, {}]", item(1), item(4)), item(1)];
        assert_eq!([1, 3, 5].map(|index| replies[index].clone()), expected);
    }
    let replies = client.pipeline(&["MULTI", "MGET item:1 row:h", "GET item:1", "EXEC"]);
    assert!(replies[3].starts_with("[-O") && replies[3].ends_with(&format!(", {}]", item(1))));
}

#[test]
fn an_mget_too_large_to_hold_is_cut_off_by_a_failed_key_and_has_no_error_in_it() {
    let node = Node::start("");
    node.api.set("large", "x".repeat(1 << 20));
    let mut client = node.resp();
    client.run("GET row:large");
    node.api.set_failing(true);
    client.send(format!("MGET{} row:a\r\n", " row:large".repeat(40)));
    let mut reply = Vec::new();
    std::io::Read::read_to_end(&mut client.0, &mut reply).unwrap();
    assert!(reply.starts_with(b"*41\r\n") && !reply.contains(&b'-'));
    assert!(reply.len() < 41 << 20);
}

#[test]
fn the_shed_commands_warm_pin_cut_over_and_remove() {
    let node = Node::start(
        "[cache.kept]
        origin = 'db'
        query = 'SELECT id, name FROM items WHERE id IN (:keys)'
        key.type = 'int'
        filter = { keys = 'SELECT id FROM items', kind = 'cuckoo' }",
    );
    let mut client = node.resp();
    assert_eq!(client.run("SHED.WARM kept:1 kept:2"), ":2");
    let loaded = node.cache("kept")["keys_loaded"].clone();
    assert_eq!(client.run("MGET kept:1 kept:2"), format!("[{}, {}]", item(1), item(2)));
    assert_eq!(node.cache("kept")["keys_loaded"], loaded);

    assert_eq!(client.run("SHED.PIN kept:3 kept:4"), ":2");
    assert_eq!(client.run("SHED.UNPIN kept:3"), ":1");
    testkit::eventually("one pin is left", || node.cache("kept")["pins"] == 1);

    node.sql("DELETE FROM items WHERE id < 3");
    assert_eq!(client.pipeline(&["SHED.REMOVE kept:1", "GET kept:1"]), [":1", "$-1"]);
    assert_eq!(client.pipeline(&["SHED.CUTOVER kept", "GET kept:2"]), ["+OK", "$-1"]);
    assert_starts(client.run("SHED.CUTOVER nothing"), "-ERR unknown cache");
}

#[test]
fn a_thousand_cold_rows_are_a_few_queries_also_on_a_new_node() {
    let node = Node::start("");
    // A crowd goes as two halves, and the second is halved again if the first is done by then.
    for (first, most_queries) in [(1, 5), (1001, 9)] {
        let ids = first..first + 1000;
        let mget = ids.clone().fold("MGET".to_owned(), |line, id| line + &format!(" item:{id}"));
        let rows = Vec::from_iter(ids.map(item)).join(", ");
        assert!(node.resp().run(&mget) == format!("[{rows}]"));
        let queries = node.cache("item")["origin_calls"].as_u64().unwrap();
        assert!(queries <= most_queries, "{queries}");
    }
}

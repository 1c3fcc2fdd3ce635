//! A namespace as release 0.1.0 leaves it. `format_1.txt` has its keys, with their bytes in hexadecimal.
//! They come from that release's server, with a `liveness` of 7 s, after these commands:
//! `SHED.CUTOVER rows`, `SHED.PIN rows:1 rows:k rows:gone`, `SHED.UNPIN rows:gone`, `DEL rows:gone` and
//! `GET rows:none`. So it has a present node, a log, two values, an absence, two pins and one unpinning.

use snowshed::Shed;
use snowshed::testing::{
    Claim, Claimed, Control, Entries, Lease, Records, Redis, Renewal, Settings,
};
use testkit::{CountingOrigin, StoppedClock};

use crate::fleet::*;
use crate::redis::node_with;

/// When the keys were read, and the replication id of the Redis that had them.
const CAPTURED_AT: i64 = 1_798_913_681_261_284;
const REPLICATION_ID: &[u8] = b"6bcafb3b296d";
const EPOCH: u64 = 0x23fe_9138_fd57_44e4;
/// That of all three entries.
const STAMP: u64 = 0x7f51_8574_7504_776a;

/// A Redis in which nothing but its format tells against the namespace: no time has passed, and the
/// replication id in the keys is this server's.
fn redis_in_format_1() -> (testkit::Redis, StoppedClock) {
    let clock = StoppedClock::at(CAPTURED_AT);
    let server = testkit::Redis::on_clock(&clock);
    let own_id = server.info("master_replid").unwrap();
    for line in include_str!("format_1.txt").lines() {
        let (words, hex) = line.rsplit_once(' ').unwrap();
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let mut bytes: Vec<_> = (0..hex.len()).step_by(2).map(byte).collect();
        let width = REPLICATION_ID.len();
        if let Some(at) = bytes.windows(width).position(|window| window == REPLICATION_ID) {
            bytes[at..at + width].copy_from_slice(&own_id.as_bytes()[..width]);
        }
        let words = Vec::from_iter(words.split(' '));
        server.send::<()>(::redis::Cmd::new().arg(words).arg(bytes)).unwrap();
    }
    (server, clock)
}

fn store(server: &testkit::Redis) -> Redis {
    let settings = Settings { url: server.url(), ..Settings::default() };
    Redis::new(&settings, "snowshed", testkit::PATIENCE).unwrap()
}

#[tokio::test]
async fn the_control_key_is_converted_into_a_new_epoch_that_keeps_the_longest_liveness() {
    let (server, _clock) = redis_in_format_1();
    let renewal = Renewal { node: 1, liveness: LIVENESS, longest: LIVENESS, ..Renewal::default() };
    let page = store(&server).renew(&renewal).await.unwrap();

    assert_ne!(page.head.epoch, EPOCH);
    assert_eq!((page.head.index, page.records, page.nodes), (0, Records::Gap(vec![]), vec![1]));
    // So writers wait until the old node's presence has run out.
    assert_eq!((page.age, page.longest), (seconds(0), seconds(7)));
}

#[tokio::test]
async fn old_entries_count_as_empty_even_under_their_own_stamp() {
    let (server, _clock) = redis_in_format_1();
    for name in ["1", "k", "none"] {
        let key = format!("e/rows/{name}");
        assert_eq!(server.command(&["EXISTS", &format!("snowshed:{key}")]), "1");
        let claim = Claim::first(Lease { key: key.as_bytes().into(), stamp: STAMP, token: 1 });
        let claimed = store(&server).claim(&[claim], LIVENESS).await.remove(0);
        assert_eq!(claimed.unwrap(), Claimed::Leased);
    }
}

#[tokio::test]
async fn a_node_loads_the_pinned_keys_and_leaves_their_blob_as_old_nodes_read_it() {
    let (server, _clock) = redis_in_format_1();
    let blob = || server.query::<Vec<u8>>(&["GET", "snowshed:pins/rows/all"]).unwrap();
    let before = blob();
    let origin = CountingOrigin::with_rows(["1", "k", "gone", "none"].map(|key| (key, "new")));
    let (shed, rows) = node_with(Shed::builder().redis(server.url()), &origin).await;

    assert_eq!(shed.status().caches[0].pins, 2);
    assert_eq!(["1", "k", "gone"].map(|key| is_held(&rows, key)), [true, true, false]);
    for key in ["1", "k", "none"] {
        assert_eq!(read(&rows, key).await, "new");
    }
    assert_eq!(blob(), before);
}

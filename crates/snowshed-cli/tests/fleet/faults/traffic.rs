//! Steady reads and writes on three nodes, recorded in a history and checked against the promises.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use testkit::history::{Action, Answer, History, Span};
use testkit::{CountingOrigin, HttpOrigin, eventually};

use super::tagged;
use crate::client::{Client, Reply, command};
use crate::node::{Node, rows_from, wait_until_whole};
use crate::while_repeating;

pub const EVERY_NODE: Range<usize> = 0..3;
pub const NO_NODE: Range<usize> = 0..0;
/// Read and written all the time.
pub const BUSY_KEYS: Range<u64> = 0..8;
/// Touched only when a fault says so. An old copy of one that comes back is not washed out by the next write.
pub const QUIET_KEYS: Range<u64> = 8..20;
const MAX_CONCURRENCY: usize = 3;
/// What a node must get done to count as working.
const ENOUGH_READS: u64 = 50;
const ENOUGH_INVALIDATIONS: u64 = 4;

pub struct Traffic {
    pub nodes: [Node; 3],
    name: &'static str,
    pub history: History,
    pub table: CountingOrigin,
    versions: AtomicU64,
    answered: [AtomicU64; 3],
    confirmed: [AtomicU64; 3],
    _origins: [HttpOrigin; 3],
}

impl Traffic {
    /// Starts a node on each of `stores`, and keeps them busy while `faults` runs.
    pub fn run(name: &'static str, stores: [String; 3], faults: impl FnOnce(&Self)) {
        let traffic = &Self::start(name, stores);
        let readers = EVERY_NODE.map(|node| {
            traffic.caller(node, move |client| {
                let keys = [(); 4].map(|()| random_key());
                traffic.read(node, client, &keys)
            })
        });
        let writers = EVERY_NODE.map(|node| {
            traffic.caller(node, move |client| {
                let key = random_key();
                traffic.write(key);
                traffic.invalidate(node, client, vec![key])
            })
        });
        let copiers = EVERY_NODE.map(|node| {
            traffic.caller(node, move |client| {
                let cache = tagged::CACHES[random_key() as usize % 2];
                traffic.read_copy(node, client, cache, random_key())
            })
        });
        while_repeating(Duration::from_millis(30), readers, || {
            while_repeating(Duration::from_millis(300), copiers, || {
                while_repeating(Duration::from_millis(150), writers, || {
                    traffic.withstand("the start", NO_NODE, || ());
                    faults(traffic);
                });
            });
        });
        traffic.check("the end");
    }

    fn start(name: &'static str, stores: [String; 3]) -> Self {
        let (history, table) = (History::default(), CountingOrigin::new());
        // Long enough for invalidations to overtake loads.
        table.set_delay(Duration::from_millis(20));
        for key in BUSY_KEYS.chain(QUIET_KEYS) {
            table.set(key, 0);
            history.record(Action::Existing { key, version: 0 });
        }
        let origins =
            std::array::from_fn(|node| HttpOrigin::recording(table.clone(), history.clone(), node));
        let budget = format!("max_concurrency = {MAX_CONCURRENCY}");
        let nodes = std::array::from_fn(|node| {
            let config = format!("{}\n{}", tagged::CONFIG, rows_from(&origins[node], &budget));
            Node::start(&stores[node], &config)
        });
        wait_until_whole(&nodes);
        let (versions, answered, confirmed) = Default::default();
        Self { nodes, name, history, table, versions, answered, confirmed, _origins: origins }
    }

    /// Runs a fault in which the nodes `lapsing` may lose their presence. All must then recover unaided, with
    /// no promise broken.
    pub fn withstand(&self, fault: &str, lapsing: Range<usize>, inject: impl FnOnce()) {
        let total =
            |counts: &[AtomicU64]| counts.iter().map(|count| count.load(Relaxed)).sum::<u64>();
        let progress = || (self.history.now(), total(&self.answered), total(&self.confirmed));
        let lapses: Vec<_> =
            lapsing.map(|node| self.history.begin(Action::Lapse { node })).collect();
        let before = progress();
        println!("{}: {fault}, at {:.1?}", self.name, before.0);
        inject();
        let during = progress();
        self.recover();
        drop(lapses);
        let after = progress();
        let [during, after] = [(before, during), (during, after)].map(|(from, to)| {
            format!(
                "{:.1?}, {} reads, {} invalidations",
                to.0 - from.0,
                to.1 - from.1,
                to.2 - from.2
            )
        });
        println!("{}: {fault}: during {during}; after {after}", self.name);
        self.check(fault);
    }

    /// Waits until the fleet is whole and working, and leaves the quiet keys and their copies in both tiers.
    pub fn recover(&self) {
        self.keep_working(EVERY_NODE);
        wait_until_whole(&self.nodes);
        let keys: Vec<_> = QUIET_KEYS.collect();
        for (node, mut client) in self.nodes.iter().map(Node::client).enumerate() {
            eventually("a node reads every key", || self.read(node, &mut client, &keys).unwrap());
        }
        std::thread::scope(|scope| {
            for (cache, key) in quiet_copies() {
                scope.spawn(move || EVERY_NODE.for_each(|node| self.hold_copy(node, cache, key)));
            }
        });
    }

    /// Waits until each of `nodes` has answered more reads and confirmed more invalidations.
    pub fn keep_working(&self, nodes: Range<usize>) {
        wait_for_more(
            "invalidations are confirmed",
            &self.confirmed[nodes.clone()],
            ENOUGH_INVALIDATIONS,
        );
        self.keep_answering(nodes);
    }

    /// Waits until each of `nodes` has answered more reads.
    pub fn keep_answering(&self, nodes: Range<usize>) {
        wait_for_more("reads are answered", &self.answered[nodes], ENOUGH_READS);
    }

    /// Changes the quiet rows, and invalidates them through the first node.
    pub fn change_quiet_keys(&self) {
        eventually("an invalidation is confirmed", || self.try_to_change_quiet_keys());
    }

    /// The same, once. Says whether it was confirmed.
    pub fn try_to_change_quiet_keys(&self) -> bool {
        QUIET_KEYS.for_each(|key| self.write(key));
        self.invalidate(0, &mut self.nodes[0].client(), QUIET_KEYS.collect()).unwrap()
    }

    /// Changes the quiet rows, and cuts the cache over through the first node.
    pub fn cut_over(&self) {
        QUIET_KEYS.for_each(|key| self.write(key));
        eventually("a cutover is confirmed", || {
            let cutover = self.history.begin(Action::Cutover { node: 0 });
            let confirmed = ["row", "tagged"].iter().all(|cache| {
                self.nodes[0].call(&format!("SHED.CUTOVER {cache}")) == Reply::text("OK")
            });
            confirmed.then(|| cutover.succeed()).is_some()
        });
    }

    /// Asks a node for the quiet keys and their copies, and does something `meanwhile`, before it waits for the reply.
    pub fn read_quiet_keys(&self, node: usize, meanwhile: impl FnOnce()) {
        let mut client = self.nodes[node].client();
        let reads = self.ask(node, &mut client, &Vec::from_iter(QUIET_KEYS)).unwrap();
        let ask_for_copy = |(cache, key)| {
            let read = self.history.begin(Action::Read { node, key });
            client.send(&format!("GET {cache}:{key}")).unwrap();
            read
        };
        let copies: Vec<_> = quiet_copies().map(ask_for_copy).collect();
        meanwhile();
        self.hear(node, &mut client, reads).unwrap();
        for read in copies {
            // No quiet row is absent, so nil means that the node has no copy.
            if let Reply::Text(version) = client.receive().unwrap() {
                read.answer(tagged::answer(Some(&version)));
            }
        }
    }

    fn check(&self, fault: &str) {
        let checked = self.history.check_no_stale_read();
        if let Err(violation) = checked.and(self.history.check_bounded_origin(MAX_CONCURRENCY)) {
            panic!("{}: {fault}: {violation:?}", self.name);
        }
    }

    /// A chore that keeps a connection to `node` for as long as it can.
    fn caller(
        &self,
        node: usize,
        call: impl Fn(&mut Client) -> std::io::Result<bool> + Send,
    ) -> impl FnMut() + Send {
        let (port, mut kept) = (self.nodes[node].port, None);
        move || {
            let client = kept.take().or_else(|| Client::connect(port).ok());
            kept = client.and_then(|mut client| call(&mut client).ok().map(|_| client));
        }
    }

    /// Now and then this deletes a busy row, so that absences are checked too.
    fn write(&self, key: u64) {
        let version = self.versions.fetch_add(1, Relaxed) + 1;
        let version = (QUIET_KEYS.contains(&key) || !version.is_multiple_of(10)).then_some(version);
        let _write = self.history.begin(Action::Write { key, version });
        match version {
            Some(version) => self.table.set(key, version),
            None => self.table.delete(key),
        }
    }

    /// Says whether it was confirmed.
    fn invalidate(
        &self,
        node: usize,
        client: &mut Client,
        keys: Vec<u64>,
    ) -> std::io::Result<bool> {
        let commands = [command("DEL", "row", &keys), command("SHED.PURGE", "of", &keys)];
        let count = Reply::text(keys.len());
        let invalidation = self.history.begin(Action::Invalidate { node, keys });
        let replies = [client.try_call(&commands.join("\r\n"))?, client.receive()?];
        if replies.iter().any(|reply| reply.is_error("STORE")) {
            return Ok(false);
        }
        assert_eq!(replies, [count.clone(), count]);
        invalidation.succeed();
        self.confirmed[node].fetch_add(1, Relaxed);
        Ok(true)
    }

    /// Says whether every key was answered.
    fn read(&self, node: usize, client: &mut Client, keys: &[u64]) -> std::io::Result<bool> {
        let reads = self.ask(node, client, keys)?;
        self.hear(node, client, reads)
    }

    fn ask(&self, node: usize, client: &mut Client, keys: &[u64]) -> std::io::Result<Vec<Span>> {
        let reads =
            keys.iter().map(|&key| self.history.begin(Action::Read { node, key })).collect();
        client.send(&command("MGET", "row", keys)).map(|()| reads)
    }

    fn hear(&self, node: usize, client: &mut Client, reads: Vec<Span>) -> std::io::Result<bool> {
        let mut whole = true;
        let replies = client.receive()?.outcomes(reads.len());
        for (read, reply) in reads.into_iter().zip(replies) {
            let answer = match reply {
                Reply::Text(version) => tagged::answer(Some(&version)),
                Reply::Nil => Answer::Absent,
                // The origin never fails, and trouble with Redis is no reason to.
                _ if reply.is_error("OVERLOADED") => Answer::Failed,
                _ => panic!("{}: node {node} answered {reply:?}", self.name),
            };
            read.answer(answer);
            whole &= answer != Answer::Failed;
            self.answered[node].fetch_add(u64::from(answer != Answer::Failed), Relaxed);
        }
        Ok(whole)
    }
}

fn quiet_copies() -> impl Iterator<Item = (&'static str, u64)> {
    QUIET_KEYS.step_by(6).flat_map(|key| tagged::CACHES.map(|cache| (cache, key)))
}

fn random_key() -> u64 {
    RandomState::new().hash_one(()) % BUSY_KEYS.end
}

#[track_caller]
fn wait_for_more(what: &str, counts: &[AtomicU64], more: u64) {
    let goals: Vec<_> = counts.iter().map(|count| count.load(Relaxed) + more).collect();
    eventually(what, || {
        counts.iter().zip(&goals).all(|(count, goal)| count.load(Relaxed) >= *goal)
    });
}

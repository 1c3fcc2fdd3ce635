//! Works out from a node's renewals when it may be without presence, and when it must be detached, and records
//! both for the checks. It asks the node nothing, so a node that is wrong about its presence is not excused.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use snowshed::testing::{Page, Records, Renewal};
use testkit::history::{Action, History, Span};

/// Stands for the node's group among its caches, and the first byte of that declaration.
pub const FOLLOWING: &str = "following";
const FOLLOW_KIND: u8 = 4;

pub struct Presences {
    history: History,
    max_concurrency: usize,
    nodes: Mutex<BTreeMap<usize, Presence>>,
}

#[derive(Default)]
struct Presence {
    /// It lasts until the first time at least, and the second at most.
    until: (Duration, Duration),
    /// A node that comes to a young epoch can't wait for the permits of one that it never heard of, which is outside
    /// the promise. This is when those have run out.
    informed: Duration,
    id: u64,
    epoch: u64,
    /// The fleet in its last page.
    knows: Vec<u64>,
    failing: bool,
    /// Its caches, and the last epoch in which it declared each.
    declared_in: BTreeMap<&'static str, u64>,
    lapse: Option<Span>,
    detached: Option<Span>,
}

impl Presences {
    pub fn new(history: History, max_concurrency: usize) -> Self {
        Self { history, max_concurrency, nodes: Mutex::default() }
    }

    /// A renewal has ended, with a page or without.
    pub fn renewed(&self, node: usize, sent: Duration, renewal: &Renewal, page: Option<&Page>) {
        let (now, epoch) = (self.history.now(), page.map(|page| page.head.epoch));
        let is_elsewhere = |other: &&Presence| Some(other.epoch) != epoch && other.until.1 > now;
        let elsewhere: Vec<_> = self
            .nodes
            .lock()
            .values()
            .filter(is_elsewhere)
            .map(|other| other.id)
            .filter(|&id| id != renewal.node)
            .collect();
        self.change(node, |presence| {
            let Some(page) = page else { return presence.failing = true };
            for (cache, epoch) in &mut presence.declared_in {
                let names_it = |bytes: &Vec<u8>| match bytes[0] {
                    FOLLOW_KIND => *cache == FOLLOWING,
                    _ => bytes.windows(cache.len()).any(|it| it == cache.as_bytes()),
                };
                if renewal.declare.iter().any(names_it) {
                    *epoch = page.head.epoch;
                }
            }
            if presence.declared_in.values().any(|epoch| *epoch != page.head.epoch) {
                return;
            }
            let is_whole = match &page.records {
                Records::Following(records) => {
                    renewal.from.index + records.len() as u64 >= page.head.index
                }
                Records::Gap(_) => true,
            };
            if presence.epoch != page.head.epoch
                && elsewhere.iter().any(|id| !presence.knows.contains(id))
            {
                presence.informed = now + page.longest.saturating_sub(page.age);
            }
            (presence.id, presence.epoch) = (renewal.node, page.head.epoch);
            if presence.lapse.is_some() {
                // A call that was let through before presence came back may have its first poll put off.
                presence.informed = presence.informed.max(now + Duration::from_millis(6));
            }
            if is_whole {
                presence.until.0 = sent + renewal.liveness * 99 / 100;
            }
            presence.until.1 = sent + renewal.liveness;
            (presence.failing, presence.knows) = (false, page.nodes.clone());
        });
    }

    /// The node has built a cache, and has no presence until the store knows of that.
    pub fn must_declare(&self, node: usize, cache: &'static str) {
        self.change(node, |presence| {
            presence.declared_in.insert(cache, 0);
            presence.until.0 = Duration::ZERO;
        });
    }

    /// The node has closed or died.
    pub fn ended(&self, node: usize) {
        self.change(node, |presence| presence.until.0 = Duration::ZERO);
    }

    fn change(&self, node: usize, change: impl FnOnce(&mut Presence)) {
        self.record();
        change(self.nodes.lock().entry(node).or_default());
        self.record();
    }

    /// Brings the history up to date. Time alone ends a presence, so this comes before each call at the origin.
    pub fn record(&self) {
        let now = self.history.now();
        let keep_open = |span: &mut Option<Span>, open: bool, action| {
            *span = open.then(|| span.take().unwrap_or_else(|| self.history.begin(action)));
        };
        for (&node, presence) in self.nodes.lock().iter_mut() {
            let share = self.max_concurrency / presence.knows.len().max(1);
            let detached = presence.failing && now >= presence.until.1;
            let lapsed = now >= presence.until.0 || now < presence.informed;
            keep_open(&mut presence.lapse, lapsed, Action::Lapse { node });
            keep_open(&mut presence.detached, detached, Action::Detached { node, share });
        }
    }
}

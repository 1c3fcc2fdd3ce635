//! The nodes of a run, and all that they share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use snowshed::testing::Embedded;
use snowshed::{BoxError, Cache, Cutover, Filter, Follow, Shed};
use testkit::history::{Action, History};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::callers::{start_change, start_read};
use crate::dice::Dice;
use crate::faults::is_spared;
use crate::follower::LogReader;
use crate::link::{Link, Network, Trouble};
use crate::neighbour;
use crate::origin::{Connection, Origin, Row};
use crate::pages::{self, PAGES, Page};
use crate::plan::{HOLD, Plan, SCHEDULE, Schedule};
use crate::pool::{Census, Pool};
use crate::presence::{FOLLOWING, Presences};
use crate::process::Process;
use crate::spelling::Rule;

/// The name of the cache, and of its origin.
pub const NAME: &str = "rows";

pub struct Fleet {
    pub plan: Plan,
    pub dice: Dice,
    pub history: History,
    pub network: Arc<Network>,
    pub origin: Arc<Origin>,
    pub connections: Arc<Census>,
    members: Mutex<Vec<Arc<Member>>>,
}

pub struct Member {
    pub number: usize,
    pub process: Arc<Process>,
    pub link: Link,
    pub shed: Shed,
    /// Not set on a node that only writes, or has only another cache so far.
    pub cache: OnceLock<Cache<String, Row>>,
    /// A cache that nobody reads, for which the node takes presence.
    pub other_cache: Option<Cache<u64, u64>>,
    pub stuck: Option<Cache<u64, u64>>,
    pub pages: Option<Cache<u64, Page>>,
    pub pool: Arc<Pool>,
    pub closing: AtomicBool,
    /// What its callers have started.
    pub calls: Mutex<Vec<(&'static str, JoinHandle<()>)>>,
}

impl Fleet {
    pub fn start(seed: u64) -> Arc<Self> {
        let (dice, history) = (Dice::new(seed), History::default());
        let plan = Plan::new(&dice);
        let network = Arc::new(Network {
            store: Embedded::starting_at(plan.store_start, dice.seed()),
            presences: Arc::new(Presences::new(history.clone(), plan.max_concurrency)),
            history: history.clone(),
            dice: dice.clone(),
            latency: plan.latency,
            liveness: plan.liveness,
            is_forgetful: plan.is_forgetful,
            spin: Default::default(),
            claimed: Mutex::default(),
        });
        let origin = Arc::new(Origin::new(network.clone(), plan.clone()));
        let (connections, members) = Default::default();
        let fleet = Arc::new(Self { plan, dice, history, network, origin, connections, members });
        for _ in 0..fleet.plan.nodes {
            fleet.join(true);
        }
        if fleet.dice.chance(0.5) {
            fleet.join(false);
        }
        fleet
    }

    /// Starts a node.
    pub fn join(self: &Arc<Self>, reads: bool) -> Arc<Member> {
        let number = self.members.lock().len();
        let kind = if reads { "node" } else { "writer" };
        self.history.record(Action::Note(format!("{kind} {number} starts")));
        self.network.presences.ended(number);
        let process = Process::new(self.dice.clone(), self.plan.unfairness);
        let (link, wrapper) = (Link::new(self.network.clone(), number), process.clone());
        let shed = Shed::builder()
            .liveness(self.plan.liveness)
            .memory(self.plan.memory)
            .marks_kept(if self.plan.is_forgetful { 1 } else { 1000 })
            .simulated(
                Arc::new(link.clone()),
                self.dice.seed(),
                Arc::new(move |task| wrapper.wrap(task)),
            )
            .build()
            .expect("the node's settings are valid");
        let pool = Pool::new(self.connections.clone(), number);
        let connection =
            Connection { origin: self.origin.clone(), node: number, pool: pool.clone() };
        let budget = reads.then(|| self.budget(&shed));
        let stuck = (budget.as_ref().filter(|_| self.plan.has_stuck_cache))
            .map(|budget| neighbour::cache(&shed, budget, connection.clone()));
        // A stuck cache that is the only one on its origin may rightly take every permit.
        let may_build_later = reads && self.plan.has_mixed_configs && stuck.is_none();
        let builds_later = may_build_later && self.dice.chance(0.4);
        let other_cache =
            builds_later.then(|| shed.cache("other").build(async |_| Ok::<_, BoxError>(None)));
        let pages = (reads && self.plan.has_tags).then(|| pages::cache(self, &shed, number));
        let built = [("stuck", stuck.is_some()), ("other", builds_later), (PAGES, pages.is_some())];
        for (name, _) in built.into_iter().filter(|(_, is_built)| *is_built) {
            self.network.presences.must_declare(number, name);
        }
        let (cache, closing, calls) = Default::default();
        let member = Arc::new(Member {
            number,
            process,
            link,
            shed,
            cache,
            other_cache,
            stuck,
            pages,
            pool,
            closing,
            calls,
        });
        self.members.lock().push(member.clone());
        if let Some(budget) = budget {
            let (fleet, node) = (self.clone(), member.clone());
            let build = move || _ = node.cache.set(fleet.cache(&node.shed, &budget, connection));
            if builds_later {
                let delay = self.dice.up_to(self.plan.storm);
                let (fleet, node) = (self.clone(), member.clone());
                member.spawn("build", async move {
                    sleep(delay).await;
                    build();
                    // Until a renewal gets through, no writer knows of this cache.
                    if !fleet.plan.faults.is_empty() && !is_spared(&fleet, &node) {
                        node.link
                            .suffer(Trouble::NoRenewals, fleet.dice.up_to(fleet.plan.liveness / 2));
                    }
                    start_read(&fleet, node, (0..fleet.plan.keys).collect());
                    if fleet.plan.changes > 0.0 {
                        sleep(fleet.dice.up_to(fleet.plan.liveness / 10)).await;
                        start_change(&fleet, fleet.any_node());
                    }
                });
            } else {
                build();
            }
        }
        member
    }

    fn budget(&self, shed: &Shed) -> snowshed::Origin {
        let budget = shed.origin(NAME).max_concurrency(self.plan.max_concurrency);
        budget.queue_wait(self.plan.queue_wait).timeout(self.plan.timeout).build()
    }

    fn cache(
        &self,
        shed: &Shed,
        budget: &snowshed::Origin,
        connection: Connection,
    ) -> Cache<String, Row> {
        let plan = &self.plan;
        let mut cache = shed.cache(NAME).origin(budget).ttl(plan.ttl).absent_ttl(plan.ttl);
        let rules = [Rule::None, Rule::None, Rule::None, Rule::Int, Rule::SmallInt];
        if let Some(rule) =
            plan.has_mixed_configs.then(|| self.dice.pick(&rules)).and_then(Rule::build)
        {
            let note = format!("node {} builds its cache with {:?}", connection.node, rule.parts());
            self.history.record(Action::Note(note));
            cache = cache.key(rule);
        }
        self.network.presences.must_declare(connection.node, NAME);
        if plan.has_tags {
            cache = cache
                .tags(|key: &String, _| [pages::group_of(key.parse().expect("a key is a number"))]);
        }
        if let Some(wait) = plan.max_wait {
            cache = cache.max_wait(wait);
        }
        if let Some(kind) = plan.filter {
            let connection = connection.clone();
            let filter =
                Filter::new(move |scan, call| connection.clone().scan(scan, call)).kind(kind);
            // Keys must share places in the filter, or a wrong removal would hide nothing.
            let filter =
                filter.false_positive_rate(0.3).rebuild(plan.rebuild).timeout(plan.timeout);
            cache = cache.filter(filter);
        }
        if let Some(schedule) = plan.schedule {
            let connection = connection.clone();
            let cutover = Cutover::new(SCHEDULE, "UTC").expect("the schedule is valid");
            cache = cache.cutover(match schedule {
                Schedule::AsOf => cutover,
                Schedule::Ready => cutover.ready(move |call| connection.clone().readiness(call)),
                Schedule::Hold => cutover.hold(HOLD),
            });
        }
        let (node, cache) = (connection.node, cache.build_with(connection));
        if let Some(max_lag) = plan.max_lag {
            self.network.presences.must_declare(node, FOLLOWING);
            let follow =
                Follow::new(budget, self.dice.pick(&["old", "old", "new"])).max_lag(max_lag);
            shed.follow(
                follow.cache(&cache),
                LogReader { origin: self.origin.clone(), plan: plan.clone() },
            );
        }
        cache
    }

    /// Every node that there has been.
    pub fn members(&self) -> Vec<Arc<Member>> {
        self.members.lock().clone()
    }

    /// The nodes that have been neither closed nor killed.
    pub fn living(&self) -> Vec<Arc<Member>> {
        let mut members = self.members();
        members.retain(|member| !member.closing.load(Relaxed) && !member.process.is_killed());
        members
    }

    pub fn any_node(&self) -> Arc<Member> {
        self.dice.pick(&self.living())
    }

    pub fn any_keys(&self) -> Vec<u64> {
        let mut keys: Vec<_> = (0..self.plan.keys).collect();
        self.dice.shuffle(&mut keys);
        keys.truncate(self.dice.pick(&[1, 1, 1, 2, 6]));
        keys
    }
}

impl Member {
    pub fn takes_presence(&self) -> bool {
        self.cache.get().is_some() || self.other_cache.is_some()
    }

    /// Runs a caller's task in this node's process. It must end.
    pub fn spawn(&self, name: &'static str, call: impl Future<Output = ()> + Send + 'static) {
        let task = tokio::spawn(self.process.wrap(Box::pin(call)));
        self.calls.lock().push((name, task));
    }
}

//! Plays a scene. The three contenders run side by side, each with its own pool and keys, and get each
//! request when it is due, whether or not they have answered the earlier ones.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join, try_join_all};
use indicatif::ProgressBar;
use jiff::{SignedDuration, Timestamp};
use snowshed::{BoxError, Shed};
use snowshed_origins::Origin;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::baseline::{BATCH, Baseline, Style};
use super::baseline_store::BaselineStore;
use super::contender::{Contender, Truth};
use super::figures::{Answer, Figures, Timeline};
use super::fleet;
use super::meter::{Meter, POOL};
use super::midnight::Midnight;
use super::outcome::{Outcome, SceneOutcome};
use super::redis::Redis;
use super::repricing::Repricing;
use super::sandbox::Sandbox;
use super::scene::{Plan, Request, Scene};
use super::workload::Workload;

const SET_UP_TIMEOUT: Duration = Duration::from_secs(60);
/// What a set-up is expected to take beyond its emulated cost.
const SET_UP_MARGIN: Duration = Duration::from_millis(250);

/// A scene that is set up.
struct Stage {
    meters: [Meter; 3],
    contenders: [Arc<Contender>; 3],
    requests: Vec<Request>,
    /// When the set-up began.
    began: Instant,
}

pub struct Player<'a> {
    sandbox: &'a Sandbox,
    load: Workload,
    nodes: usize,
    /// Each contender's connections.
    pools: [Origin; 3],
    /// The snowshed nodes of the scene under way.
    fleet: Vec<Shed>,
    /// The number of set-ups so far, which keeps their keys apart.
    set_ups: usize,
}

impl<'a> Player<'a> {
    pub fn new(sandbox: &'a Sandbox, load: Workload, nodes: usize) -> Result<Self, BoxError> {
        let pools = [sandbox.open_database()?, sandbox.open_database()?, sandbox.open_database()?];
        Ok(Self { sandbox, load, nodes, pools, fleet: Vec::new(), set_ups: 0 })
    }

    pub async fn play_all(
        &mut self,
        scenes: &[Scene],
        progress: &ProgressBar,
    ) -> Result<Outcome, BoxError> {
        progress.set_length(scenes.len() as u64 * u64::from(self.load.rate * self.load.seconds));
        let mut outcome = Outcome::new(self.sandbox, self.load, self.nodes);
        progress.set_message("Connecting");
        timeout(SET_UP_TIMEOUT, self.fill_pools()).await.map_err(too_slow)??;
        for scene in scenes {
            progress.set_message(scene.title());
            outcome.scenes.push(self.play(&scene.plan(self.load), progress).await?);
            self.close().await;
        }
        Ok(outcome)
    }

    pub async fn close(&mut self) {
        join_all(self.fleet.iter().map(Shed::close)).await;
        self.fleet.clear();
    }

    /// Nobody is to pay for a login during a scene. They are costly, so only a few go at a time.
    async fn fill_pools(&self) -> Result<(), BoxError> {
        for pool in &self.pools {
            for size in (4..=POOL).step_by(4) {
                try_join_all((0..size).map(|_| pool.rows("SELECT 1"))).await?;
            }
        }
        Ok(())
    }

    async fn play(
        &mut self,
        plan: &Plan,
        progress: &ProgressBar,
    ) -> Result<SceneOutcome, BoxError> {
        let (stage, midnight) = match plan.scene {
            Scene::Midnight => self.stage_midnight(plan).await.map(|(it, at)| (it, Some(at)))?,
            _ => (self.stage(plan, None).await?, None),
        };
        let (truth, event) = match (midnight, plan.scene) {
            (Some(midnight), _) => (Truth::Rates(midnight), midnight.time_left()),
            (_, Scene::Penetration) => (Truth::Products, plan.flood().start),
            (_, Scene::OutsideWrite) => {
                (Truth::Repriced(Arc::new(Repricing::new(plan.max_lag()))), plan.write_due())
            }
            _ => (Truth::Products, plan.ttl),
        };
        let start = Instant::now();
        let write = async {
            let Truth::Repriced(repricing) = &truth else { return Ok(()) };
            sleep_until(start + event).await;
            repricing.sent.get_or_init(Timestamp::now);
            self.sandbox.raise_prices(plan.warm).await?;
            repricing.committed.get_or_init(Timestamp::now);
            Ok(())
        };
        let (answers, ()) = try_join(self.send(&stage, start, &truth, progress), write).await?;

        let (event, midnight) = (event.as_secs_f64(), midnight.map(|midnight| midnight.instant));
        let timeline =
            Timeline { set_up: stage.began, start, end: Instant::now(), event, midnight };
        let figures = [0, 1, 2]
            .map(|place| Figures::new(&stage.meters[place].queries(), &answers[place], &timeline));
        Ok(SceneOutcome::new(plan, &timeline, figures))
    }

    /// Sends the requests, and gives each contender's answers.
    async fn send(
        &self,
        stage: &Stage,
        start: Instant,
        truth: &Truth,
        progress: &ProgressBar,
    ) -> Result<[Vec<Answer>; 3], BoxError> {
        let mut tasks = JoinSet::new();
        let mut answers = [const { Vec::new() }; 3];
        for (number, request) in stage.requests.iter().enumerate() {
            let (node, id, due) = (number % self.nodes, request.id, start + request.due);
            sleep_until(due).await;
            // They take turns to go first.
            for place in (number..number + 3).map(|turn| turn % 3) {
                let (contender, truth) = (stage.contenders[place].clone(), truth.clone());
                tasks.spawn(async move { (place, contender.answer(node, id, due, &truth).await) });
            }
            while let Some((place, answer)) = tasks.try_join_next().transpose()? {
                answers[place].push(answer);
            }
            progress.inc(1);
        }
        while let Some((place, answer)) = tasks.join_next().await.transpose()? {
            answers[place].push(answer);
        }
        Ok(answers)
    }

    /// Sets the scene up, and returns when midnight is half of the load away. The contenders must know the
    /// instant before they are warmed. So if that takes longer than was allowed for, it all starts again.
    async fn stage_midnight(&mut self, plan: &Plan) -> Result<(Stage, Midnight), BoxError> {
        let lead = match &self.sandbox.redis {
            Some(url) => Redis::connect(url).await?.clock_lead().await?,
            None => [SignedDuration::ZERO; 2],
        };
        let mut allowed = plan.cost.of_batch(plan.warm.min(BATCH as u64)) + SET_UP_MARGIN;
        loop {
            // A schedule names whole seconds.
            let earliest = Timestamp::now() + lead[0] + allowed + plan.length / 2;
            let midnight =
                Midnight { instant: Timestamp::from_second(earliest.as_second() + 1)?, lead };
            self.sandbox.change_rates_at(midnight.instant, plan.warm).await?;
            sleep(midnight.time_left().saturating_sub(allowed + plan.length / 2)).await;
            let stage = self.stage(plan, Some(midnight)).await?;
            sleep(midnight.time_left().saturating_sub(plan.length / 2)).await;
            if midnight.time_left() >= plan.length / 4 {
                return Ok((stage, midnight));
            }
            allowed = 2 * allowed.max(stage.began.elapsed());
            if allowed > 2 * SET_UP_TIMEOUT {
                return Err("this machine is too slow to start the load before midnight".into());
            }
            self.close().await;
        }
    }

    async fn stage(&mut self, plan: &Plan, midnight: Option<Midnight>) -> Result<Stage, BoxError> {
        let query = match midnight {
            Some(_) => self.sandbox.rate_query(),
            None => self.sandbox.product_query(),
        };
        let [plain, textbook, snowshed] =
            self.pools.each_ref().map(|pool| Meter::new(pool, query.clone(), plan.cost));
        let (meters, requests) = ([plain?, textbook?, snowshed?], plan.requests());
        let began = Instant::now();
        let contenders = self.set_up(plan, &meters, midnight);
        let contenders = timeout(SET_UP_TIMEOUT, contenders).await.map_err(too_slow)??;
        Ok(Stage { meters, contenders, requests, began })
    }

    /// Starts the contenders, then warms them all at once.
    async fn set_up(
        &mut self,
        plan: &Plan,
        meters: &[Meter; 3],
        midnight: Option<Midnight>,
    ) -> Result<[Arc<Contender>; 3], BoxError> {
        self.set_ups += 1;
        let prefix = format!("{}:{}", self.sandbox.name, self.set_ups);
        let mut caches = Vec::new();
        for _ in 0..self.nodes {
            let node = fleet::node(self.sandbox, &prefix)?;
            self.fleet.push(node.clone());
            caches.push(fleet::cache(&node, self.sandbox, plan, &meters[2], midnight)?);
        }
        try_join_all(self.fleet.iter().map(Shed::ready)).await?;
        fleet::wait_until_followed(&self.fleet).await;

        let baseline = async |style, name, meter: &Meter| {
            let stores = try_join_all((0..self.nodes).map(|_| self.store())).await?;
            let prefix = format!("{prefix}:{name}");
            let (meter, ttl) = (meter.clone(), plan.ttl);
            Ok::<_, BoxError>(Contender::Baseline(Baseline {
                style,
                stores,
                prefix,
                meter,
                ttl,
                midnight,
            }))
        };
        let contenders = [
            baseline(Style::Plain, "plain", &meters[0]).await?,
            baseline(Style::Textbook, "textbook", &meters[1]).await?,
            Contender::Snowshed(caches),
        ];
        try_join_all(contenders.iter().map(|contender| contender.warm(plan.warm_ids()))).await?;
        Ok(contenders.map(Arc::new))
    }

    async fn store(&self) -> Result<BaselineStore, BoxError> {
        Ok(match &self.sandbox.redis {
            Some(url) => BaselineStore::Redis(Redis::connect(url).await?),
            None => BaselineStore::Memory(Default::default()),
        })
    }
}

fn too_slow(_: tokio::time::error::Elapsed) -> String {
    format!("the set-up took more than {SET_UP_TIMEOUT:?}")
}

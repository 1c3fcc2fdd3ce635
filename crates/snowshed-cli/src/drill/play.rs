//! Plays a scene. The three contenders run side by side, each with its own pool and keys, and get each
//! request when it is due, whether or not they have answered the earlier ones.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use indicatif::ProgressBar;
use jiff::{SignedDuration, Timestamp};
use snowshed::{BoxError, Shed};
use snowshed_origins::Origin;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::baseline::{Baseline, Style};
use super::baseline_store::BaselineStore;
use super::contender::Contender;
use super::figures::{Figures, Timeline};
use super::fleet;
use super::meter::{Meter, POOL};
use super::midnight::Midnight;
use super::outcome::{Outcome, SceneOutcome};
use super::redis::Redis;
use super::sandbox::Sandbox;
use super::scene::{Plan, Scene};
use super::workload::Workload;

const SET_UP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Player<'a> {
    sandbox: &'a Sandbox,
    load: Workload,
    nodes: usize,
    /// Each contender's connections.
    pools: [Origin; 3],
    /// The snowshed nodes of the scene under way.
    fleet: Vec<Shed>,
}

impl<'a> Player<'a> {
    pub fn new(sandbox: &'a Sandbox, load: Workload, nodes: usize) -> Result<Self, BoxError> {
        let pools = [sandbox.open_database()?, sandbox.open_database()?, sandbox.open_database()?];
        Ok(Self { sandbox, load, nodes, pools, fleet: Vec::new() })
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
        let requests = plan.requests();
        let (midnight, query) = match plan.scene {
            Scene::Midnight => (Some(self.set_midnight(plan).await?), self.sandbox.rate_query()),
            _ => (None, self.sandbox.product_query()),
        };
        let [plain, textbook, snowshed] =
            self.pools.each_ref().map(|pool| Meter::new(pool, query.clone(), plan.cost));
        let meters = [plain?, textbook?, snowshed?];
        let set_up = Instant::now();
        let contenders = self.set_up(plan, &meters, midnight);
        let contenders = timeout(SET_UP_TIMEOUT, contenders).await.map_err(too_slow)??;

        let start = Instant::now();
        let event = match midnight {
            Some(midnight) => {
                midnight.earliest_now().duration_until(midnight.instant).as_secs_f64()
            }
            None if plan.scene == Scene::Penetration => plan.flood().start.as_secs_f64(),
            None => plan.ttl.as_secs_f64(),
        };
        let mut tasks = JoinSet::new();
        let mut answers = [const { Vec::new() }; 3];
        for (number, request) in requests.iter().enumerate() {
            let (node, id, due) = (number % self.nodes, request.id, start + request.due);
            sleep_until(due).await;
            // They take turns to go first.
            for place in (number..number + 3).map(|turn| turn % 3) {
                let contender = contenders[place].clone();
                tasks
                    .spawn(async move { (place, contender.answer(node, id, due, midnight).await) });
            }
            while let Some((place, answer)) = tasks.try_join_next().transpose()? {
                answers[place].push(answer);
            }
            progress.inc(1);
        }
        while let Some((place, answer)) = tasks.join_next().await.transpose()? {
            answers[place].push(answer);
        }

        let midnight = midnight.map(|midnight| midnight.instant);
        let timeline = Timeline { set_up, start, end: Instant::now(), event, midnight };
        let figures = [0, 1, 2]
            .map(|place| Figures::new(&meters[place].queries(), &answers[place], &timeline));
        Ok(SceneOutcome::new(plan, &timeline, figures))
    }

    /// Puts midnight on a whole second, about halfway through the load.
    async fn set_midnight(&self, plan: &Plan) -> Result<Midnight, BoxError> {
        let lead = match &self.sandbox.redis {
            Some(url) => Redis::connect(url).await?.clock_lead().await?,
            None => [SignedDuration::ZERO; 2],
        };
        let halfway = Timestamp::now() + lead[0] + plan.length / 2;
        let instant = Timestamp::from_second(halfway.as_second() + 1)?;
        self.sandbox.change_rates_at(instant, plan.warm).await?;
        Ok(Midnight { instant, lead })
    }

    /// Starts the contenders, then warms them all at once.
    async fn set_up(
        &mut self,
        plan: &Plan,
        meters: &[Meter; 3],
        midnight: Option<Midnight>,
    ) -> Result<[Arc<Contender>; 3], BoxError> {
        let mut caches = Vec::new();
        for _ in 0..self.nodes {
            let node = fleet::node(self.sandbox, plan.scene)?;
            self.fleet.push(node.clone());
            caches.push(fleet::cache(&node, self.sandbox, plan, &meters[2], midnight)?);
        }
        try_join_all(self.fleet.iter().map(Shed::ready)).await?;

        let baseline = async |style, name, meter: &Meter| {
            let stores = try_join_all((0..self.nodes).map(|_| self.store())).await?;
            let prefix = format!("{}:{}:{name}", self.sandbox.name, plan.scene.name());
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

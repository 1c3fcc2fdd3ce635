//! Plays a scene. The three contenders run side by side, each with its own pool and keys, and get each
//! request when it is due, whether or not they have answered the earlier ones.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use indicatif::ProgressBar;
use jiff::{SignedDuration, Timestamp};
use snowshed::{BoxError, Cache, Shed};
use snowshed_origins::Origin;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::baseline::{Baseline, Style};
use super::figures::{Answer, Figures, Timeline, Verdict};
use super::meter::{Meter, POOL};
use super::outcome::{Outcome, SceneOutcome};
use super::redis::Redis;
use super::scene::{Plan, Scene};
use super::shelf::Shelf;
use super::site::{NEW_RATE, OLD_RATE, Row, Site, product};
use super::{Load, fleet};

/// A request with no answer this long after it was due is an error.
pub const DEADLINE: Duration = Duration::from_secs(3);
const SET_UP_TIMEOUT: Duration = Duration::from_secs(60);

/// The instant at which the rate changes, by the store's clock.
#[derive(Clone, Copy)]
pub struct Midnight {
    pub instant: Timestamp,
    /// The least and the most by which that clock is ahead of this machine's.
    lead: [SignedDuration; 2],
}

impl Midnight {
    pub fn earliest_now(&self) -> Timestamp {
        Timestamp::now() + self.lead[0]
    }

    /// A read that spans the instant may give either rate.
    fn allows(&self, rate: u64, started: Timestamp, ended: Timestamp) -> bool {
        (rate == OLD_RATE && started + self.lead[0] < self.instant)
            || (rate == NEW_RATE && ended + self.lead[1] >= self.instant)
    }
}

enum Contender {
    Baseline(Baseline),
    Snowshed(Vec<Cache<u64, Row>>),
}

impl Contender {
    async fn warm(&self, ids: Vec<u64>) -> Result<(), BoxError> {
        match self {
            Self::Baseline(baseline) => baseline.warm(&ids).await,
            Self::Snowshed(caches) => Ok(caches[0].warm(ids).await?),
        }
    }

    async fn get(&self, node: usize, id: u64) -> Result<Option<Row>, BoxError> {
        match self {
            Self::Baseline(baseline) => baseline.get(node, id).await,
            Self::Snowshed(caches) => Ok(caches[node].get(&id).await?.as_deref().copied()),
        }
    }

    async fn answer(
        &self,
        node: usize,
        id: u64,
        due: Instant,
        midnight: Option<Midnight>,
    ) -> Answer {
        let (started, send_delay) = (Timestamp::now(), due.elapsed());
        let verdict = match timeout_at(due + DEADLINE, self.get(node, id)).await {
            Ok(Ok(row)) => judge(id, row, midnight, started, Timestamp::now()),
            Ok(Err(error)) => Verdict::Failed(error.to_string()),
            Err(_) => Verdict::Failed(format!("no answer in {DEADLINE:?}")),
        };
        Answer { send_delay, latency: due.elapsed(), verdict }
    }
}

fn judge(
    id: u64,
    row: Option<Row>,
    midnight: Option<Midnight>,
    started: Timestamp,
    ended: Timestamp,
) -> Verdict {
    let right = match midnight {
        Some(midnight) => {
            row.is_some_and(|row| row.id == id && midnight.allows(row.amount, started, ended))
        }
        None => row == product(id),
    };
    if right { Verdict::Right } else { Verdict::Wrong }
}

pub struct Stage<'a> {
    site: &'a Site,
    load: Load,
    nodes: usize,
    /// Each contender's connections.
    pools: [Origin; 3],
    /// The snowshed nodes of the scene under way.
    fleet: Vec<Shed>,
}

impl<'a> Stage<'a> {
    pub fn new(site: &'a Site, load: Load, nodes: usize) -> Result<Self, BoxError> {
        let pools = [site.open_database()?, site.open_database()?, site.open_database()?];
        Ok(Self { site, load, nodes, pools, fleet: Vec::new() })
    }

    pub async fn play_all(
        &mut self,
        scenes: &[Scene],
        progress: &ProgressBar,
    ) -> Result<Outcome, BoxError> {
        progress.set_length(scenes.len() as u64 * u64::from(self.load.rate * self.load.seconds));
        let mut outcome = Outcome::new(self.site, self.load, self.nodes);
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
            Scene::Midnight => (Some(self.set_midnight(plan).await?), self.site.rate_query()),
            _ => (None, self.site.product_query()),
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
        let lead = match &self.site.redis {
            Some(url) => Redis::connect(url).await?.clock_lead().await?,
            None => [SignedDuration::ZERO; 2],
        };
        let halfway = Timestamp::now() + lead[0] + plan.length / 2;
        let instant = Timestamp::from_second(halfway.as_second() + 1)?;
        self.site.change_rates_at(instant, plan.warm).await?;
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
            let node = fleet::node(self.site, plan.scene)?;
            self.fleet.push(node.clone());
            caches.push(fleet::cache(&node, self.site, plan, &meters[2], midnight)?);
        }
        try_join_all(self.fleet.iter().map(Shed::ready)).await?;

        let baseline = async |style, name, meter: &Meter| {
            let shelves = try_join_all((0..self.nodes).map(|_| self.shelf())).await?;
            let prefix = format!("{}:{}:{name}", self.site.name, plan.scene.name());
            let (meter, ttl) = (meter.clone(), plan.ttl);
            Ok::<_, BoxError>(Contender::Baseline(Baseline {
                style,
                shelves,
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

    async fn shelf(&self) -> Result<Shelf, BoxError> {
        Ok(match &self.site.redis {
            Some(url) => Shelf::Redis(Redis::connect(url).await?),
            None => Shelf::Memory(Default::default()),
        })
    }
}

fn too_slow(_: tokio::time::error::Elapsed) -> String {
    format!("the set-up took more than {SET_UP_TIMEOUT:?}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_wrong_only_on_the_wrong_side_of_midnight() {
        let second = |second| Timestamp::from_second(second).unwrap();
        let midnight = Midnight { instant: second(100), lead: [SignedDuration::from_secs(10); 2] };
        let right = |amount, started, ended| {
            let row = Some(Row { id: 1000, amount });
            judge(1000, row, Some(midnight), second(started), second(ended)) == Verdict::Right
        };
        assert!(right(OLD_RATE, 88, 89) && !right(NEW_RATE, 88, 89));
        assert!(right(OLD_RATE, 89, 91) && right(NEW_RATE, 89, 91));
        assert!(!right(OLD_RATE, 90, 91) && right(NEW_RATE, 90, 91));
    }

    #[test]
    fn a_hidden_invented_or_mistaken_product_is_wrong() {
        let right =
            |id, row| judge(id, row, None, Timestamp::MIN, Timestamp::MAX) == Verdict::Right;
        assert!(right(1000, product(1000)) && right(1001, None));
        assert!(!right(1000, None) && !right(1001, product(1000)) && !right(2000, product(1000)));
    }
}

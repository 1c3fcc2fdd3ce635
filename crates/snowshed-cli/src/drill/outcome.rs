//! What a run found. The table, the JSON and the report all show this, and nothing else.

use std::cmp::Ordering;

use jiff::Timestamp;
use serde::Serialize;

use super::figures::{Figures, STEP, Timeline};
use super::measure::{MEASURES, count};
use super::meter::{Cost, POOL};
use super::sandbox::Sandbox;
use super::scene::{Plan, Scene};
use super::workload::Workload;

pub const NAMES: [&str; 3] = ["Plain cache-aside", "Textbook remedy", "snowshed"];
pub const SNOWSHED: usize = 2;
/// Requests sent later than this say more about the machine than about the contenders.
const LATE_MS: f64 = 50.0;

#[derive(Serialize)]
pub struct Outcome {
    pub version: &'static str,
    pub started: Timestamp,
    pub database: &'static str,
    pub store: &'static str,
    pub nodes: usize,
    pub cores: usize,
    pub pool: usize,
    #[serde(flatten)]
    pub load: Workload,
    pub scenes: Vec<SceneOutcome>,
    /// Says so, if a scene could not be played.
    pub left_out: Option<String>,
}

#[derive(Serialize)]
pub struct SceneOutcome {
    pub name: &'static str,
    pub disaster: &'static str,
    pub title: &'static str,
    pub story: String,
    pub emulated_cost: Cost,
    /// The time of the first point of each `load`, in seconds from the first request.
    pub first_second: f64,
    pub step_seconds: f64,
    pub event: &'static str,
    pub event_second: f64,
    pub plain: Figures,
    pub textbook: Figures,
    pub snowshed: Figures,
    /// Every figure on which a baseline ties with snowshed or beats it.
    pub concessions: Vec<String>,
}

impl Outcome {
    pub fn new(sandbox: &Sandbox, load: Workload, nodes: usize) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION"),
            started: Timestamp::now(),
            database: sandbox.database_kind(),
            store: sandbox.redis.as_ref().map_or("the embedded store", |url| url.kind()),
            nodes,
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            pool: POOL,
            load,
            scenes: Vec::new(),
            left_out: None,
        }
    }

    pub fn total(&self, contender: usize, of: fn(&Figures) -> u64) -> u64 {
        self.scenes.iter().map(|scene| of(scene.figures()[contender])).sum()
    }

    pub fn setting(&self) -> String {
        let Self { database, store, nodes, pool, load, .. } = self;
        let (rate, seconds) = (count(load.rate.into()), load.seconds);
        let nodes = if *nodes == 1 { "one node".into() } else { format!("{nodes} nodes") };
        let left_out = self.left_out.as_ref().map(|note| format!(" {note}")).unwrap_or_default();
        format!(
            "On {database} and {store}, with {nodes}. Each contender had {pool} connections and got \
             the same {rate} requests a second, for {seconds} s a scene.{left_out}"
        )
    }
}

impl SceneOutcome {
    pub fn new(
        plan: &Plan,
        timeline: &Timeline,
        [plain, textbook, snowshed]: [Figures; 3],
    ) -> Self {
        let baselines = NAMES.iter().zip([&plain, &textbook]);
        Self {
            name: plan.scene.name(),
            disaster: plan.scene.disaster(),
            title: plan.scene.title(),
            story: plan.story(),
            emulated_cost: plan.cost,
            first_second: -(timeline.start - timeline.set_up).as_secs_f64(),
            step_seconds: STEP,
            event: match plan.scene {
                Scene::Penetration => "the flood starts",
                Scene::Midnight => "midnight",
                Scene::OutsideWrite => "prices change",
                _ => "ttl ends",
            },
            event_second: timeline.event,
            concessions: baselines
                .flat_map(|(name, figures)| concessions(name, figures, &snowshed))
                .collect(),
            plain,
            textbook,
            snowshed,
        }
    }

    pub fn figures(&self) -> [&Figures; 3] {
        [&self.plain, &self.textbook, &self.snowshed]
    }

    /// The emulated cost, the cause of any errors, and a warning if the machine fell behind.
    pub fn notes(&self) -> Vec<String> {
        let Cost { query_ms, row_ms, scanned_row_ms } = self.emulated_cost;
        let scan = match self.name == Scene::Penetration.name() {
            true => format!(", or {scanned_row_ms} ms a row scanned"),
            false => String::new(),
        };
        let cost = format!(
            "Emulated cost, for all three: {query_ms} ms a query, plus {row_ms} ms a row asked for{scan}."
        );
        let errors = NAMES.iter().zip(self.figures()).filter_map(|(name, figures)| {
            Some(format!("{name}'s first error: {}.", figures.first_error.as_ref()?))
        });
        let delay = self.snowshed.p99_send_delay_ms;
        let behind = (delay > LATE_MS).then(|| {
            format!(
                "This machine could not keep up: 1% of the requests were sent {} ms late or more, \
                 which inflates all three contenders' figures. Try a lower --rate.",
                count(delay)
            )
        });
        let stalest = (self.name == Scene::OutsideWrite.name()).then(|| {
            let [plain, textbook, snowshed] = self.figures().map(|it| count(it.stalest_ms));
            format!(
                "The last old price was served {plain} ms after the commit by plain cache-aside, \
                 {textbook} ms by the textbook remedy and {snowshed} ms by snowshed. Reading the \
                 database's log is not counted as load."
            )
        });
        stalest.into_iter().chain([cost]).chain(errors).chain(behind).collect()
    }
}

fn concessions(name: &str, baseline: &Figures, snowshed: &Figures) -> Vec<String> {
    let sentence = |(ordering, verb)| {
        let measures =
            MEASURES.iter().filter(|measure| measure.compare(baseline, snowshed) == Some(ordering));
        let items: Vec<_> = measures
            .map(|measure| match ordering {
                Ordering::Equal => measure.name.to_owned(),
                _ => format!(
                    "{} ({} against {})",
                    measure.name,
                    measure.show(baseline),
                    measure.show(snowshed)
                ),
            })
            .collect();
        (!items.is_empty()).then(|| format!("{name} {verb} snowshed on {}.", items.join(", ")))
    };
    [(Ordering::Less, "beats"), (Ordering::Equal, "ties with")]
        .into_iter()
        .filter_map(sentence)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_figure_that_snowshed_does_not_win_is_conceded() {
        let ours = Figures { peak_load: 9.5, rows: 2000, p99_ms: 30.0, ..Figures::default() };
        let theirs = Figures {
            peak_load: 10.0,
            peak_queries_per_second: 5.0,
            peak_concurrency: 2,
            queries: 9,
            rows: 1000,
            wrong: 1,
            p50_ms: 5.0,
            p99_ms: 10.0,
            ..Figures::default()
        };
        assert_eq!(
            concessions("It", &theirs, &ours),
            [
                "It beats snowshed on rows asked for (1,000 against 2,000), p99 latency (10.0 against 30.0).",
                "It ties with snowshed on peak origin load, errors."
            ]
        );
    }
}

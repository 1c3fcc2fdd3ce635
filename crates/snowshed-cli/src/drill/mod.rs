//! `snowshed drill`: plays each disaster against plain cache-aside, the textbook remedy and snowshed,
//! and counts what reaches the origin. However it ends, it removes the tables and keys that it made.

mod baseline;
mod contender;
mod figures;
mod fleet;
mod measure;
mod meter;
mod outcome;
mod play;
mod plot;
mod redis;
mod report;
mod scene;
mod shelf;
mod site;
mod table;

use std::fs::OpenOptions;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::value_parser;
use serde::Serialize;
use snowshed::BoxError;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::SignalKind;

use self::outcome::Outcome;
use self::play::Stage;
use self::scene::Scene;
use self::site::Site;
use crate::output::progress;
use crate::signals::Signals;

const INTERRUPTIONS: &[SignalKind] =
    &[SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];

/// Runs the disasters against a real database, undefended and defended
#[derive(clap::Args)]
pub struct Args {
    /// breakdown (hot-key, front-page), penetration or avalanche (mass-expiry, midnight); all if left out
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Where to write the HTML report
    #[arg(long, value_name = "FILE", default_value = "snowshed-drill.html")]
    report: PathBuf,
    /// Also write each plot to this folder, as SCENE.svg
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
    /// A Redis to run on, in place of the embedded store
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// A PostgreSQL or MySQL database to run on, in place of a generated SQLite file
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    /// The nodes that share that Redis, up to 16 [default: 3]
    #[arg(long, requires = "redis", value_parser = value_parser!(u32).range(1..=16))]
    nodes: Option<u32>,
    #[command(flatten)]
    load: Load,
}

/// The settings that shape the load, which are the same for every contender.
#[derive(clap::Args, Clone, Copy, Serialize)]
struct Load {
    /// Requests a second to each contender, from 100 to 20,000
    #[arg(long, default_value_t = 2000, value_parser = value_parser!(u32).range(100..=20_000))]
    rate: u32,
    /// The length of each scene, up to 60
    #[arg(long, default_value_t = 6, value_parser = value_parser!(u32).range(1..=60))]
    seconds: u32,
    /// Milliseconds added to each query, and a fortieth of that to each row; from 0 to 100
    #[arg(long, value_name = "MS", default_value_t = 20, value_parser = value_parser!(u32).range(..=100))]
    query_cost: u32,
    /// Decides the requests and their times
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

pub fn run(args: Args) -> Result<(), BoxError> {
    let scenes = Scene::named(&args.names)?;
    check_writable(&args.report).map_err(cannot_write(&args.report))?;
    if let Some(folder) = &args.plots {
        std::fs::create_dir_all(folder).map_err(cannot_write(folder))?;
    }
    let outcome = run_and_clean_up(&args, &scenes)?;

    let text = match args.json {
        true => serde_json::to_string(&outcome)? + "\n",
        false => table::render(&outcome),
    };
    // A closed pipe is no reason to lose the report.
    let _ = std::io::stdout().write_all(text.as_bytes());
    std::fs::write(&args.report, report::render(&outcome)).map_err(cannot_write(&args.report))?;
    if let Some(folder) = &args.plots {
        for scene in &outcome.scenes {
            let file = folder.join(scene.name).with_extension("svg");
            std::fs::write(&file, plot::render(scene).0 + "\n").map_err(cannot_write(&file))?;
        }
    }
    eprintln!("The report is in {}", args.report.display());
    match outcome.total(outcome::SNOWSHED, |figures| figures.wrong) {
        0 => Ok(()),
        wrong => Err(format!("snowshed gave {wrong} wrong answers").into()),
    }
}

fn run_and_clean_up(args: &Args, scenes: &[Scene]) -> Result<Outcome, BoxError> {
    let keeper = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let mut signals = keeper.block_on(async { Signals::listen(INTERRUPTIONS) })?;
    let mut site = Site::new(args.database.as_deref(), args.redis.as_deref())?;

    // The drill has a runtime of its own, so that no task of it can write after the clean-up.
    let runtime = Runtime::new()?;
    let outcome = runtime.block_on(async {
        signals.or(site.check()).await?;
        // Not interrupted: a `CREATE TABLE` still on its way could outlast the `DROP`.
        site.create().await?;
        let nodes = args.nodes.unwrap_or(if args.redis.is_some() { 3 } else { 1 });
        let mut stage = Stage::new(&site, args.load, nodes as usize)?;
        let outcome = signals.or(stage.play_all(scenes, &progress(Some(0)))).await;
        stage.close().await;
        outcome
    });
    runtime.shutdown_timeout(Duration::from_secs(2));

    let cleaned = keeper.block_on(clean_up(&site));
    keeper.shutdown_background();
    let Err(cause) = cleaned else { return outcome };
    let before = outcome.err().map(|error| format!("{error}; then ")).unwrap_or_default();
    Err(format!("{before}the clean-up failed ({cause}): remove {}", site.belongings()).into())
}

/// Signals often come in twos, so only a clean-up that is slow can be cut short.
async fn clean_up(site: &Site) -> Result<(), BoxError> {
    let mut cleaning = std::pin::pin!(site.clean_up());
    if let Ok(cleaned) = tokio::time::timeout(Duration::from_secs(10), &mut cleaning).await {
        return cleaned;
    }
    let _ = writeln!(std::io::stderr(), "Still cleaning up; Ctrl-C gives up");
    Signals::listen(INTERRUPTIONS)?.or(cleaning).await
}

/// Finds out before the run, and changes nothing.
fn check_writable(file: &Path) -> std::io::Result<()> {
    if file.exists() {
        return OpenOptions::new().append(true).open(file).map(drop);
    }
    std::fs::File::create_new(file).and_then(|_| std::fs::remove_file(file))
}

fn cannot_write(path: &Path) -> impl Fn(std::io::Error) -> String {
    move |error| format!("can't write {}: {error}", path.display())
}

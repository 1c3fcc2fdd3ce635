//! `snowshed drill`: plays each disaster against plain cache-aside, the textbook remedy and snowshed,
//! and counts what reaches the origin. However it ends, it removes the tables and keys that it made.

mod baseline;
mod baseline_store;
mod contender;
mod figures;
mod fleet;
mod measure;
mod meter;
mod midnight;
mod outcome;
mod play;
mod plot;
mod redis;
mod report;
mod repricing;
mod sandbox;
mod scene;
mod table;
mod workload;

use std::fs::OpenOptions;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::value_parser;
use snowshed::BoxError;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::SignalKind;

use self::outcome::Outcome;
use self::play::Player;
use self::sandbox::Sandbox;
use self::scene::Scene;
use self::workload::Workload;
use crate::output::progress;
use crate::signals::Signals;

const INTERRUPTIONS: &[SignalKind] =
    &[SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];

/// Runs the disasters against a real database, undefended and defended
#[derive(clap::Args)]
pub struct DrillArgs {
    /// breakdown (hot-key, front-page), penetration, avalanche (mass-expiry, midnight) or staleness
    /// (outside-write); all if left out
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
    load: Workload,
}

pub fn run(args: DrillArgs) -> Result<(), BoxError> {
    let scenes = Scene::named(&args.names)?;
    check_writable(&args.report).map_err(cannot_write(&args.report))?;
    if let Some(folder) = &args.plots {
        std::fs::create_dir_all(folder).map_err(cannot_write(folder))?;
    }
    let outcome = run_and_clean_up(&args, scenes)?;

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
            std::fs::write(&file, plot::render(scene, &plot::WIDE).0 + "\n")
                .map_err(cannot_write(&file))?;
        }
    }
    eprintln!("The report is in {}", args.report.display());
    match outcome.total(outcome::SNOWSHED, |figures| figures.wrong) {
        0 => Ok(()),
        wrong => Err(format!("snowshed gave {wrong} wrong answers").into()),
    }
}

fn run_and_clean_up(args: &DrillArgs, mut scenes: Vec<Scene>) -> Result<Outcome, BoxError> {
    let outer_runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let mut signals = outer_runtime.block_on(async { Signals::listen(INTERRUPTIONS) })?;
    let mut sandbox = Sandbox::new(args.database.as_deref(), args.redis.as_deref())?;

    // The drill has a runtime of its own, so that no task of it can write after the clean-up.
    let runtime = Runtime::new()?;
    let outcome = runtime.block_on(async {
        signals.or(sandbox.check()).await?;
        // Not interrupted: a `CREATE TABLE` still on its way could outlast the `DROP`.
        sandbox.create().await?;
        let left_out = leave_out_following(args, &mut sandbox, &mut scenes).await?;
        let nodes = args.nodes.unwrap_or(if args.redis.is_some() { 3 } else { 1 });
        let mut player = Player::new(&sandbox, args.load, nodes as usize)?;
        let outcome = signals.or(player.play_all(&scenes, &progress(Some(0)))).await;
        player.close().await;
        outcome.map(|outcome| Outcome { left_out, ..outcome })
    });
    runtime.shutdown_timeout(Duration::from_secs(2));

    let cleaned = outer_runtime.block_on(clean_up(&sandbox));
    outer_runtime.shutdown_background();
    let Err(cause) = cleaned else { return outcome };
    let before = outcome.err().map(|error| format!("{error}; then ")).unwrap_or_default();
    Err(format!("{before}the clean-up failed ({cause}): remove {}", sandbox.leftovers()).into())
}

/// Takes out the scene that needs the database's log, if that can't be read and nobody asked for the scene.
/// Returns a note that says so.
async fn leave_out_following(
    args: &DrillArgs,
    sandbox: &mut Sandbox,
    scenes: &mut Vec<Scene>,
) -> Result<Option<String>, BoxError> {
    if !scenes.contains(&Scene::OutsideWrite) {
        return Ok(None);
    }
    let Err(error) = sandbox.prepare_to_follow().await else { return Ok(None) };
    // The rest is SQL for tables that are about to be dropped.
    let cause = error.to_string().split(". Run this").next().unwrap_or_default().to_owned();
    let name = Scene::OutsideWrite.name();
    if !args.names.is_empty() {
        return Err(
            format!("the scene {name} needs a database that can be followed: {cause}").into()
        );
    }
    // The cause may name a user, so it stays out of the report.
    eprintln!("The database can't be followed: {cause}");
    scenes.retain(|scene| *scene != Scene::OutsideWrite);
    Ok(Some(format!("The scene {name} was left out, since the database can't be followed.")))
}

/// Signals often come in twos, so only a clean-up that is slow can be cut short.
async fn clean_up(sandbox: &Sandbox) -> Result<(), BoxError> {
    let mut cleaning = std::pin::pin!(sandbox.clean_up());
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

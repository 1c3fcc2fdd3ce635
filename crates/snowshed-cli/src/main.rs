//! The `snowshed` command.

mod bulk;
mod check;
mod cutover;
mod deadline;
mod drill;
mod init;
mod inspect;
mod invalidate;
mod keys;
mod log;
mod output;
mod purge;
mod remote;
mod serve;
mod setup;
mod signals;
mod status;
mod sync;
mod warm;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use snowshed::BoxError;

use crate::log::Log;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Keeps a database standing behind a Redis cache.
#[derive(Parser)]
#[command(name = "snowshed", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Init(init::InitArgs),
    Setup(setup::SetupArgs),
    Check(check::CheckArgs),
    Serve(serve::ServeArgs),
    Status(status::StatusArgs),
    Inspect(inspect::InspectArgs),
    Warm(warm::WarmArgs),
    Invalidate(invalidate::InvalidateArgs),
    Purge(purge::PurgeArgs),
    Cutover(cutover::CutoverArgs),
    Sync(sync::SyncArgs),
    Drill(drill::DrillArgs),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(snowshed completions bash)")]
    Completions {
        /// The shell
        shell: Shell,
    },
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let is_server = matches!(command, Command::Serve(_));
    let log = match Log::start(if is_server { "warn,snowshed=info" } else { "warn" }) {
        Ok(log) => log,
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    };
    if is_server {
        log.take_panics();
    }
    // The log must be written out after a panic too.
    let outcome = catch_unwind(AssertUnwindSafe(|| run(command)));
    let error = outcome.unwrap_or_else(|_| Err("snowshed has a bug, and panicked".into())).err();
    log.finish(error.as_ref());
    if error.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

fn run(command: Command) -> Result<(), BoxError> {
    match command {
        Command::Init(args) => block_on(init::run(args)),
        Command::Setup(args) => block_on(setup::run(args)),
        Command::Check(args) => block_on(check::run(args)),
        Command::Serve(args) => serve::run(args),
        Command::Status(args) => block_on(status::run(args)),
        Command::Inspect(args) => block_on(inspect::run(args)),
        Command::Warm(args) => block_on(warm::run(args)),
        Command::Invalidate(args) => block_on(invalidate::run(args)),
        Command::Purge(args) => block_on(purge::run(args)),
        Command::Cutover(args) => block_on(cutover::run(args)),
        Command::Sync(args) => block_on(sync::run(args)),
        Command::Drill(args) => drill::run(args),
        Command::Completions { shell } => completions(shell),
    }
}

fn block_on(command: impl Future<Output = Result<(), BoxError>>) -> Result<(), BoxError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A query that has timed out must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn completions(shell: Shell) -> Result<(), BoxError> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "snowshed", &mut script);
    output::print(&String::from_utf8(script)?)
}

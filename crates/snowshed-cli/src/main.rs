//! The `snowshed` command.

mod check;
mod cutover;
mod deadline;
mod drill;
mod init;
mod invalidate;
mod keys;
mod output;
mod remote;
mod serve;
mod signals;
mod status;
mod warm;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use snowshed::BoxError;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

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
    Init(init::Args),
    Check(check::Args),
    Serve(serve::Args),
    Status(status::Args),
    Warm(warm::Args),
    Invalidate(invalidate::Args),
    Cutover(cutover::Args),
    Drill(drill::Args),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(snowshed completions bash)")]
    Completions {
        /// The shell
        shell: Shell,
    },
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let levels = if matches!(command, Command::Serve(_)) { "warn,snowshed=info" } else { "warn" };
    let outcome = start_logging(levels).and_then(|()| match command {
        Command::Init(args) => block_on(init::run(args)),
        Command::Check(args) => block_on(check::run(args)),
        Command::Serve(args) => serve::run(args),
        Command::Status(args) => block_on(status::run(args)),
        Command::Warm(args) => block_on(warm::run(args)),
        Command::Invalidate(args) => block_on(invalidate::run(args)),
        Command::Cutover(args) => block_on(cutover::run(args)),
        Command::Drill(args) => drill::run(args),
        Command::Completions { shell } => completions(shell),
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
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

/// Logs to standard error, at the levels in `SNOWSHED_LOG`.
fn start_logging(default: &str) -> Result<(), BoxError> {
    let levels = std::env::var("SNOWSHED_LOG").unwrap_or_else(|_| default.into());
    let levels: Targets = levels.parse().map_err(|error| format!("SNOWSHED_LOG: {error}"))?;
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false);
    Ok(tracing_subscriber::registry().with(lines).with(levels).try_init()?)
}

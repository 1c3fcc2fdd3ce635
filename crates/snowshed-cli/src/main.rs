//! The `snowshed` command.

mod drill;
mod serve;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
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
    Serve(serve::Args),
    Drill(drill::Args),
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let levels = if matches!(command, Command::Drill(_)) { "warn" } else { "warn,snowshed=info" };
    let outcome = start_logging(levels).and_then(|()| match command {
        Command::Serve(args) => serve::run(args),
        Command::Drill(args) => drill::run(args),
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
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

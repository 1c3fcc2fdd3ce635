//! Side-by-side benchmarks. `scripts/bench` builds and runs them, and `README.md` gives the method.

mod catalog;
mod client;
mod database;
mod filters;
mod item;
mod keys;
mod library;
mod machine;
mod measure;
mod python;
mod server;
mod soak;
mod table;

use std::process::{Command, ExitCode};

use catalog::{BENCHMARKS, Benchmark, When};
use machine::Core;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs one benchmark in this very process, and prints only its rows.
const ROWS: &str = "--rows";

type Choice<'a> = (&'static Benchmark, Option<&'a str>);

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let outcome = match words[..] {
        ["--help" | "-h"] => {
            print!("{}", usage());
            Ok(())
        }
        [ROWS, ref rest @ ..] => choose(rest).map(|chosen| run_here(chosen[0])),
        _ => choose(&words).and_then(|chosen| run_each(&chosen)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn choose<'a>(words: &[&'a str]) -> Result<Vec<Choice<'a>>, String> {
    if words.is_empty() {
        let defaults = BENCHMARKS.iter().filter(|benchmark| benchmark.when == When::Default);
        return Ok(defaults.map(|benchmark| (benchmark, None)).collect());
    }
    let named = |word: &str| BENCHMARKS.iter().find(|benchmark| benchmark.name() == word);
    let (mut words, mut chosen) = (words.iter().copied().peekable(), Vec::new());
    while let Some(word) = words.next() {
        let benchmark =
            named(word).ok_or_else(|| format!("No benchmark is named {word:?}.\n\n{}", usage()))?;
        let argument = words.next_if(|next| benchmark.takes_argument() && named(next).is_none());
        benchmark.check(argument)?;
        chosen.push((benchmark, argument));
    }
    Ok(chosen)
}

fn usage() -> String {
    let list = |when| {
        let listed = BENCHMARKS.iter().filter(|benchmark| benchmark.when == when);
        listed.map(|each| format!("  {:24}{}\n", each.usage, each.about)).collect::<String>()
    };
    let (default, named) = (list(When::Default), list(When::Named));
    format!("Usage: scripts/bench [NAME...]\n\nWith no name:\n{default}\nOnly by name:\n{named}")
}

/// Each benchmark gets a process, so that none inherits another's heap or is ended by its failure.
fn run_each(chosen: &[Choice]) -> Result<(), String> {
    println!("{}\n\n{}", machine::describe(), table::HEADER);
    let mut failed = Vec::new();
    for (benchmark, argument) in chosen {
        let mut command = Command::new(machine::this_program());
        let status = command.args([ROWS, benchmark.name()]).args(argument).status();
        if !status.is_ok_and(|status| status.success()) {
            println!("| `{}` | | | | | **failed** |", benchmark.name());
            failed.push(benchmark.name());
        }
    }
    if failed.is_empty() { Ok(()) } else { Err(format!("Failed: {}", failed.join(", "))) }
}

fn run_here((benchmark, argument): Choice) {
    Core::Client.enter();
    machine::runtime().block_on((benchmark.run)(argument.unwrap_or_default().to_owned()));
}

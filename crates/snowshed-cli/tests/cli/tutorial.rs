//! The tutorial, run in one shell as it is written. Its `bash` blocks install snowshed and start PostgreSQL,
//! which the test does in its own way.

use std::path::Path;
use std::process::Command;

use testkit::{Folder, Postgres, free_port};

use crate::binary::*;

const PAGE: &str = include_str!("../../../../docs/tutorial.md");
const END_OF_STEP: &str = "-- end of step --\n";

/// Each `sh` block, and the `text` block that shows what it prints, if it prints anything.
fn steps() -> Vec<(&'static str, &'static str)> {
    let mut steps = Vec::new();
    for block in PAGE.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => steps.push((commands, "")),
            ("text", shown) => steps.last_mut().unwrap().1 = shown,
            _ => {}
        }
    }
    steps
}

#[test]
fn each_step_prints_what_the_tutorial_shows() {
    // The tutorial resets the server's statistics, which other tests read.
    let (server, folder) = (Postgres::start(), Folder::new());
    let (resp, http) = (free_port().to_string(), free_port().to_string());
    let commands =
        steps().into_iter().map(|(commands, _)| format!("{commands}printf -- '{END_OF_STEP}'\n"));
    let script = commands.collect::<String>().replace("6380", &resp).replace("8380", &http);
    let script = script.replace(
        "snowshed serve",
        &format!("snowshed serve --resp-port {resp} --http-port {http}"),
    );
    let script = format!("set -eo pipefail; trap 'jobs -p | xargs -r kill' EXIT\n{script}");

    let binaries = Path::new(env!("CARGO_BIN_EXE_snowshed")).parent().unwrap().display();
    let ran = run(Command::new("timeout")
        .args(["300", "bash", "-c", &script])
        .current_dir(folder.path())
        .env("PATH", format!("{binaries}:{}", std::env::var("PATH").unwrap()))
        .env("SNOWSHED_URL", format!("http://127.0.0.1:{http}"))
        .env("DATABASE_URL", server.database().url()));

    let printed: Vec<_> = ran.succeeds().split_terminator(END_OF_STEP).collect();
    assert_eq!(printed.len(), steps().len());
    for ((commands, shown), printed) in steps().into_iter().zip(printed) {
        let count = |line: &str| line.trim().rsplit(' ').next().unwrap().parse::<u32>().unwrap();
        if shown.starts_with("queries: about") {
            // Spot checks and reloads of hot keys go by time, so their number depends on the machine.
            assert!(count(printed).abs_diff(count(shown)) <= 50, "{commands}{printed}");
        } else {
            assert_eq!(printed, shown, "{commands}");
        }
    }
}

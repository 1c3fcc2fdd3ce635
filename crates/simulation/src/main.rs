//! `simulation [COUNT [FIRST_SEED [CAUSE]]]` runs many seeds, and stops at the first that breaks a promise. With a
//! cause, it stops only at a violation that starts with that text.

use std::process::ExitCode;
use std::time::Instant;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let number =
        |index: usize, default: u64| arguments.get(index).map_or(Ok(default), |text| text.parse());
    let (Ok(count), Ok(first), ..=3) = (number(0, 100_000), number(1, 0), arguments.len()) else {
        eprintln!(
            "usage: simulation [COUNT [FIRST_SEED [CAUSE]]], where the first two are whole numbers"
        );
        return ExitCode::from(2);
    };
    let cause = arguments.get(2).map_or("", String::as_str);
    let (began, mut events, mut passed) = (Instant::now(), 0, 0);
    for seed in (first..=u64::MAX).take(count as usize) {
        let run = simulation::run(seed);
        if run.outcome.as_ref().is_err_and(|violation| violation.0.starts_with(cause)) {
            let took = began.elapsed();
            println!("{run}\nfound after {took:.1?}; repeat it with: scripts/simulate 1 {seed}");
            return ExitCode::FAILURE;
        }
        if count == 1 {
            println!("{run}");
        }
        events += run.history.events().len();
        passed += u64::from(run.outcome.is_ok());
    }
    println!(
        "{passed} of {count} runs kept every promise: {events} events in {:.1?}",
        began.elapsed()
    );
    ExitCode::SUCCESS
}

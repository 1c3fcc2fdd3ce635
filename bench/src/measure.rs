//! Passes, percentiles and timing.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use crate::machine;

/// Runs `pass`, which measures each side once, `passes` times, and gives each figure's median.
pub async fn medians<const N: usize>(
    passes: usize,
    mut pass: impl AsyncFnMut() -> [f64; N],
) -> [f64; N] {
    let mut results = Vec::new();
    for _ in 0..passes {
        results.push(pass().await);
    }
    std::array::from_fn(|side| percentile(results.iter().map(|figures| figures[side]), 50))
}

pub fn percentile(samples: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    assert!(!samples.is_empty(), "nothing was measured");
    let rank = (samples.len() * percent).div_ceil(100) - 1;
    *samples.select_nth_unstable_by(rank, f64::total_cmp).1
}

pub async fn seconds(work: impl Future) -> f64 {
    let start = Instant::now();
    work.await;
    start.elapsed().as_secs_f64()
}

/// Starts a request every millisecond for `time`, whether or not earlier ones have ended.
pub async fn open_loop<F>(time: Duration, mut request: impl FnMut(usize) -> F) -> Vec<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    let (mut ticks, mut requests) =
        (tokio::time::interval(Duration::from_millis(1)), JoinSet::new());
    for tick in 0..time.as_millis() as usize {
        ticks.tick().await;
        requests.spawn(request(tick));
    }
    requests.join_all().await
}

/// Takes figures in a process of their own, where no earlier work has left memory to reuse. That
/// process runs the same benchmark, skips the other parts, and ends after this one.
pub async fn apart<const N: usize>(part: &str, work: impl Future<Output = [f64; N]>) -> [f64; N] {
    const PART: &str = "BENCH_PART";
    match std::env::var(PART) {
        Ok(wanted) if wanted == part => {
            work.await.iter().for_each(|figure| println!("{figure}"));
            std::process::exit(0)
        }
        Ok(_) => [f64::NAN; N],
        Err(_) => {
            let mut command = Command::new(machine::this_program());
            command.args(std::env::args().skip(1)).env(PART, part).stderr(Stdio::inherit());
            let output = machine::Core::Both.start(|| machine::output(&mut command));
            let output = String::from_utf8_lossy(&output);
            let figures: Vec<_> = output.lines().filter_map(|line| line.parse().ok()).collect();
            figures.try_into().expect("the part prints its figures")
        }
    }
}

//! Turns one contender's queries and answers into figures.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use tokio::time::Instant;

use super::meter::Query;

/// The time between two points of a plot, in seconds.
pub const STEP: f64 = 0.02;
/// Load and rates are averaged over a sliding window of this many steps.
pub const WINDOW: usize = 10;

pub struct Answer {
    /// Both count from when the request was due.
    pub send_delay: Duration,
    pub latency: Duration,
    /// If it is an old price, how long after the change its read began.
    pub staleness: Duration,
    pub verdict: Verdict,
}

#[derive(PartialEq)]
pub enum Verdict {
    Right,
    Wrong,
    Failed(String),
}

pub struct Timeline {
    pub set_up: Instant,
    /// When the load began.
    pub start: Instant,
    pub end: Instant,
    /// When the disaster was due, in seconds from `start`.
    pub event: f64,
    pub midnight: Option<Timestamp>,
}

impl Timeline {
    fn steps_to(&self, time: Instant) -> f64 {
        (time.min(self.end) - self.set_up).as_secs_f64() / STEP
    }

    /// Whether a query came before the load, or asked for the next day before it had begun.
    fn is_in_advance(&self, query: &Query) -> bool {
        let early = (query.start - self.start).as_secs_f64() < self.event;
        query.start < self.start
            || (early && self.midnight.is_some_and(|instant| query.as_of == instant))
    }
}

/// Everything is counted from the start of the set-up, so work done in advance is in every total.
#[derive(Default, Serialize)]
pub struct Figures {
    pub requests: u64,
    pub peak_load: f64,
    pub peak_queries_per_second: f64,
    pub peak_concurrency: usize,
    pub queries: u64,
    pub rows: u64,
    pub queries_in_advance: u64,
    pub rows_in_advance: u64,
    pub wrong: u64,
    /// The longest after a change of prices that a read got an old one.
    pub stalest_ms: f64,
    pub errors: u64,
    pub first_error: Option<String>,
    pub p50_ms: f64,
    pub p99_ms: f64,
    /// How late the requests were sent, which is large if the machine could not keep up.
    pub p99_send_delay_ms: f64,
    /// The average number of busy connections, at each step.
    pub load: Vec<f64>,
}

impl Figures {
    pub fn new(queries: &[Query], answers: &[Answer], timeline: &Timeline) -> Self {
        let steps = timeline.steps_to(timeline.end) as usize + 1;
        let (mut busy, mut started) = (vec![0.0; steps], vec![0.0; steps]);
        for query in queries {
            let from = timeline.steps_to(query.start);
            let to = timeline.steps_to(query.end.unwrap_or(timeline.end));
            started[from as usize] += 1.0 / STEP;
            for (step, busy) in (from as usize..).zip(&mut busy[from as usize..=to as usize]) {
                *busy += to.min(step as f64 + 1.0) - from.max(step as f64);
            }
        }
        let load = smooth(&busy);
        let peak = |series: &[f64]| series.iter().copied().fold(0.0, f64::max);
        let in_advance = || queries.iter().filter(|query| timeline.is_in_advance(query));
        let mut errors = answers.iter().filter_map(|answer| match &answer.verdict {
            Verdict::Failed(error) => Some(error),
            _ => None,
        });
        let percentile = |share: usize, of: fn(&Answer) -> Duration| {
            let mut times: Vec<_> = answers.iter().map(of).collect();
            let rank = (times.len() * share).div_ceil(100) - 1;
            times.select_nth_unstable(rank).1.as_micros() as f64 / 1e3
        };
        Self {
            requests: answers.len() as u64,
            peak_load: peak(&load),
            peak_queries_per_second: peak(&smooth(&started)),
            peak_concurrency: queries.iter().map(|query| query.concurrency).max().unwrap_or(0),
            queries: queries.len() as u64,
            rows: queries.iter().map(|query| query.rows).sum(),
            queries_in_advance: in_advance().count() as u64,
            rows_in_advance: in_advance().map(|query| query.rows).sum(),
            wrong: answers.iter().filter(|answer| answer.verdict == Verdict::Wrong).count() as u64,
            stalest_ms: percentile(100, |answer| answer.staleness),
            errors: errors.clone().count() as u64,
            first_error: errors.next().cloned(),
            p50_ms: percentile(50, |answer| answer.latency),
            p99_ms: percentile(99, |answer| answer.latency),
            p99_send_delay_ms: percentile(99, |answer| answer.send_delay),
            load,
        }
    }
}

/// The average of the window around each step, to three decimals.
fn smooth(series: &[f64]) -> Vec<f64> {
    let average = |step: usize| {
        let window = &series[step.saturating_sub(WINDOW / 2)..series.len().min(step + WINDOW / 2)];
        (window.iter().sum::<f64>() / WINDOW as f64 * 1e3).round() / 1e3
    };
    (0..series.len()).map(average).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_include_the_work_done_in_advance() {
        let set_up = Instant::now();
        let at = |millis| set_up + Duration::from_millis(millis);
        let timeline = Timeline {
            set_up,
            start: at(1000),
            end: at(4000),
            event: 1.0,
            midnight: Some(Timestamp::MAX),
        };
        let query = |from, to, rows, as_of| Query {
            start: at(from),
            end: Some(at(to)),
            rows,
            as_of,
            concurrency: 1,
        };
        let queries = [
            query(100, 900, 500, Timestamp::MIN),
            query(300, 700, 40, Timestamp::MIN),
            query(1500, 1600, 7, Timestamp::MAX),
            query(2500, 2600, 1, Timestamp::MAX),
        ];
        let answer = |millis| Answer {
            send_delay: Duration::ZERO,
            latency: Duration::from_millis(millis),
            staleness: Duration::ZERO,
            verdict: Verdict::Right,
        };
        let figures = Figures::new(&queries, &(1..=200).map(answer).collect::<Vec<_>>(), &timeline);

        assert_eq!((figures.queries, figures.queries_in_advance), (4, 3));
        assert_eq!((figures.rows, figures.rows_in_advance), (548, 547));
        assert_eq!((figures.peak_load, figures.p50_ms, figures.p99_ms), (2.0, 100.0, 198.0));
    }
}

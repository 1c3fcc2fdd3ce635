//! The log, on standard error. Writing to it never waits, since the writer may hold a permit or the
//! node's presence, and a reader that has stopped would then starve the fleet.

mod format;
mod queue;
mod repeats;

use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use snowshed::BoxError;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub use self::format::set_format;
use self::format::{ChosenFormat, error_line};
use self::queue::LineQueue;
use self::repeats::Repeats;

/// How often the lines that were left out are reported.
const REPORT_EVERY: Duration = Duration::from_secs(10);
/// How long the last lines may take to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Log {
    queue: Arc<LineQueue>,
    repeats: Repeats,
}

impl Log {
    /// Logs at the levels in `SNOWSHED_LOG`, or else at `default_levels`.
    pub fn start(default_levels: &str) -> Result<Self, BoxError> {
        let levels = std::env::var("SNOWSHED_LOG").unwrap_or_else(|_| default_levels.into());
        let levels: Targets = levels.parse().map_err(|error| format!("SNOWSHED_LOG: {error}"))?;
        let log = Self { queue: LineQueue::start(std::io::stderr())?, repeats: Repeats::default() };
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(log.queue.clone())
            .with_ansi(std::io::stderr().is_terminal())
            .event_format(ChosenFormat);
        tracing_subscriber::registry()
            .with(lines)
            .with(log.repeats.clone())
            .with(levels)
            .try_init()?;

        let reporter = log.clone();
        std::thread::Builder::new().name("log-report".into()).spawn(move || {
            loop {
                std::thread::sleep(REPORT_EVERY);
                reporter.report_omissions();
            }
        })?;
        Ok(log)
    }

    /// Queues a panic's message too, which would otherwise be written by the thread that panics.
    pub fn take_panics(&self) {
        let queue = self.queue.clone();
        std::panic::set_hook(Box::new(move |panic| {
            let backtrace = std::backtrace::Backtrace::capture();
            queue.push(error_line(&format!("{panic}\n{backtrace}")).as_bytes());
        }));
    }

    fn report_omissions(&self) {
        self.repeats.report();
        let lines = self.queue.take_lost();
        if lines > 0 {
            tracing::warn!(
                lines,
                "standard error was not being read, so lines of the log were lost"
            );
        }
    }

    /// Writes what is queued and then any `error`, unless standard error is stuck.
    pub fn finish(self, error: Option<&BoxError>) {
        self.report_omissions();
        let last_words = error.map(|error| error_line(&error.to_string()));
        self.queue.finish(&last_words.unwrap_or_default(), FLUSH_TIMEOUT);
    }
}

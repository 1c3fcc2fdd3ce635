//! A record of what callers and the origin saw, and checks of the promises against it. The simulation and the
//! fault suite share both.
//!
//! Open an event just before its action and end it just after: a span that is too wide can only excuse a fault, and
//! never invents one. Calls are the exception, and are recorded from inside the origin. One history is one cache.

mod loads;
mod reads;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// What a read got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Answer {
    /// A row.
    Row {
        /// The write that made it.
        version: u64,
        /// The period that it is for; zero without a schedule.
        period: u64,
    },
    /// No such row.
    Absent,
    /// No such row, said by the filter.
    Refused,
    /// An error.
    Failed,
}

/// Something that takes time. Nodes and keys are numbers of the test's choosing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Action {
    /// A row that the origin had before any node started.
    Existing { key: u64, version: u64 },
    /// A change at the origin, to a version that the key never had before. `None` deletes the row.
    Write { key: u64, version: Option<u64> },
    /// A call at the origin; a scan has no keys. Mark it with [`Span::succeed`].
    Call { node: usize, keys: Vec<u64>, period: u64 },
    /// Mark it with [`Span::succeed`].
    Invalidate { node: usize, keys: Vec<u64> },
    /// An invalidation that announces nothing to the filter. Mark it with [`Span::succeed`].
    Remove { node: usize, keys: Vec<u64> },
    /// A cutover on demand. Mark it with [`Span::succeed`].
    Cutover { node: usize },
    /// End it with [`Span::answer`].
    Read { node: usize, key: u64 },
    /// Leases or entries may be lost meanwhile: an eviction, a flush, a failover, a stall.
    Loss(String),
    /// The node may be without presence meanwhile, because it is paused, cut off, starting or dead.
    Lapse { node: usize },
    /// The node is sure to be detached meanwhile, and its last equal share is at most `share`.
    Detached { node: usize, share: usize },
    /// For the reader of a failure. No check looks at it.
    Note(String),
}

/// A point in a history. No two are equal, even on a paused clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Moment {
    order: u64,
    /// The time since the history began.
    pub time: Duration,
}

impl Moment {
    const FIRST: Self = Self { order: 0, time: Duration::ZERO };
    const NEVER: Self = Self { order: u64::MAX, time: Duration::MAX };
}

/// An action as it was recorded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    /// What was done.
    pub action: Action,
    /// When it began.
    pub start: Moment,
    /// When it ended; later than everything else if it has not.
    pub end: Moment,
    /// Whether a call, an invalidation or a cutover succeeded.
    pub succeeded: bool,
    /// What a read got, unless it was given up.
    pub answer: Option<Answer>,
}

/// A broken promise. It holds the cause, and the events that show it.
#[derive(Clone)]
pub struct Violation(pub String);

impl Violation {
    fn new<'a>(cause: impl fmt::Display, events: impl IntoIterator<Item = &'a Event>) -> Self {
        let lines: String = events.into_iter().map(|event| format!("\n{event}")).collect();
        Self(format!("{cause}{lines}"))
    }
}

impl fmt::Debug for Violation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Events in the order of their starts, on tokio's clock: the real one unless it is paused. Clones are the same
/// history, and work on any thread.
#[derive(Clone)]
pub struct History {
    began: Instant,
    record: Arc<Mutex<Record>>,
}

#[derive(Clone, Default)]
struct Record {
    events: Vec<Event>,
    moments: u64,
}

impl Default for History {
    fn default() -> Self {
        Self { began: Instant::now(), record: Arc::default() }
    }
}

impl History {
    /// The time since the history began.
    pub fn now(&self) -> Duration {
        self.began.elapsed()
    }

    /// Opens an event, which ends when the span is dropped.
    pub fn begin(&self, action: Action) -> Span {
        let mut record = self.record.lock();
        let (start, end) = (self.moment(&mut record), Moment::NEVER);
        record.events.push(Event { action, start, end, succeeded: false, answer: None });
        Span { history: self.clone(), index: record.events.len() - 1 }
    }

    /// Records an event that takes no time.
    pub fn record(&self, action: Action) {
        drop(self.begin(action));
    }

    /// All that has been recorded.
    pub fn events(&self) -> Vec<Event> {
        self.record.lock().events.clone()
    }

    /// A history of its own, which later events don't change.
    pub fn copy(&self) -> Self {
        Self { began: self.began, record: Arc::new(Mutex::new(self.record.lock().clone())) }
    }

    fn moment(&self, record: &mut Record) -> Moment {
        record.moments += 1;
        Moment { order: record.moments, time: self.now() }
    }
}

/// An event that is under way.
#[must_use]
pub struct Span {
    history: History,
    index: usize,
}

impl Span {
    /// Ends a call, an invalidation or a cutover that succeeded. Dropping it says that it may not have.
    pub fn succeed(self) {
        self.history.record.lock().events[self.index].succeeded = true;
    }

    /// Ends a read.
    pub fn answer(self, answer: Answer) {
        self.history.record.lock().events[self.index].answer = Some(answer);
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        let mut record = self.history.record.lock();
        record.events[self.index].end = self.history.moment(&mut record);
    }
}

impl fmt::Display for Event {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = |moment: Moment| format!("{:.3}", moment.time.as_secs_f64());
        let end = if self.end == Moment::NEVER { "...".into() } else { seconds(self.end) };
        write!(formatter, "{:>9} to {end:>7}  {:?}", seconds(self.start), self.action)?;
        match self.answer {
            Some(answer) => write!(formatter, " -> {answer:?}"),
            None if self.succeeded => write!(formatter, " -> Ok"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for History {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.record.lock().events.iter().try_for_each(|event| writeln!(formatter, "{event}"))
    }
}

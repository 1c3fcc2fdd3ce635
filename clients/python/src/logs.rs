//! Sends the library's logs to the process's mailbox, from which Python gives them to `logging`.

use std::fmt::{Debug, Write};

use pyo3::IntoPyObjectExt;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::process::Process;

/// While this many are unread, further lines are dropped.
const MAX_UNREAD: usize = 10_000;

pub fn forward() {
    // This fails only if the module is imported a second time.
    let _ = tracing::subscriber::set_global_default(ToMailbox);
}

struct ToMailbox;

impl Subscriber for ToMailbox {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
            && *metadata.level() <= Level::INFO
            && metadata.target().starts_with("snowshed")
    }

    fn event(&self, event: &Event<'_>) {
        let Some(process) = Process::if_started().filter(|it| it.letters.unread() < MAX_UNREAD)
        else {
            return;
        };
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        // The numbers of `logging`'s levels.
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            _ => 20,
        };
        process.letters.post(Box::new(move |py| (level, line).into_py_any(py)));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

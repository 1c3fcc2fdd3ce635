//! Counts warnings and errors that repeat, in place of writing each. Two are alike if they come from
//! one place in the code, and are about the same cache or origin.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

/// How many alike lines are written between two reports.
const WRITTEN: u64 = 3;

/// A place in the code, and the cache and the origin that its line names.
type Likeness = (Identifier, Option<String>, Option<String>);

#[derive(Default)]
struct LineFields {
    message: String,
    cache: Option<String>,
    origin: Option<String>,
}

impl Visit for LineFields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            "cache" => self.cache = Some(format!("{value:?}")),
            "origin" => self.origin = Some(format!("{value:?}")),
            _ => {}
        }
    }
}

#[derive(Clone, Default)]
pub struct Repeats(Arc<Mutex<HashMap<Likeness, Repeat>>>);

struct Repeat {
    message: String,
    count: u64,
}

impl Repeats {
    /// Logs how often each line was left out, and starts counting again.
    pub fn report(&self) {
        let counted = std::mem::take(&mut *self.0.lock());
        for ((_, cache, origin), Repeat { message, count }) in counted {
            if count > WRITTEN {
                let repeats = count - WRITTEN;
                tracing::warn!(cache, origin, repeats, "repeated {repeats} more times: {message}");
            }
        }
    }
}

impl<S: Subscriber> Layer<S> for Repeats {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let metadata = event.metadata();
        if *metadata.level() > Level::WARN || metadata.target() == module_path!() {
            return true;
        }
        let mut fields = LineFields::default();
        event.record(&mut fields);
        let LineFields { message, cache, origin } = fields;
        let mut counted = self.0.lock();
        let repeat = counted
            .entry((metadata.callsite(), cache, origin))
            .or_insert(Repeat { message, count: 0 });
        repeat.count += 1;
        repeat.count <= WRITTEN
    }
}

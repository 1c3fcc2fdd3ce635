//! Counts warnings and errors that repeat, in place of writing each. Two are alike if they come from
//! one place in the code, and are about the same cache or origin.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

/// How many alike lines are written between two reports.
const WRITTEN: u64 = 3;

/// A place in the code, and the fields that name a cache or an origin.
type Likeness = (Identifier, String);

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
        for ((_, subject), Repeat { message, count }) in counted {
            if count > WRITTEN {
                tracing::warn!("repeated {} more times: {message}{subject}", count - WRITTEN);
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
        let (mut message, mut subject) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => message = format!("{value:?}"),
            name @ ("cache" | "origin") => subject += &format!(" {name}={value:?}"),
            _ => {}
        });
        let mut counted = self.0.lock();
        let repeat =
            counted.entry((metadata.callsite(), subject)).or_insert(Repeat { message, count: 0 });
        repeat.count += 1;
        repeat.count <= WRITTEN
    }
}

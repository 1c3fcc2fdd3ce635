//! The two forms of a line. The log starts before the config is read, so the choice is made for each line.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use snowshed_server::LogFormat;
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::{Writer, format};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

static IS_JSON: AtomicBool = AtomicBool::new(false);

/// Applies to every line from now on.
pub fn set_format(format: LogFormat) {
    IS_JSON.store(format == LogFormat::Json, Relaxed);
}

pub struct ChosenFormat;

impl<S, N> FormatEvent<S, N> for ChosenFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let text = format().with_target(false);
        if !IS_JSON.load(Relaxed) {
            return text.format_event(context, writer, event);
        }
        let json = text.json().flatten_event(true).with_current_span(false).with_span_list(false);
        json.format_event(context, writer, event)
    }
}

/// An error that must be written whatever `SNOWSHED_LOG` says, with its line's end.
pub fn error_line(message: &str) -> String {
    if !IS_JSON.load(Relaxed) {
        return format!("error: {message}\n");
    }
    let timestamp = jiff::Timestamp::now();
    format!(
        "{}\n",
        serde_json::json!({ "timestamp": timestamp, "level": "ERROR", "message": message })
    )
}

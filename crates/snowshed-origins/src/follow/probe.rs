//! Drives a stream by itself, for the tests of each kind.

use super::change::{Event, Logged, LoggedRow};
use super::stream::{ChangeLog, Stream};
use crate::{Error, Origin};

/// An open stream, and where it has got to.
pub(crate) struct Open {
    pub(crate) stream: Stream,
    markers: u64,
    pub(crate) position: Vec<u8>,
}

impl Open {
    pub(crate) fn new(stream: Stream) -> Self {
        Self { stream, markers: 0, position: Vec::new() }
    }

    /// All that comes before a new marker, as text.
    pub(crate) async fn sync(&mut self) -> Vec<String> {
        self.markers += 1;
        self.stream.control.mark(self.markers).await.unwrap();
        let (mut seen, mut is_reached) = (Vec::new(), false);
        while !is_reached {
            let batch = self.stream.reader.next().await.unwrap();
            for event in batch.events {
                match event {
                    Event::Marker(number) => is_reached = number == self.markers,
                    Event::Table(table, cause) => {
                        seen.push(format!("{} {}", table.name, cause.name()))
                    }
                    Event::Rows(rows) => seen.extend(rows.changes.iter().map(|change| {
                        let [old, new] =
                            [&change.old, &change.new].map(|row| show(row, &rows.columns));
                        format!("{} {old} > {new}", rows.table.name)
                    })),
                }
            }
            self.position = batch.position;
        }
        seen
    }

    pub(crate) async fn failure(&mut self) -> Error {
        loop {
            if let Err(error) = self.stream.reader.next().await {
                return error;
            }
        }
    }
}

pub(crate) fn log_at(url: &str) -> std::sync::Arc<dyn ChangeLog> {
    Origin::from_url(url).unwrap().database().unwrap().change_log().unwrap()
}

fn show(row: &Option<LoggedRow>, columns: &[String]) -> String {
    let Some(row) = row else { return "-".into() };
    let cell = |(at, name)| match row.get(at) {
        Logged::Text(text) => format!("{name}={:.10}", String::from_utf8_lossy(text)),
        Logged::Null => format!("{name}=null"),
        Logged::Unknown => format!("{name}=?"),
    };
    columns.iter().enumerate().map(cell).collect::<Vec<_>>().join(",")
}

#[track_caller]
pub(crate) fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "{text} should say {part:?}");
}

//! Reads the log for the follower, and puts its markers among the events. A marker is the place at
//! which the log ended when it was asked for, so it writes nothing.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use mysql_async::binlog::events::Event as LogEvent;
use mysql_async::{BinlogStream, Row};
use tokio::sync::{Mutex, watch};

use super::connection::LogConnection;
use super::decoder::{CHECKPOINT, Decoder, FORMAT, checkpoint_file};
use super::place::Place;
use super::visibility;
use crate::Error;
use crate::error::bail;
use crate::follow::change::Event;
use crate::follow::stream::{Batch, Control, Pending, Reader, within};

const BATCH_BYTES: usize = 4 << 20;
/// The server sends a heartbeat each second.
const MAX_SILENCE: Duration = Duration::from_secs(5);
/// The driver unpacks a compressed transaction whole, so we first ask about any that is this long.
const LONG_TRANSACTION_BYTES: u64 = 64 << 10;
const MAX_UNPACKED_BYTES: u64 = 64 << 20;

pub(super) struct Markers {
    pub(super) connection: Mutex<LogConnection>,
    /// Those that the reader has not reached, oldest first.
    waiting: parking_lot::Mutex<Vec<(u64, Place)>>,
    added: watch::Sender<()>,
}

pub(super) struct LogReader {
    log: BinlogStream,
    decoder: Decoder,
    markers: Arc<Markers>,
    marked: watch::Receiver<()>,
    server_run: String,
    stem: String,
}

impl Markers {
    pub(super) fn new(connection: LogConnection) -> Arc<Self> {
        let (waiting, added) = Default::default();
        Arc::new(Self { connection: connection.into(), waiting, added })
    }

    fn is_one_due(&self, reached: Place) -> bool {
        self.waiting.lock().first().is_some_and(|(_, place)| *place <= reached)
    }
}

impl Control for Markers {
    fn mark(&self, number: u64) -> Pending<'_, ()> {
        Box::pin(async move {
            let mut connection = self.connection.lock().await;
            // A demoted server's log would say nothing of the new primary's commits.
            connection.require_primary().await?;
            let end = connection.end_of_log().await?.place;
            self.waiting.lock().push((number, end));
            self.added.send_replace(());
            Ok(())
        })
    }
}

/// Fails if the server won't send its log from the place that it was asked for.
pub(super) async fn skip_header(log: &mut BinlogStream) -> Result<(), Error> {
    while receive(log).await?.header().event_type_raw() != FORMAT {}
    Ok(())
}

/// Reads a file from its head, and says whether its own checkpoint comes before `place`.
pub(super) async fn has_checkpoint(mut log: BinlogStream, place: Place) -> Result<bool, Error> {
    loop {
        let event = receive(&mut log).await?;
        if event.header().event_type_raw() == CHECKPOINT && checkpoint_file(&event)? == place.file {
            return Ok(true);
        }
        if u64::from(event.header().log_pos()) >= place.offset {
            return Ok(false);
        }
    }
}

async fn receive(log: &mut BinlogStream) -> Result<LogEvent, Error> {
    within(MAX_SILENCE, async { received(log.next().await) }).await
}

fn received(item: Option<mysql_async::Result<LogEvent>>) -> Result<LogEvent, Error> {
    Ok(item.ok_or_else(|| Error::lost("the server ended its log"))??)
}

impl LogReader {
    pub(super) async fn new(
        log: BinlogStream,
        decoder: Decoder,
        markers: &Arc<Markers>,
        stem: String,
    ) -> Self {
        let server_run = markers.connection.lock().await.server_run.clone();
        Self {
            log,
            decoder,
            markers: markers.clone(),
            marked: markers.added.subscribe(),
            server_run,
            stem,
        }
    }

    fn has_news(&self) -> bool {
        !self.decoder.done.events.is_empty() || self.markers.is_one_due(self.decoder.done.end)
    }

    async fn gather(&mut self) -> Result<(), Error> {
        let mut read_since_news = 0;
        while !self.decoder.done.changes_a_schema
            && self.decoder.done.bytes.max(read_since_news) < BATCH_BYTES
        {
            let has_news = self.has_news();
            let event = match self.log.next().now_or_never() {
                Some(item) => received(item)?,
                None if has_news => break,
                None => tokio::select! {
                    event = receive(&mut self.log) => event?,
                    _ = self.marked.changed() => continue,
                },
            };
            read_since_news += if has_news { event.data().len() } else { 0 };
            if let Some((LONG_TRANSACTION_BYTES.., next)) = self.decoder.decode(&event)? {
                self.refuse_if_huge(next).await?;
            }
        }
        Ok(())
    }

    /// The error has the follower cut over, and start again after the transaction.
    async fn refuse_if_huge(&mut self, Place { file, offset }: Place) -> Result<(), Error> {
        let name = mysql_async::Value::from(format!("{}.{file:06}", self.stem)).as_sql(false);
        let question = format!("SHOW BINLOG EVENTS IN {name} FROM {offset} LIMIT 1");
        let event: Row = self.markers.connection.lock().await.one(&question).await?;
        let about = event.get_opt::<String, _>("Info").and_then(Result::ok).unwrap_or_default();
        let size =
            about.split_once("decompressed_size=").and_then(|(_, rest)| rest.split(' ').next());
        if size.and_then(|size| size.parse().ok()) > Some(MAX_UNPACKED_BYTES) {
            bail!("a compressed transaction is too large to unpack");
        }
        Ok(())
    }
}

impl Reader for LogReader {
    fn next(&mut self) -> Pending<'_, Batch> {
        Box::pin(async move {
            self.gather().await?;
            let mut done = self.decoder.done.take();
            visibility::wait_for(&done.commits, &self.markers.connection).await?;
            let mut waiting = self.markers.waiting.lock();
            let due = waiting.extract_if(.., |(_, place)| *place <= done.end);
            done.events.extend(due.map(|(number, _)| Event::Marker(number)));
            Ok(Batch {
                events: done.events,
                position: format!("{} {}", done.end, self.server_run).into(),
            })
        })
    }
}

//! The task that holds the slot. It reads a few megabytes ahead of the follower, answers the server
//! however busy the follower is, and gives the slot up as soon as anything is wrong.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::BufMut;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::decode::{Decoder, Fields};
use super::marker::Markers;
use super::slot::Place;
use super::visibility::Visibility;
use super::{ANSWER_TIMEOUT, Wire, unexpected, within};
use crate::Error;
use crate::follow::stream::{Batch, Control, Pending, Reader, Versions};

const READ_AHEAD_BYTES: usize = 4 << 20;
/// A server that sends commits this late is working through a backlog. Each batch costs it a query, and
/// the fleet a round, so the reader then lets batches grow for a moment.
const BACKLOG_DELAY: Duration = Duration::from_millis(20);
const BACKLOG_PAUSE: Duration = Duration::from_millis(5);
const TICK: Duration = Duration::from_secs(1);
/// A busy server answers only after half of its `wal_sender_timeout`.
const MAX_SILENT_TICKS: u32 = 12;

struct Shared {
    decoder: Mutex<Decoder>,
    has_more: Notify,
    has_room: Notify,
    acknowledged: Mutex<Vec<u8>>,
    markers: tokio::sync::Mutex<Markers>,
}

struct LogReader {
    shared: Arc<Shared>,
    visibility: Visibility,
    /// One task, which is aborted when this is dropped.
    task: JoinSet<Error>,
}

pub(super) fn start(
    (wire, slot): (Wire, String),
    decoder: Decoder,
    visibility: Visibility,
    markers: Markers,
) -> (Box<dyn Reader>, Arc<dyn Control>) {
    let shared = Arc::new(Shared {
        decoder: Mutex::new(decoder),
        has_more: Notify::new(),
        has_room: Notify::new(),
        acknowledged: Mutex::default(),
        markers: markers.into(),
    });
    let (mut task, held) = (JoinSet::new(), shared.clone());
    task.spawn(async move {
        let Err(error) = tokio::try_join!(held.receive(wire), held.guard(&slot));
        error
    });
    (Box::new(LogReader { shared: shared.clone(), visibility, task }), shared)
}

impl Reader for LogReader {
    fn next(&mut self) -> Pending<'_, Batch> {
        let Self { shared, visibility, task } = self;
        let next = async {
            shared.has_more.notified().await;
            if shared.decoder.lock().delay() > BACKLOG_DELAY {
                sleep(BACKLOG_PAUSE).await;
            }
            let (batch, transactions) = shared.decoder.lock().take();
            shared.has_room.notify_one();
            visibility.wait_for(transactions).await?;
            Ok(batch)
        };
        Box::pin(async {
            tokio::select! {
                biased;
                ended = task.join_next() => Err(ended.ok_or_else(unexpected)?.unwrap_or_else(Error::new)),
                batch = next => batch,
            }
        })
    }
}

impl Control for Shared {
    fn mark(&self, number: u64) -> Pending<'_, ()> {
        Box::pin(async move { self.markers().await?.mark(number).await })
    }

    fn versions(&self) -> Pending<'_, Versions> {
        Box::pin(async move { self.markers().await?.versions().await })
    }

    fn acknowledge(&self, position: &[u8]) {
        position.clone_into(&mut self.acknowledged.lock());
    }
}

impl Shared {
    async fn markers(&self) -> Result<tokio::sync::MutexGuard<'_, Markers>, Error> {
        let mut markers = self.markers.lock().await;
        markers.settle().await?;
        Ok(markers)
    }

    async fn receive(&self, mut wire: Wire) -> Result<Infallible, Error> {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut silent_ticks = 0;
        loop {
            let has_room = self.decoder.lock().bytes() < READ_AHEAD_BYTES;
            tokio::select! {
                filled = wire.fill(), if has_room => {
                    filled?;
                    silent_ticks = 0;
                    self.decode(&mut wire)?;
                }
                () = self.has_room.notified(), if !has_room => {}
                _ = ticks.tick() => {
                    silent_ticks += u32::from(has_room);
                    if silent_ticks > MAX_SILENT_TICKS {
                        return Err(Error::lost("the database's log fell silent"));
                    }
                    // Even an empty batch has the follower acknowledge other tables' part of the log.
                    self.has_more.notify_one();
                    self.report(&mut wire).await?;
                }
            }
        }
    }

    fn decode(&self, wire: &mut Wire) -> Result<(), Error> {
        let mut decoder = self.decoder.lock();
        while let Some(data) = wire.take_copy_data()? {
            let mut fields = Fields(&data);
            match (fields.byte(), fields.u64()) {
                (Some(b'w'), _) => decoder.decode(fields.0)?,
                (Some(b'k'), Some(lsn)) => decoder.skip_to(lsn),
                _ => return Err(unexpected()),
            }
        }
        if decoder.has_events() {
            self.has_more.notify_one();
        }
        Ok(())
    }

    /// Tells the server what it may forget, and asks for an answer.
    async fn report(&self, wire: &mut Wire) -> Result<(), Error> {
        let received = self.decoder.lock().lsn();
        let done = Place::parse(&self.acknowledged.lock()).map_or(0, |place| place.lsn);
        let mut status = vec![b'r'];
        let (flushed, applied, clock) = (done, done, 0);
        [received, flushed, applied, clock].into_iter().for_each(|field| status.put_u64(field));
        status.put_u8(1);
        postgres_protocol::message::frontend::CopyData::new(&status[..])?.write(&mut wire.output);
        within(ANSWER_TIMEOUT, wire.send()).await
    }

    async fn guard(&self, slot: &str) -> Result<Infallible, Error> {
        loop {
            sleep(TICK).await;
            self.markers().await?.check_harmless(slot).await?;
        }
    }
}

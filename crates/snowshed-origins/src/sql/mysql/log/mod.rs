//! Reads the binary log of MySQL and MariaDB, as a replica does. It writes nothing, and the server
//! neither keeps anything for it nor waits for it.
//!
//! A stream has two connections: one for the log, and one for markers and the wait for visibility.

mod bytes;
mod catalog;
mod cells;
mod connection;
mod decoder;
mod place;
mod prerequisites;
mod receive;
mod rows;
mod statement;
#[cfg(test)]
mod tests;
mod transaction;
mod visibility;

use std::sync::Arc;

use mysql_async::BinlogStream;

use self::catalog::Catalog;
use self::connection::{EndOfLog, LogConnection};
use self::decoder::Decoder;
use self::place::Place;
use self::prerequisites::{Prerequisites, check_filters};
use self::receive::{LogReader, Markers, has_checkpoint, skip_header};
use super::server::Server;
use crate::error::bail;
use crate::follow::stream::{ChangeLog, Pending, Stream, Watched, within};
use crate::{CONNECT_TIMEOUT, Error};

impl ChangeLog for Arc<Server> {
    fn setup<'a>(&'a self, _: &'a Watched) -> Pending<'a, String> {
        Box::pin(async move {
            Ok(Prerequisites::survey(&mut LogConnection::to_primary(self).await?).await?.setup())
        })
    }

    fn check<'a>(&'a self, watched: &'a Watched) -> Pending<'a, Vec<String>> {
        Box::pin(async move {
            let (mut connection, opening) = Opening::begin(self, watched).await?;
            Catalog::read(&mut connection, watched).await?;
            opening.dump(&connection, opening.end.place).await?;
            Ok(opening.advice)
        })
    }

    fn open<'a>(&'a self, watched: &'a Watched, resume: Option<&'a [u8]>) -> Pending<'a, Stream> {
        Box::pin(async move {
            let (connection, opening) = Opening::begin(self, watched).await?;
            let mut resumed = None;
            if let Some(place) = resume.and_then(|position| opening.place_of(position, &connection))
            {
                // Its file may have been purged.
                resumed = opening.dump(&connection, place).await.ok().map(|log| (log, place));
            }
            let (is_resumed, markers) = (resumed.is_some(), Markers::new(connection));
            let (log, start) = match resumed {
                Some(resumed) => resumed,
                None => {
                    let start =
                        within(CONNECT_TIMEOUT, visibility::start(&markers.connection)).await?;
                    (opening.dump(&*markers.connection.lock().await, start).await?, start)
                }
            };
            // After the start is fixed, so that any later change to a table is in the stream.
            let catalog = Catalog::read(&mut *markers.connection.lock().await, watched).await?;
            let awaits_checkpoint =
                opening.awaits_checkpoint(&*markers.connection.lock().await, start).await;
            let decoder = Decoder::new(watched, catalog, start, awaits_checkpoint);
            let reader = LogReader::new(log, decoder, &markers, opening.end.stem).await;
            Ok(Stream { reader: Box::new(reader), control: markers, is_resumed })
        })
    }
}

/// A server whose settings allow following.
struct Opening<'a> {
    server: &'a Server,
    prerequisites: Prerequisites,
    end: EndOfLog,
    advice: Vec<String>,
}

impl<'a> Opening<'a> {
    async fn begin(server: &'a Server, watched: &Watched) -> Result<(LogConnection, Self), Error> {
        let mut connection = LogConnection::to_primary(server).await?;
        let prerequisites = Prerequisites::survey(&mut connection).await?;
        prerequisites.check_settings()?;
        let end = connection.end_of_log().await.map_err(|error| prerequisites.explain(error))?;
        let advice = check_filters(&end, watched)?;
        Ok((connection, Self { server, prerequisites, end, advice }))
    }

    /// A position holds only for the run of the server that gave it: a crash can shorten the log,
    /// and data can be replaced while a server is down.
    fn place_of(&self, position: &[u8], connection: &LogConnection) -> Option<Place> {
        let (place, server_run) = str::from_utf8(position).ok()?.split_once(' ')?;
        Place::parse(place)
            .filter(|place| server_run == connection.server_run && *place <= self.end.place)
    }

    /// Whether MariaDB's checkpoint for the file of `start` may be yet to come. It usually follows within a
    /// second of the file's head, so little is read. If that fails, a yes only slows commits until the next file.
    async fn awaits_checkpoint(&self, connection: &LogConnection, start: Place) -> bool {
        let head = Place { offset: Place::FIRST_OFFSET, ..start };
        let search = async { has_checkpoint(self.dump(connection, head).await?, start).await };
        connection.is_mariadb && !within(CONNECT_TIMEOUT, search).await.unwrap_or(false)
    }

    async fn dump(&self, connection: &LogConnection, start: Place) -> Result<BinlogStream, Error> {
        if start.offset > u32::MAX.into() {
            bail!("the log's file is too long to start in, until the server has begun the next");
        }
        let explain = |error| self.prerequisites.explain(error);
        let mut log = connection.dump(self.server, &self.end.stem, start).await.map_err(explain)?;
        skip_header(&mut log).await.map_err(explain)?;
        Ok(log)
    }
}

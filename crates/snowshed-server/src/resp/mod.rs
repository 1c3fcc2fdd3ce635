//! The Redis protocol. A connection reads what has arrived, answers hits in place, loads all the
//! misses together, and writes once. It sets a timer only when it has to wait for a slow client.

mod command;
mod handshake;
mod keys;
mod link;
mod parser;
#[cfg(test)]
mod parser_check;
mod replies;
mod session;
mod transaction;

use std::io;
use std::pin::pin;

use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::app::App;
use crate::buffers::Share;
use crate::net::{Stream, hang_up};
use keys::Run;
use link::{Link, READ_BYTES};
use parser::Parser;
use session::Session;

pub const BUSY: &[u8] = b"-ERR max number of clients reached\r\n";

pub async fn serve(app: &App, stream: Stream, stop: CancellationToken) -> io::Result<()> {
    let mut session = Session::new(app, Link::new(stream, app));
    let ending = converse(&mut session, stop).await?;
    match &ending {
        Ending::Hangup => return Ok(()),
        Ending::Stop => {}
        Ending::Refusal(reason) => session.replies.error(reason),
    }
    session.flush().await?;
    hang_up(session.link.stream).await;
    match ending {
        Ending::Refusal(reason) => Err(io::Error::other(reason)),
        _ => Ok(()),
    }
}

enum Ending {
    /// The client has gone.
    Hangup,
    /// The client sent `QUIT`, or the server is stopping.
    Stop,
    /// The client gets this error, and nothing more.
    Refusal(String),
}

async fn converse(session: &mut Session<'_>, stop: CancellationToken) -> io::Result<Ending> {
    let app = session.app;
    let mut input = Input { bytes: Vec::new(), taken: 0, share: app.buffers.share() };
    let mut parser = Parser::default();
    let mut stop = pin!(stop.cancelled());
    // When the client must have finished its command, or have authenticated.
    let mut deadline = None;
    loop {
        if !input.make_room() {
            return Ok(Ending::Refusal("OVERLOADED no memory is free for large commands".into()));
        }
        // What has arrived already joins the misses that are waiting.
        let arrived = session.is_waiting().then(|| session.link.read(&mut input.bytes));
        if !matches!(arrived.and_then(FutureExt::now_or_never).transpose()?, Some(1..)) {
            session.flush().await?;
            let owes = !input.bytes.is_empty() || session.identity.is_none();
            let read = session.link.read(&mut input.bytes);
            let size = if owes {
                let deadline = *deadline.get_or_insert_with(|| Instant::now() + app.client_timeout);
                tokio::select! {
                    biased;
                    read = timeout_at(deadline, read) => match read {
                        Ok(size) => size?,
                        Err(_) => return Ok(Ending::Refusal(session.impatience().into())),
                    },
                    () = &mut stop, if session.identity.is_none() => return Ok(Ending::Stop),
                }
            } else {
                tokio::select! {
                    biased;
                    size = read => size?,
                    () = &mut stop => return Ok(Ending::Stop),
                }
            };
            if size == 0 {
                return Ok(Ending::Hangup);
            }
        }
        session.check_expiry().await?;

        let (mut rest, mut run) = (&mut input.bytes[input.taken..], Run::default());
        let refusal = loop {
            let size = match parser.parse(rest, session.command_limit()) {
                Ok(Some(size)) => size,
                parsed => break parsed.err(),
            };
            input.taken += size;
            let command = &*rest.split_off_mut(..size).expect("a command is part of the input");
            let args = parser.args(command);
            if !session.quick_get(&mut run, args.clone(), command) {
                session.end_run(&mut run);
                session.execute(args).await?;
                if session.has_quit {
                    return Ok(Ending::Stop);
                }
            }
            if session.is_full() {
                session.flush().await?;
            }
            if session.identity.is_some() {
                deadline = None;
            }
        };
        session.end_run(&mut run);
        if let Some(error) = refusal {
            return Ok(Ending::Refusal(format!("ERR Protocol error: {error}")));
        }
    }
}

/// What has been read from the client.
struct Input {
    bytes: Vec<u8>,
    /// How much of it has been executed.
    taken: usize,
    share: Share,
}

impl Input {
    /// Drops what has been executed and makes room to read, if there is memory for it.
    fn make_room(&mut self) -> bool {
        if self.taken > 0 {
            self.bytes.drain(..self.taken);
            self.taken = 0;
            self.bytes.shrink_to((2 * self.bytes.len()).max(2 * READ_BYTES));
        }
        self.bytes.reserve(READ_BYTES);
        self.share.resize(self.bytes.capacity())
    }
}

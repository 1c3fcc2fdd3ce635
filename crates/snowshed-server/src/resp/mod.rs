//! The Redis protocol. A connection reads what has arrived, answers hits in place, loads all the
//! misses together, and writes once. It sets a timer only when it has to wait for a slow client.
//!
//! To add a command, list it in `command`, write a function for it beside those of its kind, and call
//! that from `dispatch`.

mod access;
mod claims;
mod command;
mod dispatch;
mod fills;
mod handshake;
mod info;
mod input;
mod inspect;
mod invalidations;
mod parser;
#[cfg(test)]
mod parser_check;
mod reads;
mod replies;
mod session;
mod socket;
mod transaction;

use std::io;
use std::pin::{Pin, pin};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::WaitForCancellationFuture;

use crate::app::CurrentApp;
use crate::stream::{Stream, hang_up};
use input::Input;
use reads::KeyRun;
use session::{Client, Session};

pub const BUSY: &[u8] = b"-ERR max number of clients reached\r\n";

/// Why a session ends.
enum Ending {
    /// The connection goes on, in a session under the new config.
    Reloaded,
    /// The client has gone.
    Hangup,
    /// The client sent `QUIT`, or the server is stopping.
    Stop,
    /// The client gets this error, and nothing more.
    Refusal(String),
    Failed(io::Error),
}

impl From<io::Error> for Ending {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

pub async fn serve(current: &CurrentApp, stream: Stream) -> io::Result<()> {
    let mut client = Client::new(&current.load(), stream);
    let mut input = Input::new(&client.account);
    // When the client must have finished its command, or have authenticated.
    let mut deadline = None;
    loop {
        let app = current.load_full();
        client.learn_key(&app).await;
        let mut session = Session::new(&app, client);
        let Err(ending) = serve_commands(&mut session, &mut input, &mut deadline).await;
        let outcome = match ending {
            Ending::Reloaded => {
                session.finish_batch().await?;
                client = session.into_client();
                continue;
            }
            Ending::Hangup => return Ok(()),
            Ending::Failed(error) => return Err(error),
            Ending::Stop => Ok(()),
            Ending::Refusal(reason) => {
                session.replies.error(&reason);
                Err(io::Error::other(reason))
            }
        };
        drop(input);
        Box::pin(claims::finish(&mut session)).await?;
        drop(session.claims);
        hang_up(session.socket.stream).await;
        return outcome;
    }
}

async fn serve_commands(
    session: &mut Session<'_>,
    input: &mut Input,
    deadline: &mut Option<Instant>,
) -> Result<std::convert::Infallible, Ending> {
    // A token of its own, because polling a shared one would take a shared lock.
    let app_ended = session.app.ended.child_token();
    let mut app_ended = pin!(app_ended.cancelled());
    loop {
        if session.app.is_replaced() {
            return Err(Ending::Reloaded);
        }
        session.check_expiry().await?;
        execute_whole_commands(session, input).await?;
        let has_executed = input.executed > 0;
        if has_executed && session.identity.is_some() {
            *deadline = None;
        }
        if input.make_room().await.is_err() {
            return Err(Ending::Refusal("OVERLOADED no memory is free for large commands".into()));
        }
        // Commands that have arrived already join the batch that is waiting.
        if session.has_batch() && read_what_has_arrived(session, input)? {
            continue;
        }
        // The close comes with the last reply, so a client that looks before it sends loses no command.
        let is_last = has_executed
            && session.app.has_closed_ports()
            && input.bytes.is_empty()
            && session.transaction.is_none()
            && !session.claims.are_open();
        if is_last {
            session.socket.stream.hold_back_until_closed()?;
        }
        session.flush().await?;
        if !is_last {
            wait_for_input(session, input, deadline, app_ended.as_mut()).await?;
        } else if !read_what_has_arrived(session, input)? {
            return Err(Ending::Stop);
        }
    }
}

/// Reads without waiting, and says whether there was anything.
fn read_what_has_arrived(session: &mut Session<'_>, input: &mut Input) -> io::Result<bool> {
    match session.socket.read(&mut input.bytes).now_or_never() {
        Some(size) => Ok(size? > 0),
        None => Ok(false),
    }
}

async fn wait_for_input(
    session: &mut Session<'_>,
    input: &mut Input,
    deadline: &mut Option<Instant>,
    app_ended: Pin<&mut WaitForCancellationFuture<'_>>,
) -> Result<(), Ending> {
    session.replies.shrink();
    let (is_stranger, is_mid_command) = (session.identity.is_none(), !input.bytes.is_empty());
    let (account, client_timeout) = (&session.account, session.app.client_timeout);
    let has_claims = session.claims.are_open();
    let may_stop = is_stranger || !(is_mid_command || has_claims);
    let time_runs_out = async {
        sleep_until(*deadline.get_or_insert_with(|| Instant::now() + client_timeout)).await;
    };
    let refusal = tokio::select! {
        biased;
        size = session.socket.read(&mut input.bytes) => {
            return if size? == 0 { Err(Ending::Hangup) } else { Ok(()) };
        }
        () = session.claims.changed(), if has_claims => return Ok(()),
        () = app_ended, if may_stop || !session.is_stopping => {
            session.is_stopping = !session.app.is_replaced();
            return if session.is_stopping && may_stop { Err(Ending::Stop) } else { Ok(()) };
        }
        () = time_runs_out, if is_stranger || is_mid_command => match is_stranger {
            true => "NOAUTH the connection did not authenticate in time",
            false => "TIMEOUT the rest of the command did not arrive in time",
        },
        () = account.stalled_in_the_way(), if account.draws_on_budget() => {
            if has_claims && !is_mid_command {
                // The next flush refuses those that wait.
                return Ok(());
            }
            "OVERLOADED others need the memory that this unfinished command holds"
        }
    };
    Err(Ending::Refusal(refusal.into()))
}

async fn execute_whole_commands(
    session: &mut Session<'_>,
    input: &mut Input,
) -> Result<(), Ending> {
    let parser = &mut input.parser;
    let (mut rest, mut run) = (&mut input.bytes[input.executed..], KeyRun::default());
    let malformed = loop {
        let size = match parser.parse(rest, session.command_limit()) {
            Ok(Some(size)) => size,
            parsed => break parsed.err(),
        };
        input.executed += size;
        let command = &*rest.split_off_mut(..size).expect("a command is part of the input");
        let args = parser.args(command);
        if !dispatch::try_plain_read(session, &mut run, args.clone(), command) {
            run.finish(session);
            dispatch::execute(session, args).await?;
            if session.has_quit {
                return Err(Ending::Stop);
            }
        }
        if session.is_full() {
            session.flush().await?;
        }
        if session.app.is_replaced() {
            run.finish(session);
            return Err(Ending::Reloaded);
        }
    };
    run.finish(session);
    match malformed {
        Some(error) => Err(Ending::Refusal(format!("ERR Protocol error: {error}"))),
        None => Ok(()),
    }
}

//! From a command to the function that answers it.

use std::io;

use super::command::Command;
use super::parser::{Args, Parser};
use super::reads::{KeyRun, Read};
use super::session::{Failure, Session};
use super::transaction::Transaction;
use super::{fills, handshake, info, inspect, invalidations, reads};
use crate::limits::COMMAND_BYTES;

/// Adds the usual `GET` or `SHED.CLAIM` to `run` without a search for the command, or returns false.
#[inline]
pub fn try_plain_read<'a, 'k>(
    session: &mut Session<'a>,
    run: &mut KeyRun<'a, 'k>,
    mut args: Args<'_>,
    command: &'k [u8],
) -> bool {
    let read = match args.next() {
        Some([b'G' | b'g', b'E' | b'e', b'T' | b't']) => Read::Get,
        Some(name) if name == b"SHED.CLAIM" || name == b"shed.claim" => Read::Claim,
        _ => return false,
    };
    let (Some(key), None) = (args.next_in(command), args.next()) else { return false };
    session.transaction.is_none() && !session.has_writes() && run.push(session, read, key).is_ok()
}

pub async fn execute(session: &mut Session<'_>, args: Args<'_>) -> io::Result<()> {
    let mut rest = args.clone();
    let Some(name) = rest.next() else { return Ok(()) };
    let command = Command::find(name, rest.len()).and_then(|command| match command {
        Command::Auth | Command::Hello | Command::Quit => Ok(command),
        _ => session.identity().map(|_| command),
    });
    let outcome = match (command, &mut session.transaction) {
        (Ok(Command::Exec), Some(_)) => Box::pin(exec(session)).await,
        (Ok(command @ (Command::Multi | Command::Discard | Command::Quit)), _)
        | (Ok(command), None) => run(session, command, rest).await,
        (command, Some(transaction)) => transaction
            .queue(command, args)
            .map(|()| session.replies.status("QUEUED"))
            .map_err(Failure::Refused),
        (Err(error), None) => Err(error.into()),
    };
    report(session, outcome)
}

/// Gives a refusal to the client, and a broken socket to the caller.
fn report(session: &mut Session<'_>, outcome: Result<(), Failure>) -> io::Result<()> {
    match outcome {
        Ok(()) => {}
        Err(Failure::Refused(error)) => session.replies.error(error),
        Err(Failure::Io(error)) => return Err(error),
    }
    Ok(())
}

async fn run(
    session: &mut Session<'_>,
    command: Command,
    mut args: Args<'_>,
) -> Result<(), Failure> {
    let must_follow_batch = match command {
        Command::Get | Command::Mget | Command::Exists => session.has_writes(),
        // A claim waits for a fill of its key by itself.
        Command::Claim => session.has_invalidations(),
        Command::Del | Command::Purge => !session.misses.is_empty() || !session.fills.is_empty(),
        Command::Fill | Command::Absent | Command::Fail => {
            !session.misses.is_empty() || session.has_invalidations()
        }
        Command::Sync
        | Command::Cutover
        | Command::Inspect
        | Command::Admin(_)
        | Command::Auth
        | Command::Hello => true,
        _ => false,
    };
    if must_follow_batch {
        session.finish_batch().await?;
    }
    match command {
        Command::Get => reads::one(session, Read::Get, args.next().unwrap_or_default())?,
        Command::Claim => reads::one(session, Read::Claim, args.next().unwrap_or_default())?,
        Command::Fill => fills::fill(session, args)?,
        Command::Absent => fills::absent(session, args)?,
        Command::Fail => fills::fail(session, args)?,
        Command::Mget => reads::mget(session, args).await?,
        Command::Exists => reads::exists(session, args).await?,
        Command::Del => invalidations::del(session, args)?,
        Command::Purge => invalidations::purge(session, args)?,
        Command::Sync => Box::pin(invalidations::sync(session, args)).await?,
        Command::Cutover => {
            Box::pin(invalidations::cutover(session, args.next().unwrap_or_default())).await?
        }
        Command::Inspect => {
            Box::pin(inspect::inspect(session, args.next().unwrap_or_default())).await?
        }
        Command::Admin(action) => Box::pin(invalidations::admin(session, action, args)).await?,
        Command::Multi => multi(session)?,
        Command::Exec => Err("ERR EXEC without MULTI".to_owned())?,
        Command::Discard => discard(session)?,
        Command::Auth => Box::pin(handshake::auth(session, args)).await?,
        Command::Hello => Box::pin(handshake::hello(session, args)).await?,
        Command::Quit => handshake::quit(session),
        Command::Ping => handshake::ping(session, args)?,
        Command::Echo => session.replies.bulk(args.next().unwrap_or_default()),
        Command::Select => handshake::select(session, args.next().unwrap_or_default())?,
        Command::Client => handshake::client(session, args)?,
        Command::Info => info::info(session, args),
        Command::Commands => info::commands(session, args)?,
        Command::Config => info::config(session, args)?,
    }
    Ok(())
}

fn multi(session: &mut Session<'_>) -> Result<(), String> {
    if session.transaction.is_some() {
        return Err("ERR MULTI calls can not be nested".into());
    }
    session.transaction = Some(Transaction::new(&session.account));
    session.replies.status("OK");
    Ok(())
}

fn discard(session: &mut Session<'_>) -> Result<(), String> {
    session.transaction.take().ok_or("ERR DISCARD without MULTI")?;
    session.replies.status("OK");
    Ok(())
}

/// Runs a transaction's commands as a pipeline would be run.
async fn exec(session: &mut Session<'_>) -> Result<(), Failure> {
    let Some(mut queued) = session.transaction.take().filter(|queued| !queued.has_failed) else {
        let error = "EXECABORT Transaction discarded because of previous errors.";
        return Err(error.to_owned().into());
    };
    session.replies.array(queued.commands.len());
    let (mut parser, mut at) = (Parser::default(), 0);
    for &command in &queued.commands {
        let size = parser.parse(&mut queued.encoded[at..], COMMAND_BYTES);
        let mut args = parser.args(&queued.encoded[at..]);
        at += size.ok().flatten().expect("queued commands are whole");
        args.next();
        let outcome = run(session, command, args).await;
        report(session, outcome)?;
        if session.is_full() {
            session.flush().await?;
        }
    }
    Ok(())
}

//! `MULTI` and `EXEC`: commands are held back, then run as a pipeline would be.

use std::io::Write;

use super::command::Command;
use super::parser::{Args, Parser};
use super::session::{Failure, Session};
use crate::buffers::Share;
use crate::limits::COMMAND_BYTES;

pub struct Transaction {
    commands: Vec<Command>,
    /// Their arguments, as RESP arrays.
    encoded: Vec<u8>,
    share: Share,
    has_failed: bool,
}

impl Transaction {
    /// Holds a command back. An error here makes `EXEC` fail too, as in Redis.
    pub fn queue(&mut self, found: Result<Command, String>, args: Args<'_>) -> Result<(), String> {
        let queued = found.and_then(|command| self.push(command, args));
        if queued.is_err() || self.has_failed {
            (self.has_failed, self.commands, self.encoded) = (true, Vec::new(), Vec::new());
            self.share.resize(0);
        }
        queued
    }

    fn push(&mut self, command: Command, args: Args<'_>) -> Result<(), String> {
        let infallible = "a Vec takes any write";
        write!(self.encoded, "*{}\r\n", args.len()).expect(infallible);
        for arg in args {
            write!(self.encoded, "${}\r\n", arg.len()).expect(infallible);
            self.encoded.extend_from_slice(arg);
            self.encoded.extend_from_slice(b"\r\n");
        }
        self.commands.push(command);
        if self.encoded.len() > COMMAND_BYTES {
            Err(format!("ERR the transaction is longer than {COMMAND_BYTES} bytes"))
        } else if !self.share.resize(self.encoded.len()) {
            Err("OVERLOADED no memory is free for large transactions".into())
        } else {
            Ok(())
        }
    }
}

impl Session<'_> {
    pub fn multi(&mut self) -> Result<(), String> {
        if self.transaction.is_some() {
            return Err("ERR MULTI calls can not be nested".into());
        }
        let (commands, encoded, share) = (Vec::new(), Vec::new(), self.app.buffers.share());
        self.transaction = Some(Transaction { commands, encoded, share, has_failed: false });
        self.replies.status("OK");
        Ok(())
    }

    pub fn discard(&mut self) -> Result<(), String> {
        self.transaction.take().ok_or("ERR DISCARD without MULTI")?;
        self.replies.status("OK");
        Ok(())
    }

    pub async fn exec(&mut self) -> Result<(), Failure> {
        let Some(mut queued) = self.transaction.take().filter(|queued| !queued.has_failed) else {
            let error = "EXECABORT Transaction discarded because of previous errors.";
            return Err(error.to_owned().into());
        };
        self.replies.array(queued.commands.len());
        let (mut parser, mut at) = (Parser::default(), 0);
        for &command in &queued.commands {
            let size = parser.parse(&mut queued.encoded[at..], COMMAND_BYTES);
            let mut args = parser.args(&queued.encoded[at..]);
            at += size.ok().flatten().expect("queued commands are whole");
            args.next();
            let outcome = self.run(command, args).await;
            self.conclude(outcome)?;
            if self.is_full() {
                self.flush().await?;
            }
        }
        Ok(())
    }
}

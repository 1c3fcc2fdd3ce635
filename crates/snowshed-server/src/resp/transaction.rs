//! The commands that are held back between `MULTI` and `EXEC`.

use std::io::Write;

use super::command::Command;
use super::parser::Args;
use crate::buffers::{Account, Reservation};
use crate::limits::{COMMAND_BYTES, FREE_BUFFER_BYTES};

pub struct Transaction {
    pub commands: Vec<Command>,
    /// Their arguments, as RESP arrays.
    pub encoded: Vec<u8>,
    pub has_failed: bool,
    reservation: Reservation,
}

impl Transaction {
    pub fn new(account: &Account) -> Self {
        let reservation = account.reservation();
        Self { commands: Vec::new(), encoded: Vec::new(), has_failed: false, reservation }
    }

    /// Holds a command back. An error here makes `EXEC` fail too, as in Redis.
    pub fn queue(&mut self, found: Result<Command, String>, args: Args<'_>) -> Result<(), String> {
        let queued = found.and_then(|command| self.push(command, args));
        if queued.is_err() || self.has_failed {
            *self = Self::new(self.reservation.account());
            self.has_failed = true;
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
        } else if self.encoded.len() > FREE_BUFFER_BYTES
            && self.reservation.try_resize(self.encoded.len()).is_err()
        {
            Err("OVERLOADED no memory is free for large transactions".into())
        } else {
            Ok(())
        }
    }
}

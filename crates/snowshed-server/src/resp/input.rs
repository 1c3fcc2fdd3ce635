//! What has been read from a client, and not yet executed.

use super::parser::Parser;
use super::socket::READ_BYTES;
use crate::buffers::{Account, NoMemory, Reservation};
use crate::limits::{FREE_BUFFER_BYTES, MODEST_BUFFER_BYTES};

pub struct Input {
    pub bytes: Vec<u8>,
    /// How much of it has been executed.
    pub executed: usize,
    /// Knows how far the command after those has been read.
    pub parser: Parser,
    reservation: Reservation,
}

impl Input {
    pub fn new(account: &Account) -> Self {
        Self {
            bytes: Vec::new(),
            executed: 0,
            parser: Parser::default(),
            reservation: account.reservation(),
        }
    }

    /// Drops what has been executed and makes room to read, if there is memory for it.
    pub async fn make_room(&mut self) -> Result<(), NoMemory> {
        if self.executed > 0 {
            self.bytes.drain(..self.executed);
            self.executed = 0;
            self.bytes.shrink_to((2 * self.bytes.len()).max(2 * READ_BYTES));
        }
        self.bytes.reserve(READ_BYTES);
        let size = self.bytes.capacity();
        if size <= FREE_BUFFER_BYTES {
            self.reservation.record(size);
            Ok(())
        } else if size <= MODEST_BUFFER_BYTES {
            Box::pin(self.reservation.resize(size)).await
        } else {
            // Large commands that waited halfway would each hold what the others wait for.
            self.reservation.try_resize(size)
        }
    }
}

//! A place in the binary log.

use std::fmt;

use crate::Error;

/// Later places compare as greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    /// The number that the file's name ends with.
    pub(super) file: u64,
    pub(super) offset: u64,
}

impl Place {
    /// Where a file's first event is.
    pub(super) const FIRST_OFFSET: u64 = 4;

    pub(super) fn new(file_name: &str, offset: u64) -> Result<Self, Error> {
        match file_name.rsplit_once('.').and_then(|(_, number)| number.parse().ok()) {
            Some(file) => Ok(Self { file, offset }),
            None => Err(Error::new(format!("`{file_name}` is not a file of a classic binary log"))),
        }
    }

    /// Reads what it displays as.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (file, offset) = text.split_once(':')?;
        Some(Self { file: file.parse().ok()?, offset: offset.parse().ok()? })
    }

    /// Moves to where an event says that it ends. That has 32 bits, and one transaction can make a
    /// file longer than they count.
    pub(super) fn move_to(&mut self, end: u32) {
        self.offset += u64::from(end.wrapping_sub(self.offset as u32));
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.offset)
    }
}

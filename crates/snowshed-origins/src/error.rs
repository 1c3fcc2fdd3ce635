//! What an origin reports. No message holds a password or a token.

use std::fmt::Display;

/// A wrong setting, or a call that failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    pub(crate) fault: Fault,
}

/// What the code that made a call can do about its error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    /// Nothing.
    Final,
    /// The connection is gone, and another may work.
    Lost,
    /// The database has no work from this connection, and no word of that arrived.
    Silent,
    /// Some key or row of the batch is the cause, and the others may load without it.
    Key,
    /// As `Key`, where the cause is a character that the column or the database can't hold.
    Character,
    /// The database refuses the statement's syntax, names or types.
    Invalid,
    /// The reader has all the rows it wants.
    Enough,
}

impl Error {
    pub(crate) fn new(message: impl Display) -> Self {
        Self::with_fault(Fault::Final, message)
    }

    pub(crate) fn with_fault(fault: Fault, message: impl Display) -> Self {
        Self { message: message.to_string(), fault }
    }

    pub(crate) fn lost(cause: impl Display) -> Self {
        Self::with_fault(Fault::Lost, format_args!("the connection failed: {cause}"))
    }

    pub(crate) fn enough() -> Self {
        Self::with_fault(Fault::Enough, "no more rows are wanted")
    }

    pub(crate) fn context(self, context: impl Display) -> Self {
        Self::with_fault(self.fault, format_args!("{context}: {}", self.message))
    }
}

/// Returns an [`Error`] with a formatted message.
macro_rules! bail {
    ($($message:tt)*) => {
        return Err($crate::Error::new(format!($($message)*)))
    };
}
pub(crate) use bail;

//! A node's part in its fleet: holding presence, following the log, and writing to it. Together these
//! see to it that no read gets a value loaded before an invalidation that has returned.

mod confirm;
mod follow;
mod keep;
mod presence;
mod record;
mod write;

pub(crate) use self::confirm::Acknowledgements;
pub(crate) use self::follow::Follower;
pub(crate) use self::keep::keep;
pub(crate) use self::presence::{Presence, Standing};
pub(crate) use self::record::{Change, Record};
pub(crate) use self::write::Writer;

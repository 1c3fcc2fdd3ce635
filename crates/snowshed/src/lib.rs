//! A cache that keeps a database standing behind Redis.

mod error;
mod loader;

pub use error::{BoxError, Cause, Error};
pub use jiff::Timestamp;
pub use loader::{BadKey, Call, Loaded, Loader, RetryAfter};

//! One cache's reads. `hit.rs` answers from the node's memory, and `miss.rs` does all the rest; read
//! that first. Each of the other files is one part that those two use.

mod answer;
mod batches;
mod contents;
mod counters;
mod expiry;
mod flight;
mod gate;
mod hit;
mod key_spelling;
mod loads;
mod miss;
mod miss_budget;
mod periods;
mod pins;
mod refresh_queue;
mod shared_error;
mod shared_tier;
mod shared_value;
mod stamp;
mod suspects;
mod sweep_request;
mod ticket;
mod typed;
mod value_sizes;

pub(crate) use self::answer::Outcome;
pub use self::answer::{Answer, Peeked, Source};
pub(crate) use self::contents::Contents;
pub(crate) use self::counters::Counters;
pub use self::counters::Reads;
pub(crate) use self::expiry::{Expiry, Lifetimes};
pub(crate) use self::flight::{Flight, Joined, KeyRequest, ParentLoad, Purpose};
pub(crate) use self::gate::Gate;
pub(crate) use self::hit::Hits;
pub(crate) use self::key_spelling::KeySpelling;
pub(crate) use self::miss::{Misses, MissesSetup};
pub use self::miss_budget::{Allowance, MissBudget};
pub(crate) use self::periods::{Periods, Schedule};
pub(crate) use self::pins::Pins;
pub(crate) use self::refresh_queue::RefreshQueue;
pub(crate) use self::typed::{AnyLoader, TypedLoader, ValidUntil};

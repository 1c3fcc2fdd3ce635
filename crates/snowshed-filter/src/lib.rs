#![doc = include_str!("../README.md")]
#![doc = include_str!("../FORMAT.md")]

mod block;
mod bloom;
mod buckets;
mod counting;
mod cuckoo;
mod error;
mod filter;
mod hash;
mod kind;
mod limits;
mod snapshot;

pub use bloom::Bloom;
pub use counting::CountingBloom;
pub use cuckoo::Cuckoo;
pub use error::Error;
pub use filter::Filter;
pub use hash::KeyHash;
pub use kind::Kind;
pub use limits::{MAX_KEYS, MAX_RATE, MIN_RATE};

//! The kit's servers really start, fail and fail over, so the tests built on them mean something.

mod databases;
mod origin;
mod process;
mod proxy;
mod redis;
mod topologies;

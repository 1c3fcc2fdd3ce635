//! Followed caches on two nodes, with real Redis and a real database.

mod failover;
mod films;
mod fleet;
mod generated;
mod partitions;
mod queries;
mod schema;

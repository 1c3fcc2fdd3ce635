//! Followed caches on two nodes, with real Redis and a real database.

mod films;
mod fleet;
mod generated;
mod queries;
mod schema;

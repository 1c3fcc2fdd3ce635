//! Following a database: a [`stream`] reads its log, [`rules`] turn the [`change`]d rows into keys, and
//! the [`follower`] gives those to the fleet, during its [`term`] as leader.

pub(crate) mod change;
pub(crate) mod follower;
mod place;
#[cfg(test)]
pub(crate) mod probe;
pub(crate) mod rules;
pub(crate) mod stream;
mod term;

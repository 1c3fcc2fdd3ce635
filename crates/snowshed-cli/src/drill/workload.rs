//! The requests that a drill sends.

use std::time::Duration;

use clap::value_parser;
use serde::Serialize;

/// A request with no answer this long after it was due is an error.
pub const DEADLINE: Duration = Duration::from_secs(3);

/// The settings that shape the load, which are the same for every contender.
#[derive(clap::Args, Clone, Copy, Serialize)]
pub struct Workload {
    /// Requests a second to each contender, from 100 to 20,000
    #[arg(long, default_value_t = 2000, value_parser = value_parser!(u32).range(100..=20_000))]
    pub rate: u32,
    /// The length of each scene, up to 60
    #[arg(long, default_value_t = 6, value_parser = value_parser!(u32).range(1..=60))]
    pub seconds: u32,
    /// Milliseconds added to each query, and a fortieth of that to each row; from 0 to 100
    #[arg(long, value_name = "MS", default_value_t = 20, value_parser = value_parser!(u32).range(..=100))]
    pub query_cost: u32,
    /// Decides the requests and their times
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
}

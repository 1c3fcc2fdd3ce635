//! Real `snowshed serve` processes, beside other servers.

pub mod claims;
mod exchange;
pub mod follow;
pub mod http;
pub mod interfaces;
pub mod memory;
mod node;
pub mod noise;
pub mod penetration;
pub mod purges;
pub mod reloads;
pub mod replay;
pub mod resp;
mod rows;
pub mod scheduled;
mod wire;
pub mod writers;

pub use self::node::{Node, Reloader, Setup};

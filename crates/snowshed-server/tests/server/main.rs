//! The server, in process, over real sockets.

mod callers;
mod claims;
mod client;
mod config;
mod http;
mod inspect;
mod lifecycle;
mod limits;
mod metrics;
mod node;
mod resp;
mod tags;
mod values;

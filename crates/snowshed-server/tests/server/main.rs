//! The server, in process, over real sockets.

mod callers;
mod claims;
mod client;
mod config;
mod http;
mod inspect;
mod jwks;
mod lifecycle;
mod limits;
mod metrics;
mod node;
mod reload;
mod resp;
mod tags;
mod tenants;
mod values;

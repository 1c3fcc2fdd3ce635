//! Real servers and fault injection for tests.
//!
//! Every server listens on a free loopback port, keeps its files in a temporary folder, and ends when it is dropped
//! or when the test process ends, however that happens. Calls block, and panic with the server's output on failure.

mod certificates;
mod cluster;
mod folder;
mod gate;
pub mod history;
mod http_origin;
mod listener;
mod mariadb;
mod old_redis;
mod origin;
mod pgbouncer;
mod port;
mod postgres;
mod process;
mod proxy;
mod redis;
mod sentinel;
mod server;
mod sql;
mod stopped_clock;
mod wait;

pub use self::redis::Redis;
pub use certificates::Certificates;
pub use cluster::{Cluster, Migration};
pub use folder::Folder;
pub use gate::Gate;
pub use http_origin::HttpOrigin;
pub use mariadb::MariaDb;
pub use old_redis::OldRedis;
pub use origin::{CountingOrigin, OriginDown};
pub use pgbouncer::PgBouncer;
pub use port::free_port;
pub use postgres::{Postgres, Usage};
pub use process::{Process, Signal};
pub use proxy::{Proxy, Tripwire};
pub use sentinel::Sentinel;
pub use sql::{Database, SqlServer};
pub use stopped_clock::StoppedClock;
pub use wait::{PATIENCE, eventually, eventually_async};

/// The user that the databases, and Redis with an ACL, let in.
pub const USER: &str = "shed_user";
/// The password of [`USER`]. It is distinctive, so that a test can look for it in logs and errors.
pub const PASSWORD: &str = "powder-and-slab";

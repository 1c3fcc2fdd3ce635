//! PostgreSQL, MySQL, SQLite and HTTP origins for snowshed, each behind a feature.
//!
//! An [`Origin`] owns the connections to one database or service. A [`Source`] is one cache's query
//! or path on it, and is a [`snowshed::Loader`]. Only `async` functions do I/O, and dropping their
//! future cancels the work at the origin.
//!
//! ```no_run
//! use snowshed::{Call, Loader, Timestamp};
//! use snowshed_origins::{Origin, SourceSettings};
//!
//! # async fn example() -> Result<(), snowshed::BoxError> {
//! let shop = Origin::from_url("postgres://app@localhost/shop")?;
//! let products = shop.source(&SourceSettings {
//!     query: Some("SELECT id, name FROM products WHERE id IN (:keys)".into()),
//!     ..SourceSettings::default()
//! })?;
//! let rows = products.load(&[b"42".to_vec()], &Call::new(Timestamp::now(), ())).await?;
//! # Ok(())
//! # }
//! ```

// The drivers share code, and no single one uses all of it.
#![cfg_attr(
    not(all(feature = "http", feature = "mysql", feature = "postgres", feature = "sqlite")),
    allow(unused, irrefutable_let_patterns)
)]

#[cfg(feature = "tls")]
mod address;
mod census;
#[cfg(feature = "tls")]
mod certificate;
mod error;
mod follow;
#[cfg(feature = "tls")]
mod hosts;
#[cfg(feature = "http")]
mod http;
mod key;
mod origin;
mod scheme;
mod source;
mod sql;
mod tags;
#[cfg(feature = "tls")]
mod tls;
#[cfg(feature = "tls")]
mod trust;
#[cfg(feature = "tls")]
mod verifier;

use snowshed::{KeyPart, MAX_KEY_BYTES, MAX_VALUE_BYTES};

pub use error::Error;
pub use follow::follower::{DatabaseFollower, FollowPlan, FollowedCache};
pub use follow::rules::TableRule;
pub use origin::{Kind, Origin, OriginSettings};
pub use scheme::anchor_url;
pub use snowshed::{Case, KeyRule, KeySettings, KeyType};
pub use source::{BigNumbers, ChangeFeed, KeyScan, ReadyCheck, Source, SourceSettings};
pub use sql::schema::{Column, Table};
pub use tags::TagTemplates;
// For the server and the `snowshed` command.
#[cfg(feature = "tls")]
#[doc(hidden)]
pub use certificate::chain_end;
#[cfg(feature = "http")]
#[doc(hidden)]
pub use http::Download;
#[cfg(feature = "tls")]
#[doc(hidden)]
pub use verifier::{Shown, tls_client};

/// How long opening a connection may take.
const CONNECT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

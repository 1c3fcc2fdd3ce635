//! What programs call. These types check settings, put the lower layers together, and hand calls on.

mod cache;
mod cache_builder;
mod claim;
mod claim_many;
mod closures;
mod fleet_caches;
mod follow;
mod get;
mod inspect;
mod origin;
mod shed;
mod shed_builder;
mod status;

pub use self::cache::Cache;
pub use self::cache_builder::CacheBuilder;
pub use self::claim::{LoadGuard, ValueOrGuard};
pub use self::claim_many::{BatchGuard, Claims, Recorder};
pub use self::fleet_caches::FleetCaches;
pub use self::follow::{Follow, Following};
pub use self::inspect::{Inspection, TurnedAwayBy};
pub use self::origin::{Origin, OriginBuilder};
pub use self::shed::Shed;
pub use self::shed_builder::ShedBuilder;
pub use self::status::{CacheStatus, Status};

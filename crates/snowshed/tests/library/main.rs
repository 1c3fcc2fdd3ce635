//! The library through its public interface, on the embedded store and on real Redis.

mod bad_keys;
mod budget;
mod changes;
mod claims;
mod contract;
mod cutover;
mod derived;
mod differential;
mod expiry;
mod filter;
mod fleet;
mod format_1;
mod identity;
mod idle;
mod invalidation;
mod key_rules;
mod keys_and_values;
mod large_values;
mod layers;
mod lease;
mod memory;
mod pin;
mod redis;
mod redis_access;
mod shares;
mod tags;

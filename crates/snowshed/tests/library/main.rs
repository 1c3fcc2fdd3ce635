//! The library through its public interface, on the embedded store and on real Redis.

mod contract;

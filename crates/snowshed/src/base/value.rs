//! The types that can be values.

use std::borrow::Cow;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::BoxError;

/// A cache's value. Every serde type is one, kept in the shared tier as JSON; implement it on a type
/// without serde for another encoding.
pub trait Value: Sized + Send + Sync + 'static {
    /// The bytes that the shared tier keeps. Their length is also the value's size in the local tier.
    fn encode(&self) -> Result<Cow<'_, [u8]>, BoxError>;

    /// The value with these bytes. An error makes the read a miss.
    fn decode(bytes: &[u8]) -> Result<Self, BoxError>;
}

impl<T: Serialize + DeserializeOwned + Send + Sync + 'static> Value for T {
    fn encode(&self) -> Result<Cow<'_, [u8]>, BoxError> {
        Ok(serde_json::to_vec(self)?.into())
    }

    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        Ok(serde_json::from_slice(bytes)?)
    }
}

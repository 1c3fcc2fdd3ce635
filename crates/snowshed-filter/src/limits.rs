//! A filter that is too large to make is an error, never a panic or an abort.

use crate::{Error, Kind};

/// The most keys a filter can be sized for.
pub const MAX_KEYS: u64 = 4_000_000_000;
/// The lowest false-positive rate a filter can be sized for: one in a hundred million.
pub const MIN_RATE: f64 = 1e-8;
/// The highest false-positive rate a filter can be sized for: one in two.
pub const MAX_RATE: f64 = 0.5;

pub(crate) fn check(kind: Kind, keys: usize, rate: f64) -> Result<(), Error> {
    if keys as u64 > MAX_KEYS {
        return Err(Error::TooManyKeys(keys as u64));
    }
    kind.check_rate(rate)
}

/// A table of `len` empty items.
pub(crate) fn allocate<T: Clone + Default>(len: u64) -> Result<Vec<T>, Error> {
    let refused = || Error::OutOfMemory(len.saturating_mul(size_of::<T>() as u64));
    let len = usize::try_from(len).map_err(|_| refused())?;
    let mut table = Vec::new();
    table.try_reserve_exact(len).map_err(|_| refused())?;
    table.resize(len, T::default());
    Ok(table)
}

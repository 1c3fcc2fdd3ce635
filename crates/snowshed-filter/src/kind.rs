//! The kinds of filter, as settings name them.

use std::fmt;
use std::str::FromStr;

use crate::{Error, MAX_RATE, MIN_RATE};

/// A kind of filter.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Debug)]
pub enum Kind {
    /// [`Bloom`](crate::Bloom): small and fastest, with no removal.
    #[default]
    Bloom,
    /// [`CountingBloom`](crate::CountingBloom): removes and never fills up, at four times the size.
    Counting,
    /// [`Cuckoo`](crate::Cuckoo): removes and is small, but refuses inserts when full.
    Cuckoo,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 3] = [Self::Bloom, Self::Counting, Self::Cuckoo];

    /// `"bloom"`, `"counting"` or `"cuckoo"`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bloom => "bloom",
            Self::Counting => "counting",
            Self::Cuckoo => "cuckoo",
        }
    }

    /// Whether a key can be taken out again.
    pub fn removes(self) -> bool {
        self != Self::Bloom
    }

    /// Checks that a filter of this kind can be sized for a false-positive rate.
    pub fn check_rate(self, rate: f64) -> Result<(), Error> {
        if (MIN_RATE..=MAX_RATE).contains(&rate) {
            Ok(())
        } else {
            Err(Error::Rate { kind: self, rate })
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Kind {
    type Err = Error;

    /// Reads a [name](Kind::name), ignoring case and surrounding spaces.
    fn from_str(text: &str) -> Result<Self, Error> {
        Self::ALL
            .into_iter()
            .find(|kind| kind.name().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| Error::UnknownKind(text.to_owned()))
    }
}

//! What a value is loaded under: epoch, generation, period and version. A change in any of them hides
//! every older value in both tiers, in constant time.

use jiff::Timestamp;
use xxhash_rust::xxh3::xxh3_64;

use crate::local::Tag;

#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    /// Stands for it in the shared tier, so part of the stored format.
    pub hash: u64,
    /// Stands for it in the local tier, unless its period is over.
    pub tag: Option<Tag>,
}

/// The stamp that a cache is at.
pub(crate) struct View {
    pub epoch: u64,
    pub generation: u64,
    version: u64,
    /// The period's start; the Unix epoch if there is no schedule.
    pub period: Timestamp,
    pub next_period: Option<Timestamp>,
    pub tag: Tag,
}

impl View {
    pub fn new(version: &str) -> Self {
        let (version, period) = (xxh3_64(version.as_bytes()), Timestamp::UNIX_EPOCH);
        Self { epoch: 0, generation: 0, version, period, next_period: None, tag: 0 }
    }

    pub fn stamp(&self, period: Timestamp) -> Stamp {
        let parts = [self.epoch, self.generation, period.as_second() as u64, self.version];
        Stamp {
            hash: xxh3_64(parts.map(u64::to_le_bytes).as_flattened()),
            tag: self.tag_of(period),
        }
    }

    pub fn tag_of(&self, period: Timestamp) -> Option<Tag> {
        let staged = || (self.next_period == Some(period)).then_some(self.tag.wrapping_add(1));
        (period == self.period).then_some(self.tag).or_else(staged)
    }

    /// Hides all that the local tier holds, staged or not.
    pub fn skip_tags(&mut self) {
        self.tag = self.tag.wrapping_add(2);
    }
}

#[cfg(test)]
#[test]
fn format_1_stamps_stay_the_same() {
    let view = View { epoch: 1, generation: 2, ..View::new("v") };
    assert_eq!(view.stamp(Timestamp::from_second(3).unwrap()).hash, 0xb84bffb226b32f87);
}

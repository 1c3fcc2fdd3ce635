//! Tags, and the numbers by which the fleet knows them. A value ends when any of its numbers is marked
//! in the log. Two tags that share a number end each other's values, which costs only a load.
//!
//! | A value with | Has the numbers of | Which are marked by |
//! |---|---|---|
//! | Any tag | The tag | A purge; the invalidation of a key with that full name |
//! | | The tag within the value's cache | A purge that is limited to some caches |
//! | A tag with a colon | Its family, the text before that | A cutover of a cache of that name; any invalidation there, until the family is watched |
//! | | That family, as one that was named and not recorded | A follower, when it can't say which keys of that cache it has ended |

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Error, KeyBuf};

/// The longest tag, in bytes. It has room for the full name of any key.
pub const MAX_TAG_BYTES: usize = 2048;

/// The most tags on one value.
pub const MAX_TAGS: usize = 10_000;

/// Each tag has four numbers at most.
const MAX_IDS: usize = 4 * MAX_TAGS;

/// Checks that one value could have these tags.
pub fn check_tags(tags: &[Vec<u8>]) -> Result<(), Error> {
    if tags.len() > MAX_TAGS {
        let count = tags.len();
        return Err(Error::invalid(format_args!(
            "the value has {count} tags, over the limit of {MAX_TAGS}"
        )));
    }
    tags.iter().try_for_each(|tag| check_tag(tag))
}

pub(crate) fn check_tag(tag: &[u8]) -> Result<(), Error> {
    if (1..=MAX_TAG_BYTES).contains(&tag.len()) {
        return Ok(());
    }
    let length = tag.len();
    Err(Error::invalid(format_args!("a tag must be 1 to {MAX_TAG_BYTES} bytes long, not {length}")))
}

/// A tag's number. These are stored, so they are the same in every release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TagId(pub u64);

impl TagId {
    /// `top:` is the same as `top`, which is the full name of a cache's one key if it has no parts.
    pub(crate) fn of(tag: &[u8]) -> Self {
        Self(xxh3_64(tag.strip_suffix(b":").unwrap_or(tag)))
    }

    /// That of the key's full name, `CACHE:KEY`.
    pub(crate) fn of_key(cache: &str, key: &KeyBuf) -> Self {
        let mut name = SmallVec::<[u8; 128]>::from_slice(cache.as_bytes());
        name.push(b':');
        key.bytes().with_slice(|bytes| name.extend_from_slice(bytes));
        Self::of(&name)
    }

    pub(crate) fn within(cache: &str, tag: &[u8]) -> Self {
        Self(xxh3_64_with_seed(tag, xxh3_64(cache.as_bytes())))
    }

    /// That of every tag which starts as this tag or cache's name does, up to the first colon.
    pub(crate) fn of_family(name: &[u8]) -> Self {
        let family = name.split(|&byte| byte == b':').next().unwrap_or_default();
        Self(xxh3_64_with_seed(family, 1))
    }

    /// What ends every value that names a key of this cache, or was built from one. The full name of a cache's
    /// only key has no colon, and so no family.
    pub(crate) fn of_cache(name: &str) -> [Self; 2] {
        [Self::of_family(name.as_bytes()), Self::of(name.as_bytes())]
    }

    /// For a family's number, the one that only values which name such a tag have. A value that was built
    /// from that key has the key's own tags instead.
    pub(crate) fn named(self) -> Self {
        Self(!self.0)
    }
}

/// The numbers of one value, while they are being gathered.
#[derive(Clone, Default)]
pub(crate) struct TagSet {
    ids: Vec<TagId>,
    /// Those of them that are families'. There may be repeats.
    pub families: SmallVec<[TagId; 2]>,
    is_too_large: bool,
}

impl TagSet {
    pub fn len(&self) -> usize {
        if self.is_too_large { MAX_IDS } else { self.ids.len() }
    }

    /// Adds a tag of a value in `cache`.
    pub fn add_tag(&mut self, cache: &str, tag: &[u8]) {
        self.add(&[TagId::of(tag), TagId::within(cache, tag)]);
        if tag.contains(&b':') {
            let family = TagId::of_family(tag);
            self.add_family(family);
            self.add(&[family.named()]);
        }
    }

    /// Adds the full name of a key that the value was built from.
    pub fn add_key(&mut self, cache: &str, key: &KeyBuf) {
        self.add(&[TagId::of_key(cache, key)]);
        self.add_family(TagId::of_family(cache.as_bytes()));
    }

    fn add_family(&mut self, family: TagId) {
        if !self.is_too_large && !self.families.iter().rev().take(8).any(|known| *known == family) {
            self.families.push(family);
            self.add(&[family]);
        }
    }

    pub fn add(&mut self, ids: &[TagId]) {
        self.ids.extend_from_slice(ids);
        if self.ids.len() > 2 * MAX_IDS {
            self.remove_repeats();
        }
    }

    pub fn remove_repeats(&mut self) {
        self.ids.sort_unstable();
        self.ids.dedup();
        self.families.sort_unstable();
        self.families.dedup();
        if self.ids.len() > MAX_IDS {
            *self = Self { is_too_large: true, ..Self::default() };
        }
    }

    pub fn into_ids(mut self) -> Result<Box<[TagId]>, Error> {
        self.remove_repeats();
        if self.is_too_large {
            return Err(Error::invalid(format_args!(
                "the value has over {MAX_TAGS} tags, counting the keys that it was built from and their tags"
            )));
        }
        Ok(self.ids.into())
    }
}

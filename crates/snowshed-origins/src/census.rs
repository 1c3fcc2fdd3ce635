//! The receiving end of a key scan. A scan that is plainly not of this cache's keys fails, because
//! a filter made from it would turn every row away.

use crate::error::bail;
use crate::{Error, KeyRule};

pub(crate) type AddKey = Box<dyn FnMut(&[u8]) + Send>;

pub(crate) struct Census {
    pub(crate) rule: KeyRule,
    add: AddKey,
    limit: u64,
    seen: u64,
    added: u64,
}

impl Census {
    pub(crate) fn new(rule: &KeyRule, add: AddKey, limit: u64) -> Self {
        Self { rule: rule.clone(), add, limit, seen: 0, added: 0 }
    }

    /// Takes one of the origin's keys. One that breaks the rule can't be asked for, so is left out.
    pub(crate) fn count(&mut self, key: &[u8]) {
        self.seen += 1;
        let Some(key) = self.rule.canonical(key) else { return };
        self.added += 1;
        (self.add)(&key);
    }

    pub(crate) fn is_full(&self) -> bool {
        self.seen >= self.limit
    }

    pub(crate) fn finish(&self) -> Result<(), Error> {
        // The first keys of a longer scan may all lie below the rule's `min`.
        if self.added == 0 && self.seen > 0 && !self.is_full() {
            bail!("none of the {} keys that the filter's `keys` gave fits the key rule", self.seen);
        }
        Ok(())
    }
}

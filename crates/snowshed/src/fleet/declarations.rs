//! Which of this node's caches the store's catalog has. A cache must be there before it stores anything, or
//! an invalidation could miss its spelling, and a purge its keys. Until it is, the node has no presence.

use std::collections::BTreeSet;

use super::Declaration;

#[derive(Default)]
pub(super) struct Declarations {
    /// The epoch whose catalog has all of `declared`.
    epoch: u64,
    declared: BTreeSet<Declaration>,
    pending: BTreeSet<Declaration>,
}

impl Declarations {
    /// Notes a new cache, and says whether the store has yet to be told of it.
    pub fn add(&mut self, declaration: &Declaration) -> bool {
        let is_new = !self.declared.contains(declaration);
        if is_new {
            self.pending.insert(declaration.clone());
        }
        is_new
    }

    /// What the next renewal must declare.
    pub fn pending(&self) -> Vec<Declaration> {
        self.pending.iter().cloned().collect()
    }

    /// The store has taken `sent` in `epoch`. If that epoch is new, all the `living` caches must be
    /// declared again.
    pub fn taken(
        &mut self,
        epoch: u64,
        sent: Vec<Declaration>,
        living: impl FnOnce() -> BTreeSet<Declaration>,
    ) {
        if epoch != self.epoch {
            *self = Self { epoch, declared: BTreeSet::new(), pending: living() };
        }
        for declaration in sent {
            self.pending.remove(&declaration);
            self.declared.insert(declaration);
        }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Whether a writer could miss a cache of this node's.
    pub fn bars_presence(&self) -> bool {
        self.pending.iter().any(Declaration::bars_presence)
    }
}

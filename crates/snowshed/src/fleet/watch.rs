//! Asks the fleet to mark a cache's keys one by one. Until it does, invalidating any key of that cache marks
//! the whole family, which takes no room but ends more values than it must. So nothing waits for this.

use std::sync::Arc;

use parking_lot::Mutex;

use super::declarations::Declarations;
use super::{Catalog, Declaration, Presence};
use crate::base::TagId;

#[derive(Clone)]
pub(crate) struct Watch {
    pub(super) catalog: Arc<Catalog>,
    pub(super) declarations: Arc<Mutex<Declarations>>,
    pub(super) presence: Arc<Presence>,
}

impl Watch {
    /// Says that a value has tags of this family.
    pub fn add(&self, family: TagId) {
        if self.catalog.is_marked_whole(family) {
            let declaration = Declaration::watch(family);
            self.catalog.add_own(&declaration);
            if self.declarations.lock().add(&declaration) {
                self.presence.ask_for_renewal();
            }
        }
    }
}

//! A list of things by name that doesn't keep them alive.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// Several members may have one name, as two versions of a cache do.
pub(crate) struct Registry<T: ?Sized>(Mutex<BTreeMap<String, Vec<Weak<T>>>>);

impl<T: ?Sized> Default for Registry<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: ?Sized> Registry<T> {
    pub fn add(&self, name: &str, member: &Arc<T>) {
        Self::add_to(&mut self.0.lock(), name, member);
    }

    /// The member with this name. If there is none, `make` makes it.
    pub fn get_or_add(&self, name: &str, make: impl FnOnce() -> Arc<T>) -> Arc<T> {
        let mut by_name = self.0.lock();
        if let Some(known) = by_name.get(name).into_iter().flatten().find_map(Weak::upgrade) {
            return known;
        }
        let member = make();
        Self::add_to(&mut by_name, name, &member);
        member
    }

    fn add_to(by_name: &mut BTreeMap<String, Vec<Weak<T>>>, name: &str, member: &Arc<T>) {
        by_name.retain(|_, members| {
            members.retain(|member| member.strong_count() > 0);
            !members.is_empty()
        });
        by_name.entry(name.into()).or_default().push(Arc::downgrade(member));
    }

    pub fn named(&self, name: &str) -> Vec<Arc<T>> {
        self.0.lock().get(name).into_iter().flatten().filter_map(Weak::upgrade).collect()
    }

    /// In the order of their names.
    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().values().flatten().filter_map(Weak::upgrade).collect()
    }
}

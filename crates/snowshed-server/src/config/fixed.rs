//! The settings that a running node can't change: all of `server` and `store`, but for what `tls` holds.

use std::collections::BTreeMap;

use super::digest::Digest;
use super::reader::{Place, Result, Table};

/// By each one's full name.
pub struct FixedSettings(BTreeMap<String, (Digest, Place)>);

impl FixedSettings {
    pub fn read(root: &Table) -> Result<Self> {
        let mut settings = BTreeMap::new();
        for table in ["server", "store"] {
            for (name, setting) in root.named(table)? {
                let digest = if name == "tls" { Digest::of(()) } else { setting.digest() };
                settings.insert(format!("{table}.{name}"), (digest, setting.place()));
            }
        }
        Ok(Self(settings))
    }

    pub fn check_same_as(&self, running: &Self, file: Place) -> Result<()> {
        const RESTART: &str = "while the node runs; undo that, or restart the node";
        for (name, (digest, place)) in &self.0 {
            match running.0.get(name) {
                None => return Err(place.error(format_args!("can't be added {RESTART}"))),
                Some((old, _)) if old != digest => {
                    return Err(place.error(format_args!("can't change {RESTART}")));
                }
                Some(_) => {}
            }
        }
        match running.0.keys().find(|name| !self.0.contains_key(*name)) {
            Some(name) => Err(file.error(format_args!("{name}: can't be removed {RESTART}"))),
            None => Ok(()),
        }
    }
}

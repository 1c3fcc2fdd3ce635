//! Builds a config's origins, caches and followers. Each is known by a digest of all that it is made from, so
//! one that the last config had is the same, and is kept.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use snowshed::Shed;
use tokio::time::timeout;

use super::Config;
use super::digest::Digest;
use super::reader::Result;
use crate::limits::TRYING_QUERIES;
use crate::reloads::Reloaded;
use crate::routes::{Route, Routes};

#[derive(Default)]
pub struct Built {
    origins: HashMap<Digest, snowshed::Origin>,
    routes: HashMap<Digest, Arc<Route>>,
    followers: HashSet<Digest>,
}

impl Config {
    pub(crate) fn build(&self, shed: &Shed, last: &Built) -> Result<(Routes, Built)> {
        let mut built = Built::default();
        for origin in &self.origins {
            let kept = last.origins.get(&origin.digest).cloned();
            built
                .origins
                .insert(origin.digest, kept.unwrap_or_else(|| origin.budget(shed).build_anew()));
        }
        let mut routes = Vec::new();
        for (index, cache) in self.caches.iter().enumerate() {
            routes.push(match last.routes.get(&cache.digest) {
                Some(kept) => kept.moved_to(index),
                None => {
                    cache.route(index, shed, &built.origins[&self.origins[cache.origin].digest])?
                }
            });
        }
        let routes = Routes::new(routes);
        built.routes = self.caches.iter().map(|it| it.digest).zip(routes.all().to_vec()).collect();

        // Nothing fails from here on, so what is running may be changed.
        for origin in &self.origins {
            origin.budget(shed).set_limits();
            origin.origin.iter().for_each(|origin| origin.reread_certificates());
            let Some(follow) = &origin.follow else { continue };
            if !last.followers.contains(&follow.digest) {
                follow.start(shed, &built.origins[&origin.digest], &routes);
            }
            built.followers.insert(follow.digest);
        }
        Ok((routes, built))
    }

    /// Finds the settings that the library would refuse when a server starts. It does no I/O, since
    /// the caches are built on a runtime that never runs.
    pub fn try_building(&self) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        let runtime = runtime.map_err(|error| self.store.place.error(error))?;
        let built = {
            let _context = runtime.enter();
            self.build(&Shed::embedded(), &Built::default()).map(drop)
        };
        runtime.shutdown_background();
        built
    }

    /// Fails if a database refuses the query of a cache that `last` lacks. One that is down or slow holds up
    /// no reload, since that may be there to revoke a token.
    pub(crate) async fn try_new_queries(&self, last: &Self) -> Result<()> {
        let ask = async {
            for cache in &self.caches {
                let is_new = last.caches.iter().all(|old| old.digest != cache.digest);
                let Some(source) = cache.source.as_ref().filter(|_| is_new) else { continue };
                if let Some(error) = source.refusal().await {
                    return Err(cache.place.error(error));
                }
            }
            Ok(())
        };
        timeout(TRYING_QUERIES, ask).await.unwrap_or(Ok(()))
    }

    pub(crate) fn changes_since(&self, last: &Self) -> Reloaded {
        let mut unmatched: BTreeMap<_, _> =
            last.caches.iter().map(|it| (&it.name, it.digest)).collect();
        let mut changes = Reloaded::default();
        for cache in &self.caches {
            match unmatched.remove(&cache.name) {
                None => changes.added.push(cache.name.clone()),
                Some(digest) if digest != cache.digest => changes.changed.push(cache.name.clone()),
                Some(_) => {}
            }
        }
        Reloaded { removed: unmatched.into_keys().cloned().collect(), ..changes }
    }
}

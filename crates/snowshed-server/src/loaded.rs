//! Turns a config into an [`App`]. Starting and reloading are the same step, but that a start has nothing to keep.

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};

use crate::app::{App, CurrentApp, Node};
use crate::callers::Callers;
use crate::config::{Built, Config, ConfigError};
use crate::reloads::{QUEUED_RELOADS, ReloadError, ReloadRequest, Reloaded};

/// The config in force, and what was made of it.
pub struct Loaded {
    config: Config,
    built: Built,
    _key_fetchers: JoinSet<()>,
}

impl Loaded {
    /// Builds what `last` lacks, and shares the rest with it.
    pub fn new(
        node: &Arc<Node>,
        mut config: Config,
        last: &Built,
    ) -> Result<(Self, App), ConfigError> {
        let (routes, built) = config.build(&node.shed, last)?;
        let app = App {
            node: node.clone(),
            routes,
            callers: Callers::new(take(&mut config.callers), node.denied.clone()),
            tls: config.server.tls.take(),
            certificates: config.certificate_ends(),
            is_replaced: false.into(),
            ended: node.closing.child_token(),
        };
        let _key_fetchers = config.key_sets.iter().map(|keys| keys.clone().keep_fresh()).collect();
        Ok((Self { config, built, _key_fetchers }, app))
    }

    fn reload(&mut self, current: &CurrentApp) -> Result<Reloaded, ConfigError> {
        let config = self.config.read_again()?;
        // A cache that was built tells the fleet of itself, even if a later one is then refused.
        config.try_building()?;
        Handle::current().block_on(config.try_new_queries(&self.config))?;
        let changes = config.changes_since(&self.config);
        let (loaded, app) = Self::new(&current.load().node, config, &self.built)?;
        current.swap(app.into()).retire();
        *self = loaded;
        Ok(changes)
    }

    pub async fn keep_reloading(
        mut self,
        current: Arc<CurrentApp>,
        mut requests: mpsc::Receiver<ReloadRequest>,
    ) {
        let (node, mut asked) = (current.load().node.clone(), Vec::new());
        while requests.recv_many(&mut asked, QUEUED_RELOADS).await > 0 {
            let current = current.clone();
            let reload = spawn_blocking(move || (self.reload(&current), self));
            let Ok((outcome, loaded)) = reload.await else { return };
            self = loaded;
            let outcome = outcome.map_err(|error| ReloadError(error.to_string()));
            report(&node, &outcome);
            asked.drain(..).for_each(|request| drop(request.send(outcome.clone())));
        }
    }
}

fn report(node: &Node, outcome: &Result<Reloaded, ReloadError>) {
    node.reloads.last_has_failed.store(outcome.is_err(), Relaxed);
    match outcome {
        Ok(Reloaded { added, changed, removed }) => {
            node.reloads.succeeded.fetch_add(1, Relaxed);
            let [added, changed, removed] = [added, changed, removed].map(Vec::len);
            tracing::info!(added, changed, removed, "reloaded the config");
        }
        Err(error) => {
            node.reloads.failed.fetch_add(1, Relaxed);
            tracing::error!(%error, "the config was not reloaded, so the old one stays in force");
        }
    }
}

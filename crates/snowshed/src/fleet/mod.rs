//! A node's part in its fleet. Together these parts see to it that no read, on any node, gets a value
//! that was loaded before an invalidation that has returned:
//!
//! - The [`Writer`] appends an invalidation to the log, in each spelling that the [`Catalog`] has a
//!   rule for, and waits until the fleet has it.
//! - Each node's [`Log`] applies the records in order to its caches, which are [`Subscriber`]s. It hands
//!   their marks to [`Purges`], which ends the values with those tags.
//! - A node answers from memory only while it has [`Presence`], and gets more of that only when it has
//!   applied the whole log. So a node that misses a record soon stops answering.
//!
//! The [`Session`] is the task that talks to the store for all of them.

mod catalog;
mod confirm;
mod declarations;
mod follow_message;
mod leases;
mod log;
mod presence;
mod purges;
mod record;
mod retries;
mod roster;
mod session;
mod store_clock;
mod subscriber;
mod watch;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub(crate) use self::catalog::{ALL_CACHES, Catalog, Declaration, FollowGroup, FollowedSet};
pub(crate) use self::confirm::Confirmations;
use self::declarations::Declarations;
pub(crate) use self::follow_message::{FollowListener, FollowMessage};
pub(crate) use self::leases::{EXTENSIONS, Leases, QueuedSettlement};
pub(crate) use self::log::Log;
pub(crate) use self::presence::{Presence, Standing};
pub(crate) use self::purges::{MARKS_KEPT, Purges};
pub(crate) use self::record::{Change, PinMark, Record};
pub(crate) use self::roster::{Members, Roster};
pub(crate) use self::session::{PermitHolder, Session, node_name};
pub(crate) use self::store_clock::StoreClock;
pub(crate) use self::subscriber::Subscriber;
pub(crate) use self::watch::Watch;
pub(crate) use self::writer::Writer;
use crate::base::{BatchQueue, Host};
use crate::store::Store;

/// Handles to the parts. Whoever is built on the fleet keeps only those that it needs.
#[derive(Clone)]
pub(crate) struct Fleet {
    /// This node's random id.
    pub node: u64,
    pub host: Arc<Host>,
    pub store: Arc<dyn Store>,
    pub presence: Arc<Presence>,
    pub roster: Arc<Roster>,
    pub store_clock: Arc<StoreClock>,
    pub log: Arc<Log>,
    pub writer: Arc<Writer>,
    pub leases: Arc<Leases>,
    pub catalog: Arc<Catalog>,
    pub confirmations: Arc<Confirmations>,
    pub purges: Arc<Purges>,
    /// While this is locked, no presence is granted.
    declarations: Arc<Mutex<Declarations>>,
}

impl Fleet {
    pub fn new(host: Arc<Host>, store: Arc<dyn Store>, liveness: Duration, purges: Purges) -> Self {
        let node = host.random.next();
        let presence = Arc::new(Presence::new(host.clock, liveness));
        let roster = Arc::new(Roster::new(liveness));
        let store_clock = Arc::new(StoreClock::new(host.clock));
        let purges = Arc::new(purges);
        let log = Arc::new(Log::new(purges.clone()));
        let catalog = Arc::new(Catalog::default());
        let confirmations =
            Arc::new(Confirmations::new(host.clone(), store.clone(), roster.clone()));
        let leases = Arc::new(Leases::new(host.clone(), store.clone(), presence.clone()));
        let writer = Arc::new(Writer {
            node,
            host: host.clone(),
            store: store.clone(),
            presence: presence.clone(),
            roster: roster.clone(),
            log: log.clone(),
            catalog: catalog.clone(),
            confirmations: confirmations.clone(),
            purges: purges.clone(),
            queue: BatchQueue::new(host.clone()),
            retries: Default::default(),
        });
        let declarations = Arc::default();
        Self {
            node,
            host,
            store,
            presence,
            roster,
            store_clock,
            log,
            writer,
            leases,
            catalog,
            confirmations,
            purges,
            declarations,
        }
    }

    pub fn watch(&self) -> Watch {
        let Self { catalog, declarations, presence, .. } = self.clone();
        Watch { catalog, declarations, presence }
    }

    /// Makes a cache follow the log from here on. The node's first cache makes it take presence.
    pub fn subscribe(&self, cache: Arc<dyn Subscriber>) {
        self.declare(|| {
            self.log.subscribe(&cache);
            cache.declaration().clone()
        });
    }

    /// Tells the fleet of a cache or a follower. The node has no presence until the store knows.
    /// No presence is granted while `start` runs, either.
    pub fn declare(&self, start: impl FnOnce() -> Declaration) {
        let mut declarations = self.declarations.lock();
        let declaration = &start();
        self.catalog.add_own(declaration);
        self.presence.want();
        if declarations.add(declaration) {
            // Reads wait for the renewal that declares it, which is one round trip.
            self.presence.suspend();
            self.presence.ask_for_renewal();
        }
    }
}

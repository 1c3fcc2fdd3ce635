//! The task that keeps a node in its fleet: it renews presence, follows the log, reports how far
//! it has got, and leaves when the node closes. With Redis it has a thread of its own, so that a busy
//! application costs the node no presence and keeps no writer waiting.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join4;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::{Declaration, Fleet};
use crate::base::{Offset, Time, until};
use crate::store::{Confirmed, Page, Position, Push, REVISION, Renewal, split_entry_key};

/// Renewals in each `liveness`. With ten, a stall of most of `liveness` costs no presence.
const RENEWALS: u32 = 10;
const RECONNECT_AFTER: Duration = Duration::from_millis(100);

/// The node's origins, as the fleet sees them. Their permits last as long as the node's presence.
pub(crate) trait PermitHolder: Send + Sync {
    /// Each origin's name, and the most permits that the node may hold there.
    fn held(&self) -> Vec<(Arc<str>, u32)>;

    /// The node has presence again, and the store may have forgotten its permits meanwhile.
    fn arrived(&self);

    /// The node is next in line for a permit, or another needs those of its idle connections.
    fn permits_changed(&self);
}

pub(crate) struct Session {
    fleet: Fleet,
    origins: Arc<dyn PermitHolder>,
    name: Arc<str>,
    /// Says that the node has applied a round's records, and must report that.
    report_due: Notify,
}

/// By which a person can find this node.
pub(crate) fn node_name() -> String {
    format!("{}, process {}", hostname::get().unwrap_or_default().display(), std::process::id())
}

impl Session {
    pub fn new(fleet: Fleet, origins: Arc<dyn PermitHolder>) -> Arc<Self> {
        Arc::new(Self { fleet, origins, name: node_name().into(), report_due: Notify::new() })
    }

    pub async fn run(self: Arc<Self>) {
        let Fleet { node, store, presence, writer, .. } = &self.fleet;
        let _closed = MarkClosed(&self.fleet);
        let work = join4(self.listen(), self.renew(), self.report(), writer.keep_retrying());
        until(self.closing(), work).await;
        // Writers stop waiting for a node that has left, so it must stop answering first.
        presence.give_up();
        if presence.is_wanted() {
            let _ = store.leave(*node).await;
        }
    }

    /// Waits for the node to be closed, and then, for `liveness` at most, for the work under way.
    async fn closing(&self) {
        let Fleet { host, presence, log, writer, leases, .. } = &self.fleet;
        host.closing.wait().await;
        // A leader's handover has a limit of its own.
        while log.follow_listener().is_some_and(|listener| !listener.is_idle()) {
            sleep(Duration::from_millis(2)).await;
        }
        let caches_are_idle = || log.caches().all().iter().all(|cache| cache.is_idle());
        let idle = async {
            while !(caches_are_idle() && leases.is_idle() && writer.is_idle()) {
                sleep(Duration::from_millis(2)).await;
            }
        };
        until(sleep(presence.liveness()), idle).await;
        if let keys @ 1.. = writer.awaiting_retry() {
            tracing::error!(
                keys,
                "closing with invalidations that failed, so other nodes may serve the old values"
            );
        }
    }

    async fn renew(&self) {
        let Fleet { node, host, store, presence, roster, log, catalog, .. } = &self.fleet;
        let mut failing = false;
        loop {
            if presence.is_wanted() {
                let declare = self.fleet.declarations.lock().pending();
                let renewal = Renewal {
                    node: *node,
                    name: self.name.clone(),
                    understands: REVISION,
                    liveness: presence.liveness(),
                    longest: roster.longest_liveness(),
                    from: log.position(),
                    catalog: catalog.read_to(),
                    declare: declare.iter().map(|declaration| declaration.bytes.clone()).collect(),
                    permits: self.origins.held(),
                };
                let sent = host.clock.now();
                let reply = store.renew(&renewal).await;
                if failing && reply.is_ok() {
                    tracing::info!("Redis answers again");
                }
                failing = reply.is_err();
                match reply {
                    Ok(page) => self.renewed(sent, &renewal, declare, page),
                    Err(error) => presence.fail(error),
                }
            }
            let pause = if failing { RECONNECT_AFTER } else { presence.liveness() / RENEWALS };
            until(presence.renewal_asked_for(), sleep(pause)).await;
        }
    }

    /// Takes in the reply to a renewal, and grants presence if that brings the node up to date.
    fn renewed(&self, sent: Time, renewal: &Renewal, declared: Vec<Declaration>, page: Page) {
        let Fleet { presence, log, catalog, confirmations, .. } = &self.fleet;
        catalog.extend(renewal.catalog, page.catalog.clone());
        let at = Position { index: page.confirmed, ..page.head };
        confirmations.note_answer(Confirmed { at, is_settled: page.age >= page.longest });

        let mut declarations = self.fleet.declarations.lock();
        let living = || {
            let caches = log.caches().all().into_iter().map(|cache| cache.declaration().clone());
            caches.chain(log.follow_listener().iter().flat_map(|it| it.declarations())).collect()
        };
        declarations.taken(page.head.epoch, declared, living);
        if declarations.has_pending() {
            presence.ask_for_renewal();
        }
        // While a cache is undeclared, the node goes on as if the reply had been lost,
        // and so stays out of any new epoch.
        if !declarations.bars_presence() {
            self.catch_up(sent, renewal.from, page);
        }
    }

    fn catch_up(&self, sent: Time, from: Position, page: Page) {
        let Fleet { host, presence, roster, store_clock, log, .. } = &self.fleet;
        let now = host.clock.now();
        let new_epoch = page.head.epoch != from.epoch;
        let measured = Offset::measure(sent, now, page.time);
        if new_epoch {
            log_new_epoch(from, page.head);
            store_clock.replace(measured);
        } else {
            store_clock.refine(measured);
        }
        let arrived = new_epoch || now >= presence.until();
        roster.update(&page, arrived, now);

        let at = log.catch_up(from, page.head, page.records, page.marks);
        if at.has_reached(page.head) {
            presence.grant(sent);
            if page.report_due {
                self.report_due.notify_one();
            }
        } else {
            presence.ask_for_renewal();
        }
        if arrived {
            self.origins.arrived();
        }
    }

    async fn listen(self: &Arc<Self>) {
        let Fleet { node, store, presence, .. } = &self.fleet;
        loop {
            let session = self.clone();
            let error = store.listen(*node, Arc::new(move |push| session.receive(push))).await;
            let was_listening = presence.is_listening();
            presence.set_listening(false);
            if !was_listening {
                presence.fail(error);
                sleep(RECONNECT_AFTER).await;
            }
        }
    }

    fn receive(&self, push: Push) {
        let Fleet { presence, log, confirmations, .. } = &self.fleet;
        match push {
            Push::Listening => {
                presence.set_listening(true);
                presence.ask_for_renewal();
                log.caches().all().iter().for_each(|cache| cache.wake_all());
            }
            Push::Epoch => presence.ask_for_renewal(),
            Push::Round { from, to, records } => {
                confirmations.note(from);
                if log.follow(from, &records).has_reached(Position { index: to, ..from }) {
                    self.report_due.notify_one();
                } else {
                    presence.ask_for_renewal();
                }
            }
            Push::Confirmed(at) => confirmations.note(at),
            Push::Wake(keys) => {
                for (name, key) in keys.iter().filter_map(|key| split_entry_key(key)) {
                    log.caches().named(name).iter().for_each(|cache| cache.wake(&key));
                }
            }
            Push::Permits => self.origins.permits_changed(),
        }
    }

    async fn report(&self) {
        let Fleet { node, store, log, .. } = &self.fleet;
        loop {
            self.report_due.notified().await;
            // If this is lost, the next renewal reports instead.
            let _ = store.report(*node, log.position()).await;
        }
    }
}

fn log_new_epoch(from: Position, head: Position) {
    let epoch = format!("{:016x}", head.epoch);
    if from == Position::default() {
        tracing::info!(epoch, "joined the fleet");
    } else {
        tracing::info!(epoch, "Redis lost its data or changed primary, so the cache starts cold");
    }
}

/// Marks the node closed however the task ends, even with its runtime.
struct MarkClosed<'a>(&'a Fleet);

impl Drop for MarkClosed<'_> {
    fn drop(&mut self) {
        self.0.presence.give_up();
        self.0.host.closing.set();
        self.0.host.closed.set();
    }
}

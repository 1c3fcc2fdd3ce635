//! The task that keeps a node in its fleet: it renews presence, listens for pushes and acknowledges
//! records, and leaves when the node closes.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join4;
use tokio::time::sleep;

use crate::Error;
use crate::node::Node;
use crate::signal::until;
use crate::store::{Push, Renewal};

/// Renewals in each `liveness`. With ten, a stall of most of `liveness` costs no presence.
const RENEWALS: u32 = 10;
const RECONNECT_AFTER: Duration = Duration::from_millis(100);

pub(crate) async fn keep(node: Arc<Node>) {
    let _closed = Closed(&node);
    let work = join4(listen(&node), renew(&node), acknowledge(&node), node.retry_writes());
    until(drain(&node), work).await;
    // Writers stop waiting for a node that has left, so it must stop answering first.
    node.presence.give_up();
    if node.follower.wants_presence() {
        let _ = node.store.leave(node.id).await;
    }
}

/// Waits for the node to be closed, and then, for `liveness` at most, for the work under way.
async fn drain(node: &Node) {
    node.closing.wait().await;
    let is_idle = || {
        node.caches.all().iter().all(|core| core.flights.lock().is_empty())
            && node.settler.is_idle()
            && node.writer.is_idle()
    };
    let idle = async {
        while !is_idle() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    until(sleep(node.liveness), idle).await;
    if let keys @ 1.. = node.writer.pending() {
        tracing::error!(keys, "closing with invalidations that were never confirmed");
    }
}

/// Marks the node closed however the task ends, even with its runtime.
struct Closed<'a>(&'a Node);

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        self.0.presence.give_up();
        let _ = (self.0.closing.set(()), self.0.closed.set(()));
    }
}

fn report(node: &Node, error: Error) {
    if node.presence.fail(error.clone()) {
        tracing::warn!(%error, "the store is out of reach");
    }
}

async fn renew(node: &Node) {
    let mut failing = false;
    loop {
        if node.follower.wants_presence() {
            let permits = node.budgets.all().iter().map(|budget| budget.held()).collect();
            let (from, longest) = {
                let followed = node.follower.lock();
                (followed.at, followed.longest)
            };
            let renewal =
                Renewal { node: node.id, liveness: node.liveness, longest, from, permits };
            let sent = node.clock.now();
            let reply = node.store.renew(&renewal).await;
            if std::mem::replace(&mut failing, reply.is_err()) && !failing {
                tracing::info!("the store is back");
            }
            match reply {
                Ok(page) => node.follow_renewal(sent, from, page),
                Err(error) => report(node, error),
            }
        }
        let pause = if failing { RECONNECT_AFTER } else { node.liveness / RENEWALS };
        until(node.follower.behind.notified(), sleep(pause)).await;
    }
}

async fn listen(node: &Arc<Node>) {
    loop {
        let receiver = node.clone();
        let error =
            node.store.listen(node.id, Arc::new(move |push| receive(&receiver, push))).await;
        let was_listening = node.presence.is_listening();
        node.presence.set_listening(false);
        if !was_listening {
            report(node, error);
            sleep(RECONNECT_AFTER).await;
        }
    }
}

fn receive(node: &Node, push: Push) {
    match push {
        Push::Listening => {
            node.presence.set_listening(true);
            node.follower.behind.notify_one();
            node.caches.all().iter().for_each(|core| core.flights.lock().wake_all());
        }
        Push::Epoch => node.follower.behind.notify_one(),
        Push::Record(at, record) => node.follow_push(at, &record),
        Push::Acknowledged(from, at) => node.acknowledgements.note(from, at),
        Push::Left(from) => node.acknowledgements.note_left(from),
        Push::Wake(keys) => node.caches.all().iter().for_each(|core| core.wake(&keys)),
        Push::Permits => node.budgets.all().iter().for_each(|budget| budget.poke()),
    }
}

async fn acknowledge(node: &Node) {
    loop {
        node.follower.owing.notified().await;
        let (at, writers) = {
            let mut followed = node.follower.lock();
            (followed.at, followed.take_owed())
        };
        // A writer that misses this waits out the node's presence instead.
        let _ = node.store.acknowledge(node.id, at, &writers).await;
    }
}

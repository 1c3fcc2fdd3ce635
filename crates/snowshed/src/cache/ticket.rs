//! The duty to end a flight. However a ticket is lost, its flight's callers get an answer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Core;
use crate::clock::Time;
use crate::flight::{Flight, Purpose, Start};
use crate::local::{Put, Row};
use crate::merge;
use crate::stamp::Stamp;
use crate::{Error, Source};

pub(crate) struct Ticket {
    core: Arc<Core>,
    pub flight: Arc<Flight>,
    /// `None` on a detached node.
    pub stamp: Option<Stamp>,
    pub tries: super::claim::Tries,
    /// When it began to wait for a permit.
    pub queued: Time,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.flight.outcome.initialized() {
            self.core.land(&[(self, Err(Error::Closed))], Source::Origin);
        }
    }
}

impl Core {
    /// Sends flights on their way: to the shared tier or, if detached, straight to the origin.
    pub fn take_off(self: &Arc<Self>, starts: impl IntoIterator<Item = Start>) {
        let ticket = |Start { flight, stamp }| Ticket {
            core: self.clone(),
            flight,
            stamp,
            tries: Default::default(),
            queued: 0,
        };
        let mut starts = starts.into_iter().map(ticket).peekable();
        while let Some(first) = starts.peek() {
            if first.stamp.is_some() {
                merge::submit(
                    self,
                    std::iter::from_fn(|| starts.next_if(|ticket| ticket.stamp.is_some())),
                );
            } else {
                self.load(
                    std::iter::from_fn(|| starts.next_if(|ticket| ticket.stamp.is_none()))
                        .collect(),
                );
            }
        }
    }

    /// Stores what flights found, unless they are void, and answers their callers.
    pub(super) fn land(
        self: &Arc<Self>,
        landings: &[(&Ticket, Result<Row, Error>)],
        source: Source,
    ) {
        if landings.is_empty() {
            return;
        }
        let mut next = Vec::new();
        {
            let mut flights = self.flights.lock();
            let attached = self.node.is_attached();
            let pins = self.pins.lock();
            let mut puts = landings.iter().filter_map(|(ticket, row)| {
                let Flight { name, period, purpose, .. } = &*ticket.flight;
                let landed = flights.land(&ticket.flight, attached);
                next.extend(landed.next);
                let tag = ticket.stamp?.tag?;
                let current = landed.current && flights.view.tag_of(*period) == Some(tag);
                let row = row.as_ref().ok().filter(|_| current)?;
                Some(Put {
                    name,
                    tag,
                    row,
                    pinned: pins.has(name),
                    hot: matches!(purpose, Purpose::Refresh { .. }),
                })
            });
            self.tier.put(&self.node.memory, &mut puts);
            self.background.joined.store(flights.joined, Relaxed);
        }
        for (ticket, row) in landings {
            let outcome =
                row.as_ref().map(|row| (row.object.clone(), source)).map_err(Error::clone);
            let _ = ticket.flight.outcome.set(outcome);
        }
        let sizes = landings.iter().filter_map(|(_, row)| Some(row.as_ref().ok()?.size));
        self.value_size.store(sizes.sum::<usize>() / landings.len(), Relaxed);
        self.take_off(next);
        self.node.memory.free();
    }
}

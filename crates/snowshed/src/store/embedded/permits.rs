//! One origin's permits in the embedded store. `permits.lua` is the same for Redis.

use std::collections::BTreeMap;

use crate::base::{Rate, Time, micros};
use crate::store::{Grant, PLACE_IN_LINE, PermitRequest};

#[derive(Clone, Default)]
pub struct Permits {
    holders: BTreeMap<u64, Holder>,
    due: Time,
}

#[derive(Clone, Default)]
struct Holder {
    held: u32,
    serial: u64,
    /// Since when it has wanted more than it was given.
    waiting: Option<Time>,
    asked: Time,
    /// Whether `held` is from a renewal, after whose sending the old epoch may have granted more.
    doubtful: bool,
}

impl Permits {
    /// A node that had no presence says what it holds.
    pub fn arrive(&mut self, node: u64, held: u32, doubtful: bool) {
        let holder = self.holders.entry(node).or_default();
        holder.held = held;
        holder.doubtful = doubtful;
    }

    /// The grant, and the node to wake if a permit is left for it. `young` says that nodes of an earlier
    /// epoch may still be running.
    pub fn request(
        &mut self,
        request: &PermitRequest,
        is_present: impl Fn(u64) -> bool,
        young: bool,
        now: Time,
    ) -> (Grant, Option<u64>) {
        let Self { holders, due } = self;
        if holders.get(&request.node).is_some_and(|own| own.serial >= request.serial) {
            return (Grant::Refused, None);
        }
        holders.retain(|&node, _| is_present(node));
        let waiting =
            |holder: &Holder| holder.waiting.filter(|_| holder.asked + micros(PLACE_IN_LINE) > now);
        let since = holders.remove(&request.node).as_ref().and_then(waiting).unwrap_or(now);
        let busy =
            holders.values().filter(|holder| holder.held > 0 || waiting(holder).is_some()).count()
                as u32;
        let contended = holders.values().any(|holder| waiting(holder).is_some());
        let share = if contended { request.limit.div_ceil(busy + 1) } else { request.limit };
        // A node that has its share could take nothing, and would only wake this one in turn.
        let line = holders.iter().filter(|(_, holder)| holder.held < share);
        let line = line.filter_map(|(&node, holder)| Some((waiting(holder)?, node)));
        let ahead = line.clone().filter(|&(other, _)| other < since).count() as u32;
        let next = line.min().map(|(_, node)| node);

        let in_use = request.held
            + holders
                .values()
                .map(|holder| if holder.doubtful && young { request.limit } else { holder.held })
                .sum::<u32>();
        let rate = request.per_second.map(|per_second| Rate::smooth(per_second.into()));
        let allowed = rate.map_or(u32::MAX, |rate| rate.available(*due, now) as u32);
        let free = request.limit.saturating_sub(in_use).min(allowed);
        let granted =
            request.wanted.min(free.saturating_sub(ahead)).min(share.saturating_sub(request.held));
        if let Some(rate) = rate {
            rate.take(due, now, granted.into());
        }
        let waiting = (granted < request.wanted).then_some(if granted > 0 { now } else { since });
        let own = Holder {
            held: request.held + granted,
            serial: request.serial,
            waiting,
            asked: now,
            doubtful: false,
        };
        holders.insert(request.node, own);
        (Grant::Permits(granted), next.filter(|_| free > granted))
    }
}

//! One origin's permits in the embedded store. `permits.lua` does the same in Redis, step for step.

use std::collections::BTreeMap;

use crate::base::{Rate, Time, micros};
use crate::store::{Grant, LaneId, PLACE_IN_LINE, PermitRequest, RECALL_WAIT};

#[derive(Clone, Default)]
pub struct Permits {
    holders: BTreeMap<u64, Holder>,
    due: Time,
}

#[derive(Clone, Default)]
struct Holder {
    /// In all lanes. A renewal reports only this.
    held: u32,
    lanes: Vec<Place>,
    kept: u32,
    is_shared: bool,
    serial: u64,
    asked: Time,
    /// When it was first told that others need the permits of its idle connections.
    recalled: Option<Time>,
    /// Whether `held` is from a renewal, after whose sending the old epoch may have granted more.
    doubtful: bool,
}

/// One node's place in one lane.
#[derive(Clone, Copy)]
struct Place {
    lane: LaneId,
    held: u32,
    /// How many more it wants, and since when.
    unmet: u32,
    since: Time,
}

impl Holder {
    /// Its places. It waits in none if it has stopped asking.
    fn places(&self, now: Time) -> impl Iterator<Item = Place> {
        let is_asking = now < self.asked + micros(PLACE_IN_LINE);
        self.lanes
            .iter()
            .map(move |it| Place { unmet: if is_asking { it.unmet } else { 0 }, ..*it })
    }

    /// The permits that it keeps for idle connections.
    fn idle(&self, now: Time) -> u32 {
        let is_overdue = self.recalled.is_some_and(|at| now >= at + micros(RECALL_WAIT));
        if is_overdue { 0 } else { self.kept.saturating_sub(self.held) }
    }
}

/// The whole fleet's use of an origin.
#[derive(Default)]
struct Survey {
    limit: u32,
    is_shared: bool,
    /// The permits that no call has, and how many of those the other nodes keep.
    unused: u32,
    kept_by_others: u32,
    /// The nodes that hold or want any.
    busy: u32,
    lanes: BTreeMap<LaneId, Tally>,
    /// The other nodes' places that want more.
    waiters: Vec<(u64, Place)>,
}

#[derive(Default)]
struct Tally {
    held: u32,
    /// The nodes that hold or want permits here, and those that want them.
    busy: u32,
    waiting: u32,
}

impl Survey {
    fn count(&mut self, holder: &Holder, now: Time) {
        let mut is_busy = holder.held > 0;
        for place in holder.places(now).filter(|place| place.held + place.unmet > 0) {
            let tally = self.lanes.entry(place.lane).or_default();
            tally.held += place.held;
            tally.busy += 1;
            tally.waiting += u32::from(place.unmet > 0);
            is_busy = true;
        }
        self.busy += u32::from(is_busy);
        self.unused = self.unused.saturating_sub(holder.held);
        let caches = self.lanes.keys().filter(|lane| **lane != LaneId::SCANS);
        self.is_shared |= holder.is_shared || caches.take(2).count() > 1;
    }

    fn room(&self, lane: LaneId) -> u32 {
        lane.room(self.lanes[&lane].held, self.unused, self.limit, self.is_shared)
    }

    /// All that a lane may have, with what it has.
    fn size(&self, lane: LaneId) -> u32 {
        self.lanes[&lane].held + self.room(lane)
    }

    /// How much of what `place` wants is within its lane's room, and within its equal share of that.
    fn usable(&self, place: &Place) -> u32 {
        if place.unmet == 0 {
            return 0;
        }
        let Tally { busy, waiting, .. } = self.lanes[&place.lane];
        let share = self.size(place.lane).div_ceil(if waiting > 1 { busy } else { 1 });
        place.unmet.min(self.room(place.lane)).min(share.saturating_sub(place.held))
    }

    /// What the other nodes wait for in each lane, if each waiter counts for up to `most`.
    fn demand(&self, most: impl Fn(&Place) -> u32) -> BTreeMap<LaneId, u32> {
        let mut demand = BTreeMap::new();
        for (_, place) in &self.waiters {
            let sum = demand.entry(place.lane).or_insert(0);
            *sum = self.room(place.lane).min(*sum + self.usable(place).min(most(place)));
        }
        demand
    }

    /// How many permits to give a `place` of the node that asks, which holds `held` in all.
    fn grant(&self, place: &Place, held: u32, kept: u32) -> u32 {
        if self.usable(place) == 0 {
            return 0;
        }
        let free = self.unused.saturating_sub(self.kept_by_others);
        let ahead = self.demand(|other| u32::from(other.since < place.since));
        let in_turn = free
            .saturating_sub(ahead.values().sum())
            .min(self.room(place.lane) - ahead.get(&place.lane).unwrap_or(&0));
        // Within an equal share, a node needn't queue for the permits of its own connections.
        // Otherwise a busy fleet would close and open one for every call.
        let share_of_lane = self.size(place.lane) / self.lanes[&place.lane].busy;
        let out_of_turn = (kept.min(self.limit / self.busy).saturating_sub(held))
            .min(share_of_lane.saturating_sub(place.held))
            .min(free);
        self.usable(place).min(in_turn.max(out_of_turn))
    }
}

impl Permits {
    /// Takes note of what a node holds as it gains presence.
    pub fn arrive(&mut self, node: u64, held: u32, doubtful: bool) {
        let holder = self.holders.entry(node).or_default();
        *holder = Holder { held, doubtful, serial: holder.serial, ..Holder::default() };
    }

    /// The grant, and the nodes to wake. `is_young` is for an epoch that is not yet `liveness` old.
    pub fn answer(
        &mut self,
        request: &PermitRequest,
        is_present: impl Fn(u64) -> bool,
        now: Time,
        is_young: bool,
    ) -> (Grant, Vec<u64>) {
        if self.holders.get(&request.node).is_some_and(|own| own.serial >= request.serial) {
            return (Grant::Refused, Vec::new());
        }
        self.holders.retain(|node, _| is_present(*node));
        let mut own = self.take_holder(request, now);
        let mut survey = self.survey(&own, request.limit, now, is_young);
        let rate = request.per_second.map(|per_second| Rate::smooth(per_second.into()));
        let mut allowed = rate.map_or(u32::MAX, |rate| rate.available(self.due, now) as u32);

        let mut granted = Vec::with_capacity(own.lanes.len());
        for place in &mut own.lanes {
            let count = survey.grant(place, own.held, own.kept).min(allowed);
            if count > 0 {
                (place.held, place.unmet) = (place.held + count, place.unmet - count);
                place.since = now;
                own.held += count;
                allowed -= count;
                survey.unused -= count;
                survey.lanes.entry(place.lane).or_default().held += count;
            }
            granted.push(count);
        }
        if let Some(rate) = rate {
            rate.take(&mut self.due, now, granted.iter().sum::<u32>().into());
        }

        let own_demand: u32 = own.lanes.iter().map(|place| survey.usable(place)).sum();
        let demand: u32 = survey.demand(|_| u32::MAX).values().sum();
        let kept = survey.kept_by_others + own.idle(now);
        let recalled =
            (demand.min(allowed) + kept).saturating_sub(survey.unused).min(own.idle(now));
        let mut to_wake = Vec::new();
        if survey.unused > kept && allowed > 0 {
            let able = survey.waiters.iter().filter(|(_, place)| survey.usable(place) > 0);
            to_wake.extend(able.min_by_key(|(_, place)| place.since).map(|(node, _)| *node));
        }
        let needed = (own_demand + demand).min(allowed) + survey.kept_by_others;
        if own_demand.min(allowed) > 0 && needed > survey.unused {
            for (node, keeper) in self.holders.iter_mut().filter(|(_, it)| it.idle(now) > 0) {
                keeper.recalled.get_or_insert(now);
                to_wake.push(*node);
            }
        }
        self.holders.insert(request.node, own);
        (Grant::Permits { granted, recalled }, to_wake)
    }

    /// The node's standing as it reports it. It keeps its turn in the lanes where it was waiting.
    fn take_holder(&mut self, request: &PermitRequest, now: Time) -> Holder {
        let before = self.holders.remove(&request.node).unwrap_or_default();
        let lanes = request.lanes.iter().map(|asked| {
            let waiting = before.places(now).find(|it| it.lane == asked.lane && it.unmet > 0);
            let since = waiting.map_or(now, |place| place.since);
            Place { lane: asked.lane, held: asked.held, unmet: asked.wanted, since }
        });
        Holder {
            held: request.lanes.iter().map(|lane| lane.held).sum(),
            lanes: lanes.collect(),
            kept: request.kept,
            is_shared: request.is_shared,
            serial: request.serial,
            asked: now,
            recalled: None,
            doubtful: false,
        }
    }

    fn survey(&self, own: &Holder, limit: u32, now: Time, is_young: bool) -> Survey {
        let mut survey = Survey { limit, unused: limit, ..Survey::default() };
        survey.count(own, now);
        for (node, holder) in &self.holders {
            survey.count(holder, now);
            survey.kept_by_others += holder.idle(now);
            survey
                .waiters
                .extend(holder.places(now).filter(|it| it.unmet > 0).map(|it| (*node, it)));
            if holder.doubtful && is_young {
                survey.unused = 0;
            }
        }
        survey
    }
}

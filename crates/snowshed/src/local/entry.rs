//! One entry of the local tier: a key, its expiry and its value in one allocation, so that a hit finds
//! them in one read of memory.

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::base::{KeyBuf, Time};

/// A small number that stands for a stamp on this node. The next period's is one more than the
/// current period's.
pub(crate) type StampId = u32;

/// What an entry costs beyond its value and a long key: its header, its reference count, its places
/// in a table and a queue, and what the allocator adds.
const OVERHEAD: usize = 96;

/// An absence has the value `()`.
#[repr(C)]
pub(crate) struct LocalEntry<V> {
    pub header: EntryHeader,
    pub value: V,
}

/// All of an entry but its value.
pub(crate) struct EntryHeader {
    pub key: KeyBuf,
    /// An [`EntryState`].
    state: AtomicU64,
    stamp: AtomicU32,
    /// The square root of 32 times its size in bytes, which spans 128 MiB in two bytes.
    packed_size: AtomicU16,
    /// The bits `CREDITS` and `HOT`.
    usage: AtomicU8,
    /// An [`EvictionQueue`]. Only the evictor uses it.
    queue: AtomicU8,
}

/// A hit earns an entry a credit, up to three, and eviction spends one to keep it for another round.
const CREDITS: u8 = 0b011;
/// It has been hit, or was loaded by a refresh. A sweep reloads such keys.
const HOT: u8 = 0b100;

/// The eviction queue that an entry is in.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum EvictionQueue {
    /// New values.
    Probation,
    /// Values that were hit while on probation, or came back soon after they were evicted from it.
    Main,
    Absences,
    /// Entries that were pinned when eviction reached them. They may have been unpinned since.
    Pins,
}

impl EvictionQueue {
    pub const ALL: [Self; 4] = [Self::Probation, Self::Main, Self::Absences, Self::Pins];
}

/// How long an entry lives from its load to its expiry, in steps of its cache's `ttl`. An entry has no room
/// for the time of its load, and this tells it.
#[derive(Clone, Copy, Default)]
pub(crate) struct LifeSteps(u16);

impl LifeSteps {
    /// The steps in a whole `ttl`.
    const ALL: u16 = (1 << (u64::BITS - EntryState::TIME_BITS)) - 1;

    /// The nearest to `life`.
    pub fn nearest(life: u64, ttl: u64) -> Self {
        let steps = (life as f64 / ttl as f64 * f64::from(Self::ALL)).round();
        Self((steps as u16).min(Self::ALL))
    }

    /// The fewest that make this share of `ttl`.
    pub fn at_least(share: f64) -> Self {
        Self((share * f64::from(Self::ALL)).ceil() as u16)
    }

    pub fn micros(self, ttl: u64) -> u64 {
        (u128::from(ttl) * u128::from(self.0) / u128::from(Self::ALL)) as u64
    }
}

/// When an entry expires, with its flags in the low bits and its [`LifeSteps`] in the high ones.
#[derive(Clone, Copy)]
pub(crate) struct EntryState(u64);

impl EntryState {
    const FIXED_EXPIRY: u64 = 0b0001;
    const PINNED: u64 = 0b0010;
    const REFRESHING: u64 = 0b0100;
    const INVALIDATED: u64 = 0b1000;
    const FLAGS: u64 = 0b1111;
    const TIME_BITS: u32 = 50;
    /// The expiry's bits, and so also the latest expiry: 35 years after the machine started.
    pub(super) const EXPIRY: u64 = ((1 << Self::TIME_BITS) - 1) & !Self::FLAGS;

    pub(super) fn new(expires: Time, has_fixed_expiry: bool, is_pinned: bool) -> Self {
        let fixed_expiry = if has_fixed_expiry { Self::FIXED_EXPIRY } else { 0 };
        let pinned = if is_pinned { Self::PINNED } else { 0 };
        Self(expires.min(Self::EXPIRY) & Self::EXPIRY | fixed_expiry | pinned)
    }

    pub(super) fn with_steps(self, steps: LifeSteps) -> Self {
        Self(self.0 | u64::from(steps.0) << Self::TIME_BITS)
    }

    pub(super) fn steps(self) -> LifeSteps {
        LifeSteps((self.0 >> Self::TIME_BITS) as u16)
    }

    #[inline]
    pub fn expires(self) -> Time {
        self.0 & Self::EXPIRY
    }

    /// Whether it ends at a fixed instant, so that it is neither refreshed nor served stale.
    pub fn has_fixed_end(self) -> bool {
        self.has(Self::FIXED_EXPIRY)
    }

    pub fn is_pinned(self) -> bool {
        self.has(Self::PINNED)
    }

    #[inline(always)]
    fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }
}

impl<V> LocalEntry<V> {
    /// An entry that is in no table yet.
    pub fn new(key: KeyBuf, value: V) -> Self {
        let (state, stamp, packed_size, usage, queue) = Default::default();
        Self { header: EntryHeader { key, state, stamp, packed_size, usage, queue }, value }
    }

    /// Fills in the header, before the entry goes into a table.
    pub(super) fn prepare(&self, stamp: StampId, state: EntryState, value_size: usize, hot: bool) {
        let header = &self.header;
        let size = OVERHEAD + size_of::<V>() + value_size + header.key.heap_size();
        let packed_size = u16::try_from((size * 32).isqrt()).unwrap_or(u16::MAX);
        header.state.store(state.0, Relaxed);
        header.stamp.store(stamp, Relaxed);
        header.packed_size.store(packed_size, Relaxed);
        header.usage.store(if hot { HOT } else { 0 }, Relaxed);
    }
}

impl EntryHeader {
    #[inline]
    pub fn life(&self) -> EntryState {
        EntryState(self.state.load(Relaxed))
    }

    /// Whether it may be served under this stamp, if it has not expired.
    #[inline(always)]
    pub(super) fn is_valid_for(&self, stamp: StampId) -> bool {
        // `&` saves a hit the branch that `&&` would cost.
        (self.stamp.load(Relaxed) == stamp) & !self.life().has(EntryState::INVALIDATED)
    }

    /// Stops it being served. It stays in its table until it is replaced or evicted, so that the
    /// key's next value inherits its place in the queues, and is still hot.
    pub(super) fn invalidate(&self) {
        self.set_flag(EntryState::INVALIDATED, true);
    }

    pub(super) fn set_pinned(&self, pinned: bool) {
        self.set_flag(EntryState::PINNED, pinned);
    }

    /// Whether a refresh would be of use, and none has been asked for.
    pub fn lacks_refresh(&self) -> bool {
        !self.life().has(EntryState::FIXED_EXPIRY | EntryState::REFRESHING)
    }

    /// True for the one hit that is to ask for a refresh.
    pub fn begin_refresh(&self) -> bool {
        if !self.lacks_refresh() {
            return false;
        }
        let before = EntryState(self.state.fetch_or(EntryState::REFRESHING, Relaxed));
        !before.has(EntryState::REFRESHING)
    }

    pub(super) fn end_refresh(&self) {
        self.set_flag(EntryState::REFRESHING, false);
    }

    fn set_flag(&self, flag: u64, on: bool) {
        if on {
            self.state.fetch_or(flag, Relaxed);
        } else {
            self.state.fetch_and(!flag, Relaxed);
        }
    }

    /// Counts a hit. An entry with all its credits is not written to, so cores can share a hot one.
    #[inline]
    pub fn touch(&self) {
        let usage = self.usage.load(Relaxed);
        if usage != HOT | CREDITS {
            let credits = ((usage & CREDITS) + 1).min(CREDITS);
            self.usage.store(HOT | credits, Relaxed);
        }
    }

    /// Whether it was hit under `since` or a later stamp.
    pub(super) fn is_hot_since(&self, since: StampId) -> bool {
        let is_that_recent = self.stamp.load(Relaxed).wrapping_sub(since).cast_signed() >= 0;
        self.usage.load(Relaxed) & HOT != 0 && is_that_recent
    }

    /// Spends one credit, and says whether there was one.
    pub(super) fn spend_credit(&self) -> bool {
        let usage = self.usage.load(Relaxed);
        let has_credit = usage & CREDITS > 0;
        if has_credit {
            self.usage.store(usage - 1, Relaxed);
        }
        has_credit
    }

    /// Takes over the queue and the credits of the entry that this one replaces. If that one was
    /// only invalidated, and so did not run its course, this one is also as hot as it was.
    pub(super) fn inherit(&self, old: &Self) {
        let same_stamp = old.stamp.load(Relaxed) == self.stamp.load(Relaxed);
        let was_invalidated = same_stamp && old.life().has(EntryState::INVALIDATED);
        let inherited = if was_invalidated { HOT | CREDITS } else { CREDITS };
        let usage = self.usage.load(Relaxed) | (old.usage.load(Relaxed) & inherited);
        self.usage.store(usage, Relaxed);
        self.set_queue(old.queue());
    }

    pub(super) fn queue(&self) -> EvictionQueue {
        EvictionQueue::ALL[usize::from(self.queue.load(Relaxed))]
    }

    pub(super) fn set_queue(&self, queue: EvictionQueue) {
        self.queue.store(queue as u8, Relaxed);
    }

    /// The bytes that it counts for against the limit.
    pub(super) fn size(&self) -> usize {
        usize::from(self.packed_size.load(Relaxed)).pow(2) / 32
    }
}

#[cfg(test)]
#[test]
fn a_count_an_entry_and_a_boxed_slice_fit_in_one_cache_line() {
    assert_eq!(size_of::<usize>() + size_of::<LocalEntry<Box<[u8]>>>(), 64);
}

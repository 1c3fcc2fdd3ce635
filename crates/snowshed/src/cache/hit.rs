//! The read path as far as a node's own memory answers it. It takes no lock on a hit, allocates
//! nothing and never yields.

use std::borrow::Borrow;
use std::sync::atomic::Ordering::Relaxed;

use triomphe::ArcBorrow;

use crate::clock::Time;
use crate::local::{Entry, Guard, Hashed, Held, Tag};
use crate::{Cache, Cached, Key, KeyBytes, Source, Value};

/// The most keys that [`Cache::peek_many`] fetches together.
const AT_ONCE: usize = 32;

/// A value or an absence and where it came from, or `None` if the node's memory has no answer.
pub type Peeked<'a, V> = Option<(Option<&'a V>, Source)>;

type Borrowed<'g, V> = ArcBorrow<'g, Entry<V>>;

type Found<'g, V> = Option<(Option<Borrowed<'g, V>>, Source)>;

/// Why a glance found no answer.
enum Miss {
    NoValue(Tag),
    /// The coarse clock can't tell whether presence, the period or the value's early life has ended.
    NearDeadline,
}

#[inline(always)]
fn value_of<V>(entry: Borrowed<'_, V>) -> &V {
    &entry.get().value
}

impl<K: Key, V: Value> Cache<K, V> {
    /// A local hit or a refusal. `None` means that the read needs a flight, or must wait.
    #[inline(always)]
    pub(super) fn at_hand(&self, key: &K::Ref) -> Option<(Option<Cached<V>>, Source)> {
        self.look(key, |entry, source| (entry.map(|entry| Cached(entry.clone_arc())), source))
    }

    /// Shows `visit` the answer if the node's memory has it, and otherwise returns `None` and loads
    /// nothing. It counts no reference, so reads of one key from many cores don't slow each other.
    /// While `visit` runs, no evicted value is freed, so it should be brief.
    #[inline(always)]
    pub fn peek<R>(&self, key: &K::Ref, visit: impl FnOnce(Option<&V>, Source) -> R) -> Option<R> {
        self.look(key, |entry, source| visit(entry.map(value_of), source))
    }

    /// As [`Cache::peek`] for many keys, whose answers `visit` gets in order, a few at a time. It is
    /// quicker than one by one, since the processor fetches those few from memory at once.
    pub fn peek_many<Q: Borrow<K::Ref>>(
        &self,
        keys: &[Q],
        mut visit: impl FnMut(&[Peeked<'_, V>]),
    ) {
        for keys in keys.chunks(AT_ONCE) {
            let (now, guard) = (self.core.node.clock.upper_bound(), Guard::new());
            let mut hashes = [0; AT_ONCE];
            for (hash, key) in hashes.iter_mut().zip(keys) {
                *hash = K::with_bytes(key.borrow(), |bytes| self.local.hashed(bytes).hash);
            }
            if keys.len() > 1 {
                let tag = self.core.tag.load(Relaxed);
                self.local.prefetch::<AT_ONCE>(&hashes[..keys.len()], tag, &guard);
            }
            let mut answers = [None; AT_ONCE];
            for ((answer, key), hash) in answers.iter_mut().zip(keys).zip(hashes) {
                let key = key.borrow();
                let glance = K::with_bytes(
                    key,
                    #[inline(always)]
                    |key| self.glance(Hashed { key, hash }, now, &guard),
                );
                *answer = match glance {
                    Ok(entry) => Some((Some(value_of(entry)), Source::Local)),
                    Err(miss) => self
                        .find(key, miss, now, &guard)
                        .map(|(entry, source)| (entry.map(value_of), source)),
                };
            }
            visit(&answers[..keys.len()]);
        }
    }

    #[inline(always)]
    fn look<R>(
        &self,
        key: &K::Ref,
        visit: impl FnOnce(Option<Borrowed<'_, V>>, Source) -> R,
    ) -> Option<R> {
        let (now, guard) = (self.core.node.clock.upper_bound(), Guard::new());
        match K::with_bytes(
            key,
            #[inline(always)]
            |key| self.glance(self.local.hashed(key), now, &guard),
        ) {
            Ok(entry) => Some(visit(Some(entry), Source::Local)),
            Err(miss) => self.look_further(key, miss, now, guard, visit),
        }
    }

    /// The usual read: a value that is far from every deadline. It calls nothing, which keeps it short.
    #[inline(always)]
    fn glance<'g>(
        &'g self,
        key: Hashed<'_>,
        now: Time,
        guard: &'g Guard,
    ) -> Result<Borrowed<'g, V>, Miss> {
        let tag = self.core.open_tag(now).ok_or(Miss::NearDeadline)?;
        let entry = self.local.value(key, tag, guard).ok_or(Miss::NoValue(tag))?;
        if !self.is_early(&entry.held, false, now) {
            return Err(Miss::NearDeadline);
        }
        self.count_hit(&entry.held, key, guard);
        Ok(entry)
    }

    #[inline(never)]
    fn look_further<R>(
        &self,
        key: &K::Ref,
        miss: Miss,
        now: Time,
        guard: Guard,
        visit: impl FnOnce(Option<Borrowed<'_, V>>, Source) -> R,
    ) -> Option<R> {
        self.find(key, miss, now, &guard).map(|(entry, source)| visit(entry, source))
    }

    /// Any other answer that the node's memory has.
    #[inline(always)]
    fn find<'g>(&'g self, key: &K::Ref, miss: Miss, now: Time, guard: &'g Guard) -> Found<'g, V> {
        let refuse = |source| {
            self.core.counters.count_on(guard.thread(), source);
            Some((None, source))
        };
        // No key that breaks the rule is ever held, so a hit needs no check.
        if self.rule.as_ref().is_some_and(|rule| !rule(key)) {
            return refuse(Source::KeyRule);
        }
        K::with_bytes(key, |key| {
            let (tag, entry) = match miss {
                Miss::NoValue(tag) => (tag, None),
                Miss::NearDeadline => self.value_by_real_clock(key, guard)?,
            };
            if entry.is_none() && self.core.filter.iter().any(|filter| filter.refuses(key, now)) {
                return refuse(Source::Filter);
            }
            self.serve(key, tag, entry, now, guard)
        })
    }

    #[cold]
    fn value_by_real_clock<'g>(
        &'g self,
        key: KeyBytes<'_>,
        guard: &'g Guard,
    ) -> Option<(Tag, Option<Borrowed<'g, V>>)> {
        let tag = self.core.open_tag(self.core.node.clock.now())?;
        Some((tag, self.local.value(self.local.hashed(key), tag, guard)))
    }

    /// Serves a value, or else the key's absence, unless it has expired.
    #[inline(never)]
    fn serve<'g>(
        &'g self,
        key: KeyBytes<'_>,
        tag: Tag,
        entry: Option<Borrowed<'g, V>>,
        now: Time,
        guard: &'g Guard,
    ) -> Found<'g, V> {
        let (key, absence) = (self.local.hashed(key), entry.is_none());
        let held =
            entry.map(|entry| &entry.get().held).or_else(|| self.local.absence(key, tag, guard))?;
        (self.is_early(held, absence, now) || self.is_live_though_late(held, absence)).then(|| {
            self.count_hit(held, key, guard);
            (entry, Source::Local)
        })
    }

    #[inline(always)]
    fn count_hit(&self, held: &Held, key: Hashed<'_>, guard: &Guard) {
        held.touch();
        self.core.counters.count_hit(guard.thread(), key.hash);
    }

    /// Whether an entry is too young for a refresh.
    #[inline(always)]
    fn is_early(&self, held: &Held, absence: bool, now: Time) -> bool {
        now + self.core.expiry.window(absence) < held.life().expires()
    }

    fn is_live_though_late(&self, held: &Held, absence: bool) -> bool {
        let now = self.core.node.clock.now();
        let is_live = now < held.life().expires();
        if is_live && !self.is_early(held, absence, now) && held.begin_refresh() {
            self.core.background.ask_for_refresh(held.name.clone(), absence);
        }
        is_live
    }
}

//! The read path as far as a node's own memory answers it. It takes no lock on a hit, allocates
//! nothing and never yields.

use std::borrow::Borrow;
use std::sync::atomic::Ordering::Relaxed;

use triomphe::ArcBorrow;

use crate::clock::Time;
use crate::local::{Entry, Guard, Hashed, Held};
use crate::{Cache, Cached, Key, Source, Value};

/// The most keys that [`Cache::peek_many`] fetches together.
const AT_ONCE: usize = 32;

/// A value or an absence and where it came from, or `None` if the node's memory has no answer.
pub type Peeked<'a, V> = Option<(Option<&'a V>, Source)>;

type Borrowed<'g, V> = ArcBorrow<'g, Entry<V>>;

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
                let hit = K::with_bytes(
                    key,
                    #[inline(always)]
                    |key| self.plain_hit(Hashed { key, hash }, now, &guard),
                );
                let found = hit
                    .map(|entry| (Some(entry), Source::Local))
                    .or_else(|| self.find(key, now, &guard));
                *answer = found.map(|(entry, source)| (entry.map(value_of), source));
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
        let hit = K::with_bytes(
            key,
            #[inline(always)]
            |key| self.plain_hit(self.local.hashed(key), now, &guard),
        );
        match hit {
            Some(entry) => Some(visit(Some(entry), Source::Local)),
            None => self.look_further(key, now, guard, visit),
        }
    }

    /// The usual read: a value that is far from every deadline. It calls nothing, which keeps it short.
    #[inline(always)]
    fn plain_hit<'g>(
        &'g self,
        key: Hashed<'_>,
        now: Time,
        guard: &'g Guard,
    ) -> Option<Borrowed<'g, V>> {
        let entry = self.local.value(key, self.core.open_tag(now)?, guard)?;
        self.is_early(&entry.held, false, now).then(
            #[inline(always)]
            || {
                self.count_hit(&entry.held, key, guard);
                entry
            },
        )
    }

    #[inline(never)]
    fn look_further<R>(
        &self,
        key: &K::Ref,
        now: Time,
        guard: Guard,
        visit: impl FnOnce(Option<Borrowed<'_, V>>, Source) -> R,
    ) -> Option<R> {
        self.find(key, now, &guard).map(|(entry, source)| visit(entry, source))
    }

    /// Any answer that the node's memory has.
    #[inline(never)]
    fn find<'g>(
        &'g self,
        key: &K::Ref,
        now: Time,
        guard: &'g Guard,
    ) -> Option<(Option<Borrowed<'g, V>>, Source)> {
        let refuse = |source| {
            self.core.counters.count_on(guard.thread(), source);
            Some((None, source))
        };
        // No key that breaks the rule is ever held, so a plain hit needs no check.
        if self.rule.as_ref().is_some_and(|rule| !rule(key)) {
            return refuse(Source::KeyRule);
        }
        // Near the end of presence or the period the coarse clock can't tell; the real one can.
        let open_tag = |now| self.core.open_tag(now);
        let tag = open_tag(now).or_else(|| open_tag(self.core.node.clock.now()))?;
        K::with_bytes(key, |key| {
            let key = self.local.hashed(key);
            let entry = self.local.value(key, tag, guard);
            let held = match entry {
                Some(entry) => &entry.get().held,
                None if self.core.filter.iter().any(|filter| filter.refuses(key.key, now)) => {
                    return refuse(Source::Filter);
                }
                None => self.local.absence(key, tag, guard)?,
            };
            let absence = entry.is_none();
            (self.is_early(held, absence, now) || self.is_live_though_late(held, absence)).then(
                || {
                    self.count_hit(held, key, guard);
                    (entry, Source::Local)
                },
            )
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

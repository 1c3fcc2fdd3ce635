//! The read path as far as a node's own memory answers it. It takes no lock on a hit, allocates
//! nothing and never yields.

use std::borrow::Borrow;
use std::sync::atomic::Ordering::Relaxed;

use triomphe::ArcBorrow;

use crate::clock::Time;
use crate::local::{Entry, Guard, Hashed, Held, Tag};
use crate::{Cache, Cached, Key, Source, Value};

/// The most keys that [`Cache::peek_many`] fetches together.
const AT_ONCE: usize = 32;

/// A value or an absence and where it came from, or `None` if the node's memory has no answer.
pub type Peeked<'a, V> = Option<(Option<&'a V>, Source)>;

type Found<'g, V> = Option<(Option<ArcBorrow<'g, Entry<V>>>, Source)>;

impl<K: Key, V: Value> Cache<K, V> {
    /// A local hit or a refusal. `None` means that the read needs a flight, or must wait.
    #[inline(always)]
    pub(super) fn at_hand(&self, key: &K::Ref) -> Option<(Option<Cached<V>>, Source)> {
        let (now, guard) = (self.core.node.clock.upper_bound(), Guard::new());
        let (entry, source) = self.find(key, None, now, &guard)?;
        Some((entry.map(|entry| Cached(entry.clone_arc())), source))
    }

    /// Shows `visit` the answer if the node's memory has it, and otherwise returns `None` and loads
    /// nothing. It counts no reference, so reads of one key from many cores don't slow each other.
    /// While `visit` runs, no evicted value is freed, so it should be brief.
    #[inline(always)]
    pub fn peek<R>(&self, key: &K::Ref, visit: impl FnOnce(Option<&V>, Source) -> R) -> Option<R> {
        let (now, guard) = (self.core.node.clock.upper_bound(), Guard::new());
        let (entry, source) = self.find(key, None, now, &guard)?;
        Some(visit(entry.map(|entry| &entry.get().value), source))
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
                let found = self.find(key.borrow(), Some(hash), now, &guard);
                *answer =
                    found.map(|(entry, source)| (entry.map(|entry| &entry.get().value), source));
            }
            visit(&answers[..keys.len()]);
        }
    }

    #[inline(always)]
    fn find<'g>(
        &'g self,
        key: &K::Ref,
        hash: Option<u64>,
        now: Time,
        guard: &'g Guard,
    ) -> Found<'g, V> {
        K::with_bytes(
            key,
            #[inline(always)]
            |bytes| {
                let hashed = match hash {
                    Some(hash) => Hashed { key: bytes, hash },
                    None => self.local.hashed(bytes),
                };
                // Near the end of presence or the period the coarse clock can't tell; the real one can.
                let tag = self.core.open_tag(now).or_else(|| self.core.open_tag_precisely());
                match tag.and_then(|tag| self.local.value(hashed, tag, guard)) {
                    Some(entry) => self
                        .serve(&entry.held, hashed.hash, false, now, guard)
                        .then_some((Some(entry), Source::Local)),
                    None => Some((None, self.no_value(key, hashed.hash, tag, now, guard)?)),
                }
            },
        )
    }

    /// Why there is no such row, if that is known. No key that breaks the rule is ever held, so only
    /// these keys are checked.
    #[inline(never)]
    fn no_value(
        &self,
        key: &K::Ref,
        hash: u64,
        tag: Option<Tag>,
        now: Time,
        guard: &Guard,
    ) -> Option<Source> {
        let refuse = |source| {
            self.core.counters.count_on(guard.thread(), source);
            Some(source)
        };
        if self.rule.as_ref().is_some_and(|rule| !rule(key)) {
            return refuse(Source::KeyRule);
        }
        let tag = tag?;
        K::with_bytes(key, |key| {
            if self.core.filter.as_ref().is_some_and(|filter| filter.refuses(key, now)) {
                return refuse(Source::Filter);
            }
            let held = self.local.absence(Hashed { key, hash }, tag, guard)?;
            self.serve(held, hash, true, now, guard).then_some(Source::Local)
        })
    }

    /// Counts a hit on an entry, unless it has expired.
    #[inline(always)]
    fn serve(&self, held: &Held, hash: u64, absence: bool, now: Time, guard: &Guard) -> bool {
        let early = now + self.core.expiry.window(absence) < held.life().expires();
        if !early && !self.is_live_though_late(held, absence) {
            return false;
        }
        held.touch();
        self.core.counters.count_hit(guard.thread(), hash);
        true
    }

    #[cold]
    fn is_live_though_late(&self, held: &Held, absence: bool) -> bool {
        let (now, expires) = (self.core.node.clock.now(), held.life().expires());
        if now < expires
            && now + self.core.expiry.window(absence) >= expires
            && held.begin_refresh()
        {
            self.core.background.ask_for_refresh(held.name.clone(), absence);
        }
        now < expires
    }
}

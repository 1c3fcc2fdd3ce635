//! The read path as far as a node's own memory answers it. It takes no lock on a hit, allocates
//! nothing and never yields.

use std::borrow::Borrow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use seize::{Guard, LocalGuard};

use crate::clock::Time;
use crate::local::{Class, Hashed, Held, Tag};
use crate::{Cache, Key, Source, Value};

/// The most keys that [`Cache::peek_many`] fetches together.
const AT_ONCE: usize = 32;

/// A value or an absence and where it came from, or `None` if the node's memory has no answer.
pub type Peeked<'a, V> = Option<(Option<&'a V>, Source)>;

type Found<'g, V> = Option<(Option<&'g Arc<V>>, Source)>;

impl<K: Key, V: Value> Cache<K, V> {
    /// Shows `answer` a local hit or a refusal. `None` means that the read needs a flight, or must wait.
    #[inline(always)]
    pub(super) fn at_hand<R>(
        &self,
        key: &K::Ref,
        answer: impl FnOnce(Option<&Arc<V>>, Source) -> R,
    ) -> Option<R> {
        let now = self.core.node.clock.upper_bound();
        let guard = self.local.guard();
        let (value, source) = self.find(key, now, &guard)?;
        Some(answer(value, source))
    }

    /// As [`Cache::peek`] for many keys, whose answers `visit` gets in order, a few at a time. It is
    /// quicker than one by one, since the processor fetches those few from memory at once.
    pub fn peek_many<Q: Borrow<K::Ref>>(
        &self,
        keys: &[Q],
        mut visit: impl FnMut(&[Peeked<'_, V>]),
    ) {
        for keys in keys.chunks(AT_ONCE) {
            let now = self.core.node.clock.upper_bound();
            let guard = self.local.guard();
            if keys.len() > 1 {
                let mut hashes = [0; AT_ONCE];
                for (hash, key) in hashes.iter_mut().zip(keys) {
                    *hash = K::with_bytes(key.borrow(), |bytes| self.local.hashed(bytes).hash);
                }
                self.local.prefetch::<AT_ONCE>(
                    &hashes[..keys.len()],
                    self.core.tag.load(Relaxed),
                    &guard,
                );
            }
            let mut answers = [None; AT_ONCE];
            for (answer, key) in answers.iter_mut().zip(keys) {
                let found = self.find(key.borrow(), now, &guard);
                *answer = found.map(|(value, source)| (value.map(|value| &**value), source));
            }
            visit(&answers[..keys.len()]);
        }
    }

    #[inline(always)]
    fn find<'g>(&self, key: &K::Ref, now: Time, guard: &'g LocalGuard<'_>) -> Found<'g, V> {
        K::with_bytes(
            key,
            #[inline(always)]
            |bytes| {
                let hashed = self.local.hashed(bytes);
                match self.core.open_tag(now) {
                    Some(tag) => self.look(key, hashed, tag, now, guard),
                    None => self.near_deadline(key, hashed, now, guard),
                }
            },
        )
    }

    #[inline(always)]
    fn look<'g>(
        &self,
        key: &K::Ref,
        hashed: Hashed<'_>,
        tag: Tag,
        now: Time,
        guard: &'g LocalGuard<'_>,
    ) -> Found<'g, V> {
        match self.local.find(Class::Value, hashed, tag, guard) {
            Some(held) => self.hit(hashed, held, false, now, guard),
            None => self.no_value(key, hashed, Some(tag), now, guard),
        }
    }

    /// The coarse clock can't tell whether presence or the period has ended, so the real one is read.
    #[cold]
    fn near_deadline<'g>(
        &self,
        key: &K::Ref,
        hashed: Hashed<'_>,
        now: Time,
        guard: &'g LocalGuard<'_>,
    ) -> Found<'g, V> {
        match self.core.open_tag(self.core.node.clock.now()) {
            Some(tag) => self.look(key, hashed, tag, now, guard),
            None => self.no_value(key, hashed, None, now, guard),
        }
    }

    /// No key that breaks the rule is ever held, so only these keys are checked.
    #[inline(never)]
    fn no_value<'g>(
        &self,
        key: &K::Ref,
        hashed: Hashed<'_>,
        tag: Option<Tag>,
        now: Time,
        guard: &'g LocalGuard<'_>,
    ) -> Found<'g, V> {
        let source = if self.rule.as_ref().is_some_and(|rule| !rule(key)) {
            Source::KeyRule
        } else if tag.is_some()
            && self.core.filter.as_ref().is_some_and(|filter| filter.refuses(hashed.key, now))
        {
            Source::Filter
        } else {
            return self.hit(
                hashed,
                self.local.find(Class::Absence, hashed, tag?, guard)?,
                true,
                now,
                guard,
            );
        };
        self.core.counters.count_on(guard.thread_id(), source);
        Some((None, source))
    }

    /// Serves and counts an entry, unless it has expired.
    #[inline(always)]
    fn hit<'g>(
        &self,
        hashed: Hashed<'_>,
        held: &'g Held<V>,
        absence: bool,
        now: Time,
        guard: &LocalGuard<'_>,
    ) -> Found<'g, V> {
        let early = now + self.core.expiry.window(absence) < held.life().expires();
        if !early && !self.is_live_though_late(hashed, held) {
            return None;
        }
        held.touch();
        self.core.counters.count_hit(guard.thread_id(), hashed.hash);
        Some((held.value.as_ref(), Source::Local))
    }

    #[cold]
    fn is_live_though_late(&self, hashed: Hashed<'_>, held: &Held<V>) -> bool {
        let (now, expires, absence) =
            (self.core.node.clock.now(), held.life().expires(), held.value.is_none());
        if now < expires
            && now + self.core.expiry.window(absence) >= expires
            && held.begin_refresh()
        {
            self.core.background.ask_for_refresh(hashed.key.into(), absence);
        }
        now < expires
    }
}

//! The reads that the node's own memory answers: local hits, and keys that the rule or the filter turns
//! away. A hit takes no lock, allocates nothing and never yields.
//!
//! A read by a loader is never answered here, since it must be recorded.

use std::borrow::Borrow;
use std::sync::Arc;

use triomphe::ArcBorrow;

use super::answer::{Peeked, Source};
use super::counters::Counters;
use super::expiry::Expiry;
use super::gate::Gate;
use super::key_spelling::{KeyForm, KeySpelling};
use super::load_scope::LoadScope;
use super::refresh_queue::RefreshQueue;
use crate::base::{Clock, Key, KeyBytes, Time, Value};
use crate::filter::KeyFilter;
use crate::local::{Cached, EntryHeader, HashedKey, LocalEntry, LocalTier, ReadGuard, StampId};

/// The most keys that [`Hits::peek_many`] fetches together.
const AT_ONCE: usize = 32;

pub(crate) struct Hits<K: Key, V> {
    pub clock: Clock,
    pub gate: Gate,
    pub local: Arc<LocalTier<V>>,
    pub expiry: Arc<Expiry>,
    pub counters: Arc<Counters>,
    pub spelling: KeySpelling<K>,
    pub filter: Option<Arc<KeyFilter>>,
    /// `None` if the cache has no loader. A read that may have to refresh its key then counts as a miss.
    pub refreshes: Option<Arc<RefreshQueue>>,
}

type EntryRef<'g, V> = ArcBorrow<'g, LocalEntry<V>>;

/// A value or an absence and where it came from, or `None` for a miss.
type InMemory<'g, V> = Option<(Option<EntryRef<'g, V>>, Source)>;

/// Why the quick look found no answer.
enum NotQuick {
    NoValue(StampId),
    /// The coarse clock can't tell whether presence, the period or the value's early life has ended.
    /// Or this is a loader's read.
    Unsure,
}

#[inline(always)]
fn value_of<V>(entry: EntryRef<'_, V>) -> &V {
    &entry.get().value
}

impl<K: Key, V: Value> Hits<K, V> {
    /// `None` means that the read is a miss, or must wait.
    #[inline(always)]
    pub fn get(&self, key: &K::Ref) -> Option<(Option<Cached<V>>, Source)> {
        self.look(key, |entry, source| (entry.map(|entry| Cached(entry.clone_arc())), source))
    }

    #[inline(always)]
    pub fn peek<R>(&self, key: &K::Ref, visit: impl FnOnce(Option<&V>, Source) -> R) -> Option<R> {
        self.look(key, |entry, source| visit(entry.map(value_of), source))
    }

    pub fn peek_many<Q: Borrow<K::Ref>>(
        &self,
        keys: &[Q],
        mut visit: impl FnMut(&[Peeked<'_, V>]),
    ) {
        for keys in keys.chunks(AT_ONCE) {
            let (now, guard) = (self.clock.upper_bound(), ReadGuard::new());
            let mut hashes = [0; AT_ONCE];
            for (hash, key) in hashes.iter_mut().zip(keys) {
                *hash = K::with_bytes(key.borrow(), |bytes| self.local.hashed(bytes).hash);
            }
            if let Some(stamp_id) = self.gate.open_stamp(now).filter(|_| keys.len() > 1) {
                self.local.prefetch::<AT_ONCE>(&hashes[..keys.len()], stamp_id, &guard);
            }
            let mut answers = [None; AT_ONCE];
            for ((answer, key), hash) in answers.iter_mut().zip(keys).zip(hashes) {
                let key = key.borrow();
                let quick = K::with_bytes(
                    key,
                    #[inline(always)]
                    |key| self.quick_look(HashedKey { key, hash }, now, &guard),
                );
                *answer = match quick {
                    Ok(entry) => Some((Some(value_of(entry)), Source::Local)),
                    Err(why) => self
                        .full_look(key, why, now, &guard)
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
        visit: impl FnOnce(Option<EntryRef<'_, V>>, Source) -> R,
    ) -> Option<R> {
        let (now, guard) = (self.clock.upper_bound(), ReadGuard::new());
        match K::with_bytes(
            key,
            #[inline(always)]
            |key| self.quick_look(self.local.hashed(key), now, &guard),
        ) {
            Ok(entry) => Some(visit(Some(entry), Source::Local)),
            Err(why) => self.visit_full_look(key, why, now, guard, visit),
        }
    }

    /// The usual read: a value that is far from every deadline. It calls nothing, which keeps it short.
    #[inline(always)]
    fn quick_look<'g>(
        &'g self,
        key: HashedKey<'_>,
        now: Time,
        guard: &'g ReadGuard,
    ) -> Result<EntryRef<'g, V>, NotQuick> {
        let stamp_id = self.gate.open_stamp(now).filter(|_| !LoadScope::is_entered());
        let stamp_id = stamp_id.ok_or(NotQuick::Unsure)?;
        let entry = self.local.value(key, stamp_id, guard).ok_or(NotQuick::NoValue(stamp_id))?;
        if !self.is_young(&entry.header, false, now) {
            return Err(NotQuick::Unsure);
        }
        self.count_hit(&entry.header, key, guard);
        Ok(entry)
    }

    /// Out of line, so that each caller of [`Hits::look`] gets only the quick look's code.
    #[inline(never)]
    fn visit_full_look<R>(
        &self,
        key: &K::Ref,
        why: NotQuick,
        now: Time,
        guard: ReadGuard,
        visit: impl FnOnce(Option<EntryRef<'_, V>>, Source) -> R,
    ) -> Option<R> {
        self.full_look(key, why, now, &guard).map(|(entry, source)| visit(entry, source))
    }

    /// Any other answer that the node's memory has.
    #[inline(always)]
    fn full_look<'g>(
        &'g self,
        key: &K::Ref,
        why: NotQuick,
        now: Time,
        guard: &'g ReadGuard,
    ) -> InMemory<'g, V> {
        // Only canonical keys are ever held, which is why the quick look needs no check.
        match self.spelling.form(key) {
            KeyForm::Canonical => {
                K::with_bytes(key, |key| self.look_canonical(key, why, now, guard))
            }
            KeyForm::Respelt(key) => K::with_bytes(key.borrow(), |key| {
                self.look_canonical(key, NotQuick::Unsure, now, guard)
            }),
            KeyForm::Refused => {
                self.counters.count_broken_rule(guard.thread());
                Some((None, Source::KeyRule))
            }
        }
    }

    #[inline(always)]
    fn look_canonical<'g>(
        &'g self,
        key: KeyBytes<'_>,
        why: NotQuick,
        now: Time,
        guard: &'g ReadGuard,
    ) -> InMemory<'g, V> {
        let (stamp_id, entry) = match why {
            NotQuick::NoValue(stamp_id) => (stamp_id, None),
            NotQuick::Unsure => self.value_by_exact_clock(key, guard)?,
        };
        if entry.is_none() && self.filter.iter().any(|filter| filter.refuses(key, now)) {
            self.counters.count_filtered(guard.thread(), key, || self.local.hashed(key).hash);
            return Some((None, Source::Filter));
        }
        self.serve(key, stamp_id, entry, now, guard)
    }

    #[cold]
    fn value_by_exact_clock<'g>(
        &'g self,
        key: KeyBytes<'_>,
        guard: &'g ReadGuard,
    ) -> Option<(StampId, Option<EntryRef<'g, V>>)> {
        let stamp_id =
            self.gate.open_stamp(self.clock.now()).filter(|_| !LoadScope::is_entered())?;
        Some((stamp_id, self.local.value(self.local.hashed(key), stamp_id, guard)))
    }

    /// Serves a value, or else the key's absence, unless it has expired.
    #[inline(never)]
    fn serve<'g>(
        &'g self,
        key: KeyBytes<'_>,
        stamp_id: StampId,
        entry: Option<EntryRef<'g, V>>,
        now: Time,
        guard: &'g ReadGuard,
    ) -> InMemory<'g, V> {
        let (key, absence) = (self.local.hashed(key), entry.is_none());
        let header = match entry {
            Some(entry) => &entry.get().header,
            None => self.local.absence(key, stamp_id, guard)?,
        };
        if !self.is_young(header, absence, now) {
            let now = self.clock.now();
            if now >= header.life().expires() {
                return None;
            }
            if !self.is_young(header, absence, now) && header.lacks_refresh() {
                let refreshes = self.refreshes.as_ref()?;
                if header.begin_refresh() {
                    refreshes.add(header.key.clone(), absence);
                }
            }
        }
        self.count_hit(header, key, guard);
        Some((entry, Source::Local))
    }

    #[inline(always)]
    fn count_hit(&self, header: &EntryHeader, key: HashedKey<'_>, guard: &ReadGuard) {
        header.touch();
        self.counters.count_hit(guard.thread(), key.hash);
    }

    /// Whether an entry is too young for a refresh.
    #[inline(always)]
    fn is_young(&self, header: &EntryHeader, absence: bool, now: Time) -> bool {
        now + self.expiry.refresh_window(absence) < header.life().expires()
    }
}

//! The read path as far as a node's own memory answers it. It takes no lock on a hit, allocates
//! nothing and never yields.

use std::sync::Arc;

use crate::clock::Time;
use crate::counters::Read;
use crate::local::Held;
use crate::{Cache, Key, KeyBytes, Source, Value};

impl<K: Key, V: Value> Cache<K, V> {
    /// Shows `answer` a local hit or a refusal. `None` means that the read needs a flight, or must wait.
    #[inline]
    pub(super) fn at_hand<R>(
        &self,
        key: &K::Ref,
        answer: impl FnOnce(Option<&Arc<V>>, Source) -> R,
    ) -> Option<R> {
        let core = &*self.core;
        K::with_bytes(key, |bytes| {
            let now = core.node.clock.upper_bound();
            let tag = core.open_tag(now).or_else(|| core.open_tag(core.node.clock.now()));
            let guard = self.local.guard();
            let value = tag.and_then(|tag| self.local.value(bytes, tag, &guard));
            let source = match value {
                Some(held) => {
                    return self
                        .is_live(bytes, held, now)
                        .then(|| answer(held.value.as_ref(), Source::Local));
                }
                // No key that breaks the rule is ever held, so hits are spared the check.
                None if self.rule.as_ref().is_some_and(|rule| !rule(key)) => Source::KeyRule,
                None if core
                    .filter
                    .as_ref()
                    .zip(tag)
                    .is_some_and(|(filter, _)| filter.refuses(bytes, now)) =>
                {
                    Source::Filter
                }
                None => {
                    let held = self.local.absence(bytes, tag?, &guard)?;
                    return self.is_live(bytes, held, now).then(|| answer(None, Source::Local));
                }
            };
            core.counters.count(Read::Answered(source));
            Some(answer(None, source))
        })
    }

    /// Whether an entry can be served; if so, the hit is counted.
    #[inline]
    fn is_live(&self, key: KeyBytes<'_>, held: &Held<V>, now: Time) -> bool {
        let early = now + self.core.expiry.window(held.value.is_none()) < held.life().expires();
        if !early && !self.is_live_though_late(key, held) {
            return false;
        }
        held.touch();
        self.core.counters.count_hit(|| self.local.hash(key));
        true
    }

    #[cold]
    fn is_live_though_late(&self, key: KeyBytes<'_>, held: &Held<V>) -> bool {
        let (now, expires, absence) =
            (self.core.node.clock.now(), held.life().expires(), held.value.is_none());
        if now < expires
            && now + self.core.expiry.window(absence) >= expires
            && held.begin_refresh()
        {
            self.core.background.ask_for_refresh(key.into(), absence);
        }
        now < expires
    }
}

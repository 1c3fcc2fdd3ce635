//! The catalog lists every cache that any node has had in this epoch, with its key rule and schedule. Rules differ
//! between nodes in every rollout, and `Bob` on one may be `bob` on another. So a writer invalidates a key
//! as it was given, and as each rule in the catalog spells it.
//!
//! No spelling is missed, because a node declares a rule before it stores anything under it, and the store
//! takes a record only from a writer that has read the whole catalog. A rule stays after its last node has
//! gone, since its values may still be in the shared tier.
//!
//! It also lists the families of tags that are [watched](super::Watch), the groups that follow origins, and the caches that
//! are followed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::{Change, FollowMessage, Record};
use crate::base::{
    Case, Cutover, KeyBuf, KeyBytes, KeyRule, KeySettings, Letters, MAX_NAME_BYTES, TagId,
};
use crate::store::fields::{self, REQUIRED, Unreadable};
use crate::store::{CATALOG_SIZE, CatalogPage, Position};

const CACHE: u8 = REQUIRED | 1;
/// Its content is the rule's settings as JSON, and whether the origin matches keys loosely.
const KEY_RULE: u8 = REQUIRED | 2;
/// Its content is the cron line and the time zone of the cache's cutovers.
const SCHEDULE: u8 = 5;
/// A declaration of its own, whose content is a family of tags.
const WATCH: u8 = 3;
/// A declaration of its own, whose content is a [`FollowGroup`].
const FOLLOW: u8 = 4;
/// A declaration of its own, whose content is a [`FollowedSet`].
const FOLLOWED: u8 = 6;

/// The nodes that follow one database for the same caches.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct FollowGroup {
    pub origin: String,
    pub id: u64,
    pub max_lag: Duration,
    /// The id of its [`FollowedSet`].
    pub set: u64,
}

/// Caches that are followed together. Groups that differ only in their queries or database share one.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct FollowedSet {
    pub id: u64,
    pub origin: String,
    pub caches: Vec<String>,
}

/// Stands in a change for the name of every cache.
pub(crate) const ALL_CACHES: &str = "";

/// That a node has a cache, and how it spells its keys; or that a family is watched; or that it is in a group; or
/// that caches are followed.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Declaration {
    pub(super) bytes: Vec<u8>,
}

impl Declaration {
    pub fn new(cache: &str, rule: Option<&KeyRule>, cutover: Option<&Cutover>) -> Self {
        let mut bytes = Vec::new();
        fields::push(&mut bytes, CACHE, &cache);
        if let Some(rule) = rule {
            let settings = serde_json::to_string(rule.settings()).expect("settings are plain data");
            fields::push(&mut bytes, KEY_RULE, &(settings, rule.is_loosely_matched()));
        }
        cutover.inspect(|cutover| fields::push(&mut bytes, SCHEDULE, &cutover.text));
        Self { bytes }
    }

    pub(super) fn watch(family: TagId) -> Self {
        let mut bytes = Vec::new();
        fields::push(&mut bytes, WATCH, &family);
        Self { bytes }
    }

    pub fn follow(group: &FollowGroup) -> Self {
        let mut bytes = Vec::new();
        fields::push(&mut bytes, FOLLOW, group);
        Self { bytes }
    }

    pub fn followed(set: &FollowedSet) -> Self {
        let mut bytes = Vec::new();
        fields::push(&mut bytes, FOLLOWED, set);
        Self { bytes }
    }

    pub(super) fn bars_presence(&self) -> bool {
        self.bytes[0] != WATCH
    }
}

/// How one declaration says that its cache spells keys.
enum Spelling {
    /// It takes any key as it is.
    AsGiven,
    Rule(Box<KeyRule>),
    /// A later release declared it, in a way that this one doesn't know.
    Unknown,
}

impl Spelling {
    fn read(declaration: &[u8]) -> Result<Self, Unreadable> {
        let mut spelling = Self::AsGiven;
        for field in fields::split(declaration).skip(1) {
            let field = field?;
            if field.kind == KEY_RULE {
                let (settings, is_loose) = field.read()?;
                let settings: KeySettings =
                    serde_json::from_str(settings).map_err(|_| Unreadable)?;
                let rule = KeyRule::new(&settings).map_err(|_| Unreadable)?;
                spelling =
                    Self::Rule(Box::new(if is_loose { rule.loosely_matched() } else { rule }));
            } else if field.is_required() {
                return Err(Unreadable);
            }
        }
        Ok(spelling)
    }
}

/// This node's copy.
#[derive(Default)]
pub(crate) struct Catalog(RwLock<KnownCaches>);

#[derive(Default)]
struct KnownCaches {
    read_to: Position,
    /// Each cache's declarations, also this node's own and those of earlier epochs, which do no harm. Each is
    /// read when it is first needed, since that may compile a regular expression.
    by_name: BTreeMap<String, BTreeMap<Vec<u8>, OnceLock<Spelling>>>,
    count: u64,
    /// The families of those caches' names, and the families that are watched in this epoch.
    families: BTreeSet<TagId>,
    watched: BTreeSet<TagId>,
    groups: BTreeSet<FollowGroup>,
    followed: BTreeSet<Arc<FollowedSet>>,
    /// The schedules of the caches of each family.
    schedules: BTreeMap<TagId, Vec<Cutover>>,
}

impl KnownCaches {
    fn add(&mut self, declaration: &[u8]) {
        let Some(Ok(first)) = fields::split(declaration).next() else { return };
        if first.kind == WATCH {
            return self.watched.extend(first.read::<TagId>());
        }
        if first.kind == FOLLOW {
            return self.groups.extend(first.read::<FollowGroup>());
        }
        if first.kind == FOLLOWED {
            return self.followed.extend(first.read::<FollowedSet>().map(Arc::new));
        }
        let (CACHE, Ok(name)) = (first.kind, first.read::<String>()) else { return };
        let family = TagId::of_family(name.as_bytes());
        self.families.insert(family);
        let declarations = self.by_name.entry(name).or_default();
        if !declarations.contains_key(declaration) {
            declarations.insert(declaration.into(), OnceLock::new());
            self.count += 1;
            if let Some(cutover) = schedule_in(declaration) {
                self.schedules.entry(family).or_default().push(cutover);
            }
        }
    }

    fn spellings(&self, cache: &str) -> impl Iterator<Item = &Spelling> {
        self.by_name.get(cache).into_iter().flatten().map(|(declaration, spelling)| {
            spelling.get_or_init(|| Spelling::read(declaration).unwrap_or(Spelling::Unknown))
        })
    }

    /// The change with every spelling of its keys. If one is unknown, only a cutover reaches them all.
    fn spell(&self, cache: &str, change: &Change) -> Change {
        let mut change = change.clone();
        let (Change::Invalidate(keys) | Change::InvalidateDeleted(keys)) = &mut change else {
            return change;
        };
        let mut others = Vec::new();
        for spelling in self.spellings(cache) {
            match spelling {
                Spelling::Rule(rule) if rule.respells() => {
                    keys.iter().for_each(|key| add_spellings(rule, key, &mut others));
                }
                Spelling::Rule(_) | Spelling::AsGiven => {}
                Spelling::Unknown => return Change::Cutover,
            }
        }
        others.sort();
        others.dedup();
        keys.extend(others);
        change
    }

    fn is_loosely_matched(&self, cache: &str) -> bool {
        self.spellings(cache)
            .any(|it| matches!(it, Spelling::Rule(rule) if rule.is_loosely_matched()))
    }

    fn is_marked_whole(&self, family: TagId) -> bool {
        self.families.contains(&family) && !self.watched.contains(&family)
    }

    /// Adds a change to a record, in every spelling and with its marks.
    fn add_change(&self, record: &mut Record, cache: &str, change: &Change) {
        match change {
            Change::Purge(tags) => return self.add_purge(record, cache, tags),
            Change::Follow(
                FollowMessage::Window { marks, .. }
                | FollowMessage::End { marks, .. }
                | FollowMessage::Unanswered { marks },
            ) => record.family_marks.extend(marks),
            Change::MarkFamily(family) => return record.family_marks.push(*family),
            Change::Cutover if cache == ALL_CACHES => {
                return self
                    .by_name
                    .keys()
                    .for_each(|cache| self.add_change(record, cache, change));
            }
            _ => {}
        }
        let (change, family) = (self.spell(cache, change), TagId::of_family(cache.as_bytes()));
        let mut keys = change.dropped().iter();
        let is_rare = |key: &KeyBuf| key.bytes().with_slice(Letters::of) != Letters::Common;
        if self.is_loosely_matched(cache) && keys.clone().any(is_rare) {
            record.marks.push(TagId::within(cache, Letters::TAG.as_bytes()));
        }
        if change == Change::Cutover || keys.len() > 0 && self.is_marked_whole(family) {
            let whole = TagId::of_cache(cache);
            let has_only_key = keys.len() == 0 || keys.any(|key| key.is("".into()));
            record.family_marks.extend(&whole[..1 + usize::from(has_only_key)]);
        } else {
            record.marks.extend(keys.map(|key| TagId::of_key(cache, key)));
        }
        record.changes.push((cache.into(), change));
    }

    /// Marks the tags, and invalidates each key whose full name is one of them.
    fn add_purge(&self, record: &mut Record, within: &str, tags: &[KeyBuf]) {
        let mut keys = BTreeMap::<&str, Vec<KeyBuf>>::new();
        let mut add = |tag: &[u8]| {
            let id = if within == ALL_CACHES { TagId::of(tag) } else { TagId::within(within, tag) };
            record.marks.push(id);
            let could_end_a_name = |end: &usize| tag.get(*end).is_none_or(|byte| *byte == b':');
            for end in (1..=tag.len().min(MAX_NAME_BYTES)).filter(could_end_a_name) {
                let name = str::from_utf8(&tag[..end]).unwrap_or_default();
                let Some((cache, _)) = self.by_name.get_key_value(name) else { continue };
                if [ALL_CACHES, name].contains(&within) {
                    let key = KeyBytes::from(tag.get(end + 1..).unwrap_or_default());
                    keys.entry(cache).or_default().push(key.into());
                }
            }
        };
        tags.iter().for_each(|tag| tag.bytes().with_slice(&mut add));
        for (cache, keys) in keys {
            self.add_change(record, cache, &Change::Invalidate(keys));
        }
    }
}

fn schedule_in(declaration: &[u8]) -> Option<Cutover> {
    let field = fields::split(declaration).flatten().find(|field| field.kind == SCHEDULE)?;
    let (schedule, timezone) = field.read().ok()?;
    Cutover::new(schedule, timezone).ok()
}

/// Adds the other spellings under which a cache with this rule may hold the key's row.
fn add_spellings(rule: &KeyRule, key: &KeyBuf, others: &mut Vec<KeyBuf>) {
    key.bytes().with_slice(|given| {
        let canonical = rule.canonical(given);
        let plain = [Case::Sensitive, Case::Insensitive].map(|case| {
            rule.is_loosely_matched().then(|| rule.plain_spelling(given, case)).flatten()
        });
        let spellings =
            canonical.as_deref().into_iter().chain(plain.iter().flatten().map(Vec::as_slice));
        others
            .extend(spellings.filter(|it| *it != given).map(|it| KeyBuf::from(KeyBytes::from(it))));
    })
}

impl Catalog {
    pub fn has_cache(&self, cache: &str) -> bool {
        self.0.read().by_name.contains_key(cache)
    }

    /// Whether any rule of the cache takes this key.
    pub fn takes(&self, cache: &str, key: &[u8]) -> bool {
        self.0.read().spellings(cache).any(|spelling| match spelling {
            Spelling::Rule(rule) => rule.canonical(key).is_some(),
            Spelling::AsGiven | Spelling::Unknown => true,
        })
    }

    pub fn is_keyless(&self, cache: &str) -> bool {
        let is_keyless = |it: &Spelling| matches!(it, Spelling::Rule(rule) if rule.is_keyless());
        self.0.read().spellings(cache).any(is_keyless)
    }

    /// The first scheduled cutover after `time` of any cache whose keys these tags may name.
    pub fn next_cutover(&self, tags: &[Vec<u8>], time: Timestamp) -> Option<Timestamp> {
        let schedules = &self.0.read().schedules;
        if schedules.is_empty() {
            return None;
        }
        let families: BTreeSet<_> = tags.iter().map(|tag| TagId::of_family(tag)).collect();
        let named = families.iter().filter_map(|family| schedules.get(family)).flatten();
        named.filter_map(|cutover| cutover.next_after(time)).min()
    }

    /// The groups that follow this origin, or any.
    pub fn groups(&self, origin: Option<&str>) -> Vec<FollowGroup> {
        let is_wanted = |group: &&FollowGroup| origin.is_none_or(|origin| group.origin == origin);
        self.0.read().groups.iter().filter(is_wanted).cloned().collect()
    }

    /// The caches that have been followed on this origin, or on any.
    pub fn followed(&self, origin: Option<&str>) -> Vec<Arc<FollowedSet>> {
        let is_wanted = |set: &&Arc<FollowedSet>| origin.is_none_or(|origin| set.origin == origin);
        self.0.read().followed.iter().filter(is_wanted).cloned().collect()
    }

    /// The number of declarations known.
    pub fn len(&self) -> u64 {
        self.0.read().count
    }

    pub(super) fn read_to(&self) -> Position {
        self.0.read().read_to
    }

    pub(super) fn add_own(&self, declaration: &Declaration) {
        self.0.write().add(&declaration.bytes);
    }

    /// Takes in the store's answer to a request that was made at `asked_at`.
    pub(super) fn extend(&self, asked_at: Position, page: CatalogPage) {
        if page.end == asked_at {
            return;
        }
        let mut known = self.0.write();
        // If another answer has come meanwhile, this one may not join up with it, and is dropped.
        if known.read_to == asked_at {
            if page.end.epoch != asked_at.epoch {
                known.watched.clear();
                if known.count > CATALOG_SIZE {
                    *known = KnownCaches::default();
                }
            }
            page.declarations.iter().for_each(|declaration| known.add(declaration));
            known.read_to = page.end;
        }
    }

    /// Whether invalidating any key of this family marks all of it.
    pub(super) fn is_marked_whole(&self, family: TagId) -> bool {
        self.0.read().is_marked_whole(family)
    }

    /// A record of these changes with every spelling and mark, and how much of the catalog went into it.
    pub(super) fn record_of(&self, changes: &[(String, Change)]) -> (Record, Position) {
        let (known, mut record) = (self.0.read(), Record::default());
        changes.iter().for_each(|(cache, change)| known.add_change(&mut record, cache, change));
        record.family_marks.sort();
        record.family_marks.dedup();
        (record, known.read_to)
    }
}

#[cfg(test)]
#[test]
fn a_rule_that_only_a_later_release_can_read_makes_an_invalidation_a_cutover() {
    let change = Change::Invalidate(vec![KeyBuf::Plus(1)]);
    for (kind, expected) in
        [(0x7f, &change), (0xff, &Change::Cutover), (KEY_RULE, &Change::Cutover)]
    {
        let mut declaration = Declaration::new("c", None, None);
        fields::push(&mut declaration.bytes, kind, &(r#"{"type":"ulid"}"#, false));
        let catalog = Catalog::default();
        catalog.add_own(&declaration);
        assert_eq!(catalog.0.read().spell("c", &change), *expected);
    }
}

//! The `cache.NAME` tables, and the library caches that they describe.

use std::time::Duration;

use snowshed::{BoxError, Cache, Call, Loaded, Loader, Shed};
use snowshed_origins::{
    BigNumbers, Case, FollowedCache, KeyRule, KeySettings, KeyType, Kind, Origin, Source,
    SourceSettings, TagTemplates,
};

use super::defences::{ChangesConfig, CutoverConfig, FilterConfig, NOT_FOR_CLIENTS};
use super::digest::Digest;
use super::origin::OriginConfig;
use super::reader::{Place, Result, Setting, Table, configure};
use crate::body::Body;
use crate::routes::{Key, LoadedBy, Route};

const SETTINGS: &[&str] = &[
    "origin",
    "query",
    "path",
    "ttl",
    "jitter",
    "absent_ttl",
    "stale_for",
    "max_wait",
    "version",
    "many",
    "valid_until",
    "big_numbers",
    "key",
    "tags",
    "filter",
    "cutover",
    "changes",
    "follow",
    "reads",
];

/// A cache and the way it loads.
pub struct CacheConfig {
    /// The `NAME` of its table.
    pub name: String,
    /// Where the table stands.
    pub place: Place,
    /// Its origin's place in [`Config::origins`](super::Config::origins).
    pub origin: usize,
    /// Its query or path. `None` on a `client://` origin.
    pub source: Option<Source>,
    /// Its `key` table.
    pub key: KeyRule,
    /// Its `filter` table.
    pub filter: Option<FilterConfig>,
    /// Its `cutover` table.
    pub cutover: Option<CutoverConfig>,
    /// Its `changes` table.
    pub changes: Option<ChangesConfig>,
    /// Of its table and its origin's connection, and whether it is followed.
    pub(super) digest: Digest,
    is_sql: bool,
    is_followed: bool,
    tags: TagTemplates,
    ttl: Option<Duration>,
    jitter: Option<f64>,
    absent_ttl: Option<Duration>,
    stale_for: Option<Duration>,
    max_wait: Option<Duration>,
    version: Option<String>,
}

impl CacheConfig {
    pub(super) fn read(
        name: &str,
        setting: &Setting,
        origins: &[OriginConfig],
        last: &[Self],
    ) -> Result<Self> {
        let table = setting.table(SETTINGS)?;
        let names: Vec<_> = origins.iter().map(|origin| origin.name.as_str()).zip(0..).collect();
        let origin = table.need("origin")?.choice("origin", &names)?;
        let key =
            table.get("key", |key| KeyRule::new(&key_settings(key)?).map_err(|e| key.error(e)));
        let key = key?.unwrap_or_default();
        let loads_from = origins[origin].origin.as_ref();
        let is_sql = loads_from.is_some_and(|origin| origin.kind() != Kind::Http);
        let tags = table.get("tags", |tags| tag_templates(tags, &key, is_sql))?.unwrap_or_default();
        let is_followed = is_followed(&table, &origins[origin])?;
        let followed_as = is_followed.then(|| name.to_owned());
        let digest = Digest::of((setting.digest(), origins[origin].digest, is_followed));
        let source = match last.iter().find(|last| last.digest == digest) {
            Some(same) => same.source.clone(),
            None => loads_from
                .map(|origin| source(&table, origin, &key, &tags, followed_as))
                .transpose()?,
        };
        if source.is_none() {
            table.refuse(
                &["query", "path", "many", "valid_until", "big_numbers", "reads"],
                NOT_FOR_CLIENTS,
            )?;
        }
        let source_for =
            |setting: &Setting| source.as_ref().ok_or_else(|| setting.error(NOT_FOR_CLIENTS));
        Ok(Self {
            name: setting.checked_name("cache name", name)?,
            place: setting.place(),
            origin,
            key,
            filter: table.get("filter", |table| FilterConfig::read(table, source_for(table)?))?,
            cutover: table.get("cutover", |table| CutoverConfig::read(table, source.as_ref()))?,
            changes: table
                .get("changes", |table| ChangesConfig::read(table, source_for(table)?))?,
            digest,
            is_sql,
            is_followed,
            ttl: table.get("ttl", Setting::duration)?,
            jitter: table.get("jitter", |n| n.number(0.0..=1.0))?,
            absent_ttl: table.get("absent_ttl", Setting::duration_or_zero)?,
            stale_for: table.get("stale_for", Setting::duration_or_zero)?,
            max_wait: table.get("max_wait", Setting::duration)?,
            version: (table.get("version", |version| version.parsed("text or a number"))?)
                .map(|version: String| tags.version(&version))
                // Only a followed cache's values have the tags that its leader purges.
                .map(|version| if is_followed { version + " followed" } else { version }),
            source,
            tags,
        })
    }

    pub(super) fn followed(&self) -> Option<FollowedCache> {
        let source = self.source.clone().filter(|_| self.is_followed)?;
        Some(FollowedCache { name: self.name.clone(), source, has_filter: self.filter.is_some() })
    }

    pub(crate) fn route(
        &self,
        index: usize,
        shed: &Shed,
        origin: &snowshed::Origin,
    ) -> Result<Route> {
        let (version, rule) = match &self.source {
            Some(source) => (source.version(), source.key_rule()),
            None => (self.tags.version(""), self.key.clone()),
        };
        let builder = shed.cache(&self.name).origin(origin).version(version).key(rule);
        let mut builder =
            configure!(builder, self, [ttl, jitter, absent_ttl, stale_for, max_wait, version]);
        if let Some(filter) = &self.filter {
            builder = builder.filter(filter.build());
        }
        if let Some(cutover) = &self.cutover {
            builder = builder.cutover(cutover.build());
        }
        if let Some(changes) = &self.changes {
            builder = builder.changes(changes.build());
        }
        let (cache, loaded_by) = match self.source.clone().map(Bodies) {
            Some(rows) if self.is_sql => (builder.try_build_with(rows), LoadedBy::Sql),
            Some(answers) => (builder.try_build_with(answers), LoadedBy::Http),
            None => {
                (builder.try_build_without_loader(), LoadedBy::Client(self.tags.clone().into()))
            }
        };
        let cache: Cache<Key, Body> = cache.map_err(|error| self.place.error(error))?;
        Ok(Route::new(index, cache, self.key.clone(), loaded_by))
    }
}

fn is_followed(table: &Table, origin: &OriginConfig) -> Result<bool> {
    let flag = |setting: &Setting| match setting.flag()? {
        true if origin.follow.is_none() => Err(setting.error("set `follow = true` on its origin")),
        flag => Ok(flag),
    };
    Ok(table.get("follow", flag)?.unwrap_or(origin.follow.is_some()))
}

fn tag_templates(setting: &Setting, key: &KeyRule, has_columns: bool) -> Result<TagTemplates> {
    let tags = TagTemplates::new(&setting.list(Setting::word)?, key);
    let tags = tags.map_err(|error| setting.error(error))?;
    if !has_columns {
        tags.check_columns(&[]).map_err(|error| setting.error(error))?;
    }
    Ok(tags)
}

fn source(
    table: &Table,
    origin: &Origin,
    key: &KeyRule,
    tags: &TagTemplates,
    followed_as: Option<String>,
) -> Result<Source> {
    let (needed, misplaced, kind): (_, &[_], _) = match origin.kind() {
        Kind::Http => {
            ("path", &["query", "many", "valid_until", "big_numbers", "reads"], "an HTTP")
        }
        _ => ("query", &["path"], "a SQL"),
    };
    table
        .refuse(misplaced, format!("does not apply to {kind} origin, which loads by `{needed}`"))?;
    let big_numbers = [("number", BigNumbers::Number), ("string", BigNumbers::String)];
    let settings = SourceSettings {
        query: table.get("query", Setting::word)?,
        path: table.get("path", Setting::word)?,
        key: key.clone(),
        tags: tags.clone(),
        followed_as,
        reads: table.get("reads", |tables| tables.list(Setting::word))?,
        many: table.get("many", Setting::flag)?.unwrap_or_default(),
        valid_until: table.get("valid_until", Setting::word)?,
        big_numbers: (table.get("big_numbers", |form| form.choice("form", &big_numbers))?)
            .unwrap_or_default(),
    };
    let needed = table.need(needed)?;
    origin.source(&settings).map_err(|error| needed.error(error))
}

fn key_settings(setting: &Setting) -> Result<KeySettings> {
    let table =
        setting.table(&["name", "type", "min", "max", "pattern", "max_length", "case", "parts"])?;
    let types = [("text", KeyType::Text), ("int", KeyType::Int), ("uuid", KeyType::Uuid)];
    let cases = [("sensitive", Case::Sensitive), ("insensitive", Case::Insensitive)];
    let pattern = |pattern: &Setting| {
        let alone = KeySettings { pattern: Some(pattern.text()?), ..KeySettings::default() };
        KeyRule::new(&alone).map_err(|error| pattern.error(error)).and_then(|_| pattern.text())
    };
    Ok(KeySettings {
        name: table.get("name", Setting::word)?,
        kind: table.get("type", |kind| kind.choice("type", &types))?,
        min: table.get("min", |n| n.parsed("an integer"))?,
        max: table.get("max", |n| n.parsed("an integer"))?,
        pattern: table.get("pattern", pattern)?,
        max_length: table.get("max_length", |n| n.number(1..=snowshed::MAX_KEY_BYTES))?,
        case: table.get("case", |case| case.choice("case", &cases))?,
        parts: table.get("parts", |parts| parts.list(key_settings))?,
    })
}

/// A source whose rows are encoded once, as they are loaded.
struct Bodies(Source);

impl Loader<Key, Body> for Bodies {
    async fn load(
        &self,
        keys: &[Key],
        call: &Call,
    ) -> std::result::Result<Vec<Loaded<Body>>, BoxError> {
        let rows = self.0.load(keys, call).await?;
        Ok(rows.into_iter().map(|row| row.map(|plain| Body::new(&plain))).collect())
    }

    fn batch_size(&self) -> usize {
        self.0.batch_size()
    }

    fn takes_as_of(&self) -> bool {
        self.0.takes_as_of()
    }
}

//! One cache's ways to read its origin: rows by key, all keys, readiness and changes.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use snowshed::{BoxError, Call, Filter, Loaded, Loader, Scan};

use crate::census::{AddKey, Census};
use crate::error::bail;
use crate::follow::rules::part_tags;
#[cfg(feature = "http")]
use crate::http;
use crate::origin::Backend;
use crate::sql::template::{Template, Use};
use crate::{Error, KeyRule, Origin, TagTemplates, sql};

/// Part of every default `version`. Raise it when the same row starts to give another value.
const VALUE_FORMAT: u32 = 1;

/// How one cache loads its rows.
#[derive(Clone, Debug, Default)]
pub struct SourceSettings {
    /// SQL: one key's query, with `:key`, each part's `:name`, or `IN (:keys)`.
    pub query: Option<String>,
    /// HTTP: a path with `{key}`.
    pub path: Option<String>,
    /// The cache's keys.
    pub key: KeyRule,
    /// SQL: whether the value is an array of all the key's rows.
    pub many: bool,
    /// SQL: the column that says when a row must no longer be served.
    pub valid_until: Option<String>,
    /// SQL: how to write numbers that a double can't hold.
    pub big_numbers: BigNumbers,
    /// The tags of its values. Only those on an SQL origin can name columns.
    pub tags: TagTemplates,
    /// SQL: the cache's name, if it follows the database. Values then carry tags for their key's parts.
    pub followed_as: Option<String>,
    /// SQL: the tables that a followed query reads through functions. One that calls any needs this.
    pub reads: Option<Vec<String>>,
}

/// How to write integers beyond 2^53 and decimals of more than 15 digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum BigNumbers {
    /// As JSON numbers, with every digit.
    #[default]
    Number,
    /// As JSON strings, for readers that would round them.
    String,
}

/// Loads one cache's values by their canonical keys.
#[derive(Clone)]
pub struct Source(Lookup);

/// Lists all of a cache's keys, for its filter.
#[derive(Clone)]
pub struct KeyScan(Feed);

/// Asks whether a period's data is in.
#[derive(Clone)]
pub struct ReadyCheck(Feed);

/// Asks which keys have changed.
#[derive(Clone)]
pub struct ChangeFeed(Arc<sql::ChangeQuery>);

#[derive(Clone)]
enum Lookup {
    Sql(Arc<sql::Lookup>),
    #[cfg(feature = "http")]
    Http(Arc<http::Lookup>),
}

#[derive(Clone)]
enum Feed {
    Sql(Arc<sql::Lookup>, Arc<Template>),
    #[cfg(feature = "http")]
    Http(Arc<http::Lookup>, Arc<http::Path>),
}

impl Source {
    pub(crate) fn new(origin: &Origin, settings: &SourceSettings) -> Result<Self, Error> {
        Ok(Self(match &origin.0 {
            Backend::Sql(database) => Lookup::Sql(sql::Lookup::new(database, settings)?.into()),
            #[cfg(feature = "http")]
            Backend::Http(service) => Lookup::Http(http::Lookup::new(service, settings)?.into()),
        }))
    }

    /// A name for the query and the settings that shape its values, the same on every node.
    pub fn version(&self) -> String {
        let shape = match &self.0 {
            Lookup::Sql(lookup) => lookup.shape(),
            #[cfg(feature = "http")]
            Lookup::Http(lookup) => lookup.shape(),
        };
        let hash = xxhash_rust::xxh3::xxh3_64(format!("{VALUE_FORMAT} {shape}").as_bytes());
        self.tags().version(&format!("{hash:016x}"))
    }

    fn tags(&self) -> &TagTemplates {
        match &self.0 {
            Lookup::Sql(lookup) => &lookup.tags,
            #[cfg(feature = "http")]
            Lookup::Http(lookup) => &lookup.tags,
        }
    }

    /// Tries the query or path with made-up keys, and returns advice on settings that work badly.
    pub async fn check(&self) -> Result<Vec<String>, Error> {
        match &self.0 {
            Lookup::Sql(lookup) => {
                sql::row_security::check(&lookup.database, || lookup.check()).await
            }
            #[cfg(feature = "http")]
            Lookup::Http(lookup) => lookup.check().await,
        }
    }

    /// Has a database prepare the query, but not run it, and says why if it can't. `None` also stands for a
    /// database that is out of reach, and for an HTTP origin.
    pub async fn refusal(&self) -> Option<Error> {
        self.sql_lookup().ok()?.refusal().await
    }

    /// The rule to give the cache's [`key`](snowshed::CacheBuilder::key) setting.
    pub fn key_rule(&self) -> KeyRule {
        match &self.0 {
            Lookup::Sql(lookup) => lookup.rule.clone().loosely_matched(),
            #[cfg(feature = "http")]
            Lookup::Http(lookup) => lookup.rule.clone(),
        }
    }

    /// The scan that a filter's `keys` describes.
    pub fn key_scan(&self, query_or_path: &str) -> Result<KeyScan, Error> {
        self.feed(query_or_path, Use::Scan).map(KeyScan)
    }

    /// The check that a cutover's `ready` describes.
    pub fn ready_check(&self, query_or_path: &str) -> Result<ReadyCheck, Error> {
        self.feed(query_or_path, Use::Ready).map(ReadyCheck)
    }

    /// The feed that the `query` of `changes` describes.
    pub fn change_feed(&self, query: &str) -> Result<ChangeFeed, Error> {
        let Lookup::Sql(lookup) = &self.0 else { bail!("`changes` is only for SQL origins") };
        Ok(ChangeFeed(
            sql::ChangeQuery::new(lookup.clone(), lookup.template(query, Use::Changes)?).into(),
        ))
    }

    pub(crate) fn sql_lookup(&self) -> Result<&Arc<sql::Lookup>, Error> {
        let Lookup::Sql(lookup) = &self.0 else { bail!("`follow` is only for SQL origins") };
        Ok(lookup)
    }

    fn feed(&self, text: &str, purpose: Use) -> Result<Feed, Error> {
        Ok(match &self.0 {
            Lookup::Sql(lookup) => Feed::Sql(lookup.clone(), lookup.template(text, purpose)?),
            #[cfg(feature = "http")]
            Lookup::Http(lookup) => {
                Feed::Http(lookup.clone(), http::Path::without_key(text)?.into())
            }
        })
    }
}

impl Loader<Vec<u8>, Vec<u8>> for Source {
    async fn load(&self, keys: &[Vec<u8>], call: &Call) -> Result<Vec<Loaded<Vec<u8>>>, BoxError> {
        let outcomes = match &self.0 {
            Lookup::Sql(lookup) => part_tags::add(lookup, keys, lookup.load(keys, call).await?),
            #[cfg(feature = "http")]
            Lookup::Http(lookup) => lookup.load(keys, call).await?,
        };
        Ok(self.tags().apply_to_batch(keys, outcomes, call)?)
    }

    fn batch_size(&self) -> usize {
        match &self.0 {
            Lookup::Sql(lookup) => lookup.pace.batch_size(),
            #[cfg(feature = "http")]
            Lookup::Http(_) => 1,
        }
    }

    fn takes_as_of(&self) -> bool {
        match &self.0 {
            Lookup::Sql(lookup) => lookup.query.template.takes_time(),
            #[cfg(feature = "http")]
            Lookup::Http(lookup) => lookup.path.takes_as_of(),
        }
    }
}

impl KeyScan {
    /// A filter of these keys. It lets through those that may be another spelling of a row's key.
    pub fn filter(&self) -> Filter<Vec<u8>> {
        let (rule, text) = match &self.0 {
            Feed::Sql(lookup, query) => (&lookup.rule, &query.text),
            #[cfg(feature = "http")]
            Feed::Http(lookup, path) => (&lookup.rule, &path.text),
        };
        let scan = self.clone();
        // A snapshot from a narrower query or key rule would hide rows.
        let filter =
            Filter::new(move |keys: Scan<Vec<u8>>, call| scan.run(move |key| keys.add(key), call))
                .version(format_args!("{} {text}", serde_json::json!(rule.settings())));
        match self.0.clone() {
            Feed::Sql(lookup, _) if rule.has_text() => {
                filter.covers(move |key| lookup.is_spelt_as_its_row(key))
            }
            _ => filter,
        }
    }

    /// Gives each canonical key to `add` as it arrives. After an error they must not be used.
    pub fn run<F: FnMut(&[u8]) + Send + 'static>(
        &self,
        add: F,
        call: Call,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<F> {
        self.clone().scan(Box::new(add), u64::MAX, call)
    }

    /// Reads the first keys, and checks that a filter of them would hide no row.
    pub async fn check(&self) -> Result<(), Error> {
        self.clone().scan(Box::new(|_| {}), 1000, unbudgeted()).await
    }

    async fn scan(self, add: AddKey, limit: u64, call: Call) -> Result<(), Error> {
        match &self.0 {
            Feed::Sql(lookup, query) => {
                lookup.scan(query, Census::new(&lookup.rule, add, limit), &call).await
            }
            #[cfg(feature = "http")]
            Feed::Http(lookup, path) => {
                lookup.scan(path, Census::new(&lookup.rule, add, limit), &call).await
            }
        }
    }
}

impl ReadyCheck {
    /// Whether the data for [`Call::as_of`] is in.
    pub fn run(&self, call: Call) -> impl Future<Output = Result<bool, Error>> + Send + use<> {
        let feed = self.0.clone();
        async move {
            match &feed {
                Feed::Sql(lookup, query) => lookup.ready(query, &call).await,
                #[cfg(feature = "http")]
                Feed::Http(lookup, path) => lookup.ready(path, &call).await,
            }
        }
    }

    /// Asks once, and accepts either answer.
    pub async fn check(&self) -> Result<(), Error> {
        self.run(unbudgeted()).await.map(drop)
    }
}

impl ChangeFeed {
    /// The canonical keys that changed since `since`, each with the time of its change.
    pub fn run(
        &self,
        since: Timestamp,
        call: Call,
    ) -> impl Future<Output = Result<Vec<(Vec<u8>, Timestamp)>, Error>> + Send + use<> {
        let query = self.0.clone();
        async move { query.run(since, &call).await }
    }

    /// Asks for the changes since now, and checks that the zone of their times is known.
    pub async fn check(&self) -> Result<(), Error> {
        self.0.check(&unbudgeted()).await
    }
}

/// A call for work that no cache asked for.
pub(crate) fn unbudgeted() -> Call {
    Call::new(Timestamp::now(), ())
}

//! One cache's query on a database, and what the database says about its columns.

use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::RwLock;
use snowshed::{Call, Loaded};

use super::Database;
use super::description::{ComparedColumn, Description};
use super::pace::Pace;
use super::query::Query;
use super::row::Scalar;
use super::template::{Template, Use};
use crate::KeyPart;
use crate::error::{Fault, bail};
use crate::source::unbudgeted;
use crate::{BigNumbers, Error, KeyRule, SourceSettings, TagTemplates};

/// How soon a change to the type of a key column is noticed, if no error shows it first.
const DESCRIPTION_LIFE: Duration = Duration::from_secs(30);

/// One cache's query on a database.
pub(crate) struct Lookup {
    pub(crate) database: Arc<Database>,
    pub(crate) query: Query,
    pub(crate) rule: KeyRule,
    pub(super) many: bool,
    valid_until: Option<String>,
    pub(super) big_numbers: BigNumbers,
    pub(crate) tags: TagTemplates,
    pub(crate) followed_as: Option<String>,
    pub(crate) reads: Option<Vec<String>>,
    /// The last one, which is kept while the database can't give another.
    description: RwLock<Option<Arc<Description>>>,
    pub(crate) pace: Pace,
    respelt_warning: Once,
    pub(super) replica_warning: Once,
}

impl Lookup {
    pub(crate) fn new(database: &Arc<Database>, settings: &SourceSettings) -> Result<Self, Error> {
        let (Some(query), None) = (&settings.query, &settings.path) else {
            bail!("a cache on an SQL origin needs a `query`, and no `path`");
        };
        let query = Query::new(query, database.kind, &settings.key)?;
        let pace = Pace::new(query.simple.is_some(), database.kind);
        Ok(Self {
            database: database.clone(),
            query,
            rule: settings.key.clone(),
            many: settings.many,
            valid_until: settings.valid_until.clone(),
            big_numbers: settings.big_numbers,
            tags: settings.tags.clone(),
            followed_as: settings.followed_as.clone(),
            reads: settings.reads.clone(),
            description: RwLock::default(),
            pace,
            respelt_warning: Once::new(),
            replica_warning: Once::new(),
        })
    }

    pub(crate) fn template(&self, query: &str, purpose: Use) -> Result<Arc<Template>, Error> {
        Template::parse(query, self.database.kind, purpose).map(Arc::new)
    }

    /// Everything that decides what a key's value is.
    pub(crate) fn shape(&self) -> String {
        let zone = self.database.zone.as_ref().and_then(|zone| zone.iana_name());
        let Self { many, valid_until, big_numbers, .. } = self;
        let query = (&self.query.template.text, &self.query.parts);
        let shape = (query, crate::key::spelling(&self.rule), many, valid_until, big_numbers, zone);
        match &self.followed_as {
            // Such values carry tags, and a change to what the query reads must reach them.
            Some(cache) => serde_json::json!((shape, cache, &self.reads)).to_string(),
            None => serde_json::json!(shape).to_string(),
        }
    }

    /// Checks the names of the query's columns, and finds `valid_until` among them.
    pub(super) fn check_columns(&self, names: &[String]) -> Result<Option<usize>, Error> {
        if names.is_empty() {
            bail!("the query returns no column");
        }
        if let Some((_, name)) =
            names.iter().enumerate().find(|(at, name)| names[..*at].contains(name))
        {
            bail!("the query returns two columns named `{name}`; rename one with `AS`");
        }
        self.tags.check_columns(names)?;
        let Some(wanted) = &self.valid_until else { return Ok(None) };
        let exact = names.iter().position(|name| name == wanted);
        match exact.or_else(|| names.iter().position(|name| name.eq_ignore_ascii_case(wanted))) {
            None => bail!(
                "`valid_until` is `{wanted}`, but the query returns only {}",
                names.join(", ")
            ),
            found => Ok(found),
        }
    }

    pub(super) async fn describe(&self, call: &Call) -> Result<Arc<Description>, Error> {
        let known = self.description.read().clone();
        match known.filter(|known| known.asked.elapsed() < DESCRIPTION_LIFE) {
            Some(known) => Ok(known),
            None => self.describe_anew(call).await,
        }
    }

    pub(super) async fn describe_anew(&self, call: &Call) -> Result<Arc<Description>, Error> {
        let description = Arc::new(self.ask_for_description(call).await?);
        *self.description.write() = Some(description.clone());
        Ok(description)
    }

    /// Whether a row's spelling of its key is `key`, to the rule.
    pub(super) fn spells(&self, spelt: &[u8], key: &[u8]) -> bool {
        spelt == key || self.rule.canonical(spelt).is_some_and(|canonical| *canonical == *key)
    }

    /// Whether a row that the database matches to this canonical key is sure to spell it the same way.
    pub(crate) fn is_spelt_as_its_row(&self, key: &[u8]) -> bool {
        let description = self.description.read();
        let Some(description) = &*description else { return false };
        description.unseen.is_empty()
            && description.columns.iter().all(|column| self.matches_only_itself(column, key))
    }

    pub(super) fn matches_only_itself(&self, compared: &ComparedColumn, key: &[u8]) -> bool {
        let part = &self.rule.parts()[compared.part];
        let text = self.rule.split(key).nth(compared.part).unwrap_or_default();
        !matches!(part, KeyPart::Text { .. })
            || compared.column.matches_only_itself(self.database.kind, part, text)
    }

    pub(super) fn warn_of_spelling(&self) {
        self.respelt_warning.call_once(|| {
            tracing::warn!(
                query = self.query.template.text,
                "the database matches several spellings to one key, so some answers are served but not \
                 cached; the key's `type` or `case` can make the spellings one"
            );
        });
    }

    pub(crate) async fn refusal(&self) -> Option<Error> {
        self.database.clone().identify(unbudgeted()).await.ok()?;
        let error = self.describe_anew(&unbudgeted()).await.err()?;
        (!matches!(error.fault, Fault::Lost | Fault::Silent)).then_some(error)
    }

    pub(crate) async fn check(self: &Arc<Self>) -> Result<Vec<String>, Error> {
        let call = unbudgeted();
        let description = self.describe_anew(&call).await?;
        let mut advice = Vec::new();
        for ComparedColumn { part, name, column, .. } in &description.columns {
            let (is_alone, part) = (
                self.query.parts.iter().filter(|it| *it == part).count() == 1,
                &self.rule.parts()[*part],
            );
            let better = match (part, column.scalar) {
                // No one type suits both columns of `id = :key OR name = :key`.
                (_, Scalar::Int | Scalar::Uuid) if !is_alone => continue,
                (KeyPart::Int(_), Scalar::Uuid) | (KeyPart::Uuid, Scalar::Int) => {
                    bail!(
                        "the key's `type` doesn't fit the column `{name}`, so no row can be found"
                    )
                }
                (KeyPart::Text { .. }, Scalar::Int) => "type = \"int\"",
                (KeyPart::Text { .. }, Scalar::Uuid) => "type = \"uuid\"",
                (KeyPart::Text { caseless: false, .. }, _) if column.caseless => {
                    "case = \"insensitive\""
                }
                _ => continue,
            };
            advice.push(format!(
                "the column `{name}` takes several spellings of a key; set `{better}` in `key`, so that \
                 they share one entry and an invalidation of any reaches it"
            ));
        }
        advice.dedup();
        if !description.unseen.is_empty() {
            advice.push(
                "no column shows how the query matches its text key, so only keys in lower case, \
                 without accents or outer spaces, are cached; compare it with a column, as in \
                 `name = :key`, or set its `type` or `case`"
                    .into(),
            );
        }
        // Some errors, such as a missing grant, show only when the query runs.
        let example = crate::key::example(&self.rule, 1);
        let mut parts: Vec<_> = self.rule.split(&example).collect();
        for slot in description.slots.iter() {
            match slot.column.scalar {
                Scalar::Uuid => parts[slot.part] = b"00000000-0000-0000-0000-000000000000",
                Scalar::Date | Scalar::Time => parts[slot.part] = b"2000-01-01",
                _ => {}
            }
        }
        if let [Loaded::Failed(error)] = &self.load(&[parts.join(&b':')], &call).await?[..] {
            if self.rule.is_keyless() {
                bail!("{error}");
            }
            advice.push(format!("for a made-up key, {error}"));
        }
        Ok(advice)
    }
}

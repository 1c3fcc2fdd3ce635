//! One cache's query on a database, and what the database says about its columns.

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use snowshed::{Call, Loaded};

use super::load::NOT_THE_KEY;
use super::row::Scalar;
use super::template::{Template, Use};
use super::{Database, Description, KeyColumn, key_columns, spelling};
use crate::error::bail;
use crate::key::Part;
use crate::source::unbudgeted;
use crate::{BigNumbers, Error, KeyRule, SourceSettings};

/// How soon a change to the type of a key column is noticed, if no error shows it first.
const DESCRIPTION_LIFE: Duration = Duration::from_secs(30);

/// One cache's query on a database.
pub(crate) struct Lookup {
    pub(crate) database: Arc<Database>,
    pub(crate) query: Arc<Template>,
    pub(crate) rule: KeyRule,
    pub(super) many: bool,
    valid_until: Option<String>,
    pub(super) big_numbers: BigNumbers,
    description: Mutex<Option<(Arc<Description>, Instant)>>,
    /// From the last description, and kept while the database can't give another.
    key_columns: RwLock<Vec<KeyColumn>>,
    pub(super) respelt_warning: Once,
}

impl Lookup {
    pub(crate) fn new(database: &Arc<Database>, settings: &SourceSettings) -> Result<Self, Error> {
        let (Some(query), None) = (&settings.query, &settings.path) else {
            bail!("a cache on an SQL origin needs a `query`, and no `path`");
        };
        Ok(Self {
            database: database.clone(),
            query: Template::parse(query, database.kind, Use::Load)?.into(),
            rule: settings.key.clone(),
            many: settings.many,
            valid_until: settings.valid_until.clone(),
            big_numbers: settings.big_numbers,
            description: Mutex::default(),
            key_columns: RwLock::default(),
            respelt_warning: Once::new(),
        })
    }

    pub(crate) fn template(&self, query: &str, purpose: Use) -> Result<Arc<Template>, Error> {
        Template::parse(query, self.database.kind, purpose).map(Arc::new)
    }

    /// Everything that decides what a key's value is.
    pub(crate) fn shape(&self) -> String {
        let zone = self.database.zone.as_ref().and_then(|zone| zone.iana_name());
        let Self { many, valid_until, big_numbers, .. } = self;
        let shape = (&self.query.text, self.rule.spelling(), many, valid_until, big_numbers, zone);
        serde_json::json!(shape).to_string()
    }

    /// Checks the names of the query's columns, and finds `valid_until` among them.
    pub(super) fn check_columns(&self, names: &[String]) -> Result<Option<usize>, Error> {
        let parts = self.rule.parts();
        if names.len() < parts {
            bail!(
                "the query must return the key's {parts} column(s) first, but returns {}",
                names.len()
            );
        }
        if let Some((_, name)) =
            names.iter().enumerate().find(|(at, name)| names[..*at].contains(name))
        {
            bail!("the query returns two columns named `{name}`; rename one with `AS`");
        }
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
        if let Some((description, learnt)) = &*self.description.lock()
            && learnt.elapsed() < DESCRIPTION_LIFE
        {
            return Ok(description.clone());
        }
        let mut description = self.database.describe(&self.query, self.rule.parts(), call).await?;
        self.check_columns(&description.names)?;
        key_columns::check(&self.query, self.database.kind, &mut description)?;
        let description = Arc::new(description);
        self.key_columns.write().clone_from(&description.keys);
        *self.description.lock() = Some((description.clone(), Instant::now()));
        Ok(description)
    }

    /// Whether a row that the database matches to this canonical key would spell it the same way.
    pub(crate) fn is_spelt_as_its_row(&self, key: &[u8]) -> bool {
        let (kind, columns) = (self.database.kind, self.key_columns.read());
        self.rule.parts.iter().zip(self.rule.split(key)).enumerate().all(|(index, (part, text))| {
            match (part, columns.get(index)) {
                (Part::Int(_) | Part::Uuid, _) => true,
                (_, Some(column)) => {
                    let has_other_cases = column.caseless
                        && !part.is_caseless()
                        && text.iter().any(u8::is_ascii_alphabetic);
                    let has_other_forms = column.loose && !text.is_ascii();
                    !has_other_cases
                        && !has_other_forms
                        && spelling::is_exact(kind, column.scalar, text)
                }
                (_, None) => spelling::is_exact_in_usual_columns(kind, text),
            }
        })
    }

    /// How an integer or UUID column writes this text key, if differently and the column may be one.
    pub(crate) fn row_spelling(&self, key: &[u8]) -> Option<Vec<u8>> {
        let [Part::Text { .. }] = self.rule.parts[..] else { return None };
        let column = self.key_columns.read().first().map(|column| column.scalar);
        let written = [Scalar::Int, Scalar::Uuid]
            .into_iter()
            .filter(|scalar| column.is_none_or(|known| known == *scalar || known == Scalar::Other))
            .find_map(|scalar| spelling::admit(self.database.kind, scalar, key))?;
        self.rule.canonical(&written).filter(|written| **written != *key).map(Into::into)
    }

    pub(super) fn forget_description(&self) {
        self.description.lock().take();
    }

    pub(crate) async fn check(self: &Arc<Self>) -> Result<Vec<String>, Error> {
        let call = unbudgeted();
        let description = self.describe(&call).await?;
        let mut advice = Vec::new();
        let columns = description.keys.iter().zip(&description.names);
        for (part, (column, name)) in self.rule.parts.iter().zip(columns) {
            let better = match (part, column.scalar) {
                (Part::Int(_), Scalar::Uuid) | (Part::Uuid, Scalar::Int) => {
                    bail!(
                        "the key's `type` doesn't fit the column `{name}`, so no row can be found"
                    )
                }
                (Part::Text { .. }, Scalar::Int) => "type = \"int\"",
                (Part::Text { .. }, Scalar::Uuid) => "type = \"uuid\"",
                (Part::Text { caseless: false, .. }, _) if column.caseless => {
                    "case = \"insensitive\""
                }
                _ => continue,
            };
            advice.push(format!(
                "the column `{name}` takes several spellings of a key; set `{better}` in `key`, so that \
                 they share one entry and an invalidation of any reaches it"
            ));
        }
        // Some errors, such as a missing grant, show only when the query runs.
        for example in (0..3).map(|number| self.rule.example(number)) {
            let parts = description.keys.iter().zip(self.rule.split(&example));
            let parts = parts.map(|(column, text)| match column.scalar {
                Scalar::Uuid => b"00000000-0000-0000-0000-000000000000",
                Scalar::Date => &b"2000-01-01"[..],
                _ => text,
            });
            let key = parts.collect::<Vec<_>>().join(&b':');
            if let [Loaded::Failed(error)] = &self.load(&[key], &call).await?[..]
                && error.to_string() == NOT_THE_KEY
            {
                bail!("{NOT_THE_KEY}");
            }
        }
        Ok(advice)
    }
}

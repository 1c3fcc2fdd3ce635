//! A filter's scan. A filter holds one spelling of each key, so the scan fails wherever the database
//! would match a row to another spelling that the filter judges.

use std::sync::Arc;

use snowshed::{Call, Loaded};

use super::batch::NEVER_KEPT;
use super::row::{Row, Scalar};
use super::spelling::without_accents;
use super::template::Template;
use super::time::Zone;
use super::{Lookup, Sink, Statement};
use crate::Error;
use crate::census::Census;
use crate::error::bail;
use crate::key::Part;

impl Lookup {
    pub(crate) async fn scan(
        self: &Arc<Self>,
        query: &Arc<Template>,
        census: Census,
        call: &Call,
    ) -> Result<(), Error> {
        let description = self.describe(call).await?;
        let mut loose = Vec::new();
        for (index, (part, column)) in self.rule.parts.iter().zip(&description.keys).enumerate() {
            // Today's rows don't settle it: `José` may be inserted and announced after the scan.
            if column.loose && !part.is_visible_ascii() {
                bail!(
                    "the column `{}` may ignore accents or trailing spaces, so a filter would hide \
                     rows; if its keys are ASCII without spaces, give the key `pattern = \"[!-~]+\"`",
                    description.names[index]
                );
            }
            loose.extend((column.loose && matches!(part, Part::Text { .. })).then_some(index));
        }
        let keys = Keys { census, loose, key: Vec::new(), lettered: None, accented: None };
        let keys =
            self.database.query(Statement::without_keys(query, call.as_of()), keys, call).await?;
        keys.census.finish()?;
        // The filter lets every other spelling of these through.
        if description.keys.iter().all(|key| matches!(key.scalar, Scalar::Int | Scalar::Uuid)) {
            return Ok(());
        }
        // A subquery may ignore more than the description shows.
        if let Some(key) = &keys.lettered
            && (self.respells(&key.to_ascii_lowercase(), key, call).await?
                || self.respells(&key.to_ascii_uppercase(), key, call).await?)
        {
            bail!(
                "the database matches keys whatever their case, so a filter would hide rows; give the \
                 key `case = \"insensitive\"`, or `type = \"uuid\"` if it is one"
            );
        }
        if let Some(key) = &keys.accented
            && self.respells(without_accents(key).as_bytes(), key, call).await?
        {
            bail!("the query matches keys whatever their accents, so a filter would hide rows");
        }
        Ok(())
    }

    /// Whether `other` is another key than `key` to the rule, and gets a row that is spelt otherwise.
    async fn respells(
        self: &Arc<Self>,
        other: &[u8],
        key: &[u8],
        call: &Call,
    ) -> Result<bool, Error> {
        let own = self.rule.canonical(key);
        let Some(other) = self.rule.canonical(other).filter(|other| Some(other) != own.as_ref())
        else {
            return Ok(false);
        };
        let outcome = self.load(&[other.into()], call).await?;
        Ok(matches!(outcome[..], [Loaded::RowUntil(_, until)] if until == NEVER_KEPT))
    }
}

struct Keys {
    census: Census,
    /// The columns that must hold only visible ASCII.
    loose: Vec<usize>,
    key: Vec<u8>,
    /// Keys to try the query on: one with a letter, an upper-case one if any has; one with an accent.
    lettered: Option<Vec<u8>>,
    accented: Option<Vec<u8>>,
}

impl Keys {
    fn sample(&mut self) {
        let upper = |key: &[u8]| key.iter().any(u8::is_ascii_uppercase);
        let better = match &self.lettered {
            None => self.key.iter().any(u8::is_ascii_alphabetic),
            Some(sample) => !upper(sample) && upper(&self.key),
        };
        if better && self.census.rule.canonical(&self.key).is_some() {
            self.lettered = Some(self.key.clone());
        }
        if self.accented.is_none() && !self.key.is_ascii() && without_accents(&self.key).is_ascii()
        {
            self.accented = Some(self.key.clone());
        }
    }
}

impl Sink for Keys {
    fn start(&mut self, names: &[String], _: &Zone) -> Result<(), Error> {
        let (parts, columns) = (self.census.rule.parts(), names.len());
        if columns != parts {
            bail!(
                "the filter's `keys` must return just the key's {parts} column(s), but returns {columns}"
            );
        }
        Ok(())
    }

    fn row(&mut self, row: &Row) -> Result<(), Error> {
        if row.spell_key(&self.census.rule.parts, &mut self.key) {
            let is_odd = |&index: &usize| {
                let part = self.census.rule.split(&self.key).nth(index);
                !part.unwrap_or_default().iter().all(u8::is_ascii_graphic)
            };
            if self.loose.iter().any(is_odd) {
                bail!(
                    "a row's key has a space or is not ASCII, against the key's `pattern`; the \
                     database may match it to other keys, so a filter would hide it"
                );
            }
            self.census.count(&self.key);
            self.sample();
        }
        if self.census.is_full() { Err(Error::enough()) } else { Ok(()) }
    }
}

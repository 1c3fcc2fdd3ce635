//! A filter's scan. A filter holds one spelling of each key, so the scan fails wherever the database
//! would match a row to another spelling that the filter judges.

use std::sync::Arc;

use snowshed::Call;

use super::description::{ComparedColumn, Description};
use super::row::Row;
use super::template::Template;
use super::time::Zone;
use super::{Ignores, Lookup, Sink, Statement};
use crate::Error;
use crate::KeyPart;
use crate::census::Census;
use crate::error::bail;

impl Lookup {
    pub(crate) async fn scan(
        self: &Arc<Self>,
        query: &Arc<Template>,
        census: Census,
        call: &Call,
    ) -> Result<(), Error> {
        let description = self.describe(call).await?;
        self.check_for_filter(&description)?;
        let keys = Keys { census, description, zone: Zone::default(), key: Vec::new() };
        // This spares a replica the whole scan, which would fail at its end.
        self.database.require_primary(call).await?;
        let statement = Statement::without_keys(query, call.as_of());
        self.database.read_from_primary(statement, keys, call).await?.census.finish()
    }

    /// Today's rows don't settle this: `José` may be inserted and announced after the scan.
    fn check_for_filter(&self, description: &Description) -> Result<(), Error> {
        let parts = self.rule.parts().iter().enumerate();
        for (index, part) in parts.filter(|(_, part)| matches!(part, KeyPart::Text { .. })) {
            let columns = description.columns.iter().filter(|column| column.part == index);
            match columns.max_by_key(|compared| compared.column.ignores) {
                Some(ComparedColumn { name, column, .. })
                    if column.ignores == Ignores::Accents
                        && !crate::key::is_visible_ascii(part) =>
                {
                    bail!(
                        "the column `{name}` may ignore accents or trailing spaces, so a filter would \
                         hide rows; if its keys are ASCII without spaces, give the key \
                         `pattern = \"[!-~]+\"`"
                    )
                }
                Some(compared)
                    if compared.column.ignores < Ignores::Anything
                        && !description.unseen.contains(&index) => {}
                _ => bail!(
                    "the query may match a text key to rows that spell it in any way, so a filter \
                     would hide rows; compare the key with a column, as in `name = :key`"
                ),
            }
        }
        Ok(())
    }
}

struct Keys {
    census: Census,
    description: Arc<Description>,
    zone: Zone,
    key: Vec<u8>,
}

impl Keys {
    /// Fails if the database would match the row at hand to another key than its own.
    fn check_spelling(&self) -> Result<(), Error> {
        let rule = &self.census.rule;
        for ComparedColumn { part, column, .. } in &self.description.columns {
            let KeyPart::Text { caseless, .. } = rule.parts()[*part] else { continue };
            let text = rule.split(&self.key).nth(*part).unwrap_or_default();
            if column.ignores == Ignores::Accents && !text.iter().all(u8::is_ascii_graphic) {
                bail!(
                    "a row's key has a space or is not ASCII, against the key's `pattern`; the \
                     database may match it to other keys, so a filter would hide it"
                );
            }
            if column.caseless && !caseless && text.iter().any(u8::is_ascii_alphabetic) {
                bail!(
                    "the database matches keys whatever their case, so a filter would hide rows; give \
                     the key `case = \"insensitive\"`, or `type = \"uuid\"` if it is one"
                );
            }
        }
        Ok(())
    }
}

impl Sink for Keys {
    fn start(&mut self, names: &[String], zone: &Zone) -> Result<(), Error> {
        self.zone.clone_from(zone);
        let (parts, columns) = (self.census.rule.parts().len(), names.len());
        if columns != parts {
            bail!(
                "the filter's `keys` must return just the key's {parts} column(s), but returns {columns}"
            );
        }
        Ok(())
    }

    fn row(&mut self, row: &Row) -> Result<(), Error> {
        if row.spell_key(self.census.rule.parts(), &self.zone, &mut self.key) {
            self.check_spelling()?;
            self.census.count(&self.key);
        }
        if self.census.is_full() { Err(Error::enough()) } else { Ok(()) }
    }
}

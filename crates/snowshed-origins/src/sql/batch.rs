//! Gathers the rows of one statement into its keys' values. A bad row fails only its own key, and
//! memory is bounded for each key and for the batch.

use std::sync::Arc;

use foldhash::HashMap;
use jiff::Timestamp;
use snowshed::{Call, Loaded};

use super::description::Description;
use super::json::Writer;
use super::row::Row;
use super::time::Zone;
use super::{Lookup, Sink};
use crate::error::bail;
use crate::{Error, MAX_VALUE_BYTES};

const MAX_ROWS_PER_KEY: usize = 100_000;

/// What says which key a row is for.
pub(super) enum Owners {
    /// The statement has one key.
    Single,
    /// The row ends with its key's number.
    Numbered,
    /// The mark of the row's key columns. No two keys have the same.
    Marked(HashMap<Vec<u8>, usize>),
}

/// One key's rows.
#[derive(Default)]
pub(super) struct Value {
    key: Vec<u8>,
    rows: usize,
    /// Whether it has rows with a simple query's key columns, and whether any spells the key otherwise.
    pub(super) shows_spelling: bool,
    pub(super) is_respelt: bool,
    json: Vec<u8>,
    until: Option<Timestamp>,
    error: Option<Error>,
}

pub(super) struct Batch {
    lookup: Arc<Lookup>,
    description: Arc<Description>,
    owners: Owners,
    pub(super) values: Vec<Value>,
    /// Whether some row's mark is no key's. It may then belong to any of them.
    pub(super) has_strays: bool,
    /// The number of the user's own columns.
    width: usize,
    writer: Writer,
    valid_until: Option<usize>,
    call: Call,
    /// Buffers for the row at hand.
    spelt: Vec<u8>,
    mark: Vec<u8>,
    object: Vec<u8>,
}

impl Batch {
    pub(super) fn new<'a>(
        lookup: &Arc<Lookup>,
        description: &Arc<Description>,
        keys: impl Iterator<Item = &'a [u8]>,
        owners: Owners,
        call: &Call,
    ) -> Self {
        Self {
            lookup: lookup.clone(),
            description: description.clone(),
            owners,
            values: keys.map(|key| Value { key: key.into(), ..Value::default() }).collect(),
            has_strays: false,
            width: 0,
            writer: Writer::default(),
            valid_until: None,
            call: call.clone(),
            spelt: Vec::new(),
            mark: Vec::new(),
            object: Vec::new(),
        }
    }

    fn key_columns(&self) -> usize {
        self.description.all_keys.as_ref().map_or(0, |_| self.description.slots.len())
    }

    /// Finds the row's key, and leaves its key columns in `spelt`.
    fn owner_of(&mut self, row: &Row) -> Option<usize> {
        self.spelt.clear();
        self.mark.clear();
        let slots = &self.description.slots[..self.key_columns()];
        let text =
            |at: usize| row.get(self.width + at).spelling(&slots[at].rule, &self.writer.zone);
        for (index, slot) in slots.iter().enumerate() {
            self.spelt.extend((index > 0).then_some(b':'));
            self.spelt.extend_from_slice(&text(slots.iter().position(|it| it.part == index)?));
            if let Owners::Marked(_) = self.owners {
                slot.mark(self.lookup.database.kind, &text(index), &mut self.mark)?;
            }
        }
        match &self.owners {
            Owners::Single => Some(0),
            Owners::Numbered => {
                let number = str::from_utf8(row.get(row.len() - 1).text).ok()?;
                number.parse::<usize>().ok()?.checked_sub(1)
            }
            Owners::Marked(keys) => keys.get(&self.mark).copied(),
        }
    }

    fn add(&mut self, index: usize, row: &Row) -> Result<(), Error> {
        let (value, many) = (&mut self.values[index], self.lookup.many);
        if !many && value.rows > 1 {
            bail!(
                "the query returned more than one row for this key; set `many = true` to get them all"
            );
        }
        self.object.clear();
        if many {
            self.object.push(if value.rows == 1 { b'[' } else { b',' });
        }
        self.writer.object(row, &mut self.object)?;
        if value.rows > MAX_ROWS_PER_KEY || value.json.len() + self.object.len() >= MAX_VALUE_BYTES
        {
            bail!("the value has more than {MAX_ROWS_PER_KEY} rows or is larger than 16 MiB");
        }
        if let Some(column) = self.valid_until {
            let until = self.writer.zone.instant(row.get(column));
            let until = until.map_err(|error| error.context("`valid_until`"))?;
            value.until = value.until.into_iter().chain(until).min();
        }
        value.json.extend_from_slice(&self.object);
        Ok(())
    }
}

impl Sink for Batch {
    fn start(&mut self, names: &[String], zone: &Zone) -> Result<(), Error> {
        let added = self.key_columns() + usize::from(matches!(self.owners, Owners::Numbered));
        self.width = names.len() - added;
        self.valid_until = self.lookup.check_columns(&names[..self.width])?;
        self.writer = Writer::new(&names[..self.width], zone, self.lookup.big_numbers);
        for value in self.values.iter_mut().filter(|value| value.rows > 0) {
            *value = Value { key: std::mem::take(&mut value.key), ..Value::default() };
        }
        Ok(())
    }

    fn row(&mut self, row: &Row) -> Result<(), Error> {
        let Some(index) = self.owner_of(row) else {
            self.has_strays = true;
            return Ok(());
        };
        let has_key_columns = self.key_columns() > 0;
        let value = &mut self.values[index];
        value.rows += 1;
        value.shows_spelling = has_key_columns;
        value.is_respelt |= has_key_columns && !self.lookup.spells(&self.spelt, &value.key);
        if value.error.is_some() {
            return Ok(());
        }
        if let Err(error) = self.add(index, row) {
            self.values[index].json = Vec::new();
            self.values[index].error = Some(error);
            return Ok(());
        }
        self.call.reserve(self.object.len()).map_err(Error::new)
    }
}

impl Value {
    pub(super) fn into_outcome(mut self, many: bool) -> Loaded<Vec<u8>> {
        if let Some(error) = self.error {
            return Loaded::Failed(error.into());
        }
        if self.rows == 0 {
            return Loaded::Absent;
        }
        if many {
            self.json.push(b']');
        }
        match self.until {
            Some(until) => Loaded::RowUntil(self.json, until),
            None => Loaded::Row(self.json),
        }
    }
}

//! Gathers the rows of one query into values. A bad row fails only its own key, and memory is
//! bounded for each key and for the batch.

use std::sync::Arc;

use foldhash::HashMap;
use jiff::Timestamp;
use snowshed::Loaded;

use super::json::Writer;
use super::row::Row;
use super::time::Zone;
use super::{Description, Lookup, Sink, spelling};
use crate::error::{Fault, bail};
use crate::{Error, MAX_VALUE_BYTES};

const MAX_ROWS_PER_KEY: usize = 100_000;
const MAX_BATCH_BYTES: usize = 256 << 20;

/// The end of life of a row that the database matched under another spelling than its own. An
/// invalidation would name the row's spelling and miss this one.
pub(super) const NEVER_KEPT: Timestamp = Timestamp::UNIX_EPOCH;

/// The rows of the keys that fold alike.
#[derive(Default)]
pub(super) struct Group {
    /// Keys of the query that are in this group.
    pub(super) keys: Vec<usize>,
    /// The canonical form of the first of them.
    key: Vec<u8>,
    pub(super) rows: usize,
    /// Whether some row spells its key in another way than `key`.
    pub(super) respelt: bool,
    json: Vec<u8>,
    until: Option<Timestamp>,
    error: Option<Error>,
}

pub(super) struct Batch {
    lookup: Arc<Lookup>,
    description: Arc<Description>,
    pub(super) groups: Vec<Group>,
    by_fold: HashMap<Vec<u8>, usize>,
    /// Whether some row folds like none of the keys.
    pub(super) strays: bool,
    /// Whether [`spelling::fold`] may have missed that some row is equal to some key.
    pub(super) unusual: bool,
    writer: Writer,
    valid_until: Option<usize>,
    bytes: usize,
    /// Buffers for the row at hand.
    spelt: Vec<u8>,
    folded: Vec<u8>,
    object: Vec<u8>,
}

impl Batch {
    pub(super) fn new(lookup: &Arc<Lookup>, description: &Arc<Description>) -> Self {
        Self {
            lookup: lookup.clone(),
            description: description.clone(),
            groups: Vec::new(),
            by_fold: HashMap::default(),
            strays: false,
            unusual: false,
            writer: Writer::default(),
            valid_until: None,
            bytes: 0,
            spelt: Vec::new(),
            folded: Vec::new(),
            object: Vec::new(),
        }
    }

    pub(super) fn expect(&mut self, index: usize, key: &[u8], folded: &[u8]) {
        let group = *self.by_fold.entry(folded.to_vec()).or_insert(self.groups.len());
        if group == self.groups.len() {
            self.groups.push(Group { key: key.to_vec(), ..Group::default() });
        }
        self.groups[group].keys.push(index);
    }

    /// Finds the row's group, and leaves its key in `spelt`.
    fn group_of(&mut self, row: &Row) -> Option<usize> {
        let rule = &self.lookup.rule;
        self.folded.clear();
        if row.spell_key(&rule.parts, &mut self.spelt) {
            for (column, part) in self.description.keys.iter().zip(rule.split(&self.spelt)) {
                spelling::fold(part, &mut self.folded);
                self.unusual |= !spelling::is_plain(column.scalar, part);
            }
        }
        let group = self.by_fold.get(&self.folded).copied();
        self.strays |= group.is_none();
        // The rows of a query for one key are that key's, however they spell it.
        group.or(matches!(&self.groups[..], [only] if only.keys.len() == 1).then_some(0))
    }

    fn add(&mut self, index: usize, row: &Row) -> Result<(), Error> {
        let (group, many) = (&mut self.groups[index], self.lookup.many);
        if !many && group.rows > 1 {
            bail!(
                "the query returned more than one row for this key; set `many = true` to get them all"
            );
        }
        self.object.clear();
        if many {
            self.object.push(if group.rows == 1 { b'[' } else { b',' });
        }
        self.writer.object(row, &mut self.object)?;
        if group.rows > MAX_ROWS_PER_KEY || group.json.len() + self.object.len() >= MAX_VALUE_BYTES
        {
            bail!("the value has more than {MAX_ROWS_PER_KEY} rows or is larger than 16 MiB");
        }
        if let Some(column) = self.valid_until {
            let until = self.writer.zone.instant(row.get(column));
            let until = until.map_err(|error| error.context("`valid_until`"))?;
            group.until = group.until.into_iter().chain(until).min();
        }
        group.json.extend_from_slice(&self.object);
        self.bytes += self.object.len();
        Ok(())
    }
}

impl Sink for Batch {
    fn start(&mut self, names: &[String], zone: &Zone) -> Result<(), Error> {
        self.valid_until = self.lookup.check_columns(names)?;
        self.writer = Writer::new(names, zone, self.lookup.big_numbers);
        self.bytes = 0;
        for group in self.groups.iter_mut().filter(|group| group.rows > 0) {
            *group = Group { keys: group.keys.clone(), key: group.key.clone(), ..Group::default() };
        }
        Ok(())
    }

    fn row(&mut self, row: &Row) -> Result<(), Error> {
        let Some(index) = self.group_of(row) else { return Ok(()) };
        let group = &mut self.groups[index];
        group.rows += 1;
        group.respelt |= self.spelt != group.key
            && self.lookup.rule.canonical(&self.spelt).is_none_or(|key| *key != *group.key);
        if group.error.is_none()
            && let Err(error) = self.add(index, row)
        {
            self.bytes -= std::mem::take(&mut self.groups[index].json).len();
            self.groups[index].error = Some(error);
        }
        if self.bytes > MAX_BATCH_BYTES {
            return Err(Error::with_fault(Fault::Key, "the batch's rows are larger than 256 MiB"));
        }
        Ok(())
    }
}

impl Group {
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
        match if self.respelt { Some(NEVER_KEPT) } else { self.until } {
            Some(until) => Loaded::RowUntil(self.json, until),
            None => Loaded::Row(self.json),
        }
    }
}

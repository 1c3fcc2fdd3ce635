//! What a statement in the log may have changed. It is judged by its words, not parsed, so that no
//! syntax can slip by: a name in the wrong place costs only a cutover.

use super::bytes::Bytes;
use crate::follow::change::{Cause, TableId};
use crate::follow::stream::Watched;

/// Amazon RDS writes to its own tables every few minutes, as statements.
const HOUSEKEEPING: [&str; 2] = ["insert into mysql.rds_", "delete from mysql.rds_"];

pub(super) struct Statement {
    /// The session's default database. This and the text are in lower case.
    database: String,
    text: String,
}

/// What a statement does to the transaction that it is in.
pub(super) enum Step<'a> {
    Begin,
    End,
    /// These name a transaction that was prepared earlier.
    CommitPrepared(&'a str),
    RollBackPrepared(&'a str),
    Other,
}

impl Statement {
    pub(super) fn read(mut event: Bytes, is_compressed: bool) -> Option<Self> {
        let _thread_and_time = event.take(8)?;
        let database_length = event.byte()?;
        let _error = event.take(2)?;
        let _session = event.counted(2)?;
        let database = lower_case(event.take(database_length.into())?);
        event.byte()?;
        let text = if is_compressed { lower_case(&event.unpack()?) } else { lower_case(event.0) };
        Some(Self { database, text })
    }

    /// The server writes these itself, always in the same way.
    pub(super) fn step(&self) -> Step<'_> {
        match self.text.as_str() {
            "begin" => Step::Begin,
            "commit" | "rollback" => Step::End,
            text if text.starts_with("xa start ") => Step::Begin,
            text if let Some(name) = text.strip_prefix("xa commit ") => Step::CommitPrepared(name),
            text if let Some(name) = text.strip_prefix("xa rollback ") => {
                Step::RollBackPrepared(name)
            }
            _ => Step::Other,
        }
    }

    pub(super) fn effects<'a>(&self, watched: &'a Watched) -> Vec<(&'a TableId, Cause)> {
        let all = || watched.tables.iter().chain(&watched.views);
        let named = |cause| all().filter(|id| self.names(id)).map(|id| (id, cause)).collect();
        let unlogged = || watched.tables.iter().map(|id| (id, Cause::Unlogged));
        let mut words = self.words();
        match (words.next().unwrap_or_default(), words.next().unwrap_or_default()) {
            ("" | "xa" | "savepoint" | "release" | "rollback", _)
            | ("grant" | "revoke" | "optimize" | "flush", _)
            | ("analyze", "table" | "tables")
            | ("set", "password" | "default")
            | ("create" | "alter" | "drop" | "rename", "user" | "role") => Vec::new(),
            ("truncate", _) => named(Cause::Truncate),
            // One function may call another.
            ("create" | "alter" | "drop", _)
                if !watched.functions.is_empty() && self.has("function") =>
            {
                all().map(|id| (id, Cause::Schema)).collect()
            }
            // As a statement, `CREATE TABLE … SELECT` may call a function that writes.
            ("create", "table" | "temporary") if self.has("select") => {
                unlogged().chain(named(Cause::Schema)).collect()
            }
            ("create" | "alter" | "drop" | "rename" | "repair", _) => named(Cause::Schema),
            _ if HOUSEKEEPING.iter().any(|start| self.text.starts_with(start)) => Vec::new(),
            // MariaDB's `SET STATEMENT … FOR` may be anything.
            ("set", _) => unlogged().chain(named(Cause::Schema)).collect(),
            // Through a trigger, a view or a function, it may have written to any table.
            _ => unlogged().collect(),
        }
    }

    fn names(&self, TableId { schema, name }: &TableId) -> bool {
        let has_schema = self.has(schema);
        let drops_it = self.words().take(4).any(|word| word == "database" || word == "schema");
        has_schema && drops_it
            || self.has(name) && (has_schema || self.database.eq_ignore_ascii_case(schema))
    }

    /// A name that may be escaped, or is in a character set that we don't know, counts as present.
    fn has(&self, word: &str) -> bool {
        if !word.is_ascii() || word.contains(['`', '"']) {
            return true;
        }
        let is_letter = |letter: char| letter.is_ascii_alphabetic() || letter == '_';
        self.text.match_indices(&word.to_ascii_lowercase()).any(|(at, _)| {
            !self.text[..at].ends_with(is_letter)
                && !self.text[at + word.len()..].starts_with(is_letter)
        })
    }

    /// From the start, and without comments, except those that the server runs.
    fn words(&self) -> impl Iterator<Item = &str> {
        let mut rest = self.text.as_str();
        std::iter::from_fn(move || {
            loop {
                let after = |end: &str| rest.split_once(end).map_or("", |(_, after)| after);
                let length =
                    rest.find(|letter: char| !letter.is_ascii_alphabetic() && letter != '_');
                match length.unwrap_or(rest.len()) {
                    0 if let Some(inside) = rest.strip_prefix("/*m!") => rest = inside,
                    0 if rest.starts_with("/*") && !rest.starts_with("/*!") => rest = after("*/"),
                    0 if rest.starts_with("--") || rest.starts_with('#') => rest = after("\n"),
                    0 => rest = &rest[rest.chars().next()?.len_utf8()..],
                    length => {
                        let word;
                        (word, rest) = rest.split_at(length);
                        return Some(word);
                    }
                }
            }
        })
    }
}

fn lower_case(text: &[u8]) -> String {
    String::from_utf8_lossy(text).to_ascii_lowercase()
}

//! A user's query, cut at its parameters. Strings, quoted names, comments and `::casts` are passed
//! over, each as the query's own database reads them.

use std::sync::LazyLock;

use regex::Regex;

use crate::error::bail;
use crate::{Error, Kind};

/// What a query is for, which decides its parameters.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Use {
    Load,
    Scan,
    Ready,
    Changes,
    /// Sent as it is.
    Plain,
}

#[derive(PartialEq)]
pub(super) enum Piece {
    Sql(String),
    /// The whole of `IN (:keys)`.
    Keys,
    /// `:as_of` or `:since`.
    Time,
}

pub(crate) struct Template {
    pub(crate) text: String,
    pub(super) purpose: Use,
    pub(super) pieces: Vec<Piece>,
}

static BEFORE_KEYS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i)(\bnot\s+)?\bin\s*\(\s*$").expect("a valid pattern"));

static ROW_LIMIT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)^(limit\s+\d|fetch\s+(first|next)\b)").expect("a valid pattern")
});

impl Template {
    pub(super) fn plain(sql: &str) -> Self {
        Self { text: sql.into(), purpose: Use::Plain, pieces: vec![Piece::Sql(sql.into())] }
    }

    pub(super) fn parse(text: &str, kind: Kind, purpose: Use) -> Result<Self, Error> {
        let text = text.trim().replace("\r\n", "\n");
        let time = if purpose == Use::Changes { "since" } else { "as_of" };
        let (mut pieces, mut start, mut at) = (Vec::new(), 0, 0);
        // The parentheses still open, of those that were opened after `IN (:keys)`.
        let mut depth = 0usize;
        while at < text.len() {
            let end = at + token_length(&text[at..], kind)?;
            match &text[at..end] {
                _ if !pieces.contains(&Piece::Keys) => {}
                "(" => depth += 1,
                ")" => depth = depth.saturating_sub(1),
                _ if depth == 0 && ROW_LIMIT.is_match(&text[at..]) => bail!(
                    "one query loads many keys, so a `LIMIT` or `FETCH` on it would make rows seem absent; \
                     leave it out, or limit each key's rows in a subquery or with `row_number()`"
                ),
                _ => {}
            }
            let mut sql = &text[start..at];
            let (piece, next) = match text[at..end].strip_prefix(':') {
                Some(name) if name == time => (Piece::Time, end),
                Some("keys") if purpose == Use::Load => {
                    let before = BEFORE_KEYS.captures(sql).filter(|found| found.get(1).is_none());
                    let after = text[end..].trim_start().strip_prefix(')');
                    let (Some(before), Some(after)) = (before, after) else {
                        bail!("`:keys` must stand as `IN (:keys)`");
                    };
                    sql = &sql[..sql.len() - before[0].len()];
                    depth = 0;
                    (Piece::Keys, text.len() - after.len())
                }
                // In PostgreSQL, `list[1:n]` is a slice.
                Some(name) if name.starts_with(char::is_alphabetic) && !in_brackets(sql) => {
                    let keys = if purpose == Use::Load { "`:keys` and " } else { "" };
                    bail!("this query can use {keys}`:{time}`, but not `:{name}`");
                }
                _ => {
                    at = end;
                    continue;
                }
            };
            pieces.extend([Piece::Sql(sql.into()), piece]);
            (start, at) = (next, next);
        }
        pieces.push(Piece::Sql(text[start..].into()));
        match purpose {
            Use::Load if !pieces.contains(&Piece::Keys) => {
                bail!(
                    "the query must choose its rows with `IN (:keys)`, as in `WHERE id IN (:keys)`"
                )
            }
            Use::Changes if !pieces.contains(&Piece::Time) => {
                bail!(
                    "the query must choose its rows with `:since`, as in `WHERE updated_at >= :since`"
                )
            }
            _ if text.is_empty() => bail!("the query is empty"),
            _ => Ok(Self { text, purpose, pieces }),
        }
    }

    pub(crate) fn takes_time(&self) -> bool {
        self.pieces.contains(&Piece::Time)
    }

    /// The SQL, with `keys` in place of `IN (:keys)` and `time` in place of the time.
    pub(super) fn render(&self, keys: &str, time: &str) -> String {
        let texts = self.pieces.iter().map(|piece| match piece {
            Piece::Sql(sql) => sql,
            Piece::Keys => keys,
            Piece::Time => time,
        });
        texts.collect()
    }
}

/// `(?,?),(?,?)` for two keys of two parts, and `(?),(?)` for two of one.
pub(super) fn placeholders(keys: usize, parts: usize) -> String {
    vec![format!("({})", vec!["?"; parts].join(",")); keys].join(",")
}

fn in_brackets(sql: &str) -> bool {
    sql.rfind('[') > sql.rfind(']')
}

/// The length of the string, comment, word, parameter or single character that `sql` starts with.
pub(super) fn token_length(sql: &str, kind: Kind) -> Result<usize, Error> {
    let word_with = |from: usize, signs: &str| {
        let end = sql[from..].find(|c: char| !c.is_alphanumeric() && !signs.contains(c));
        end.map_or(sql.len(), |end| from + end)
    };
    let word = |from: usize| word_with(from, "_");
    let line = || sql.find('\n').unwrap_or(sql.len());
    let length = match (sql.as_bytes(), kind) {
        ([b'\'' | b'"', ..], Kind::Mysql) => quoted(sql, 0, true),
        ([b'e' | b'E', b'\'', ..], Kind::Postgres) => quoted(sql, 1, true),
        ([b'\'' | b'"', ..], _) | ([b'`', ..], Kind::Mysql | Kind::Sqlite) => quoted(sql, 0, false),
        ([b'[', ..], Kind::Sqlite) => sql.find(']').map(|end| end + 1),
        ([b'$', ..], Kind::Postgres) if sql[word(1)..].starts_with('$') => {
            let (tag, body) = sql.split_at(word(1) + 1);
            body.find(tag).map(|end| end + 2 * tag.len())
        }
        ([b'-', b'-', next, ..], Kind::Mysql) if !next.is_ascii_whitespace() => Some(1),
        ([b'-', b'-', ..], _) | ([b'#', ..], Kind::Mysql) => Some(line()),
        ([b'/', b'*', ..], _) => comment(sql.as_bytes(), kind == Kind::Postgres),
        ([b':', b':', ..], _) => Some(2),
        ([b':', ..], _) => Some(word(1)),
        _ => Some(word_with(0, "_$").max(sql.ceil_char_boundary(1))),
    };
    length.ok_or_else(|| Error::new("the query has a quote or a comment that is never closed"))
}

fn quoted(sql: &str, open: usize, backslashes: bool) -> Option<usize> {
    let bytes = sql.as_bytes();
    let (mark, mut at) = (bytes[open], open + 1);
    loop {
        match *bytes.get(at)? {
            b'\\' if backslashes => at += 2,
            byte if byte == mark && bytes.get(at + 1) == Some(&mark) => at += 2,
            byte if byte == mark => return Some(at + 1),
            _ => at += 1,
        }
    }
}

fn comment(sql: &[u8], nests: bool) -> Option<usize> {
    let (mut depth, mut at) = (1, 2);
    while depth > 0 {
        (depth, at) = match sql.get(at..at + 2)? {
            b"*/" => (depth - 1, at + 2),
            b"/*" if nests => (depth + 1, at + 2),
            _ => (depth, at + 1),
        };
    }
    Some(at)
}

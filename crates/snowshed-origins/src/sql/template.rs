//! A user's query, cut at its parameters. Strings, quoted names, comments and `::casts` are passed
//! over, each as the query's own database reads them.

use std::sync::LazyLock;

use regex::Regex;

use crate::error::bail;
use crate::{Error, KeyRule, Kind};

/// Starts the name of a column that is selected only to show a row's key.
pub(super) const KEY_COLUMN: &str = "snowshed_";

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

/// SQL and parameters alternate, with SQL first and last.
#[derive(Clone, PartialEq)]
pub(super) enum Piece {
    Sql(String),
    /// `:as_of` or `:since`.
    Time,
    /// A place for one part of one key. Slots are numbered in the order of the user's query.
    Slot(usize),
    /// An `IN` and its list of all the batch's keys.
    Keys,
}

pub(crate) struct Template {
    pub(crate) text: String,
    pub(super) purpose: Use,
    pub(super) pieces: Vec<Piece>,
}

static BEFORE_KEYS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)(?:(\bnot\s+|[<>!])?(?:\bin|=\s*any))\s*\(\s*$").expect("a valid pattern")
});

impl Template {
    pub(super) fn plain(sql: &str) -> Self {
        Self { text: sql.into(), purpose: Use::Plain, pieces: vec![Piece::Sql(sql.into())] }
    }

    /// A query that takes no key.
    pub(super) fn parse(text: &str, kind: Kind, purpose: Use) -> Result<Self, Error> {
        let time = if purpose == Use::Changes { "since" } else { "as_of" };
        let template = Self::cut(text, kind, purpose, &[(time.into(), Piece::Time)])?;
        if purpose == Use::Changes && !template.takes_time() {
            bail!(
                "the query must choose its rows with `:since`, as in `WHERE updated_at >= :since`"
            );
        }
        Ok(template)
    }

    /// A cache's query for one key, and the part of the key that goes in each of its slots.
    /// `IN (:keys)` becomes an equality with that one key.
    pub(super) fn for_one_key(
        text: &str,
        kind: Kind,
        rule: &KeyRule,
    ) -> Result<(Self, Vec<usize>), Error> {
        let named = rule.names().iter().enumerate();
        let mut parameters: Vec<_> =
            named.filter_map(|(part, name)| Some((name.clone()?, Piece::Slot(part)))).collect();
        parameters.extend((rule.parts().len() == 1).then(|| ("key".into(), Piece::Slot(0))));
        parameters.extend((!rule.is_keyless()).then(|| ("keys".into(), Piece::Keys)));
        parameters.push(("as_of".into(), Piece::Time));
        let mut template = Self::cut(text, kind, Use::Load, &parameters)?;
        while let Some(at) = template.pieces.iter().position(|piece| *piece == Piece::Keys) {
            template.compare_with_one_key(at, rule.parts().len())?;
        }
        let mut parts = Vec::new();
        for piece in &mut template.pieces {
            if let Piece::Slot(slot) = piece {
                parts.push(*slot);
                *slot = parts.len() - 1;
            }
        }
        match (0..rule.parts().len()).find(|part| !parts.contains(part)) {
            None => Ok((template, parts)),
            Some(_) if rule.parts().len() == 1 => bail!(
                "the query must use its key, as in `WHERE id = :key`; a cache with only one value \
                 has `key = {{ parts = [] }}`"
            ),
            Some(part) => match &rule.names()[part] {
                Some(name) => {
                    bail!("the query must use every part of its key, but has no `:{name}`")
                }
                None => {
                    bail!("give part {} of the key a `name`, and use it in the query", part + 1)
                }
            },
        }
    }

    fn compare_with_one_key(&mut self, at: usize, parts: usize) -> Result<(), Error> {
        let [Piece::Sql(before), _, Piece::Sql(after)] = &mut self.pieces[at - 1..=at + 1] else {
            unreachable!("SQL and parameters alternate");
        };
        let operator = BEFORE_KEYS.captures(before).filter(|found| found.get(1).is_none());
        let Some(operator) = operator.filter(|_| after.trim_start().starts_with(')')) else {
            bail!("`:keys` must be written as `IN (:keys)` or `= ANY(:keys)`");
        };
        *before = format!("{} = (", &before[..before.len() - operator[0].len()]);
        let list = (0..parts).flat_map(|part| [Piece::Sql(",".into()), Piece::Slot(part)]);
        self.pieces.splice(at..=at, list.skip(1));
        Ok(())
    }

    /// Cuts `text` at each `:name` in `parameters`.
    pub(super) fn cut(
        text: &str,
        kind: Kind,
        purpose: Use,
        parameters: &[(String, Piece)],
    ) -> Result<Self, Error> {
        let text = text.trim().replace("\r\n", "\n");
        if text.is_empty() {
            bail!("the query is empty");
        }
        let (mut pieces, mut sql) = (Vec::new(), String::new());
        for token in tokens(text.trim_end_matches(';'), kind) {
            let token = token?;
            let name = token.strip_prefix(':').unwrap_or_default();
            if let Some((_, piece)) = parameters.iter().find(|(known, _)| known == name) {
                pieces.extend([Piece::Sql(std::mem::take(&mut sql)), piece.clone()]);
                continue;
            }
            // In PostgreSQL, `list[1:n]` is a slice and `?` an operator.
            let is_parameter = name.starts_with(char::is_alphabetic) && !in_brackets(&sql)
                || token == "?" && kind != Kind::Postgres
                || token.strip_prefix('$').is_some_and(|number| number.parse::<u16>().is_ok());
            if is_parameter {
                let known: Vec<_> = parameters.iter().map(|(name, _)| &**name).collect();
                bail!("this query can use `:{}`, but not `{token}`", known.join("`, `:"));
            }
            sql += token;
        }
        pieces.push(Piece::Sql(sql));
        Ok(Self { text, purpose, pieces })
    }

    pub(crate) fn takes_time(&self) -> bool {
        self.pieces.contains(&Piece::Time)
    }

    /// The SQL, with what `parameter` gives in place of each parameter.
    pub(super) fn render(&self, mut parameter: impl FnMut(&Piece) -> String) -> String {
        let texts = self.pieces.iter().map(|piece| match piece {
            Piece::Sql(sql) => sql.clone(),
            _ => parameter(piece),
        });
        texts.collect()
    }

    /// This `SELECT`, which has no other in it, with `columns` after its own.
    pub(super) fn with_columns(&self, columns: &str, kind: Kind) -> Option<Self> {
        let (mut pieces, mut depth, mut previous) = (self.pieces.clone(), 0, "");
        for (index, piece) in self.pieces.iter().enumerate() {
            let Piece::Sql(sql) = piece else { continue };
            let mut at = 0;
            for token in tokens(sql, kind).map_while(Result::ok) {
                depth += i32::from(token == "(") - i32::from(token == ")");
                let continues = previous == "." || previous.eq_ignore_ascii_case("distinct");
                if depth == 0 && token.eq_ignore_ascii_case("from") && !continues {
                    pieces[index] = Piece::Sql(format!("{}, {columns} {}", &sql[..at], &sql[at..]));
                    return Some(Self { pieces, text: self.text.clone(), ..*self });
                }
                at += token.len();
                previous = if token.trim().is_empty() { previous } else { token };
            }
        }
        None
    }

    /// This query for many keys, if it compares `columns` with its slots as `a = :a AND b = :b`, or
    /// as `(a, b) = (:a, :b)`. One `IN` replaces the comparisons.
    pub(super) fn with_all_keys(&self, columns: &str) -> Option<Self> {
        let mut pieces = Vec::new();
        let (mut rest, mut comparisons) = (self.pieces.iter().cloned(), 0);
        while let Some(piece) = rest.next() {
            if !matches!(piece, Piece::Slot(_)) {
                pieces.push(piece);
                continue;
            }
            let mut after = rest.next()?;
            while matches!(&after, Piece::Sql(sql) if sql.trim() == ",") {
                after = rest.nth(1)?;
            }
            let (Piece::Sql(before), Piece::Sql(after)) = (pieces.pop()?, after) else {
                return None;
            };
            let (before, after) = match before.trim_end().strip_suffix('(') {
                Some(before) => (before, after.trim_start().strip_prefix(')')?),
                None => (&*before, &*after),
            };
            let before = before.trim_end().strip_suffix('=')?.trim_end_matches('=');
            comparisons += 1;
            if rest.clone().any(|piece| matches!(piece, Piece::Slot(_))) {
                pieces.push(Piece::Sql(format!("{before} IS NOT NULL{after}")));
            } else {
                let all =
                    if comparisons > 1 { &format!("IS NOT NULL AND ({columns})") } else { "" };
                let before = Piece::Sql(format!("{before} {all} "));
                pieces.extend([before, Piece::Keys, Piece::Sql(after.into())]);
            }
        }
        Some(Self { pieces, text: self.text.clone(), ..*self })
    }
}

/// `(?,?),(?,?)` for two keys of two parts, and `(?),(?)` for two of one.
pub(super) fn placeholders(keys: usize, parts: usize) -> String {
    vec![format!("({})", vec!["?"; parts].join(",")); keys].join(",")
}

fn in_brackets(sql: &str) -> bool {
    sql.rfind('[') > sql.rfind(']')
}

pub(crate) fn tokens(mut sql: &str, kind: Kind) -> impl Iterator<Item = Result<&str, Error>> {
    std::iter::from_fn(move || {
        let length = (!sql.is_empty()).then(|| token_length(sql, kind))?;
        Some(length.map(|length| {
            let token;
            (token, sql) = sql.split_at(length);
            token
        }))
    })
}

/// The length of the string, comment, word, parameter or single character that `sql` starts with.
fn token_length(sql: &str, kind: Kind) -> Result<usize, Error> {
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

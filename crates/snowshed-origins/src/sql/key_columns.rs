//! Reads from a query's text whether its first columns can be the ones it compares with `:keys`.
//! No answer shows that: if the keys 1 and 2 get the rows `2` and `1`, all looks well.

use super::Description;
use super::row::Scalar;
use super::template::{Piece, Template, token_length};
use crate::error::bail;
use crate::{Error, Kind};

/// Words after which the outermost `SELECT` chooses no more rows.
const ENDS: &str = "except group intersect order union";
/// Words that stand before the left side of a comparison.
const STARTS: &str = "and on or where";

/// A word, a name with its table's, or any other token.
struct Token {
    /// In lower case, and without quotes if it is a name.
    text: String,
    table: Option<String>,
    is_name: bool,
    /// The brackets around it.
    depth: usize,
}

impl Token {
    fn is_any(&self, words: &str) -> bool {
        self.table.is_none() && words.split(' ').any(|word| word == self.text)
    }

    fn may_be(&self, other: &Self) -> bool {
        let tables = self.table.as_ref().zip(other.table.as_ref());
        self.is_name && self.text == other.text && tables.is_none_or(|(one, other)| one == other)
    }
}

/// Fails if one of the key's columns is not the column that `:keys` chooses rows by, and no join or
/// condition could make the two equal. Notes what the comparison ignores beyond what the column does.
pub(super) fn check(
    query: &Template,
    kind: Kind,
    description: &mut Description,
) -> Result<(), Error> {
    let (tokens, Description { names, keys }) = (tokens(query, kind)?, description);
    let Some(Select { columns, compared, conditions }) = Select::read(&tokens, keys.len()) else {
        return Ok(());
    };
    let share = |some: &[Token], others: &[Token]| {
        some.iter().any(|one| others.iter().any(|other| one.may_be(other)))
    };
    let is_tied = |side: &[Token]| conditions.iter().any(|condition| share(side, condition));
    let mut past_star = false;
    for (index, (name, compared)) in names.iter().zip(compared).enumerate() {
        let last = columns.get(index).and_then(|it| it.last());
        // Only a star's first column is sure to be its table's.
        let table = last.filter(|_| !past_star).and_then(|it| it.table.clone());
        let described = [Token { text: name.to_lowercase(), table, is_name: true, depth: 0 }];
        past_star |= last.is_none_or(|it| it.text == "*");
        let column = if past_star { &described } else { columns[index] };
        if let Some(other) = compared.iter().rfind(|token| token.is_name)
            && !share(column, compared)
            && !(is_tied(column) && is_tied(compared))
        {
            let table = other.table.as_ref().map_or(String::new(), |table| format!("{table}."));
            bail!(
                "the query must return the key first, but its column {} is `{name}` while `:keys` \
                 is compared with `{table}{}`",
                index + 1,
                other.text
            );
        }
        let calls =
            compared.windows(2).filter(|pair| pair[1].text == "(" || pair[0].is_any("collate"));
        for call in
            calls.map(|pair| &pair[..1]).filter(|call| call[0].is_name && !share(call, column))
        {
            let key = &mut keys[index];
            match call[0].is_any("lower upper") {
                true => key.caseless = true,
                false => key.loose |= matches!(key.scalar, Scalar::Text | Scalar::Padded),
            }
        }
    }
    Ok(())
}

/// A `SELECT` that has one `IN (:keys)`, in its own conditions and not in a subquery's.
struct Select<'a> {
    columns: Vec<&'a [Token]>,
    /// What each part of a key is compared with.
    compared: Vec<&'a [Token]>,
    /// Its tables and conditions, before and after that comparison.
    conditions: [&'a [Token]; 2],
}

impl<'a> Select<'a> {
    fn read(tokens: &'a [Token], parts: usize) -> Option<Self> {
        let outermost = |words| tokens.iter().position(|it| it.depth == 0 && it.is_any(words));
        let (from, end) = (outermost("from")?, outermost(ENDS).unwrap_or(tokens.len()));
        let (list, body) = (tokens.get(1..from)?, tokens.get(from..end)?);
        let is_keys = |token: &Token| token.text == ":keys";
        let keys = body.iter().position(is_keys)?;
        let depth = body[keys].depth;
        let start = 1 + body[..keys]
            .iter()
            .rposition(|it| it.depth < depth || it.depth == depth && it.is_any(STARTS))?;
        let mut open = depth;
        let is_nested = body[..keys].iter().rev().any(|token| {
            open = open.min(token.depth);
            token.depth == open && token.is_any("select")
        });
        let has_more = body[keys + 1..].iter().any(is_keys);
        let has_unnamed_join = body.iter().any(|token| token.is_any("natural"));
        let compared = match &body[start..keys] {
            whole if parts == 1 => vec![whole],
            [_, tuple @ .., _] => split(tuple, depth + 1),
            _ => return None,
        };
        let is_plain = tokens[0].is_any("select") && !(is_nested || has_more || has_unnamed_join);
        (is_plain && compared.len() == parts).then(|| Self {
            columns: split(list, 0),
            compared,
            conditions: [&body[..start], &body[keys + 1..]],
        })
    }
}

fn split(list: &[Token], depth: usize) -> Vec<&[Token]> {
    list.split(|token| token.depth == depth && token.text == ",").collect()
}

fn tokens(query: &Template, kind: Kind) -> Result<Vec<Token>, Error> {
    let (mut tokens, mut depth) = (Vec::<Token>::new(), 0usize);
    for piece in &query.pieces {
        let mut rest = match piece {
            Piece::Sql(sql) => sql,
            Piece::Keys => ":keys",
            Piece::Time => "?",
        };
        while !rest.is_empty() {
            let text;
            (text, rest) = rest.split_at(token_length(rest, kind)?);
            let is_comment = ["--", "/*", "#"].iter().any(|start| text.starts_with(start));
            if is_comment || text.trim().is_empty() {
                continue;
            }
            let quoted = text.len() > 1 && text.starts_with(['"', '`', '[']);
            let is_name = quoted || text.starts_with(|c: char| c.is_alphabetic() || c == '_');
            let table = tokens.pop_if(|last| last.text == ".").and_then(|_| tokens.pop());
            depth = depth.saturating_sub(usize::from(matches!(text, ")" | "]")));
            tokens.push(Token {
                text: if quoted { &text[1..text.len() - 1] } else { text }.to_lowercase(),
                table: table.map(|table| table.text),
                is_name,
                depth,
            });
            depth += usize::from(matches!(text, "(" | "["));
        }
    }
    Ok(tokens)
}

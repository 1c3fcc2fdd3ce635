//! What `:as_of` is compared with. SQLite sorts every number before any text and reports no error,
//! so the time must be a number wherever the other side is one.

use std::sync::LazyLock;

use regex::Regex;

use crate::sql::template::{Piece, Template, Use};

const NAME: &str = r#"(?:\w+|"[^"]+"|`[^`]+`|\[[^\]]+\])"#;
const COMPARISON: &str = r"(?:[<>=!]=|<>|[<>=])";
/// Words that stand beside a comparison without being a value.
const KEYWORDS: &str = "and case else end having not on or select then when where";

static BEFORE: LazyLock<Regex> = LazyLock::new(|| pattern("", &format!(r"\s*{COMPARISON}\s*$")));
static AFTER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(&format!(r"^\s*(?:{COMPARISON}|(?i:not\s+)?(?i:between)\b)\s*"), r"(?<more>\s*\()?")
});

/// A column, or a call with no string or other call in it.
fn pattern(before: &str, after: &str) -> Regex {
    let operand = format!(r"(?<operand>(?<word>{NAME})(?:\.{NAME})*(?:\([^()']*\))?)");
    Regex::new(&format!("{before}{operand}{after}")).expect("a valid pattern")
}

/// The other side of the comparison that has `:as_of` as the piece at `index`, if it is that simple.
pub(super) fn compared_with(query: &Template, index: usize) -> Option<&str> {
    let [Piece::Sql(before), _, Piece::Sql(after)] = &query.pieces[index - 1..=index + 1] else {
        return None;
    };
    let found = BEFORE.captures(before).or_else(|| AFTER.captures(after))?;
    let is_keyword = KEYWORDS.split(' ').any(|word| found["word"].eq_ignore_ascii_case(word));
    let is_whole = !is_keyword && found.name("more").is_none();
    let operand = found.name("operand")?.as_str();
    (is_whole && query.purpose != Use::Changes).then_some(operand)
}

//! `:as_of` and `:since` in SQLite, which has no type for times. A column holds text in many forms, or
//! numbers in many units, and a comparison of unlike forms is wrong without an error. So each row
//! is compared with the time in that row's own form.

use std::sync::LazyLock;

use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};
use regex::{Captures, Regex};
use rusqlite::functions::{Context, FunctionFlags};
use rusqlite::types::{Value, ValueRef};

use crate::sql::template::Use;
use crate::sql::time::{Unit, Zone};

const NAME: &str = r#"(?:\w+|"[^"]+"|`[^`]+`|\[[^\]]+\])"#;
const COMPARISON: &str = r"(?:[<>=!]=|<>|[<>=]|(?:\bnot\s+)?\bbetween\b)";
/// Words that stand beside a comparison without being a value.
const KEYWORDS: &str = "and case else end having not on or select then when where";

/// The operand in `OPERAND < :time`.
static BEFORE: LazyLock<Regex> =
    LazyLock::new(|| pattern(&format!(r"{}\s*{COMPARISON}\s*$", operand("first"))));
/// The operands in `:time < OPERAND` and `:time BETWEEN OPERAND AND OPERAND`.
static AFTER: LazyLock<Regex> = LazyLock::new(|| {
    let (first, second) = (operand("first"), operand("second"));
    pattern(&format!(r"^\s*(?<operator>{COMPARISON})\s*{first}(?:\s+and\s+{second})?"))
});
/// The two sides of `column >= :since`, where that is a whole condition.
static CONDITION_START: LazyLock<Regex> = LazyLock::new(|| {
    pattern(&format!(r"(?:\b(?:where|and|or|on)\s+|\(\s*)(?<column>{NAME}(?:\.{NAME})*)\s*>=?\s*$"))
});
static CONDITION_END: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\s*(?:$|[\w);]|--)"));

fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?i){text}")).expect("a valid pattern")
}

/// A column, or a call with no string or other call in it. `more` marks a call that is not so simple.
fn operand(name: &str) -> String {
    let call = r"(?:\([^()']*\))?";
    format!(r"(?<{name}>(?<{name}_word>{NAME})(?:\.{NAME})*{call})(?<{name}_more>\s*\()?")
}

/// The SQL that stands for a time, and the values of its placeholders.
pub(super) struct TimeSql {
    pub(super) sql: String,
    pub(super) params: Vec<Value>,
}

/// The SQL for a time that stands between the SQL `before` and `after`.
pub(super) fn time_sql(
    before: &str,
    after: &str,
    purpose: Use,
    time: Timestamp,
    zone: &TimeZone,
) -> TimeSql {
    let is_since = purpose == Use::Changes;
    let Some(other) = compared_with(before, after) else {
        // SQLite's functions would turn a time with an offset into UTC, but not the column beside it.
        let text = if is_since { local_text(time, zone) } else { exact_text(time, zone) };
        return TimeSql { sql: "(? COLLATE instant)".into(), params: vec![text.into()] };
    };
    let mut exact = TimeSql {
        sql: format!("(coalesce(time_like({other}, ?), ?) COLLATE instant)"),
        params: vec![time.as_microsecond().into(), exact_text(time, zone).into()],
    };
    let condition = CONDITION_START.captures(before).filter(|_| CONDITION_END.is_match(after));
    if let Some(condition) = condition.filter(|_| is_since) {
        exact.add_index_ranges(&condition["column"], time);
    }
    exact
}

impl TimeSql {
    /// No index serves the exact comparison. This adds a looser one that an index does serve: for each
    /// form, the range in which the times since `since` lie.
    fn add_index_ranges(&mut self, column: &str, since: Timestamp) {
        let until = since.max(Timestamp::now()) + SignedDuration::from_hours(24);
        let units = [
            Unit::JulianDays,
            Unit::Seconds,
            Unit::Milliseconds,
            Unit::Microseconds,
            Unit::Nanoseconds,
        ];
        for unit in units {
            let (first, last) = (unit.count(since).floor(), unit.count(until).ceil());
            self.params.extend([first, last].map(|bound| Value::Integer(bound as i64)));
        }
        // No offset is further behind UTC than this, and every blob sorts after any text.
        let earliest = local_text(since - SignedDuration::from_hours(12), &TimeZone::UTC);
        self.params.extend([earliest.into(), Value::Blob(Vec::new())]);
        let ranges = vec![format!("{column} BETWEEN ? AND ?"); units.len() + 1];
        self.sql += &format!(" AND ({})", ranges.join(" OR "));
    }
}

/// The other side of a time's comparison, if it is that simple.
fn compared_with(before: &str, after: &str) -> Option<String> {
    let whole = |found: &Captures<'_>, name: &str| {
        let word = found.name(&format!("{name}_word"))?.as_str();
        let is_keyword = KEYWORDS.split(' ').any(|keyword| word.eq_ignore_ascii_case(keyword));
        let is_cut_short = found.name(&format!("{name}_more")).is_some();
        (!is_keyword && !is_cut_short).then(|| found[name].to_owned())
    };
    let found = BEFORE.captures(before).or_else(|| AFTER.captures(after))?;
    let first = whole(&found, "first")?;
    let is_range = found.name("operator").is_some_and(|it| it.as_str().ends_with(['n', 'N']));
    Some(match whole(&found, "second").filter(|_| is_range) {
        // A range that starts at zero shows its unit only by its end.
        Some(second) => format!("coalesce(nullif({first}, 0), {second})"),
        None => first,
    })
}

/// A time as SQLite's own functions write it.
fn local_text(time: Timestamp, zone: &TimeZone) -> String {
    zone.to_datetime(time).strftime("%F %T%.f").to_string()
}

fn exact_text(time: Timestamp, zone: &TimeZone) -> String {
    let time = time.to_zoned_datetime(zone.clone());
    time.strftime(if time.offset() == Offset::UTC { "%F %T%.f" } else { "%F %T%.f%:z" }).to_string()
}

/// Gives a connection the collation and the function that [`time_sql`] uses.
pub(super) fn register(sqlite: &rusqlite::Connection, zone: &TimeZone) -> rusqlite::Result<()> {
    let zone = Zone(Ok(zone.clone()));
    let read = move |text: &str| zone.parse_loosely(text).ok().flatten();
    let is_time = {
        let read = read.clone();
        move |text: &str| read(text).is_some()
    };
    sqlite.create_collation("instant", move |a, b| match (read(a), read(b)) {
        (Some(a), Some(b)) => a.cmp(&b),
        _ => a.cmp(b),
    })?;
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    sqlite.create_scalar_function("time_like", 2, flags, move |call| time_like(call, &is_time))
}

/// `time_like(other, microseconds)` is the time in the unit of `other`, or null if that is no number.
fn time_like(call: &Context<'_>, is_time: impl Fn(&str) -> bool) -> rusqlite::Result<Option<f64>> {
    let refuse = |message: String| rusqlite::Error::UserFunctionError(message.into());
    let number = match call.get_raw(0) {
        ValueRef::Integer(number) => number as f64,
        ValueRef::Real(number) => number,
        ValueRef::Text(text) if !sorts_as_a_time(text) => {
            let text = String::from_utf8_lossy(text);
            if is_time(&text) {
                return Ok(None);
            }
            return Err(refuse(format!("`{text:.40}` is not a time, such as 2030-01-02 03:04:05")));
        }
        _ => return Ok(None),
    };
    let time =
        Timestamp::from_microsecond(call.get(1)?).map_err(|error| refuse(error.to_string()))?;
    Ok(Some(Unit::of(number).count(time)))
}

/// Whether text starts with a year, or has no digit at all, like `''` and `'infinity'`.
fn sorts_as_a_time(text: &[u8]) -> bool {
    text.get(4) == Some(&b'-') || !text.iter().any(u8::is_ascii_digit)
}

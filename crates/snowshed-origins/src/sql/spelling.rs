//! How a database may read a key's spelling. It can match `ALICE`, `alice ` and `álice` to the row
//! `alice`, or `007` to 7.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::LazyLock;

use jiff::civil::Time;
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;
use regex::{Captures, Regex};

use super::row::{Scalar, without_padding};
use super::time::Zone;
use super::{Ignores, KeyColumn, Slot};
use crate::KeyPart;
use crate::Kind;

/// One part of a key as its column writes it, or `None` if the column can hold no such value. Junk
/// is thus absent without a query, and can't make the database refuse a batch.
pub(super) fn admit<'a>(
    kind: Kind,
    column: Scalar,
    zone: &Zone,
    part: &'a [u8],
) -> Option<Cow<'a, [u8]>> {
    let text = str::from_utf8(part).ok()?;
    let fits = match column {
        Scalar::Int => {
            let max = if kind == Kind::Mysql { u64::MAX.into() } else { i64::MAX.into() };
            return KeyPart::Int(i64::MIN.into()..=max).canonical(part.trim_ascii());
        }
        Scalar::Uuid => return KeyPart::Uuid.canonical(part),
        Scalar::Date => {
            let text = with_iso_date(text);
            let pieces = Pieces::parse(&*text).ok().filter(|it| it.date().year() > 0)?;
            // PostgreSQL drops a time, where MySQL compares it with the date's midnight.
            let keeps_time = kind != Kind::Postgres
                && pieces.time().is_some_and(|time| time != Time::midnight());
            let written = if keeps_time { text.to_string() } else { pieces.date().to_string() };
            return Some(written.into_bytes().into());
        }
        Scalar::Time => {
            let time = zone
                .parse(with_iso_date(text).as_bytes())
                .ok()?
                .filter(|time| time.subsec_nanosecond() % 1000 == 0)?;
            let is_common_era = Offset::UTC.to_datetime(time).year() > 0;
            return is_common_era.then(|| time.to_string().into_bytes().into());
        }
        Scalar::Padded if !part.contains(&0) => return Some(without_padding(part).into()),
        Scalar::Decimal | Scalar::Float => {
            let exponent = text.split_once(['e', 'E']).map_or("", |(_, exponent)| exponent);
            text.trim().parse::<f64>().is_ok_and(f64::is_finite) && exponent.len() <= 3
        }
        Scalar::Inet => {
            let (address, bits) = text.split_once('/').unwrap_or((text, "0"));
            let most = if address.parse::<IpAddr>().ok()?.is_ipv4() { 32 } else { 128 };
            bits.parse::<u8>().is_ok_and(|number| number <= most && number.to_string() == bits)
        }
        _ => kind != Kind::Postgres || !part.contains(&0),
    };
    fits.then_some(Cow::Borrowed(part))
}

/// `2030-1-2` and `2030/01/02` as `2030-01-02`, with whatever follows.
fn with_iso_date(text: &str) -> Cow<'_, str> {
    static DATE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new("^([0-9]{4})[-/]([0-9]+)[-/]([0-9]+)").expect("a valid pattern")
    });
    DATE.replace(text.trim(), |it: &Captures<'_>| {
        format!("{}-{:0>2}-{:0>2}", &it[1], &it[2], &it[3])
    })
}

impl KeyColumn {
    /// Whether each row that it matches to a part spells that part as [`admit`] does.
    pub(super) fn is_exact(&self) -> bool {
        use Scalar::*;
        matches!(self.scalar, Int | Uuid | Date | Time | Label | Bytes | Text | Padded)
            && !self.caseless
            && self.ignores == Ignores::Nothing
    }

    /// Whether each row that it matches to `text` spells it in that way, as far as `part` cares. A
    /// scan makes sure that no row of a column that ignores accents has any.
    pub(super) fn matches_only_itself(&self, kind: Kind, part: &KeyPart, text: &[u8]) -> bool {
        let written = |scalar| admit(kind, scalar, &Zone::default(), text);
        let may_have_case = |byte: &u8| byte.is_ascii_alphabetic() || !byte.is_ascii();
        let has_other_cases =
            self.caseless && !part.is_caseless() && text.iter().any(may_have_case);
        let has_other_forms = match self.ignores {
            Ignores::Nothing => false,
            Ignores::Accents => !text.iter().all(u8::is_ascii_graphic),
            Ignores::Anything => true,
        };
        let has_one_value = match self.scalar {
            // Such a column takes any text that looks like a number as that number.
            Scalar::Other if kind == Kind::Sqlite => {
                written(Scalar::Float).is_none() || written(Scalar::Int).as_deref() == Some(text)
            }
            scalar if Self::exact(scalar).is_exact() => {
                written(scalar).is_none_or(|it| *it == *text)
            }
            scalar => written(scalar).is_none(),
        };
        has_one_value && !has_other_cases && !has_other_forms
    }
}

impl Slot {
    /// Adds to `out` a mark of `text` such that the column takes no two texts with different marks
    /// for equal. `None` if only the database can say what `text` equals.
    pub(super) fn mark(&self, kind: Kind, text: &[u8], out: &mut Vec<u8>) -> Option<()> {
        let KeyColumn { scalar, ignores, .. } = self.column;
        let words = || str::from_utf8(text).ok();
        let is_untyped = scalar == Scalar::Other && kind == Kind::Sqlite;
        let is_number = scalar == Scalar::Decimal || is_untyped;
        if self.column.is_exact() || is_number && matches!(self.rule, KeyPart::Int(_)) {
            out.extend_from_slice(text);
        } else if is_number && let Ok(number) = words()?.trim().parse::<f64>() {
            out.extend((number + 0.0).to_le_bytes());
        } else if is_untyped || matches!(scalar, Scalar::Text | Scalar::Padded) {
            // Collations equate some letters with others, but no two Chinese characters.
            let is_distinct = |letter| matches!(letter, ' '..='~' | '\u{4e00}'..='\u{9fa5}');
            let is_bytewise = ignores == Ignores::Nothing && !self.column.caseless;
            if ignores == Ignores::Anything || !(is_bytewise || words()?.chars().all(is_distinct)) {
                return None;
            }
            out.extend(without_padding(text).iter().map(u8::to_ascii_lowercase));
        } else {
            return None;
        }
        // The length ends the mark, so that those of a key's parts can't run together.
        out.extend(out.len().to_le_bytes());
        Some(())
    }
}

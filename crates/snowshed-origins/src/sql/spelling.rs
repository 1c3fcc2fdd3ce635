//! How a database may read a key's spelling. It can match `ALICE`, `alice ` and `álice` to the row
//! `alice`, or `007` to 7, and its answer doesn't say which key a row is for.

use std::borrow::Cow;
use std::net::IpAddr;

use unicode_normalization::UnicodeNormalization;

use super::row::{Scalar, without_trailing_zeros};
use crate::Kind;
use crate::key::{canonical_int, canonical_uuid, lower};

/// One part of a key as its column takes it, or `None` if the column can hold no such value. Junk
/// is thus absent without a query, and can't make the database refuse a batch.
pub(super) fn admit(kind: Kind, column: Scalar, part: &[u8]) -> Option<Cow<'_, [u8]>> {
    let text = str::from_utf8(part).ok()?;
    let fits = match column {
        Scalar::Int => {
            let max = if kind == Kind::Mysql { u64::MAX.into() } else { i64::MAX.into() };
            return canonical_int(part.trim_ascii(), &(i64::MIN.into()..=max));
        }
        Scalar::Uuid => return canonical_uuid(part),
        Scalar::Date => {
            let date =
                text.trim().parse::<jiff::civil::Date>().ok().filter(|date| date.year() > 0)?;
            return Some(date.to_string().into_bytes().into());
        }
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

/// Adds to `out` a form of `part` without case, accents, outer spaces or idle zeros. Spellings that
/// a database takes for equal nearly always have the same one.
pub(super) fn fold(part: &[u8], out: &mut Vec<u8>) {
    let part = part.trim_ascii();
    if let Some(magnitude) = magnitude(part) {
        let mut digits =
            without_trailing_zeros(magnitude).iter().skip_while(|digit| **digit == b'0').peekable();
        out.extend((part[0] == b'-' && digits.peek().is_some()).then_some(b'-'));
        out.extend(digits);
    } else if part.is_ascii() {
        out.extend(part.iter().map(u8::to_ascii_lowercase));
    } else {
        out.extend(without_accents(part).chars().map(lower).collect::<String>().bytes());
    }
    out.push(0);
}

pub(super) fn without_accents(text: &[u8]) -> String {
    let accent = |letter: &char| ('\u{300}'..='\u{36f}').contains(letter);
    String::from_utf8_lossy(text).nfkd().filter(|letter| !accent(letter)).collect()
}

/// Whether [`fold`] is sure to see every equality between this part and another plain one.
pub(super) fn is_plain(column: Scalar, part: &[u8]) -> bool {
    match column {
        Scalar::Int | Scalar::Uuid | Scalar::Date | Scalar::Label => true,
        Scalar::Text | Scalar::Padded => part.iter().all(|byte| (b' '..=b'~').contains(byte)),
        _ => magnitude(part).is_some(),
    }
}

/// Whether a column matches `part` only to values that it writes in that way, its collation aside.
pub(super) fn is_exact(kind: Kind, column: Scalar, part: &[u8]) -> bool {
    match (column, kind) {
        (Scalar::Int | Scalar::Uuid | Scalar::Date, _) => {
            admit(kind, column, part).is_none_or(|written| *written == *part)
        }
        (Scalar::Padded, _) => !part.ends_with(b" "),
        (Scalar::Text | Scalar::Label | Scalar::Bytes, _) => true,
        // Such a column takes any text that looks like a number as that number.
        (Scalar::Other, Kind::Sqlite) => {
            admit(kind, Scalar::Float, part).is_none()
                || admit(kind, Scalar::Int, part).is_some_and(|written| *written == *part)
        }
        _ => admit(kind, column, part).is_none(),
    }
}

/// The same, for a node that has not yet learnt the column's type from its first load.
pub(super) fn is_exact_in_usual_columns(kind: Kind, part: &[u8]) -> bool {
    let usual: &[_] = match kind {
        Kind::Sqlite => &[Scalar::Other],
        _ => &[Scalar::Int, Scalar::Uuid, Scalar::Padded],
    };
    usual.iter().all(|column| is_exact(kind, *column, part))
}

/// A plain decimal number without its sign.
fn magnitude(text: &[u8]) -> Option<&[u8]> {
    let unsigned = text.strip_prefix(b"+").or(text.strip_prefix(b"-")).unwrap_or(text);
    let mut others = unsigned.iter().filter(|byte| !byte.is_ascii_digit());
    let plain = others.next().is_none_or(|point| *point == b'.') && others.next().is_none();
    (plain && !unsigned.is_empty()).then_some(unsigned)
}

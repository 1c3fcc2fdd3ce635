//! Turns a value in the log into the text that a load gets for it.
//!
//! The driver can decode rows too, but only those of MySQL's types, and without their signs.

use std::io::Write;

use jiff::Timestamp;
use jiff::tz::Offset;
use uuid::Uuid;

use super::bytes::Bytes;
use super::catalog::{Charset, ColumnType};
use crate::follow::change::Logged;

/// A longer value can't be a key, and is not worth keeping.
const MAX_CELL_BYTES: usize = 4096;
/// The bytes that a decimal takes for up to nine digits.
const DIGIT_BYTES: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

/// How the log stores a column. Most hold a width in bytes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stored {
    Int(usize),
    Float,
    Double,
    Decimal {
        whole: usize,
        scale: usize,
    },
    Bits(usize),
    Year,
    Date,
    /// These three hold the width of the second's fraction.
    Time(usize),
    DateTime(usize),
    Timestamp(usize),
    Enum(usize),
    Set(usize),
    /// It holds the column's size. Padding is left out.
    Fixed(usize),
    /// These hold the width of the value's length.
    Varying(usize),
    Json(usize),
    Opaque(usize),
}

impl Stored {
    /// Reads a type from a table map. The old forms of times have no known width, so give `None`.
    pub(super) fn new(code: u8, about: &mut Bytes) -> Option<Self> {
        let fraction = |about: &mut Bytes| {
            about.byte().filter(|digits| *digits <= 6).map(|digits| usize::from(digits).div_ceil(2))
        };
        let length_width = |size: u64| if size > 255 { 2 } else { 1 };
        Some(match code {
            1 => Self::Int(1),
            2 => Self::Int(2),
            9 => Self::Int(3),
            3 => Self::Int(4),
            8 => Self::Int(8),
            4 => about.byte().map(|_| Self::Float)?,
            5 => about.byte().map(|_| Self::Double)?,
            246 => {
                let (digits, scale) = (usize::from(about.byte()?), about.byte()?.into());
                Self::Decimal { whole: digits.checked_sub(scale)?, scale }
            }
            16 => Self::Bits(usize::from(about.byte()? > 0) + usize::from(about.byte()?)),
            13 => Self::Year,
            10 | 14 => Self::Date,
            19 => Self::Time(fraction(about)?),
            18 => Self::DateTime(fraction(about)?),
            17 => Self::Timestamp(fraction(about)?),
            254 => match (about.byte()?, usize::from(about.byte()?)) {
                (247, width) => Self::Enum(width),
                (248, width) => Self::Set(width),
                // Two more bits of the size are kept, inverted, in the type.
                (code, size) => Self::Fixed(usize::from(!code & 0x30) << 4 | size),
            },
            15 => Self::Varying(length_width(about.little_endian(2)?)),
            252 => Self::Varying(about.byte()?.into()),
            245 => Self::Json(about.byte()?.into()),
            // MariaDB's compressed VARCHAR and BLOB, MySQL's VECTOR, and geometry.
            141 => Self::Opaque(length_width(about.little_endian(2)?)),
            140 | 242 | 255 => Self::Opaque(about.byte()?.into()),
            _ => return None,
        })
    }

    /// Takes one value's bytes.
    pub(super) fn take<'a>(self, row: &mut Bytes<'a>) -> Option<&'a [u8]> {
        match self {
            Self::Int(width) | Self::Bits(width) | Self::Enum(width) | Self::Set(width) => {
                row.take(width)
            }
            Self::Float => row.take(4),
            Self::Double => row.take(8),
            Self::Decimal { whole, scale } => {
                row.take(digit_groups(whole, scale).map(|digits| DIGIT_BYTES[digits]).sum())
            }
            Self::Year => row.take(1),
            Self::Date => row.take(3),
            Self::Time(fraction) => row.take(3 + fraction),
            Self::Timestamp(fraction) => row.take(4 + fraction),
            Self::DateTime(fraction) => row.take(5 + fraction),
            Self::Fixed(size) => row.counted(if size > 255 { 2 } else { 1 }),
            Self::Varying(width) | Self::Json(width) | Self::Opaque(width) => row.counted(width),
        }
    }

    /// `text` is room to write in.
    pub(super) fn show<'a>(
        self,
        column: &ColumnType,
        value: &[u8],
        text: &'a mut Vec<u8>,
    ) -> Logged<'a> {
        text.clear();
        let is_known = value.len() <= MAX_CELL_BYTES && self.write(column, value, text).is_some();
        if is_known { Logged::Text(text) } else { Logged::Unknown }
    }

    fn write(self, column: &ColumnType, value: &[u8], text: &mut Vec<u8>) -> Option<()> {
        let number = || Bytes(value).little_endian(value.len());
        match (self, column) {
            (Self::Int(width), ColumnType::Signed) => {
                let spare = 64 - 8 * width;
                write_int((number()? << spare).cast_signed() >> spare, text);
            }
            (Self::Int(_), ColumnType::Unsigned) => write_int(number()?, text),
            (Self::Fixed(_) | Self::Varying(_), ColumnType::Text(charset)) => match charset {
                Charset::Utf8 => text.extend(value),
                _ if value.is_ascii() => text.extend(value),
                // Between these, MySQL's latin1 is Windows's and not Unicode's.
                Charset::Latin1 if !value.iter().any(|byte| (0x80..0xa0).contains(byte)) => {
                    text.extend(
                        value.iter().map(|byte| char::from(*byte)).collect::<String>().bytes(),
                    );
                }
                _ => return None,
            },
            (Self::Varying(_), ColumnType::Binary) => text.extend(value),
            (Self::Fixed(size), ColumnType::Binary) => {
                text.extend(value);
                text.resize(size, 0);
            }
            (Self::Fixed(16), ColumnType::Uuid) => {
                let mut bytes = [0; 16];
                bytes.get_mut(..value.len())?.copy_from_slice(value);
                write!(text, "{}", Uuid::from_bytes(bytes)).ok()?;
            }
            (Self::Enum(_), ColumnType::Labels(labels)) => {
                let place = usize::try_from(number()?.checked_sub(1)?).ok()?;
                text.extend(labels.get(place)?.as_ref()?.bytes());
            }
            (Self::Set(_), ColumnType::Labels(labels)) => {
                let bits = number()?;
                let chosen = (0..64).filter(|bit| bits >> bit & 1 == 1);
                let label = |bit: usize| labels.get(bit)?.as_deref().filter(|it| !it.is_empty());
                text.extend(chosen.map(label).collect::<Option<Vec<_>>>()?.join(",").bytes());
            }
            (_, ColumnType::Plain) => self.write_plain(value, text)?,
            _ => return None,
        }
        Some(())
    }

    fn write_plain(self, value: &[u8], text: &mut Vec<u8>) -> Option<()> {
        let mut bytes = Bytes(value);
        let micros = |fraction: u64, width: usize| fraction * 100u64.pow(3 - width as u32);
        match self {
            Self::Float => write!(text, "{:?}", f32::from_le_bytes(value.try_into().ok()?)),
            Self::Double => write!(text, "{:?}", f64::from_le_bytes(value.try_into().ok()?)),
            Self::Decimal { whole, scale } => return write_decimal(whole, scale, value, text),
            Self::Bits(width) => write!(text, "{}", bytes.big_endian(width)?),
            Self::Year => match bytes.byte()? {
                0 => write!(text, "0"),
                year => write!(text, "{}", 1900 + u32::from(year)),
            },
            // A load gets the zero date as null, which it must not be taken to equal.
            Self::Date => {
                let date = bytes.little_endian(3).filter(|date| *date != 0)?;
                write!(text, "{:04}-{:02}-{:02}", date >> 9, date >> 5 & 15, date & 31)
            }
            Self::DateTime(width) => {
                let packed =
                    bytes.big_endian(5)?.checked_sub(1 << 39).filter(|it| it >> 17 != 0)?;
                let (months, day) = (packed >> 22, packed >> 17 & 31);
                let (hour, minute, second) = (packed >> 12 & 31, packed >> 6 & 63, packed & 63);
                let (year, month, micros) =
                    (months / 13, months % 13, micros(bytes.big_endian(width)?, width));
                write!(
                    text,
                    "{year:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}.{micros:06}"
                )
            }
            Self::Timestamp(width) => {
                let seconds = bytes.big_endian(4).filter(|seconds| *seconds != 0)?;
                let time =
                    Offset::UTC.to_datetime(Timestamp::from_second(seconds.cast_signed()).ok()?);
                let micros = micros(bytes.big_endian(width)?, width);
                write!(text, "{} {}.{micros:06}{}", time.date(), time.time(), Offset::UTC)
            }
            Self::Time(width) => {
                let signed = bytes.big_endian(value.len())?.cast_signed() - (1 << (23 + 8 * width));
                let (packed, sign) =
                    (signed.unsigned_abs() >> (8 * width), if signed < 0 { "-" } else { "" });
                write!(
                    text,
                    "{sign}{:02}:{:02}:{:02}",
                    packed >> 12,
                    packed >> 6 & 63,
                    packed & 63
                )
                .ok()?;
                match micros(signed.unsigned_abs() & ((1 << (8 * width)) - 1), width) {
                    0 => Ok(()),
                    micros => write!(text, ".{micros:06}"),
                }
            }
            _ => return None,
        }
        .ok()
    }
}

fn write_int(number: impl itoa::Integer, text: &mut Vec<u8>) {
    text.extend(itoa::Buffer::new().format(number).bytes());
}

/// How many digits each of a decimal's groups has. They are cut in nines from the point.
fn digit_groups(whole: usize, scale: usize) -> impl Iterator<Item = usize> {
    let nines = std::iter::repeat_n(9, whole / 9 + scale / 9);
    [whole % 9].into_iter().chain(nines).chain([scale % 9]).filter(|digits| *digits > 0)
}

/// The first bit is set unless it is negative, and then all the others are inverted.
fn write_decimal(whole: usize, scale: usize, value: &[u8], text: &mut Vec<u8>) -> Option<()> {
    let is_negative = value.first()? & 0x80 == 0;
    let mut plain: Vec<_> =
        value.iter().map(|byte| if is_negative { !byte } else { *byte }).collect();
    plain[0] ^= 0x80;
    let (mut groups, mut digits) = (Bytes(&plain), Vec::new());
    for count in digit_groups(whole, scale) {
        write!(digits, "{:0count$}", groups.big_endian(DIGIT_BYTES[count])?).ok()?;
    }
    let (before, after) = digits.split_at_checked(whole)?;
    text.extend(is_negative.then_some(b'-'));
    text.extend(
        before.iter().position(|digit| *digit != b'0').map_or(&b"0"[..], |at| &before[at..]),
    );
    text.extend((scale > 0).then_some(b'.'));
    text.extend(after);
    Some(())
}

//! The one mapping from SQL values to JSON. What it writes is always valid JSON, and no number
//! loses a digit.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::fmt::temporal::DateTimePrinter;
use serde::de::IgnoredAny;

use super::array;
use super::row::{Row, Scalar, Type, without_padding, without_trailing_zeros};
use super::time::Zone;
use crate::error::bail;
use crate::{BigNumbers, Error};

/// Writes the rows of one result as objects.
#[derive(Default)]
pub(super) struct Writer {
    /// Each column's name, and the text that comes before its value.
    columns: Vec<(String, Vec<u8>)>,
    pub(super) zone: Zone,
    big_numbers: BigNumbers,
}

impl Writer {
    pub(super) fn new(names: &[String], zone: &Zone, big_numbers: BigNumbers) -> Self {
        let column = |(index, name): (usize, &String)| {
            let lead = if index == 0 { '{' } else { ',' };
            (name.clone(), format!("{lead}{}:", serde_json::Value::from(&**name)).into_bytes())
        };
        Self {
            columns: names.iter().enumerate().map(column).collect(),
            zone: zone.clone(),
            big_numbers,
        }
    }

    pub(super) fn object(&self, row: &Row, out: &mut Vec<u8>) -> Result<(), Error> {
        for ((name, lead), cell) in self.columns.iter().zip(row.iter()) {
            out.extend_from_slice(lead);
            let written = match cell.kind {
                Type::Scalar(scalar) => self.scalar(scalar, cell.text, out),
                Type::Array(scalar, delimiter) => {
                    array::write(cell.text, delimiter, out, |text, out| {
                        self.scalar(scalar, text, out)
                    })
                }
            };
            written.map_err(|error| error.context(format_args!("column `{name}`")))?;
        }
        out.push(b'}');
        Ok(())
    }

    fn scalar(&self, scalar: Scalar, text: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
        match scalar {
            Scalar::Null => out.extend_from_slice(b"null"),
            Scalar::Bool => out.extend_from_slice(if text == b"t" { b"true" } else { b"false" }),
            Scalar::Int | Scalar::Decimal | Scalar::Float => return self.number(scalar, text, out),
            Scalar::Json => {
                if !str::from_utf8(text)
                    .is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
                {
                    bail!("the value is not valid JSON");
                }
                out.extend_from_slice(text);
            }
            Scalar::Bytes => base64(text, out),
            Scalar::Hex => base64(&from_hex(text)?, out),
            Scalar::Time => match self.zone.parse(text)? {
                Some(instant) => {
                    out.push(b'"');
                    DateTimePrinter::new()
                        .print_timestamp(&instant, &mut *out)
                        .map_err(Error::new)?;
                    out.push(b'"');
                }
                None => return self.distant_time(text, out),
            },
            Scalar::Padded => return string(without_padding(text), out),
            _ => return string(text, out),
        }
        Ok(())
    }

    fn number(&self, scalar: Scalar, text: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
        let finite = text.last().is_some_and(u8::is_ascii_digit);
        if !finite
            || (self.big_numbers == BigNumbers::String && scalar != Scalar::Float && is_big(text))
        {
            return string(text, out);
        }
        // MySQL pads a ZEROFILL column, and JSON allows no leading zero.
        let padding =
            text.windows(2).take_while(|pair| pair[0] == b'0' && pair[1].is_ascii_digit());
        out.extend_from_slice(&text[padding.count()..]);
        Ok(())
    }

    /// Schemas write "never" as the last day of 9999, which is past the last instant that `jiff`
    /// has. Anything else that is no instant, such as `infinity`, stays as the database wrote it.
    fn distant_time(&self, text: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
        match jiff::fmt::temporal::Pieces::parse(text) {
            Ok(pieces) if pieces.date().year() == 9999 => {
                let civil = pieces.date().to_datetime(pieces.time().unwrap_or_default());
                let in_zone =
                    || self.zone.0.as_ref().ok().map(|zone| zone.to_offset(jiff::Timestamp::MAX));
                let offset =
                    pieces.to_numeric_offset().or_else(in_zone).unwrap_or(jiff::tz::Offset::UTC);
                let pieces = jiff::fmt::temporal::Pieces::from(civil).with_offset(offset);
                string(pieces.to_string().as_bytes(), out)
            }
            _ => string(text, out),
        }
    }
}

/// Whether a reader that keeps numbers as doubles could change this one.
fn is_big(number: &[u8]) -> bool {
    let number = without_trailing_zeros(number);
    let digits =
        || number.iter().filter(|byte| byte.is_ascii_digit()).skip_while(|digit| **digit == b'0');
    match digits().count() {
        ..=15 => false,
        16 if !number.contains(&b'.') => digits().gt(b"9007199254740991"),
        _ => true,
    }
}

fn string(text: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
    let Ok(text) = str::from_utf8(text) else { bail!("the text is not valid UTF-8") };
    serde_json::to_writer(out, text).map_err(Error::new)
}

fn base64(bytes: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    BASE64_STANDARD.encode_slice(bytes, &mut out[start..]).expect("there is room for it");
    out.push(b'"');
}

fn from_hex(text: &[u8]) -> Result<Vec<u8>, Error> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let byte = |pair: &[u8]| Some((digit(pair[0])? * 16 + digit(pair[1])?) as u8);
    let bytes = text.strip_prefix(b"\\x").and_then(|hex| hex.chunks_exact(2).map(byte).collect());
    bytes.ok_or_else(|| Error::new("the bytes are not in hexadecimal"))
}

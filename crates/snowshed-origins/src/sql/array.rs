//! PostgreSQL's text form of arrays, such as `{{1,NULL},{"a b",2}}`.

use crate::Error;

/// Writes an array as JSON, giving each element that isn't null to `element`.
pub(super) fn write(
    text: &[u8],
    delimiter: u8,
    out: &mut Vec<u8>,
    element: impl Fn(&[u8], &mut Vec<u8>) -> Result<(), Error>,
) -> Result<(), Error> {
    let malformed = || Error::new("the array is malformed");
    // An array that doesn't start at 1 has its bounds in front: `[0:1]={1,2}`.
    let mut rest = &text[text.iter().position(|byte| *byte == b'{').ok_or_else(malformed)?..];
    let mut unquoted = Vec::new();
    while let Some((&first, tail)) = rest.split_first() {
        match first {
            b'{' => out.push(b'['),
            b'}' => out.push(b']'),
            _ if first == delimiter => out.push(b','),
            b'"' => {
                rest = unquote(tail, &mut unquoted).ok_or_else(malformed)?;
                element(&unquoted, out)?;
                continue;
            }
            _ => {
                let end = rest.iter().position(|byte| *byte == delimiter || *byte == b'}');
                let (word, tail) = rest.split_at(end.ok_or_else(malformed)?);
                match word {
                    b"NULL" => out.extend_from_slice(b"null"),
                    _ => element(word, out)?,
                }
                rest = tail;
                continue;
            }
        }
        rest = tail;
    }
    Ok(())
}

/// Reads an element up to its closing quote, and returns what follows.
fn unquote<'a>(text: &'a [u8], element: &mut Vec<u8>) -> Option<&'a [u8]> {
    element.clear();
    let mut bytes = text.iter();
    loop {
        match bytes.next()? {
            b'"' => return Some(bytes.as_slice()),
            b'\\' => element.push(*bytes.next()?),
            byte => element.push(*byte),
        }
    }
}

/// A one-dimensional array of `elements`, as a parameter.
pub(super) fn literal<'a>(elements: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut text = vec![b'{'];
    for element in elements {
        text.extend_from_slice(if text.len() == 1 { b"\"" } else { b",\"" });
        for &byte in element {
            if matches!(byte, b'"' | b'\\') {
                text.push(b'\\');
            }
            text.push(byte);
        }
        text.push(b'"');
    }
    text.push(b'}');
    text
}

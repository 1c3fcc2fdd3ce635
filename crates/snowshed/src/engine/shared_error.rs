//! A failed load's error as waiters on other nodes get it: a byte for its kind, then any message.

use crate::base::Error;

const MAX_MESSAGE: usize = 1000;

pub fn encode(error: &Error) -> Vec<u8> {
    match error {
        Error::Timeout => b"t".into(),
        Error::Overloaded => b"b".into(),
        Error::Origin { message, .. } => {
            format!("o{}", &message[..message.floor_char_boundary(MAX_MESSAGE)]).into()
        }
        other => format!("o{other}").into(),
    }
}

pub fn decode(bytes: &[u8]) -> Error {
    match bytes {
        b"t" => Error::Timeout,
        b"b" => Error::Overloaded,
        _ => {
            let message = String::from_utf8_lossy(bytes.get(1..).unwrap_or_default()).into();
            Error::Origin { message, source: None }
        }
    }
}

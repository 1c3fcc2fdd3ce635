//! A failed load as other nodes learn of it: a byte for what is held against the key, a byte for the
//! error's kind, then any message.

use super::suspects::Suspicion;
use crate::base::Error;

const MAX_MESSAGE: usize = 1000;

pub(super) fn encode(error: &Error, suspicion: Suspicion) -> Vec<u8> {
    let suspicion = match suspicion {
        Suspicion::None => '-',
        Suspicion::FailedInBatch | Suspicion::FailedInGroup => 'B',
        Suspicion::FailedAlone => 'A',
    };
    let text = match error {
        Error::Timeout => format!("{suspicion}t"),
        Error::Overloaded => format!("{suspicion}b"),
        Error::Origin { message, .. } => {
            format!("{suspicion}o{}", &message[..message.floor_char_boundary(MAX_MESSAGE)])
        }
        other => format!("{suspicion}o{other}"),
    };
    text.into()
}

pub(super) fn decode(bytes: &[u8]) -> Error {
    match bytes {
        [_, b't'] => Error::Timeout,
        [_, b'b'] => Error::Overloaded,
        _ => {
            let message = String::from_utf8_lossy(bytes.get(2..).unwrap_or_default()).into();
            Error::Origin { message, source: None }
        }
    }
}

pub(super) fn suspicion(bytes: &[u8]) -> Suspicion {
    match bytes.first() {
        Some(b'B') => Suspicion::FailedInBatch,
        Some(b'A') => Suspicion::FailedAlone,
        _ => Suspicion::None,
    }
}

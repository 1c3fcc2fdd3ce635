//! The row that every side caches. Its bytes follow from its id, so any answer can be checked.

use std::borrow::Cow;

use snowshed::{BoxError, Value};

/// A value's size in bytes, unless a row says otherwise.
pub const SIZE: usize = 100;

/// The id in decimal, then dots up to `size`.
pub fn body(id: u64, size: usize) -> Vec<u8> {
    let mut body = Vec::with_capacity(size);
    body.extend(id.to_string().bytes());
    body.resize(size, b'.');
    body
}

/// What the server makes of a row of the table `items`.
pub fn json(id: u64) -> String {
    format!(r#"{{"id":{id},"body":"{id:.<SIZE$}"}}"#)
}

pub struct Item {
    pub id: u64,
    pub body: Box<[u8]>,
}

impl Item {
    pub fn new(id: u64, size: usize) -> Self {
        Self { id, body: body(id, size).into() }
    }

    pub fn from_body(body: impl Into<Box<[u8]>>) -> Self {
        let body = body.into();
        let digits = body.iter().take_while(|byte| byte.is_ascii_digit());
        Self { id: digits.fold(0, |id, digit| id * 10 + u64::from(digit - b'0')), body }
    }
}

impl Value for Item {
    fn encode(&self) -> Result<Cow<'_, [u8]>, BoxError> {
        Ok(Cow::Borrowed(&self.body))
    }

    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        Ok(Self::from_body(bytes))
    }
}

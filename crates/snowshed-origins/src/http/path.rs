//! A path with places for `{key}` and `{as_of}`. No key can leave its place.

use hyper::http::uri::PathAndQuery;
use jiff::Timestamp;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_encode};

use crate::Error;
use crate::error::bail;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const NEVER_IN_URLS: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

pub(crate) struct Path {
    pub(crate) text: String,
}

impl Path {
    pub(super) fn with_key(text: &str) -> Result<Self, Error> {
        let path = Self::new(text)?;
        if !text.contains("{key}") {
            bail!("the path must say where the key goes, as in \"/products/{{key}}\"");
        }
        Ok(path)
    }

    pub(crate) fn without_key(text: &str) -> Result<Self, Error> {
        if text.contains("{key}") {
            bail!("only a cache's own `path` can have {{key}}");
        }
        Self::new(text)
    }

    fn new(text: &str) -> Result<Self, Error> {
        let path = Self { text: percent_encode(text.trim().as_bytes(), NEVER_IN_URLS).to_string() };
        let filled = path.fill(b"key", Timestamp::UNIX_EPOCH);
        if filled.contains(['{', '}']) {
            bail!("a path can have {{key}} and {{as_of}}, and nothing else in braces");
        }
        if !filled.starts_with('/')
            || filled.contains('#')
            || filled.parse::<PathAndQuery>().is_err()
        {
            bail!("a path must start with `/` and be valid in a URL, without `#`");
        }
        Ok(path)
    }

    pub(crate) fn takes_as_of(&self) -> bool {
        self.text.contains("{as_of}")
    }

    /// Whether `key` stays in its place. Encoding is not enough: many servers decode a path, even
    /// its slashes, before they resolve `..`.
    pub(super) fn holds(&self, key: &[u8]) -> bool {
        let key = String::from_utf8_lossy(key);
        let path = self.text.split('?').next().unwrap_or_default();
        path.split('/').filter(|segment| segment.contains("{key}")).all(|segment| {
            let segment = segment.replace("{key}", &key);
            let steps = || segment.split(['/', '\\']).filter_map(|step| step.split(';').next());
            steps().all(|step| !matches!(step, "." | "..")) && steps().any(|step| !step.is_empty())
        })
    }

    pub(super) fn fill(&self, key: &[u8], as_of: Timestamp) -> String {
        let encoded = |bytes: &[u8]| percent_encode(bytes, RESERVED).to_string();
        self.text
            .replace("{key}", &encoded(key))
            .replace("{as_of}", &encoded(as_of.to_string().as_bytes()))
    }
}

//! A cache's `key` setting, as a config file has it.

use serde::{Deserialize, Serialize};

/// A cache's `key` setting, as written. [`KeyRule::new`](super::KeyRule::new) checks it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct KeySettings {
    /// What a query calls this part: `page` for `:page`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Text, if left out.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<KeyType>,
    /// The least integer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<i128>,
    /// The greatest integer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<i128>,
    /// A regular expression that the whole text must match.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    /// The most characters in the text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_length: Option<usize>,
    /// Whether texts that differ in case are different keys, as they are by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub case: Option<Case>,
    /// The parts of a composite key, which are joined by `:`. With none at all, the cache has one
    /// value, whose key is empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parts: Option<Vec<KeySettings>>,
}

/// The type of a key, or of one of its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum KeyType {
    /// UTF-8 text.
    Text,
    /// A decimal integer. Its canonical form has no `+` and no leading zero.
    Int,
    /// A UUID. Its canonical form has hyphens and is in lower case.
    Uuid,
}

/// Whether case tells text keys apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Case {
    /// `Alice` and `alice` are two keys.
    Sensitive,
    /// `Alice` and `alice` are one key, whose canonical form is in lower case.
    Insensitive,
}

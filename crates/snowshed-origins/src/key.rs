//! Key rules. Every spelling that a rule accepts for one key has the same canonical form, and a key
//! that is already canonical is checked without allocating.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use regex::bytes::{Regex, RegexBuilder};
use regex_syntax::hir::{Class, Hir, HirKind};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::error::bail;
use crate::{Error, MAX_KEY_BYTES};

const MAX_PARTS: usize = 16;

/// A cache's `key` setting, as written.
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

/// Which keys a cache has, and how they are spelt. The default takes any text.
#[derive(Clone, Debug)]
pub struct KeyRule {
    pub(crate) parts: Vec<Part>,
    /// One for each part.
    names: Vec<Option<String>>,
    /// The one part that may contain `:`, which keeps a composite key unambiguous.
    wide: usize,
}

#[derive(Clone, Debug)]
pub(crate) enum Part {
    Int(RangeInclusive<i128>),
    Uuid,
    Text { pattern: Option<Regex>, max_length: usize, caseless: bool },
}

impl Default for KeyRule {
    fn default() -> Self {
        let text = Part::Text { pattern: None, max_length: usize::MAX, caseless: false };
        Self { parts: vec![text], names: vec![None], wide: 0 }
    }
}

impl KeyRule {
    /// Checks the settings.
    pub fn new(settings: &KeySettings) -> Result<Self, Error> {
        let only_parts = KeySettings { parts: settings.parts.clone(), ..KeySettings::default() };
        if settings.parts.is_some() && *settings != only_parts {
            bail!("a key with `parts` takes no other setting; put it in the part it is meant for");
        }
        let settings = settings.parts.as_deref().unwrap_or(std::slice::from_ref(settings));
        if settings.len() > MAX_PARTS {
            bail!("a key has at most {MAX_PARTS} parts");
        }
        let parts = settings.iter().map(Part::new).collect::<Result<Vec<_>, _>>()?;
        let wide = parts.iter().rposition(|part| matches!(part, Part::Text { .. })).unwrap_or(0);
        let names: Vec<_> = settings.iter().map(|part| part.name.clone()).collect();
        check_names(&names)?;
        Ok(Self { parts, names, wide })
    }

    /// Each part's `name`, if it has one.
    pub fn names(&self) -> &[Option<String>] {
        &self.names
    }

    /// Whether the cache has one value, whose key is empty.
    pub fn is_keyless(&self) -> bool {
        self.parts.is_empty()
    }

    /// The number of columns that make up a key.
    pub fn parts(&self) -> usize {
        self.parts.len()
    }

    pub(crate) fn has_text(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Text { .. }))
    }

    /// The canonical form of `key`, or `None` if it breaks the rule.
    #[inline]
    pub fn canonical<'a>(&self, key: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        if key.len() > MAX_KEY_BYTES {
            return None;
        }
        match &self.parts[..] {
            [only] => only.canonical(key),
            [] => key.is_empty().then_some(Cow::Borrowed(key)),
            _ => self.canonical_composite(key),
        }
    }

    fn canonical_composite<'a>(&self, key: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        let (mut found, mut respelt) = (0, false);
        for (part, text) in self.parts.iter().zip(self.split(key)) {
            respelt |= matches!(part.canonical(text)?, Cow::Owned(_));
            found += 1;
        }
        if found < self.parts.len() {
            return None;
        }
        if !respelt {
            return Some(Cow::Borrowed(key));
        }
        let parts = self.parts.iter().zip(self.split(key)).map(|(part, text)| part.canonical(text));
        Some(Cow::Owned(parts.collect::<Option<Vec<_>>>()?.join(&b':')))
    }

    /// The parts of `key`. There are too few if it lacks a `:`.
    pub(crate) fn split<'a>(&self, key: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let mut rest = Some(key);
        (0..self.parts.len()).map_while(move |index| {
            let text = rest.take()?;
            let mut colons = (0..text.len()).filter(|&at| text[at] == b':');
            let end = match self.parts.len() - 1 - index {
                0 => return Some(text),
                later if index == self.wide => colons.nth_back(later - 1)?,
                _ => colons.next()?,
            };
            rest = Some(&text[end + 1..]);
            Some(&text[..end])
        })
    }

    /// One of the first keys of the right types, to try a query with.
    pub(crate) fn example(&self, number: u8) -> Vec<u8> {
        let example = |part: &Part| match part {
            Part::Int(range) => {
                (*range.start()).max(0).saturating_add(number.into()).min(*range.end()).to_string()
            }
            Part::Uuid => Uuid::nil().to_string(),
            Part::Text { .. } => number.to_string(),
        };
        self.parts.iter().map(example).collect::<Vec<_>>().join(":").into()
    }

    /// The settings that decide which keys are taken, for a filter's `version`.
    pub(crate) fn bounds(&self) -> String {
        let bounds = |part: &Part| match part {
            Part::Int(range) => format!("{} {}", range.start(), range.end()),
            Part::Uuid => String::new(),
            Part::Text { pattern, max_length, .. } => {
                format!("{max_length} {}", pattern.as_ref().map_or("", Regex::as_str))
            }
        };
        let bounds: Vec<_> = self.parts.iter().map(bounds).collect();
        serde_json::json!((self.spelling(), bounds)).to_string()
    }

    /// The settings that decide a key's canonical form, for a cache's `version`.
    pub(crate) fn spelling(&self) -> String {
        let letter = |part: &Part| match part {
            Part::Int(_) => 'i',
            Part::Uuid => 'u',
            Part::Text { caseless: true, .. } => 'c',
            Part::Text { caseless: false, .. } => 't',
        };
        self.parts.iter().map(letter).collect()
    }
}

impl Part {
    fn new(settings: &KeySettings) -> Result<Self, Error> {
        let KeySettings { kind, min, max, pattern, max_length, case, parts, name: _ } = settings;
        let kind = kind.unwrap_or(KeyType::Text);
        if parts.is_some() {
            bail!("a part of a key can't have `parts` of its own");
        }
        if kind != KeyType::Int && (min.is_some() || max.is_some()) {
            bail!("`min` and `max` need a key of `type = \"int\"`");
        }
        if kind != KeyType::Text && (pattern.is_some() || max_length.is_some() || case.is_some()) {
            bail!("`pattern`, `max_length` and `case` need a key of `type = \"text\"`");
        }
        let range = min.unwrap_or(i128::MIN)..=max.unwrap_or(i128::MAX);
        if range.is_empty() {
            bail!("the key's `min` is greater than its `max`");
        }
        if *max_length == Some(0) {
            bail!("the key's `max_length` must be at least 1");
        }
        let caseless = *case == Some(Case::Insensitive);
        Ok(match kind {
            KeyType::Int => Self::Int(range),
            KeyType::Uuid => Self::Uuid,
            KeyType::Text => Self::Text {
                pattern: pattern.as_deref().map(|text| whole_match(text, caseless)).transpose()?,
                max_length: max_length.unwrap_or(usize::MAX),
                caseless,
            },
        })
    }

    pub(crate) fn is_caseless(&self) -> bool {
        matches!(self, Self::Text { caseless: true, .. })
    }

    /// Whether it takes only visible ASCII, in which no collation finds an accent or padding.
    pub(crate) fn is_visible_ascii(&self) -> bool {
        let Self::Text { pattern, .. } = self else { return true };
        let pattern = pattern.as_ref().and_then(|regex| regex_syntax::parse(regex.as_str()).ok());
        pattern.is_some_and(|pattern| matches_only_visible_ascii(&pattern))
    }

    #[inline]
    fn canonical<'a>(&self, text: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        match self {
            Self::Int(range) => canonical_int(text, range),
            Self::Uuid => canonical_uuid(text),
            Self::Text { pattern, max_length, caseless } => {
                let (text, length) = canonical_text(text, *caseless)?;
                let fits = length <= *max_length;
                (fits && pattern.as_ref().is_none_or(|regex| regex.is_match(&text))).then_some(text)
            }
        }
    }
}

fn check_names(names: &[Option<String>]) -> Result<(), Error> {
    for (index, name) in names.iter().enumerate() {
        let Some(name) = name else { continue };
        let is_word = name.starts_with(char::is_alphabetic)
            && name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
        if !is_word {
            bail!("a part's `name` is a letter, then letters, digits or `_`; `{name}` is not");
        }
        if matches!(&**name, "keys" | "as_of") {
            bail!("`:{name}` has a meaning of its own in a query; give the part another `name`");
        }
        if names[..index].contains(&names[index]) {
            bail!("two parts of the key are named `{name}`");
        }
    }
    Ok(())
}

fn whole_match(pattern: &str, caseless: bool) -> Result<Regex, Error> {
    // Compiling it alone first keeps a stray `)` from closing the group around it.
    Regex::new(pattern)
        .and_then(|_| {
            RegexBuilder::new(&format!("^(?:{pattern})$")).case_insensitive(caseless).build()
        })
        .map_err(|error| Error::new(error).context("the key's `pattern` is wrong"))
}

fn matches_only_visible_ascii(pattern: &Hir) -> bool {
    match pattern.kind() {
        HirKind::Literal(text) => text.0.iter().all(u8::is_ascii_graphic),
        HirKind::Class(Class::Unicode(class)) => {
            class.iter().all(|range| range.start() >= '!' && range.end() <= '~')
        }
        HirKind::Class(Class::Bytes(class)) => {
            class.iter().all(|range| range.start() >= b'!' && range.end() <= b'~')
        }
        other => other.subs().iter().all(matches_only_visible_ascii),
    }
}

#[inline]
pub(crate) fn canonical_int<'a>(
    text: &'a [u8],
    range: &RangeInclusive<i128>,
) -> Option<Cow<'a, [u8]>> {
    let (sign, digits) = text.strip_prefix(b"-").map_or((1, text), |digits| (-1, digits));
    if matches!(digits, [b'1'..=b'9', ..]) && digits.len() < 20 {
        let mut number = 0u64;
        for byte in digits {
            number = number * 10 + u64::from(char::from(*byte).to_digit(10)?);
        }
        return range.contains(&(sign * i128::from(number))).then_some(Cow::Borrowed(text));
    }
    let number = str::from_utf8(text).ok()?.parse().ok().filter(|number| range.contains(number))?;
    Some(respelt(text, itoa::Buffer::new().format::<i128>(number)))
}

pub(crate) fn canonical_uuid(text: &[u8]) -> Option<Cow<'_, [u8]>> {
    let uuid = Uuid::try_parse_ascii(text).ok()?;
    Some(respelt(text, uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer())))
}

/// The canonical text, and its length in characters.
#[inline]
fn canonical_text(bytes: &[u8], caseless: bool) -> Option<(Cow<'_, [u8]>, usize)> {
    if bytes.is_ascii() && !(caseless && bytes.iter().any(u8::is_ascii_uppercase)) {
        return Some((Cow::Borrowed(bytes), bytes.len()));
    }
    let text = str::from_utf8(bytes).ok()?;
    let length = text.chars().count();
    if caseless && text.chars().any(|letter| lower(letter) != letter) {
        let lowered = text.chars().map(lower).collect::<String>().into_bytes();
        return (lowered.len() <= MAX_KEY_BYTES).then_some((Cow::Owned(lowered), length));
    }
    Some((Cow::Borrowed(bytes), length))
}

/// Lower case with one letter for one, as databases have it.
pub(crate) fn lower(letter: char) -> char {
    letter.to_lowercase().next().unwrap_or(letter)
}

fn respelt<'a>(text: &'a [u8], canonical: &str) -> Cow<'a, [u8]> {
    if text == canonical.as_bytes() { Cow::Borrowed(text) } else { Cow::Owned(canonical.into()) }
}

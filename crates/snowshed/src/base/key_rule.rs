//! Key rules. Every spelling that a rule accepts for one key has the same canonical form, and a key
//! that is already canonical is checked without allocating.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use regex::bytes::{Regex, RegexBuilder};
use uuid::Uuid;

use super::{Case, Error, KeySettings, KeyType, MAX_KEY_BYTES};

const MAX_PARTS: usize = 16;
/// Rules are sent to every node, so they are kept small.
const MAX_PATTERN_BYTES: usize = 16 << 10;

/// Which keys a cache has, and how they are spelt. The default takes any text.
#[derive(Clone, Debug)]
pub struct KeyRule {
    settings: KeySettings,
    parts: Vec<KeyPart>,
    /// One for each part.
    names: Vec<Option<String>>,
    /// The one part that may contain `:`, which keeps a composite key unambiguous.
    wide: usize,
    loose: bool,
}

/// The rule for one part of a key.
#[derive(Clone, Debug)]
pub enum KeyPart {
    /// A decimal integer in this range.
    Int(RangeInclusive<i128>),
    /// A UUID.
    Uuid,
    /// UTF-8 text.
    Text {
        /// What the whole text must match.
        pattern: Option<Regex>,
        /// The most characters.
        max_length: usize,
        /// Whether its canonical form is in lower case.
        caseless: bool,
    },
}

impl Default for KeyRule {
    fn default() -> Self {
        Self::new(&KeySettings::default()).expect("the default settings are valid")
    }
}

impl KeyRule {
    /// Checks the settings.
    pub fn new(settings: &KeySettings) -> Result<Self, Error> {
        let only_parts = KeySettings { parts: settings.parts.clone(), ..KeySettings::default() };
        if settings.parts.is_some() && *settings != only_parts {
            return Err(Error::invalid(
                "a key with `parts` takes no other setting; put it in the part it is meant for",
            ));
        }
        let each = settings.parts.as_deref().unwrap_or(std::slice::from_ref(settings));
        if each.len() > MAX_PARTS {
            return Err(Error::invalid(format_args!("a key has at most {MAX_PARTS} parts")));
        }
        let parts = each.iter().map(KeyPart::new).collect::<Result<Vec<_>, _>>()?;
        let wide = parts.iter().rposition(|part| matches!(part, KeyPart::Text { .. })).unwrap_or(0);
        let names: Vec<_> = each.iter().map(|part| part.name.clone()).collect();
        check_names(&names)?;
        Ok(Self { settings: settings.clone(), parts, names, wide, loose: false })
    }

    /// Each part's `name`, if it has one.
    pub fn names(&self) -> &[Option<String>] {
        &self.names
    }

    /// Whether the cache has one value, whose key is empty.
    pub fn is_keyless(&self) -> bool {
        self.parts.is_empty()
    }

    /// The settings that it was made from.
    pub fn settings(&self) -> &KeySettings {
        &self.settings
    }

    /// The parts of a key, in order.
    pub fn parts(&self) -> &[KeyPart] {
        &self.parts
    }

    /// The same rule, for an origin that may take two of its keys for one, as a database takes `José` for
    /// `jose`. An invalidation then also reaches the key's [plain spelling](KeyRule::plain_spelling), and if the key
    /// has rare letters, purges [their tag](crate::Letters::TAG).
    #[must_use]
    pub fn loosely_matched(self) -> Self {
        Self { loose: self.has_text(), ..self }
    }

    pub(crate) fn is_loosely_matched(&self) -> bool {
        self.loose
    }

    /// Whether any part is text.
    pub fn has_text(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, KeyPart::Text { .. }))
    }

    /// Whether an invalidation must reach any key under other bytes than it was given as.
    pub(crate) fn respells(&self) -> bool {
        self.loose
            || self.parts.iter().any(|part| !matches!(part, KeyPart::Text { caseless: false, .. }))
    }

    /// Rules with the same name give every key that they both take the same spellings. It is empty if they
    /// respell nothing.
    pub(crate) fn name_of_spelling(&self) -> String {
        let name = |part: &KeyPart| match part {
            KeyPart::Int(_) => " int",
            KeyPart::Uuid => " uuid",
            KeyPart::Text { caseless: true, .. } => " caseless",
            KeyPart::Text { caseless: false, .. } => " text",
        };
        let parts = self.parts.iter().map(name).chain(self.loose.then_some(" loose"));
        if self.respells() { parts.collect() } else { String::new() }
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
    pub fn split<'a>(&self, key: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        split_parts(key, self.parts.len(), self.wide)
    }
}

/// Splits a key into `count` parts at its colons. Those that are left over belong to the part at `wide`.
pub(super) fn split_parts(key: &[u8], count: usize, wide: usize) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(key);
    (0..count).map_while(move |index| {
        let text = rest.take()?;
        let mut colons = (0..text.len()).filter(|&at| text[at] == b':');
        let end = match count - 1 - index {
            0 => return Some(text),
            later if index == wide => colons.nth_back(later - 1)?,
            _ => colons.next()?,
        };
        rest = Some(&text[end + 1..]);
        Some(&text[..end])
    })
}

impl KeyPart {
    /// A letter as the canonical form of caseless text has it: in lower case, with one letter for one, as
    /// databases have it.
    pub fn fold_case(letter: char) -> char {
        letter.to_lowercase().next().unwrap_or(letter)
    }

    fn new(settings: &KeySettings) -> Result<Self, Error> {
        let KeySettings { kind, min, max, pattern, max_length, case, parts, name: _ } = settings;
        let kind = kind.unwrap_or(KeyType::Text);
        if parts.is_some() {
            return Err(Error::invalid("a part of a key can't have `parts` of its own"));
        }
        if kind != KeyType::Int && (min.is_some() || max.is_some()) {
            return Err(Error::invalid("`min` and `max` need a key of `type = \"int\"`"));
        }
        if kind != KeyType::Text && (pattern.is_some() || max_length.is_some() || case.is_some()) {
            return Err(Error::invalid(
                "`pattern`, `max_length` and `case` need a key of `type = \"text\"`",
            ));
        }
        let range = min.unwrap_or(i128::MIN)..=max.unwrap_or(i128::MAX);
        if range.is_empty() {
            return Err(Error::invalid("the key's `min` is greater than its `max`"));
        }
        if *max_length == Some(0) {
            return Err(Error::invalid("the key's `max_length` must be at least 1"));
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

    /// Whether it is text in which case tells no keys apart.
    pub fn is_caseless(&self) -> bool {
        matches!(self, Self::Text { caseless: true, .. })
    }

    /// The canonical form of `text`, or `None` if it breaks this part of the rule.
    #[inline]
    pub fn canonical<'a>(&self, text: &'a [u8]) -> Option<Cow<'a, [u8]>> {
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
            return Err(Error::invalid(format_args!(
                "a part's `name` is a letter, then letters, digits or `_`; `{name}` is not"
            )));
        }
        if matches!(&**name, "keys" | "as_of") {
            return Err(Error::invalid(format_args!(
                "`:{name}` has a meaning of its own in a query; give the part another `name`"
            )));
        }
        if names[..index].contains(&names[index]) {
            return Err(Error::invalid(format_args!("two parts of the key are named `{name}`")));
        }
    }
    Ok(())
}

fn whole_match(pattern: &str, caseless: bool) -> Result<Regex, Error> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(Error::invalid(format_args!(
            "the key's `pattern` is over {MAX_PATTERN_BYTES} bytes"
        )));
    }
    // Compiling it alone first keeps a stray `)` from closing the group around it.
    Regex::new(pattern)
        .and_then(|_| {
            RegexBuilder::new(&format!("^(?:{pattern})$")).case_insensitive(caseless).build()
        })
        .map_err(|error| Error::invalid(format_args!("the key's `pattern` is wrong: {error}")))
}

#[inline]
fn canonical_int<'a>(text: &'a [u8], range: &RangeInclusive<i128>) -> Option<Cow<'a, [u8]>> {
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

fn canonical_uuid(text: &[u8]) -> Option<Cow<'_, [u8]>> {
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
    if caseless && text.chars().any(|letter| KeyPart::fold_case(letter) != letter) {
        let lowered = text.chars().map(KeyPart::fold_case).collect::<String>().into_bytes();
        return (lowered.len() <= MAX_KEY_BYTES).then_some((Cow::Owned(lowered), length));
    }
    Some((Cow::Borrowed(bytes), length))
}

fn respelt<'a>(text: &'a [u8], canonical: &str) -> Cow<'a, [u8]> {
    if text == canonical.as_bytes() { Cow::Borrowed(text) } else { Cow::Owned(canonical.into()) }
}

//! Databases often take several spellings for one key: `José`, `jose` and `JOSE `. The plain spelling
//! stands for them all, so a value that is cached under it is reached by an invalidation of any.

use std::borrow::Cow;

use jiff::Timestamp;
use unicode_normalization::UnicodeNormalization;

use super::{Case, KeyPart, KeyRule};

impl KeyRule {
    /// The key that `key` and its usual other spellings all lead to, if the rule takes that. Each text part
    /// has no accents or outer spaces, or else is a number, a UUID or a time in its canonical form. If the
    /// origin ignores `case`, the text is in lower case, or in upper if the rule takes only that.
    pub fn plain_spelling(&self, key: &[u8], case: Case) -> Option<Vec<u8>> {
        let in_case = |convert: fn(&str) -> String| {
            let parts: Vec<_> = self.split(key).map(|part| plain_part(part, convert)).collect();
            self.canonical(&parts.join(&b':')).map(Cow::into_owned)
        };
        match case {
            Case::Sensitive => in_case(str::to_owned),
            Case::Insensitive => {
                in_case(lower_case).or_else(|| in_case(|text| lower_case(text).to_uppercase()))
            }
        }
    }
}

fn plain_part(part: &[u8], convert: fn(&str) -> String) -> Vec<u8> {
    let trimmed = part.trim_ascii();
    let number = KeyPart::Int(i128::MIN..=i128::MAX).canonical(trimmed);
    if let Some(id) = number.or_else(|| KeyPart::Uuid.canonical(part)) {
        return id.into_owned();
    }
    let text = String::from_utf8_lossy(trimmed);
    if let Ok(time) = text.parse::<Timestamp>() {
        return time.to_string().into();
    }
    let is_ignored = |letter: char| {
        let is_invisible =
            matches!(letter, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}');
        is_invisible || letter.is_control() || ('\u{300}'..='\u{36f}').contains(&letter)
    };
    let bare: String = text.nfkd().filter(|&letter| !is_ignored(letter)).nfc().collect();
    convert(&bare).into()
}

fn lower_case(text: &str) -> String {
    let mut lower = String::new();
    for letter in text.chars().map(KeyPart::fold_case) {
        // Collations take these for other letters, though Unicode gives them no accent to drop.
        match letter {
            'ß' => lower.push_str("ss"),
            'æ' => lower.push_str("ae"),
            'œ' => lower.push_str("oe"),
            'đ' | 'ð' => lower.push('d'),
            'ħ' => lower.push('h'),
            'ı' => lower.push('i'),
            'ł' => lower.push('l'),
            'ø' => lower.push('o'),
            'ς' => lower.push('σ'),
            _ => lower.push(letter),
        }
    }
    lower
}

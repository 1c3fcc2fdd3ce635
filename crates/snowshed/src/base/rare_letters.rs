//! Collations disagree about some letters: `ß` is `ss` in one and `s` in another, `ü` may be `y`, and all emoji
//! may be equal. So no plain spelling stands for a key that has one of these rare letters. Instead, the answers
//! that a new row with such a key could change all have one tag, which invalidating that key purges.

use unicode_normalization::UnicodeNormalization;

use super::KeyPart;

/// What a key's letters say about the other keys that a collation may take for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Letters {
    /// Each has the same [plain spelling](crate::KeyRule::plain_spelling), or has a rare letter.
    Common,
    /// Each has a rare letter, as this key has one of a script that is apart from the common ones.
    Apart,
    /// They may be any keys.
    Rare,
}

impl Letters {
    /// The tag that ends, in a [loosely matched](crate::KeyRule::loosely_matched) cache, when a key is invalidated
    /// whose letters are not all common.
    pub const TAG: &str = "(rare letters)";

    /// Those of a key, or of a part of one.
    pub fn of(key: &[u8]) -> Self {
        let text = String::from_utf8_lossy(key);
        if text.chars().all(is_common) {
            Self::Common
        } else if text.chars().any(is_apart) {
            Self::Apart
        } else {
            Self::Rare
        }
    }
}

fn is_common(letter: char) -> bool {
    match KeyPart::fold_case(letter) {
        ' '..='~' | 'ø' | 'ł' | 'đ' => true,
        // Chinese characters and Korean syllables.
        '\u{4e00}'..='\u{9fa5}' | '\u{ac00}'..='\u{d7a3}' => true,
        // German and Nordic collations take these for `ae`, `oe`, `ue`, `y` or `aa`.
        'ä' | 'ö' | 'ü' | 'ű' | 'å' => false,
        lower @ ('à'..='ž' | 'ơ' | 'ư' | 'ș' | 'ț' | 'ạ'..='ỹ') => {
            lower.nfd().next().is_some_and(|base| base.is_ascii())
        }
        lower => matches!(lower, 'ά'..='ώ' | 'а'..='џ'),
    }
}

/// The letters of Hebrew, Arabic, Devanagari, Thai and Japanese, without their vowel marks.
fn is_apart(letter: char) -> bool {
    matches!(letter,
        '\u{5d0}'..='\u{5ea}' | '\u{627}'..='\u{63a}' | '\u{641}'..='\u{64a}' | '\u{905}'..='\u{939}'
        | '\u{e01}'..='\u{e2e}' | '\u{3041}'..='\u{3094}' | '\u{30a1}'..='\u{30fa}')
}

//! What origins need to know of a key rule, beyond what it says itself.

use regex_syntax::hir::{Class, Hir, HirKind};
use snowshed::{KeyPart, KeyRule};
use uuid::Uuid;

/// One of the first keys of the right types, to try a query with.
pub(crate) fn example(rule: &KeyRule, number: u8) -> Vec<u8> {
    let example = |part: &KeyPart| match part {
        KeyPart::Int(range) => {
            (*range.start()).max(0).saturating_add(number.into()).min(*range.end()).to_string()
        }
        KeyPart::Uuid => Uuid::nil().to_string(),
        KeyPart::Text { .. } => number.to_string(),
    };
    rule.parts().iter().map(example).collect::<Vec<_>>().join(":").into()
}

/// The settings that decide a key's canonical form, for a cache's `version`.
pub(crate) fn spelling(rule: &KeyRule) -> String {
    let letter = |part: &KeyPart| match part {
        KeyPart::Int(_) => 'i',
        KeyPart::Uuid => 'u',
        KeyPart::Text { caseless: true, .. } => 'c',
        KeyPart::Text { caseless: false, .. } => 't',
    };
    rule.parts().iter().map(letter).collect()
}

/// Whether it takes only visible ASCII, in which no collation finds an accent or padding.
pub(crate) fn is_visible_ascii(part: &KeyPart) -> bool {
    let KeyPart::Text { pattern, .. } = part else { return true };
    let pattern = pattern.as_ref().and_then(|regex| regex_syntax::parse(regex.as_str()).ok());
    pattern.is_some_and(|pattern| matches_only_visible_ascii(&pattern))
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

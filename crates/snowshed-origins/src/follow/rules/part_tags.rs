//! Tags that stand for every key with some parts, such as `shelf:7:*`. Which ones a value carries
//! depends on its key alone, so that nodes agree on them whatever each has worked out of the query.

use snowshed::Loaded;

use crate::sql::Lookup;
use crate::{Case, KeyRule};

/// A longer part is replaced by its hash.
const MAX_PART_BYTES: usize = 12;

/// The sets of parts that have a tag, in a key of `count` parts: each part by itself, and each run from
/// the first that stops short of the last.
fn tagged(count: usize) -> impl Iterator<Item = Vec<usize>> {
    let alone = (0..count).filter(move |_| count > 1).map(|part| vec![part]);
    alone.chain((2..count).map(|length| (0..length).collect()))
}

/// The largest set of parts that has a tag, among those that are `known`.
pub(super) fn best_tagged(count: usize, known: &[usize]) -> Option<Vec<usize>> {
    let possible = tagged(count).filter(|parts| parts.iter().all(|part| known.contains(part)));
    // Of two single parts, the later usually has fewer keys.
    possible.max_by_key(|parts| (parts.len(), parts[0]))
}

/// Tags each key's value or absence, if the cache is followed.
pub(crate) fn add(
    lookup: &Lookup,
    keys: &[Vec<u8>],
    outcomes: Vec<Loaded<Vec<u8>>>,
) -> Vec<Loaded<Vec<u8>>> {
    let count = lookup.rule.parts().len();
    let Some(cache) = lookup.followed_as.as_ref().filter(|_| count > 1) else { return outcomes };
    let sets: Vec<_> = tagged(count).collect();
    let with_tags = |(key, outcome): (&Vec<u8>, Loaded<Vec<u8>>)| {
        let texts: Vec<_> = lookup.rule.split(key).collect();
        let tag_of = |parts: &Vec<usize>| {
            tag(cache, count, |part| texts.get(part).copied().filter(|_| parts.contains(&part)))
        };
        match outcome {
            Loaded::Failed(_) => outcome,
            _ => outcome.tagged(sets.iter().map(tag_of)),
        }
    };
    keys.iter().zip(outcomes).map(with_tags).collect()
}

/// The tag for the keys of `count` parts that have those which `text_of` gives, in any spelling.
pub(super) fn tag<'a>(
    cache: &str,
    count: usize,
    text_of: impl Fn(usize) -> Option<&'a [u8]>,
) -> String {
    let mut tag = cache.to_owned();
    for part in 0..count {
        tag.push(':');
        match text_of(part).map(plain) {
            None => tag.push('*'),
            Some(text) if text.len() <= MAX_PART_BYTES && text.iter().all(u8::is_ascii_graphic) => {
                tag.extend(text.into_iter().map(char::from));
            }
            Some(text) => tag += &format!("{:012x}", xxhash_rust::xxh3::xxh3_64(&text) >> 16),
        }
    }
    tag
}

/// The spelling that all those of one part share.
pub(super) fn plain(text: &[u8]) -> Vec<u8> {
    static ANY_TEXT: std::sync::LazyLock<KeyRule> = std::sync::LazyLock::new(KeyRule::default);
    ANY_TEXT.plain_spelling(text, Case::Insensitive).unwrap_or_default()
}

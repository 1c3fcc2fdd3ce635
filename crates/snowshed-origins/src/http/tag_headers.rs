//! The tags that an origin gives its answer, in the headers that CDNs read.

use hyper::HeaderMap;
use snowshed::Loaded;

/// Each header, and the bytes that part its tags.
const HEADERS: [(&str, &[u8]); 2] = [("surrogate-key", b" \t"), ("cache-tag", b",")];

pub(super) fn apply<V>(headers: &HeaderMap, outcome: Loaded<V>) -> Loaded<V> {
    let mut tags = Vec::new();
    for (name, separators) in HEADERS {
        for line in headers.get_all(name) {
            let listed = line.as_bytes().split(|byte| separators.contains(byte));
            tags.extend(listed.map(<[u8]>::trim_ascii).filter(|tag| !tag.is_empty()));
        }
    }
    if tags.is_empty() { outcome } else { outcome.tagged(tags) }
}

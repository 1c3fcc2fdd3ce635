//! The rule for the names of namespaces, caches and origins.

use super::Error;

pub(crate) const MAX_NAME_BYTES: usize = 128;

/// Checks the name of a namespace, a cache or an origin; `what` says which, for the error. Names
/// become parts of Redis keys, between slashes and outside any hash tag.
pub fn check_name(what: &str, name: &str) -> Result<(), Error> {
    let reserved = |c: char| "/{}".contains(c) || c.is_whitespace() || c.is_control();
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(reserved) {
        let rule = "must be 1 to 128 bytes long, with no slash, brace, space or control character";
        return Err(Error::invalid(format_args!("the {what} {name:.140?} {rule}")));
    }
    Ok(())
}

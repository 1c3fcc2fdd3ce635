//! The text around settings: files, `${NAME}`, and the nearest name to a misspelled one.

use std::fs::File;
use std::io::Read;
use std::path::Path;

const MAX_FILE_BYTES: u64 = 4 << 20;

/// A UTF-8 file's text, without its byte order mark.
pub fn read_text(path: &Path) -> Result<String, String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        .map_err(|error| format!("cannot read the file: {error}"))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err("the file is larger than 4 MiB".into());
    }
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Replaces each `${NAME}` once, so a variable's own text is never expanded. `$${` is a plain `${`.
pub fn expand(mut text: &str, env: &dyn Fn(&str) -> Option<String>) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            text = after;
            continue;
        }
        let is_name = |name: &str| {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        let (name, rest) = (after.split_once('}').filter(|(name, _)| is_name(name)))
            .ok_or("`${` must begin a `${NAME}` of letters, digits and _; `$${` is a plain `${`")?;
        expanded += &env(name).ok_or(format!("the environment variable {name} is not set"))?;
        text = rest;
    }
    Ok(expanded + text)
}

/// A hint about a character that pasting brings in, and that the eye takes for TOML's own.
pub fn lookalike(line: &str) -> &'static str {
    if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        " (the line has a no-break or other unusual space)"
    } else if line.contains(['“', '”', '‘', '’']) {
        " (the line has curly quotes)"
    } else {
        ""
    }
}

/// Names the nearest of `known`, and all of them if none is near. It never repeats `word`.
pub fn suggestion(word: &str, known: &[&str]) -> String {
    let word = word.to_lowercase();
    // The first measure suits a slip in a short word, the second a word cut short or run on.
    let likeness = |name: &str| {
        let name = name.to_lowercase();
        let is_slip = strsim::osa_distance(&word, &name) <= 1;
        if is_slip { 1.0 } else { strsim::jaro_winkler(&word, &name) }
    };
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        None => "none is defined".into(),
        Some(nearest) if known.len() == 1 || likeness(nearest) >= 0.8 => {
            format!("did you mean `{nearest}`?")
        }
        Some(nearest) => format!("the nearest is `{nearest}`, of `{}`", known.join("`, `")),
    }
}

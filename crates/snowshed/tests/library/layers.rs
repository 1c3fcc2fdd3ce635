//! The shape of the library's source.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

/// The lines of every Rust file in a folder that are not comments, each with its file.
fn code_in(folder: &Path) -> Vec<(PathBuf, String)> {
    let mut lines = Vec::new();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            lines.extend(code_in(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            lines.extend(code.map(|line| (path.clone(), line.into())));
        }
    }
    lines
}

fn first_word(text: &str) -> &str {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap()
}

#[test]
fn each_layer_imports_only_from_those_below_it() {
    let root = std::fs::read_to_string(Path::new(SOURCE).join("lib.rs")).unwrap();
    let layers: Vec<_> =
        root.lines().filter_map(|line| line.strip_prefix("mod ")).map(first_word).collect();
    assert!(layers.len() > 5, "{layers:?}");
    for (index, layer) in layers.iter().enumerate() {
        for (file, line) in code_in(&Path::new(SOURCE).join(layer)) {
            for used in line.split("crate::").skip(1).map(first_word) {
                assert!(layers[index..].contains(&used), "{}: {line}", file.display());
            }
        }
    }
}

#[test]
fn no_two_types_have_one_name() {
    let mut files = BTreeMap::new();
    for (file, line) in code_in(Path::new(SOURCE)) {
        let visibilities = ["pub(crate) ", "pub(super) ", "pub "];
        let item = visibilities.iter().find_map(|it| line.strip_prefix(it)).unwrap_or(&line);
        let kinds = ["struct ", "enum ", "trait ", "type "];
        if let Some(name) = kinds.iter().find_map(|kind| item.strip_prefix(kind)).map(first_word) {
            let other = files.insert(name.to_owned(), file.clone());
            assert_eq!(other, None, "{name} is also in {}", file.display());
        }
    }
    assert!(files.contains_key("Shed"));
}

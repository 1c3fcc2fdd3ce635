//! Tag templates, such as `actor:{actor_id}`. A name in braces is a part of the key, or else a column.
//!
//! Columns are read from the finished value, so a tag spells one just as the value does, on every database.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::value::RawValue;
use snowshed::{Call, Loaded, MAX_TAG_BYTES, MAX_TAGS, NoRoom};

use crate::error::bail;
use crate::{Error, KeyRule};

const MAX_TEMPLATES: usize = 100;
/// Of arrays within arrays.
const MAX_DEPTH: usize = 8;

type Outcome = Loaded<Vec<u8>>;
type Tags = BTreeSet<Vec<u8>>;
type JsonRow<'a> = BTreeMap<String, &'a RawValue>;

/// The templates of one cache's `tags`.
#[derive(Clone, Debug, Default)]
pub struct TagTemplates {
    templates: Vec<Template>,
    rule: KeyRule,
}

#[derive(Clone, Debug)]
struct Template {
    text: String,
    pieces: Vec<Piece>,
}

#[derive(Clone, Debug)]
enum Piece {
    Text(String),
    KeyPart(usize),
    Column(String),
}

impl TagTemplates {
    /// Reads the templates of a cache with this key rule. `{{` and `}}` stand for braces.
    pub fn new(templates: &[String], rule: &KeyRule) -> Result<Self, Error> {
        if templates.len() > MAX_TEMPLATES {
            bail!("a cache has at most {MAX_TEMPLATES} templates in `tags`");
        }
        let templates = BTreeSet::from_iter(templates).into_iter();
        let templates = templates.map(|text| Template::parse(text, rule));
        Ok(Self { templates: templates.collect::<Result<_, _>>()?, rule: rule.clone() })
    }

    /// `version`, changed by any templates. A value that was tagged by other templates must not be
    /// used, since a purge could miss it.
    pub fn version(&self, version: &str) -> String {
        if self.templates.is_empty() {
            return version.into();
        }
        let texts: Vec<_> = self.templates.iter().map(|template| &template.text).collect();
        let shape = serde_json::json!((texts, self.rule.names())).to_string();
        format!("{version}+{:016x}", xxhash_rust::xxh3::xxh3_64(shape.as_bytes()))
    }

    /// Checks that each name is a part of the key or one of `columns`.
    pub fn check_columns(&self, columns: &[String]) -> Result<(), Error> {
        for template in &self.templates {
            if let Some(name) = template.columns().find(|name| find(columns, name).is_none()) {
                let known = self.rule.names().iter().flatten().chain(columns).map(String::as_str);
                let known =
                    (self.rule.parts().len() == 1).then_some("key").into_iter().chain(known);
                let known = Vec::from_iter(known.map(|name| format!("{{{name}}}"))).join(", ");
                let known = if known.is_empty() { "no names".into() } else { known };
                bail!("the tag `{}` has `{{{name}}}`, but this cache has {known}", template.text);
            }
        }
        Ok(())
    }

    /// The tags that name no column, for a canonical key.
    pub fn of_key(&self, key: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.tags(key, None).map(Vec::from_iter)
    }

    /// Tags each key's value or absence. A key whose tags can't be made fails alone.
    pub(crate) fn apply_to_batch(
        &self,
        keys: &[Vec<u8>],
        outcomes: Vec<Outcome>,
        call: &Call,
    ) -> Result<Vec<Outcome>, NoRoom> {
        if self.templates.is_empty() {
            return Ok(outcomes);
        }
        let apply = |(key, outcome): (&Vec<u8>, Outcome)| match self.tags(key, json_of(&outcome)) {
            _ if matches!(outcome, Loaded::Failed(_)) => Ok(outcome),
            Ok(tags) => {
                call.reserve(tags.iter().map(Vec::len).sum()).map(|()| outcome.tagged(tags))
            }
            Err(error) => Ok(Loaded::Failed(error.into())),
        };
        keys.iter().zip(outcomes).map(apply).collect()
    }

    /// `json` is a row as an object, or an array of them.
    fn tags(&self, key: &[u8], json: Option<&[u8]>) -> Result<Tags, Error> {
        let (parts, mut tags) = (Vec::from_iter(self.rule.split(key)), Tags::new());
        let (of_rows, of_key): (Vec<_>, Vec<_>) =
            self.templates.iter().partition(|template| template.columns().next().is_some());
        for template in of_key {
            template.expand(&parts, &JsonRow::new(), &mut tags)?;
        }
        let Some(json) = json.filter(|_| !of_rows.is_empty()) else { return Ok(tags) };
        let rows: Vec<&RawValue> = match json {
            [b'[', ..] => serde_json::from_slice(json),
            _ => serde_json::from_slice(json).map(|row| vec![row]),
        }
        .map_err(Error::new)?;
        for row in rows {
            let row = serde_json::from_str(row.get()).map_err(Error::new)?;
            of_rows.iter().try_for_each(|template| template.expand(&parts, &row, &mut tags))?;
        }
        Ok(tags)
    }
}

impl Template {
    fn parse(text: &str, rule: &KeyRule) -> Result<Self, Error> {
        if text.is_empty() || text.len() > MAX_TAG_BYTES {
            bail!("a template in `tags` has 1 to {MAX_TAG_BYTES} bytes");
        }
        let (mut pieces, mut rest) = (Vec::new(), text);
        while let Some(at) = rest.find(['{', '}']) {
            let (plain, braced) = rest.split_at(at);
            pieces.push(Piece::Text(plain.into()));
            if braced.starts_with("{{") || braced.starts_with("}}") {
                pieces.push(Piece::Text(braced[..1].into()));
                rest = &braced[2..];
                continue;
            }
            let Some((name, after)) = braced.strip_prefix('{').and_then(|it| it.split_once('}'))
            else {
                bail!("the tag `{text}` has a brace without its pair; write a plain one twice");
            };
            pieces.push(Piece::named(name.trim(), rule));
            rest = after;
        }
        pieces.push(Piece::Text(rest.into()));
        Ok(Self { text: text.into(), pieces })
    }

    fn columns(&self) -> impl Iterator<Item = &str> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Column(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// Adds a tag for each way to choose one element of each of the row's arrays.
    fn expand(&self, parts: &[&[u8]], row: &JsonRow, tags: &mut Tags) -> Result<(), Error> {
        let too_many = || Error::new(format!("the value has more than {MAX_TAGS} tags"));
        let mut made = vec![Vec::new()];
        for piece in &self.pieces {
            let endings = piece.texts(parts, row)?;
            if made.len() * endings.len() > MAX_TAGS {
                return Err(too_many());
            }
            let longest = made.iter().map(Vec::len).max().zip(endings.iter().map(Vec::len).max());
            if longest.is_some_and(|(start, end)| start + end > MAX_TAG_BYTES) {
                bail!("`{}` gives a tag of more than {MAX_TAG_BYTES} bytes", self.text);
            }
            let endings = &endings;
            made = (made.iter())
                .flat_map(|start| endings.iter().map(move |end| [&start[..], end].concat()))
                .collect();
        }
        // No purge can name an empty tag.
        tags.extend(made.into_iter().filter(|tag| !tag.is_empty()));
        if tags.len() > MAX_TAGS { Err(too_many()) } else { Ok(()) }
    }
}

impl Piece {
    fn named(name: &str, rule: &KeyRule) -> Self {
        match rule.names().iter().position(|part| part.as_deref() == Some(name)) {
            Some(part) => Self::KeyPart(part),
            None if name == "key" && rule.parts().len() == 1 => Self::KeyPart(0),
            None => Self::Column(name.into()),
        }
    }

    fn texts(&self, parts: &[&[u8]], row: &JsonRow) -> Result<Tags, Error> {
        let mut texts = Tags::new();
        match self {
            Self::Text(text) => _ = texts.insert(text.clone().into()),
            Self::KeyPart(part) => texts.extend(parts.get(*part).map(|part| part.to_vec())),
            Self::Column(name) => {
                let Some(column) = find(row.keys(), name) else {
                    bail!("a tag has `{{{name}}}`, but the row has no such column");
                };
                add_texts(row[column], 0, &mut texts)
                    .map_err(|error| error.context(format_args!("a tag has `{{{name}}}`")))?;
            }
        }
        Ok(texts)
    }
}

/// Adds the text of a cell, or of each of its elements. A null has none.
fn add_texts(cell: &RawValue, depth: usize, texts: &mut Tags) -> Result<(), Error> {
    let json = cell.get();
    match json.as_bytes() {
        b"null" => {}
        [b'{', ..] => bail!("it holds a JSON object; select the field that is wanted"),
        [b'[', ..] if depth == MAX_DEPTH => bail!("its arrays are nested over {MAX_DEPTH} deep"),
        [b'[', ..] => {
            let elements: Vec<&RawValue> = serde_json::from_str(json).map_err(Error::new)?;
            elements.iter().try_for_each(|element| add_texts(element, depth + 1, texts))?;
        }
        [b'"', ..] => {
            let text: String = serde_json::from_str(json).map_err(Error::new)?;
            // SQLite and MariaDB give a JSON array as text. It may also be text that only looks like one.
            let mut elements = Tags::new();
            let is_array = text.starts_with('[')
                && serde_json::from_str(&text)
                    .is_ok_and(|array| add_texts(array, depth, &mut elements).is_ok());
            if is_array {
                texts.append(&mut elements);
            }
            if !is_array || text.len() <= MAX_TAG_BYTES / 2 {
                texts.insert(text.into());
            }
        }
        _ => _ = texts.insert(json.into()),
    }
    Ok(())
}

/// The column called `name`. Databases differ in the case that they give a name.
fn find<'a>(
    columns: impl IntoIterator<Item = &'a String> + Clone,
    name: &str,
) -> Option<&'a String> {
    let exact = columns.clone().into_iter().find(|column| *column == name);
    exact.or_else(|| columns.into_iter().find(|column| column.eq_ignore_ascii_case(name)))
}

fn json_of(outcome: &Outcome) -> Option<&[u8]> {
    match outcome {
        Loaded::Row(value) | Loaded::RowUntil(value, _) => Some(value),
        Loaded::Tagged(inner, _) => json_of(inner),
        _ => None,
    }
}

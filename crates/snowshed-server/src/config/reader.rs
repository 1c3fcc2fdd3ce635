//! Reads typed settings from TOML, each with its file and line.
//!
//! No error made here quotes a line of the file, or any value but a name, since either may hold a secret.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::digest::Digest;
use super::text::{expand, lookalike, read_text, suggestion};

/// Ten years, which keeps every sum of a duration and a time in range.
const MAX_DURATION: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

/// What is wrong with a config, and where.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct ConfigError {
    place: Place,
    cause: String,
}

pub type Result<T> = std::result::Result<T, ConfigError>;

/// A file, a line of it, and the setting that stands there.
#[derive(Clone, Debug)]
pub struct Place {
    file: PathBuf,
    line: Option<usize>,
    setting: String,
}

impl Place {
    pub(super) fn file(file: &Path) -> Self {
        Self { file: file.into(), line: None, setting: String::new() }
    }

    /// An error at this place.
    pub fn error(&self, cause: impl Display) -> ConfigError {
        ConfigError { place: self.clone(), cause: cause.to_string() }
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        if let Some(line) = self.line {
            write!(f, ", line {line}")?;
        }
        if !self.setting.is_empty() {
            write!(f, ": {}", self.setting)?;
        }
        Ok(())
    }
}

/// Looks up the `NAME` of a `${NAME}`.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

pub fn from_environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// Parses `file`, and gives the whole of it to `read`.
pub fn read_file<T>(
    file: &Path,
    env: Variables<'_>,
    read: impl FnOnce(&Setting<'_>) -> Result<T>,
) -> Result<T> {
    let text = read_text(file).map_err(|cause| Place::file(file).error(cause))?;
    // A multi-line query must not get another `version` from the way its file was saved.
    let document = Document { file, text: &text.replace("\r\n", "\n"), env };
    read(&Setting { document: &document, value: &document.parse()?, path: String::new() })
}

struct Document<'a> {
    file: &'a Path,
    text: &'a str,
    env: Variables<'a>,
}

impl<'a> Document<'a> {
    fn parse(&self) -> Result<Spanned<DeValue<'a>>> {
        let table = DeTable::parse(self.text).map_err(|error| {
            let place = self.place(error.span().map(|span| span.start), "");
            let line = place.line.and_then(|line| self.text.lines().nth(line - 1));
            place.error(format_args!("{}{}", error.message(), lookalike(line.unwrap_or_default())))
        })?;
        Ok(Spanned::new(table.span(), DeValue::Table(table.into_inner())))
    }

    fn place(&self, offset: Option<usize>, setting: &str) -> Place {
        let line =
            offset.map(|offset| self.text.bytes().take(offset).filter(|&b| b == b'\n').count());
        Place { file: self.file.into(), line: line.map(|line| line + 1), setting: setting.into() }
    }
}

/// One value in the file.
#[derive(Clone)]
pub struct Setting<'a> {
    document: &'a Document<'a>,
    value: &'a Spanned<DeValue<'a>>,
    path: String,
}

impl<'a> Setting<'a> {
    pub fn place(&self) -> Place {
        self.document.place(Some(self.value.span().start), &self.path)
    }

    pub fn error(&self, cause: impl Display) -> ConfigError {
        self.place().error(cause)
    }

    fn expected(&self, what: impl Display) -> ConfigError {
        self.error(format_args!("expected {what}"))
    }

    /// A string, with `${NAME}` replaced.
    pub fn text(&self) -> Result<String> {
        let text = self.value.get_ref().as_str().ok_or_else(|| self.expected("text in quotes"))?;
        expand(text, self.document.env).map_err(|cause| self.error(cause))
    }

    /// Text that is not empty, without the spaces and line ends that pasting leaves around it.
    pub fn word(&self) -> Result<String> {
        match self.text()?.trim() {
            "" => Err(self.error("is empty")),
            word => Ok(word.into()),
        }
    }

    /// Any scalar, spelled out. It may be given as text, so that it can come from `${NAME}`.
    pub fn parsed<T: FromStr>(&self, what: impl Display) -> Result<T> {
        let spelled = match self.value.get_ref() {
            DeValue::String(_) => Some(self.word()?),
            DeValue::Integer(number) => {
                i128::from_str_radix(number.as_str(), number.radix()).ok().map(|n| n.to_string())
            }
            DeValue::Float(number) => Some(number.as_str().into()),
            DeValue::Boolean(flag) => Some(flag.to_string()),
            _ => None,
        };
        spelled.and_then(|text| text.parse().ok()).ok_or_else(|| self.expected(what))
    }

    pub fn number<T: FromStr + PartialOrd + Display>(&self, range: RangeInclusive<T>) -> Result<T> {
        let what = format!("a number from {} to {}", range.start(), range.end());
        let number = self.parsed(&what)?;
        if range.contains(&number) { Ok(number) } else { Err(self.expected(what)) }
    }

    pub fn flag(&self) -> Result<bool> {
        self.parsed("true or false")
    }

    pub fn duration_or_zero(&self) -> Result<Duration> {
        let what = r#"a duration with its unit, such as "250ms", "30s", "5m", "1h" or "7d""#;
        let duration = *self.parsed::<humantime::Duration>(what)?;
        if duration > MAX_DURATION { Err(self.error("is over ten years")) } else { Ok(duration) }
    }

    pub fn duration(&self) -> Result<Duration> {
        let duration = self.duration_or_zero()?;
        if duration < Duration::from_millis(1) {
            return Err(self.error("must be 1ms or more"));
        }
        Ok(duration)
    }

    /// A name that becomes part of keys in Redis, and of URLs. An error is laid at this setting.
    pub fn checked_name(&self, what: &str, name: &str) -> Result<String> {
        snowshed::check_name(what, name).map_err(|error| self.error(error))?;
        Ok(name.into())
    }

    /// One of `choices`, by name.
    pub fn choice<T: Clone>(&self, what: &str, choices: &[(&str, T)]) -> Result<T> {
        let word = self.word()?;
        let found = choices.iter().find(|(name, _)| *name == word);
        found.map(|(_, choice)| choice.clone()).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            self.error(format_args!("unknown {what}; {}", suggestion(&word, &names)))
        })
    }

    /// Of its name and its value, with `${NAME}` replaced.
    pub fn digest(&self) -> Digest {
        let value = if let Ok(entries) = self.entries() {
            Digest::of_set(entries.iter().map(|(_, setting)| setting.digest()))
        } else if let Ok(items) = self.list(|item| Ok(item.digest())) {
            Digest::of(items)
        } else {
            Digest::of(self.text().or_else(|_| self.parsed("")).ok())
        };
        Digest::of((&self.path, value))
    }

    /// The folder that relative paths start from.
    pub fn folder(&self) -> &Path {
        self.document.file.parent().unwrap_or(Path::new(""))
    }

    pub fn path(&self) -> Result<PathBuf> {
        Ok(self.folder().join(self.word()?))
    }

    /// PEM text, given in place or as the path of a file.
    pub fn pem(&self) -> Result<String> {
        let word = self.word()?;
        let pem = match word.contains("-----BEGIN") {
            true => word,
            false => read_text(&self.path()?).map_err(|cause| {
                self.error(format_args!("{cause} (a relative path starts at the config's folder)"))
            })?,
        };
        Ok(pem.lines().map(str::trim).collect::<Vec<_>>().join("\n"))
    }

    pub fn list<T>(&self, read: impl Fn(&Self) -> Result<T>) -> Result<Vec<T>> {
        let items = self.value.get_ref().as_array().ok_or_else(|| self.expected("a [list]"))?;
        items.iter().map(|value| read(&Self { value, ..self.clone() })).collect()
    }

    /// The entries of a table whose names the user chooses, in the file's order.
    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>> {
        let table = self.value.get_ref().as_table().ok_or_else(|| self.expected("a table"))?;
        let mut entries: Vec<_> = (table.iter())
            .map(|(name, value)| {
                let name: &str = name.get_ref();
                let dot = if self.path.is_empty() { "" } else { "." };
                let path = format!("{}{dot}{}", self.path, name.escape_debug());
                (name, Self { document: self.document, value, path })
            })
            .collect();
        entries.sort_by_key(|(_, setting)| setting.value.span().start);
        Ok(entries)
    }

    /// The setting at `path` below this one, whatever else the tables on the way hold.
    pub fn at(&self, path: &[&str]) -> Option<Self> {
        path.iter().try_fold(self.clone(), |table, wanted| {
            let (_, setting) =
                table.entries().ok()?.into_iter().find(|(name, _)| name == wanted)?;
            Some(setting)
        })
    }

    /// A table that may hold only the settings in `known`.
    pub fn table(&self, known: &'static [&'static str]) -> Result<Table<'a>> {
        let entries = self.entries()?;
        match entries.iter().find(|(name, _)| !known.contains(name)) {
            Some((name, setting)) => {
                Err(setting.error(format_args!("unknown setting; {}", suggestion(name, known))))
            }
            None => Ok(Table { whole: self.clone(), known, entries }),
        }
    }
}

pub struct Table<'a> {
    pub whole: Setting<'a>,
    known: &'static [&'static str],
    entries: Vec<(&'a str, Setting<'a>)>,
}

impl<'a> Table<'a> {
    pub fn find(&self, name: &str) -> Option<&Setting<'a>> {
        debug_assert!(self.known.contains(&name), "`{name}` is not listed as known");
        self.entries.iter().find(|(other, _)| *other == name).map(|(_, setting)| setting)
    }

    pub fn need(&self, name: &str) -> Result<&Setting<'a>> {
        self.find(name).ok_or_else(|| self.whole.error(format_args!("`{name}` is missing")))
    }

    pub fn get<T>(
        &self,
        name: &str,
        read: impl FnOnce(&Setting<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.find(name).map(read).transpose()
    }

    /// The digest of the settings that `counts` names.
    pub fn digest_of(&self, counts: impl Fn(&str) -> bool) -> Digest {
        Digest::of_set(
            self.entries.iter().filter(|(name, _)| counts(name)).map(|(_, it)| it.digest()),
        )
    }

    /// Fails with `cause` at the first of these settings that is there.
    pub fn refuse(&self, names: &[&str], cause: impl Display) -> Result<()> {
        let found = names.iter().find_map(|name| self.find(name));
        found.map_or(Ok(()), |setting| Err(setting.error(cause)))
    }

    /// The entries of the table `name`, which may be left out.
    pub fn named(&self, name: &str) -> Result<Vec<(&'a str, Setting<'a>)>> {
        Ok(self.get(name, Setting::entries)?.unwrap_or_default())
    }
}

/// Calls each builder method for which the config has a value.
macro_rules! configure {
    ($builder:expr, $config:expr, [$($setting:ident),+]) => {{
        let mut builder = $builder;
        $(if let Some(value) = &$config.$setting {
            builder = builder.$setting(Clone::clone(value));
        })+
        builder
    }};
}
pub(super) use configure;

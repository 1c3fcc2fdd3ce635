//! One table's cache. Its settings take every key that the table could hold.

use std::collections::HashSet;
use std::fmt;

use serde::Serialize;
use snowshed::BoxError;
use snowshed_origins::{
    Case, DatabaseFollower, FollowedCache, KeyRule, KeySettings, KeyType, Origin, SourceSettings,
    Table,
};
use toml_writer::{ToTomlKey, ToTomlValue};

use super::secrets;
use crate::output::one_line;

/// Leaves room for a number within the 128 bytes of a name.
const NAME_BYTES: usize = 120;

#[derive(Serialize)]
pub struct Cache {
    pub name: String,
    table: String,
    key_columns: Vec<String>,
    left_out: Vec<String>,
    warnings: Vec<String>,
    #[serde(skip)]
    key: KeySettings,
    #[serde(skip)]
    query: String,
    /// The filter's `keys`, or why the table can't have a filter as it is.
    #[serde(skip)]
    scan: Result<String, String>,
    #[serde(skip)]
    following: Following,
}

enum Following {
    Off,
    On,
    /// The origin is followed, and for this reason the table can't be.
    Refused(String),
}

impl Cache {
    /// Writes the table's query and tries it. An error says why the table can't be a cache.
    pub async fn new(
        origin: &Origin,
        table: &Table,
        name: String,
        follow: bool,
    ) -> Result<Self, BoxError> {
        if table.is_view {
            return Err("it is a view, so its key is not known; write its cache by hand".into());
        }
        if !table.columns.iter().any(|column| column.is_readable) {
            // The database's own refusal says best what is missing.
            let refusal = origin.rows(&format!("SELECT * FROM {} LIMIT 0", table.quoted)).await;
            refusal.map_err(|error| format!("this user may not read it: {error}"))?;
        }
        let key_columns = table.primary_key.clone();
        let key = table.key.clone().ok_or(match key_columns.is_empty() {
            true => "it has no primary key",
            false => "its primary key is not declared as integers, text or UUIDs",
        })?;
        let (keys, others): (Vec<_>, Vec<_>) =
            table.columns.iter().partition(|column| key_columns.contains(&column.name));
        if let Some(column) = keys.iter().find(|column| secrets::is_secret(&table.name, column)) {
            return Err(format!("its key, `{}`, looks like a secret", column.name).into());
        }
        let (mut left_out, mut unreadable, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for column in others {
            match () {
                () if !column.is_readable => unreadable.push(column.name.clone()),
                () if secrets::is_secret(&table.name, column) => left_out.push(column.name.clone()),
                () => values.push(column.name.clone()),
            }
        }

        let list = |columns: &[String]| {
            columns.iter().map(|column| origin.kind().quote(column)).collect::<Vec<_>>().join(", ")
        };
        let (keys, from) = (list(&key_columns), &table.quoted);
        let selected = list(&[&key_columns[..], &values].concat());
        let condition = match key_columns.len() {
            1 => format!("{keys} = :key"),
            _ => format!("({keys}) IN (:keys)"),
        };
        let query = format!("SELECT {selected} FROM {from} WHERE {condition}");

        let settings = SourceSettings {
            query: Some(query.clone()),
            key: KeyRule::new(&key)?,
            ..SourceSettings::default()
        };
        let source = origin.source(&settings)?;
        let mut warnings = source.check().await?;
        if !unreadable.is_empty() {
            warnings.push(format!(
                "left out what this user may not read: `{}`",
                unreadable.join("`, `")
            ));
        }
        if key.parts.iter().flatten().filter(|part| part.kind == Some(KeyType::Text)).count() > 1 {
            warnings.push("only the last text part of a key can contain `:`".into());
        }
        let scan = format!("SELECT {keys} FROM {from}");
        let scan =
            source.key_scan(&scan)?.check().await.map(|()| scan).map_err(|why| why.to_string());
        let following = match follow {
            false => Following::Off,
            true => {
                let cache = FollowedCache { name: name.clone(), source, has_filter: scan.is_ok() };
                match DatabaseFollower::new(origin)?.cache(cache).setup().await {
                    Ok(_) => Following::On,
                    Err(why) => Following::Refused(why.to_string()),
                }
            }
        };
        Ok(Self {
            name,
            table: table.name.clone(),
            key_columns,
            left_out,
            warnings,
            key,
            query,
            scan,
            following,
        })
    }

    /// What its user should know.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let renamed =
            (self.name != self.table).then(|| format!("serves the table `{}`", self.table));
        let left_out = (!self.left_out.is_empty())
            .then(|| format!("left out what looks secret: `{}`", self.left_out.join("`, `")));
        let unfollowed = match &self.following {
            Following::Refused(why) => Some(format!("not followed: {why}")),
            _ => None,
        };
        renamed.into_iter().chain(left_out).chain(unfollowed).chain(self.warnings.clone())
    }

    pub fn example(&self) -> String {
        format!("GET {}:<{}>", self.name, self.key_columns.join(">:<"))
    }
}

/// A TOML string that the config's reader takes back unchanged.
pub fn quoted(text: &str) -> String {
    text.replace("${", "$${").to_toml_value()
}

impl fmt::Display for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for comment in [self.example()].into_iter().chain(self.notes()) {
            writeln!(f, "# {}", one_line(&comment))?;
        }
        writeln!(f, "[cache.{}]\norigin = \"db\"", self.name.to_toml_key())?;
        writeln!(f, "query = {}\nkey = {}", quoted(&self.query), inline(&self.key))?;
        match (&self.following, &self.scan) {
            (Following::On, Ok(scan)) => {
                return writeln!(f, "filter = {{ keys = {} }}", quoted(scan));
            }
            (Following::Refused(_), _) => writeln!(f, "follow = false")?,
            _ => {}
        }
        match &self.scan {
            Ok(scan) => format!("filter = {{ keys = {} }}", quoted(scan)),
            Err(why) => format!("No filter: {}", one_line(why)),
        }
        .lines()
        .try_for_each(|line| writeln!(f, "# {line}"))
    }
}

fn inline(key: &KeySettings) -> String {
    if let Some(parts) = &key.parts {
        let parts: Vec<_> = parts.iter().map(inline).collect();
        return format!("{{ parts = [{}] }}", parts.join(", "));
    }
    match (key.kind, key.case) {
        (Some(KeyType::Int), _) => r#"{ type = "int" }"#,
        (Some(KeyType::Uuid), _) => r#"{ type = "uuid" }"#,
        (_, Some(Case::Insensitive)) => r#"{ type = "text", case = "insensitive" }"#,
        _ => r#"{ type = "text" }"#,
    }
    .into()
}

/// Gives each table a cache name of its own. A table whose name will do keeps it.
pub struct Names {
    reserved: HashSet<String>,
    given: HashSet<String>,
}

impl Names {
    pub fn new(tables: &[Table]) -> Self {
        let reserved = tables.iter().map(|table| table.name.clone()).collect();
        Self { reserved, given: HashSet::new() }
    }

    pub fn of(&mut self, table: &Table) -> String {
        // With a colon, one cache's name could take keys from another cache.
        let is_barred = |c: char| c == ':' || snowshed::check_name("name", &c.to_string()).is_err();
        let mut stem = table.name.replace(is_barred, "_");
        stem.truncate(stem.floor_char_boundary(NAME_BYTES));
        let numbered = (2..).map(|number| format!("{stem}_{number}"));
        let is_free = |name: &String| {
            let is_anothers = *name != table.name && self.reserved.contains(name);
            !name.is_empty() && !is_anothers && !self.given.contains(name)
        };
        let name = [stem.clone()].into_iter().chain(numbered).find(is_free);
        let name = name.expect("the tables are finite");
        self.given.insert(name.clone());
        name
    }
}

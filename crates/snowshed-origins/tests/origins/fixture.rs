//! An empty database of each kind, and short ways to load from it.

use std::any::Any;

use snowshed::{Call, Loaded, Loader, Timestamp};
use snowshed_origins::{KeyRule, Kind, Origin, OriginSettings, Source, SourceSettings};
use testkit::{Folder, MariaDb, PgBouncer, Postgres};

pub const INT: &str = r#"{"type": "int"}"#;
pub const TEXT: &str = "{}";
pub const CASELESS: &str = r#"{"case": "insensitive"}"#;
pub const CASELESS_ASCII: &str = r#"{"case": "insensitive", "pattern": "[!-~]+"}"#;
pub const UUID: &str = r#"{"type": "uuid"}"#;
pub const INT_AND_TEXT: &str = r#"{"parts": [{"type": "int"}, {}]}"#;

pub struct Db {
    pub origin: Origin,
    pub url: String,
    _keep: Box<dyn Any>,
}

impl Db {
    pub fn at(url: String, keep: impl Any) -> Self {
        Self { origin: Origin::from_url(&url).unwrap(), url, _keep: Box::new(keep) }
    }

    pub fn postgres() -> Self {
        Self::at(Postgres::shared().database().url(), ())
    }

    pub fn pgbouncer() -> Self {
        let bouncer = PgBouncer::start(&Postgres::shared().database());
        Self::at(bouncer.url(), bouncer)
    }

    pub fn mariadb() -> Self {
        Self::at(MariaDb::shared().database().url(), ())
    }

    pub fn sqlite() -> Self {
        let folder = Folder::new();
        Self::at(format!("sqlite://{}/test.db", folder.path().display()), folder)
    }

    pub fn in_zone(mut self, zone: &str) -> Self {
        let settings = OriginSettings {
            url: self.url.clone(),
            timezone: Some(zone.into()),
            ..Default::default()
        };
        self.origin = Origin::open(&settings).unwrap();
        self
    }

    /// The one of these that is for this database.
    pub fn pick<T>(&self, postgres: T, mysql: T, sqlite: T) -> T {
        match self.origin.kind() {
            Kind::Postgres => postgres,
            Kind::Mysql => mysql,
            _ => sqlite,
        }
    }

    pub async fn run(&self, sql: &str) {
        self.origin.execute(sql).await.unwrap();
    }

    pub async fn number(&self, sql: &str) -> u64 {
        self.origin.rows(sql).await.unwrap()[0].last().unwrap().as_ref().unwrap().parse().unwrap()
    }

    pub async fn is_encrypted(&self) -> Result<bool, snowshed_origins::Error> {
        let query = self.pick(
            "SELECT cipher FROM pg_stat_ssl WHERE pid = pg_backend_pid()",
            "SHOW SESSION STATUS LIKE 'Ssl_cipher'",
            "",
        );
        let rows = self.origin.rows(query).await?;
        Ok(rows[0].last().unwrap().as_ref().is_some_and(|cipher| !cipher.is_empty()))
    }

    /// A table expression whose column `n` counts from 1.
    pub fn series(&self, count: usize) -> String {
        self.pick(
            format!("generate_series(1, {count}) n"),
            format!("JSON_TABLE(CONCAT('[', REPEAT('0,', {count} - 1), '0]'), '$[*]' COLUMNS (n FOR ORDINALITY)) s"),
            format!("(WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {count}) SELECT n FROM s)"),
        )
    }

    /// The one of these that is for this kind of MySQL server.
    pub fn mariadb_or_mysql<T>(mariadb: T, mysql: T) -> T {
        if MariaDb::is_mysql() { mysql } else { mariadb }
    }

    /// A text type that ignores case.
    pub async fn caseless_type(&self) -> &'static str {
        self.run(self.pick("CREATE EXTENSION citext", "SELECT 1", "SELECT 1")).await;
        self.pick("citext", "varchar(50)", "text COLLATE NOCASE")
    }

    pub fn source(&self, query: &str, key: &str) -> Source {
        self.source_with(query, key, |_| {})
    }

    pub fn source_with(
        &self,
        query: &str,
        key: &str,
        change: impl FnOnce(&mut SourceSettings),
    ) -> Source {
        let mut settings =
            SourceSettings { query: Some(query.into()), key: rule(key), ..Default::default() };
        change(&mut settings);
        self.origin.source(&settings).unwrap()
    }
}

pub fn rule(json: &str) -> KeyRule {
    KeyRule::new(&serde_json::from_str(json).unwrap()).unwrap()
}

pub fn call() -> Call {
    Call::new(Timestamp::now(), ())
}

pub fn call_at(time: &str) -> Call {
    Call::new(time.parse().unwrap(), ())
}

pub async fn load(source: &Source, keys: &[impl AsRef<str>]) -> Vec<String> {
    try_load(source, keys, &call()).await.unwrap()
}

/// Each key's outcome as text.
pub async fn try_load(
    source: &Source,
    keys: &[impl AsRef<str>],
    call: &Call,
) -> Result<Vec<String>, String> {
    let keys: Vec<Vec<u8>> = keys.iter().map(|key| key.as_ref().into()).collect();
    let describe = |outcome: Loaded<Vec<u8>>| match outcome
        .map(|row| String::from_utf8(row).unwrap())
    {
        Loaded::Row(row) => row,
        Loaded::RowUntil(row, until) if until == Timestamp::UNIX_EPOCH => format!("uncached {row}"),
        Loaded::RowUntil(_, until) => format!("until {until}"),
        Loaded::Absent => "absent".into(),
        Loaded::AbsentUntil(until) if until == Timestamp::UNIX_EPOCH => "absent".into(),
        Loaded::AbsentUntil(until) => format!("absent until {until}"),
        Loaded::Failed(error) => format!("failed: {error}"),
        Loaded::Tagged(..) => "tagged".into(),
    };
    let outcomes = source.load(&keys, call).await.map_err(|error| error.to_string())?;
    Ok(outcomes.into_iter().map(without_tag_for_rare_letters).map(describe).collect())
}

pub fn without_tag_for_rare_letters<V>(outcome: Loaded<V>) -> Loaded<V> {
    match outcome {
        Loaded::Tagged(inner, tags) if tags == [snowshed::Letters::TAG.as_bytes()] => *inner,
        outcome => outcome,
    }
}

/// The sorted keys of a scan.
pub async fn scan(
    source: &Source,
    query_or_path: &str,
) -> Result<Vec<String>, snowshed_origins::Error> {
    let (sender, found) = std::sync::mpsc::channel();
    let add = move |key: &[u8]| sender.send(String::from_utf8(key.into()).unwrap()).unwrap();
    source.key_scan(query_or_path)?.run(add, call()).await?;
    let mut keys: Vec<_> = found.try_iter().collect();
    keys.sort();
    Ok(keys)
}

#[track_caller]
pub fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "{text:.300} should say {part:?}");
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T, impl ToString>, part: &str) {
    let error = result.err().unwrap_or_else(|| panic!("it should fail with {part:?}")).to_string();
    assert_says(&error, part);
    assert!(!error.contains(testkit::PASSWORD), "{error}");
}

/// A text type that compares every byte.
pub fn bytewise_in_mysql() -> &'static str {
    Db::mariadb_or_mysql(
        "varchar(9) COLLATE utf8mb4_nopad_bin",
        "varchar(9) COLLATE utf8mb4_0900_bin",
    )
}

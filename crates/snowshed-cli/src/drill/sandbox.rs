//! Where the drill runs, and all that it makes there: two tables and the keys of one namespace, under
//! a random name. Nothing else is read or written, except the publication that following needs on PostgreSQL.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use snowshed::BoxError;
use snowshed_origins::{DatabaseFollower, FollowedCache, Kind, Origin, OriginSettings};
use tempfile::TempDir;

use super::meter::source;
use super::redis::{Redis, RedisUrl};
use super::repricing::{PRICE_RISE, REPRICED_ONE_IN};

pub const PRODUCTS: u64 = 10_000;
/// Real ids are this far apart, so that no range check could tell them from missing ones.
pub const ID_STEP: u64 = 1000;
/// In hundredths of a percent.
pub const OLD_RATE: u64 = 200;
pub const NEW_RATE: u64 = 300;
/// The name of snowshed's cache in every scene.
pub const CACHE: &str = "row";
/// How long one step of the set-up or clean-up may take at the database.
const PATIENCE: Duration = Duration::from_secs(30);

/// A product and its price, or an account and its rate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub id: u64,
    pub amount: u64,
}

/// The ids of the first `count` rows.
pub fn ids(count: u64) -> impl Iterator<Item = u64> {
    (1..=count).map(|number| number * ID_STEP)
}

/// What the table of products holds for an id.
pub fn product(id: u64) -> Option<Row> {
    let exists = id.is_multiple_of(ID_STEP) && (1..=PRODUCTS).contains(&(id / ID_STEP));
    exists.then_some(Row { id, amount: 199 + id % 9973 })
}

pub struct Sandbox {
    pub name: String,
    pub redis: Option<RedisUrl>,
    pub database: Origin,
    settings: OriginSettings,
    /// Holds the generated database, if none was given.
    folder: Option<TempDir>,
    /// Whether anything has been made.
    used: bool,
    /// Whether the database had no publication for snowshed, so that any is the drill's to drop.
    owns_publication: bool,
}

impl Sandbox {
    pub fn new(database: Option<&str>, redis: Option<&str>) -> Result<Self, BoxError> {
        let redis = redis.map(RedisUrl::parse).transpose()?;
        let (url, folder) = match database {
            Some(url) => (url.into(), None),
            None => {
                let folder = TempDir::with_prefix("snowshed-drill-")?;
                (format!("sqlite://{}", folder.path().join("drill.db").display()), Some(folder))
            }
        };
        let mut settings = OriginSettings { url, ..OriginSettings::default() };
        let kind = Origin::open(&settings)?.kind();
        if folder.is_none() && !matches!(kind, Kind::Postgres | Kind::Mysql) {
            return Err("--database takes a postgres:// or mysql:// URL".into());
        }
        settings.timezone = Some("UTC".into());
        let name = format!("snowshed_drill_{:016x}", fastrand::u64(..));
        Ok(Self {
            name,
            redis,
            database: Origin::open(&settings)?,
            settings,
            folder,
            used: false,
            owns_publication: false,
        })
    }

    /// The database, with connections of its own.
    pub fn open_database(&self) -> Result<Origin, BoxError> {
        Ok(Origin::open(&self.settings)?)
    }

    /// Tries both servers, and the commands that the clean-up will need, before anything is made.
    pub async fn check(&self) -> Result<(), BoxError> {
        if let Some(url) = &self.redis {
            Redis::connect(url).await?.check_removal(&self.name).await?;
        }
        self.execute("SELECT 1").await
    }

    pub async fn create(&mut self) -> Result<(), BoxError> {
        let name = self.name.clone();
        let time = if self.database.kind() == Kind::Postgres { "TIMESTAMP" } else { "DATETIME" };
        let columns = "id BIGINT NOT NULL, amount INTEGER NOT NULL";
        let products = format!("CREATE TABLE {name}_products ({columns}, PRIMARY KEY (id))");
        if let Err(error) = self.execute(&products).await {
            // A user who may not create a table may not be allowed to try dropping one either.
            let _ = self.drop_tables().await;
            return Err(error);
        }
        self.used = true;
        let period = format!("starts {time} NOT NULL, ends {time} NOT NULL");
        let rates =
            format!("CREATE TABLE {name}_rates ({columns}, {period}, PRIMARY KEY (id, starts))");
        self.execute(&rates).await?;
        let rows =
            ids(PRODUCTS).filter_map(product).map(|row| format!("({}, {})", row.id, row.amount));
        self.insert("products", rows).await
    }

    /// Fails unless the table of products can be followed. It changes no setting and no right.
    pub async fn prepare_to_follow(&mut self) -> Result<(), BoxError> {
        let table = format!("{}_products", self.name);
        if self.database.kind() == Kind::Postgres {
            let ours = "SELECT puballtables::int FROM pg_publication WHERE pubname = 'snowshed'";
            let publication = patiently(&self.database, self.database.rows(ours)).await?;
            self.owns_publication = publication.is_empty();
            self.execute(&format!("ALTER TABLE {table} REPLICA IDENTITY FULL")).await?;
            if self.owns_publication {
                self.execute(&format!("CREATE PUBLICATION snowshed FOR TABLE {table}")).await?;
            } else if publication[0][0].as_deref() == Some("0") {
                self.execute(&format!("ALTER PUBLICATION snowshed ADD TABLE {table}")).await?;
            }
        }
        patiently(&self.database, self.follower()?.check()).await.map(drop)
    }

    /// A follower of the products, with connections of its own.
    pub fn follower(&self) -> Result<DatabaseFollower, BoxError> {
        let database = self.open_database()?;
        let source = source(&database, self.product_query())?;
        let cache = FollowedCache { name: CACHE.into(), source, has_filter: false };
        Ok(DatabaseFollower::new(&database)?.cache(cache))
    }

    /// Raises some prices among the first `count` products.
    pub async fn raise_prices(&self, count: u64) -> Result<(), BoxError> {
        let (step, last) = (REPRICED_ONE_IN * ID_STEP, count * ID_STEP);
        let chosen = format!("id % {step} = 0 AND id <= {last}");
        let name = &self.name;
        self.execute(&format!(
            "UPDATE {name}_products SET amount = amount + {PRICE_RISE} WHERE {chosen}"
        ))
        .await
    }

    pub async fn change_rates_at(
        &self,
        midnight: Timestamp,
        accounts: u64,
    ) -> Result<(), BoxError> {
        let midnight = midnight.strftime("%F %T").to_string();
        let rows = ids(accounts).map(|id| {
            format!(
                "({id}, {OLD_RATE}, '2000-01-01 00:00:00', '{midnight}'), \
                 ({id}, {NEW_RATE}, '{midnight}', '2999-01-01 00:00:00')"
            )
        });
        self.execute(&format!("DELETE FROM {}_rates", self.name)).await?;
        self.insert("rates", rows).await
    }

    pub fn product_query(&self) -> String {
        format!("SELECT id, amount FROM {}_products WHERE id IN (:keys)", self.name)
    }

    pub fn scan_query(&self) -> String {
        format!("SELECT id FROM {}_products", self.name)
    }

    pub fn rate_query(&self) -> String {
        let current = "starts <= :as_of AND :as_of < ends";
        format!("SELECT id, amount FROM {}_rates WHERE id IN (:keys) AND {current}", self.name)
    }

    /// Each server is cleaned, even if the other can't be.
    pub async fn clean_up(&self) -> Result<(), BoxError> {
        if !self.used {
            return Ok(());
        }
        let keys = async {
            let Some(url) = &self.redis else { return Ok(()) };
            Redis::connect(url).await?.remove_namespace(&self.name).await
        };
        let (tables, keys) = tokio::join!(self.drop_tables(), keys);
        tables.and(keys)
    }

    /// What to remove by hand if the clean-up fails.
    pub fn leftovers(&self) -> String {
        format!("any tables and Redis keys whose names start with {}", self.name)
    }

    /// The kind of database. Reports get passed around, so they name no host or user.
    pub fn database_kind(&self) -> &'static str {
        match self.database.kind() {
            Kind::Postgres => "PostgreSQL",
            Kind::Mysql => "MySQL",
            _ => "a generated SQLite file",
        }
    }

    async fn drop_tables(&self) -> Result<(), BoxError> {
        if self.folder.is_some() {
            return Ok(());
        }
        self.execute(&format!("DROP TABLE IF EXISTS {0}_products, {0}_rates", self.name)).await?;
        if !self.owns_publication {
            return Ok(());
        }
        // Somebody may have begun to use it meanwhile.
        self.execute(
            "DO $$ BEGIN IF NOT EXISTS (SELECT FROM pg_publication_tables WHERE pubname = 'snowshed') \
             THEN DROP PUBLICATION IF EXISTS snowshed; END IF; END $$",
        )
        .await
    }

    async fn insert(
        &self,
        table: &str,
        rows: impl Iterator<Item = String>,
    ) -> Result<(), BoxError> {
        let rows = rows.collect::<Vec<_>>().join(", ");
        self.execute(&format!("INSERT INTO {}_{table} VALUES {rows}", self.name)).await
    }

    async fn execute(&self, sql: &str) -> Result<(), BoxError> {
        patiently(&self.database, self.database.execute(sql)).await
    }
}

async fn patiently<T>(
    database: &Origin,
    work: impl Future<Output = Result<T, snowshed_origins::Error>>,
) -> Result<T, BoxError> {
    let done = tokio::time::timeout(PATIENCE, work).await;
    Ok(done.map_err(|_| format!("{database} gave no answer in {PATIENCE:?}"))??)
}

//! The origins that snowshed and its peers load from. Each counts the keys asked of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use deadpool_postgres::Pool;
use snowshed::{BoxError, CacheBuilder, Call, Loaded, Loader};
use snowshed_origins::{KeyRule, KeySettings, KeyType, Source, SourceSettings};
use tokio::sync::watch;

use super::Items;
use crate::database::Database;
use crate::item::{Item, SIZE};

#[derive(Clone)]
pub struct Origin(Arc<(Kind, AtomicU64)>);

enum Kind {
    Instant { size: usize },
    Slow(watch::Sender<Load>),
    Postgres(Pool),
    Query(Source),
}

/// How far a slow origin's latest load has come.
#[derive(Clone, Copy)]
pub enum Load {
    WillTake(Duration),
    Running,
    Ended(Instant),
}

impl Origin {
    pub fn instant(size: usize) -> Self {
        Self::of(Kind::Instant { size })
    }

    pub fn slow(load: &watch::Sender<Load>) -> Self {
        Self::of(Kind::Slow(load.clone()))
    }

    pub fn postgres(database: &Database) -> Self {
        Self::of(Kind::Postgres(database.pool.clone()))
    }

    /// snowshed's own PostgreSQL origin, with a query that returns `body`.
    pub fn query(database: &Database, query: &str) -> Self {
        let key = KeySettings { kind: Some(KeyType::Int), ..KeySettings::default() };
        let key = KeyRule::new(&key).expect("a key rule");
        let settings =
            SourceSettings { query: Some(query.into()), key, ..SourceSettings::default() };
        let origin = snowshed_origins::Origin::from_url(&database.postgres.url());
        Self::of(Kind::Query(origin.and_then(|origin| origin.source(&settings)).expect("a source")))
    }

    fn of(kind: Kind) -> Self {
        Self(Arc::new((kind, AtomicU64::new(0))))
    }

    /// The keys loaded since the last call.
    pub fn take_loads(&self) -> u64 {
        self.0.1.swap(0, Relaxed)
    }

    pub fn in_batches(&self, cache: CacheBuilder<u64, Item>) -> Items {
        let origin = self.clone();
        cache.build_batch(move |ids| origin.clone().load_many(ids))
    }

    pub fn by_query(&self, cache: CacheBuilder<u64, Item>) -> Items {
        let Kind::Query(source) = &self.0.0 else { panic!("this origin has no query") };
        cache.build_with(QueryLoader(source.clone(), self.clone()))
    }

    pub fn one_by_one(&self, cache: CacheBuilder<u64, Item>) -> Items {
        let origin = self.clone();
        cache.build(move |id| {
            let origin = origin.clone();
            async move { origin.load(id).await.map(Some) }
        })
    }

    pub async fn load(&self, id: u64) -> Result<Item, BoxError> {
        let (kind, loads) = &*self.0;
        loads.fetch_add(1, Relaxed);
        match kind {
            Kind::Instant { size } => Ok(Item::new(id, *size)),
            Kind::Slow(load) => {
                let Load::WillTake(time) = load.send_replace(Load::Running) else {
                    return Err("the key was loaded twice".into());
                };
                tokio::time::sleep(time).await;
                load.send_replace(Load::Ended(Instant::now()));
                Ok(Item::new(id, SIZE))
            }
            Kind::Query(_) => Err("a query is loaded through `by_query`".into()),
            Kind::Postgres(pool) => {
                let client = pool.get().await?;
                let query = client.prepare_cached("SELECT body FROM items WHERE id = $1").await?;
                Ok(item_of(&client.query_one(&query, &[&id.cast_signed()]).await?))
            }
        }
    }

    async fn load_many(self, ids: Vec<u64>) -> Result<Vec<(u64, Item)>, BoxError> {
        let (Kind::Postgres(pool), loads) = &*self.0 else {
            let mut items = Vec::with_capacity(ids.len());
            for id in ids {
                items.push((id, self.load(id).await?));
            }
            return Ok(items);
        };
        loads.fetch_add(ids.len() as u64, Relaxed);
        let ids: Vec<_> = ids.into_iter().map(u64::cast_signed).collect();
        let client = pool.get().await?;
        let query = client.prepare_cached("SELECT body FROM items WHERE id = ANY($1)").await?;
        let rows = client.query(&query, &[&ids]).await?;
        Ok(rows.iter().map(item_of).map(|item| (item.id, item)).collect())
    }
}

struct QueryLoader(Source, Origin);

impl Loader<u64, Item> for QueryLoader {
    async fn load(&self, ids: &[u64], call: &Call) -> Result<Vec<Loaded<Item>>, BoxError> {
        let Self(source, origin) = self;
        origin.0.1.fetch_add(ids.len() as u64, Relaxed);
        let keys: Vec<_> = ids.iter().map(|id| id.to_string().into_bytes()).collect();
        let item = |json: Vec<u8>| Item::from_body(&json[r#"{"body":""#.len()..][..SIZE]);
        Ok(source.load(&keys, call).await?.into_iter().map(|row| row.map(item)).collect())
    }

    fn batch_size(&self) -> usize {
        self.0.batch_size()
    }
}

fn item_of(row: &tokio_postgres::Row) -> Item {
    Item::from_body(row.get::<_, &str>(0).as_bytes())
}

//! The follower of one database: which caches it has, and whether the database is ready for it.

use std::convert::Infallible;
use std::sync::Arc;

use snowshed::{BoxError, Follower, Lead};

use super::rules::{Definitions, Rules, TableRule};
use super::stream::{ChangeLog, Stream, Watched};
use super::{place, term};
use crate::error::{Fault, bail};
use crate::source::unbudgeted;
use crate::{Error, Kind, Origin, Source};

/// Reads a database's log, and invalidates what each commit changes. Give it to
/// [`Shed::follow`](snowshed::Shed::follow).
///
/// ```no_run
/// use snowshed::Follow;
/// use snowshed_origins::{DatabaseFollower, FollowedCache, Origin, SourceSettings};
///
/// # async fn example(shed: snowshed::Shed) -> Result<(), snowshed::BoxError> {
/// let database = Origin::from_url("postgres://app@localhost/shop")?;
/// let source = database.source(&SourceSettings {
///     query: Some("SELECT id, name FROM products WHERE slug = :key".into()),
///     followed_as: Some("product".into()),
///     ..SourceSettings::default()
/// })?;
/// let origin = database.identify(shed.origin("shop")).build();
/// let products = shed.cache("product").origin(&origin).version(source.version());
/// let products = products.key(source.key_rule()).build_with(source.clone());
///
/// let cache = FollowedCache { name: "product".into(), source, has_filter: false };
/// let follower = DatabaseFollower::new(&database)?.cache(cache);
/// follower.check().await?; // fails with the SQL to run, which `setup` also gives
/// shed.follow(Follow::new(&origin, &follower.fingerprint()).cache(&products), follower);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct DatabaseFollower {
    origin: Origin,
    /// Where the log is read, if not at the origin's own URL.
    direct: Option<Origin>,
    log: Arc<dyn ChangeLog>,
    caches: Vec<FollowedCache>,
}

/// A cache that follows its database.
#[derive(Clone)]
pub struct FollowedCache {
    /// The cache's name, which its source also has as [`followed_as`](crate::SourceSettings::followed_as).
    pub name: String,
    /// What it loads from.
    pub source: Source,
    /// Whether it has a filter, which must then be told of each new key.
    pub has_filter: bool,
}

/// How a database will be followed.
#[derive(Debug)]
pub struct FollowPlan {
    /// Settings of the database that work badly.
    pub advice: Vec<String>,
    /// Each cache's name, and its rule for each table that it reads.
    pub caches: Vec<(String, Vec<TableRule>)>,
}

impl DatabaseFollower {
    /// A follower of `origin`, with no caches yet. It does no I/O.
    pub fn new(origin: &Origin) -> Result<Self, Error> {
        let database = origin.database()?;
        if database.is_lagging() {
            bail!(
                "a `lagging` replica can't be followed; give the primary as `url`, and this one in `replicas`"
            );
        }
        let log = database.change_log()?;
        Ok(Self { origin: origin.clone(), direct: None, log, caches: Vec::new() })
    }

    /// Reads the log at another URL of the same database, since a pooler can't carry it.
    pub fn direct(self, url: &str) -> Result<Self, Error> {
        let direct = self.origin.in_same_zone(url)?;
        if direct.kind() != self.origin.kind() || direct.kind() == Kind::Sqlite {
            bail!("a URL to follow must lead to the origin's own PostgreSQL or MySQL server");
        }
        Ok(Self { log: direct.database()?.change_log()?, direct: Some(direct), ..self })
    }

    /// Adds a cache.
    pub fn cache(mut self, cache: FollowedCache) -> Self {
        self.caches.push(cache);
        self
    }

    /// The caches that have been added.
    pub fn caches(&self) -> &[FollowedCache] {
        &self.caches
    }

    /// A name for the caches and their queries, for [`Follow::new`](snowshed::Follow::new). Nodes that
    /// have the same one share a leader.
    pub fn fingerprint(&self) -> String {
        let describe = |FollowedCache { name, source, has_filter }: &FollowedCache| {
            let key = source.key_rule();
            serde_json::json!([name, source.version(), key.settings(), has_filter]).to_string()
        };
        let mut caches: Vec<_> = self.caches.iter().map(describe).collect();
        caches.sort();
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(caches.concat().as_bytes()))
    }

    /// The SQL that prepares the database. It is safe to run twice, and this call changes nothing.
    pub async fn setup(&self) -> Result<String, Error> {
        self.log.setup(&watched(&self.infer_all().await?)).await
    }

    /// Fails, saying what to run, unless the database can be followed.
    pub async fn check(&self) -> Result<FollowPlan, Error> {
        let rules = self.infer_all().await?;
        self.check_same_database().await?;
        let advice = self.log.check(&watched(&rules)).await?;
        let names = self.caches.iter().map(|cache| cache.name.clone());
        Ok(FollowPlan { advice, caches: names.zip(rules.iter().map(Rules::explain)).collect() })
    }

    /// A stream, and each cache's rules. The stream tells of any change of schema that outdates them.
    pub(super) async fn open(
        &self,
        resume: Option<&[u8]>,
    ) -> Result<(Stream, Vec<Option<Rules>>), Error> {
        self.check_same_database().await?;
        let mut rules = self.infer_valid().await?;
        loop {
            let before = watched(rules.iter().flatten());
            let stream = self.log.open(&before, resume).await?;
            rules = self.infer_valid().await?;
            if watched(rules.iter().flatten()) == before {
                return Ok((stream, rules));
            }
        }
    }

    async fn infer_all(&self) -> Result<Vec<Rules>, Error> {
        let (mut all, mut known) = (Vec::new(), Definitions::default());
        for cache in &self.caches {
            all.push(cache.infer(&mut known).await?);
        }
        Ok(all)
    }

    /// A query that the database refuses, as it may after a migration, has no rules and stops no other.
    async fn infer_valid(&self) -> Result<Vec<Option<Rules>>, Error> {
        let (mut all, mut known) = (Vec::new(), Definitions::default());
        for cache in &self.caches {
            all.push(match cache.infer(&mut known).await {
                Err(error) if error.fault == Fault::Invalid => {
                    tracing::warn!(%error, "can't follow a cache, so all of it is invalidated about once a second");
                    None
                }
                rules => Some(rules?),
            });
        }
        Ok(all)
    }

    /// Another database's log would seem to be followed, and never tell of a change.
    async fn check_same_database(&self) -> Result<(), Error> {
        let Some(direct) = &self.direct else { return Ok(()) };
        if place::of(&self.origin).await? != place::of(direct).await? {
            bail!("{direct} must be the same server, database and search path as {}", self.origin);
        }
        Ok(())
    }
}

impl FollowedCache {
    pub(super) async fn infer(&self, known: &mut Definitions) -> Result<Rules, Error> {
        let rules = Rules::infer(&self.source, self.has_filter, known, &unbudgeted()).await;
        rules.map_err(|error| error.context(format_args!("cache `{}`", self.name)))
    }
}

impl Follower for DatabaseFollower {
    async fn lead(&self, lead: &Lead) -> Result<Infallible, BoxError> {
        // A leader that starts afresh may be there because the database has moved.
        if lead.handover().is_none() {
            self.reconnect();
        }
        let place = place::Watch::start(&self.origin).await?;
        tokio::select! {
            ended = term::run(self, lead, &place) => ended,
            Err(moved) = place.until_moved() => Err(moved.into()),
        }
    }

    fn reconnect(&self) {
        self.origin.database().iter().for_each(|database| database.reconnect());
    }
}

fn watched<'a>(rules: impl IntoIterator<Item = &'a Rules>) -> Watched {
    let mut all = Watched::default();
    for Watched { tables, views, functions } in rules.into_iter().map(Rules::watched) {
        all.tables.extend(tables.iter().cloned());
        all.views.extend(views.iter().cloned());
        all.functions.extend(functions.iter().cloned());
    }
    all
}

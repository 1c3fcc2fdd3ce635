//! An origin's `follow` and `max_lag`, and the caches that they apply to.

use std::ops::RangeInclusive;
use std::time::Duration;

use snowshed::{Follow, Shed};
use snowshed_origins::{DatabaseFollower, Kind, Origin};

use super::cache::CacheConfig;
use super::digest::Digest;
use super::reader::{Place, Result, Setting, Table, configure};
use crate::routes::Routes;

const LAGS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(3600);

/// How an origin's log is followed.
pub struct FollowConfig {
    /// Where `follow` stands.
    pub place: Place,
    /// The follower, with each cache that doesn't opt out.
    pub follower: DatabaseFollower,
    /// Of its settings and its caches.
    pub(super) digest: Digest,
    max_lag: Option<Duration>,
}

impl FollowConfig {
    /// Reads an origin's table. Its caches are [added](Self::with) once they have been read.
    pub(super) fn read(table: &Table, origin: Option<&Origin>) -> Result<Option<Self>> {
        let max_lag = table.get("max_lag", max_lag)?;
        let Some(setting) = table.find("follow") else {
            return table.refuse(&["max_lag"], "needs `follow` beside it").map(|()| None);
        };
        let direct = match setting.flag() {
            Ok(false) => return Ok(None),
            Ok(true) => None,
            Err(_) => {
                Some(setting.word().ok().filter(|url| url.contains("://")).ok_or_else(|| {
                    setting
                        .error("expected true, false, or a URL that leads straight to the database")
                })?)
            }
        };
        let origin = (origin.filter(|origin| origin.kind() != Kind::Http))
            .ok_or_else(|| setting.error("only an SQL origin has a log to follow"))?;
        let follower = DatabaseFollower::new(origin).and_then(|follower| match direct {
            Some(url) => follower.direct(&url),
            None => Ok(follower),
        });
        let follower = follower.map_err(|error| setting.error(error))?;
        Ok(Some(Self {
            place: setting.place(),
            follower,
            digest: Digest::of((setting.digest(), max_lag)),
            max_lag,
        }))
    }

    /// With no cache there is nothing to follow.
    pub(super) fn with<'a>(self, caches: impl Iterator<Item = &'a CacheConfig>) -> Option<Self> {
        let (caches, digests): (Vec<_>, Vec<_>) =
            caches.filter_map(|it| Some((it.followed()?, it.digest))).unzip();
        let digest = Digest::of((self.digest, Digest::of_set(digests)));
        let has_caches = !caches.is_empty();
        let follower = caches.into_iter().fold(self.follower, DatabaseFollower::cache);
        has_caches.then_some(Self { follower, digest, ..self })
    }

    /// Following goes on until the caches have ended, or are followed anew.
    pub(super) fn start(&self, shed: &Shed, origin: &snowshed::Origin, routes: &Routes) {
        let follow = configure!(Follow::new(origin, &self.follower.fingerprint()), self, [max_lag]);
        let routes =
            self.follower.caches().iter().filter_map(|it| routes.named(it.name.as_bytes()));
        let follow = routes.fold(follow, |follow, route| follow.cache(route.cache()));
        shed.follow(follow, self.follower.clone());
    }
}

fn max_lag(setting: &Setting) -> Result<Duration> {
    match setting.duration()? {
        lag if LAGS.contains(&lag) => Ok(lag),
        _ => Err(setting.error("must be at least 100ms, and at most 1h")),
    }
}

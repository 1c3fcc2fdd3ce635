//! Following an origin's log, and waiting for that to catch up.

use std::sync::Arc;
use std::time::Duration;

use super::cache::RunningCache;
use super::{Cache, Origin, Shed};
use crate::base::{Error, Key, check_name};
use crate::tasks::{FollowStatus, FollowedCache, Follower, Member, MemberHandle};

/// The settings of [`Shed::follow`].
#[must_use]
pub struct Follow {
    origin: Origin,
    fingerprint: String,
    max_lag: Duration,
    caches: Vec<Arc<RunningCache>>,
}

impl Follow {
    /// `fingerprint` stands for how changes are turned into keys. Nodes share a leader if they have the same
    /// one, and the same origin, caches and `max_lag`.
    pub fn new(origin: &Origin, fingerprint: &str) -> Self {
        let (origin, fingerprint) = (origin.clone(), fingerprint.into());
        Self { origin, fingerprint, max_lag: Duration::from_secs(5), caches: Vec::new() }
    }

    /// The longest that a commit may take to show, whatever fails (5 s; from 100 ms to an hour).
    pub fn max_lag(mut self, lag: Duration) -> Self {
        self.max_lag = lag.clamp(Duration::from_millis(100), Duration::from_secs(3600));
        self
    }

    /// Adds a cache that the follower keeps up to date.
    pub fn cache<K: Key, V>(mut self, cache: &Cache<K, V>) -> Self {
        self.caches.push(cache.running.clone());
        self
    }
}

/// A node's part in following one origin. That goes on until this is dropped, and each of its caches is dropped
/// or followed anew.
#[derive(Clone)]
pub struct Following(Arc<MemberHandle>);

impl Following {
    /// How far behind it is, and which node leads.
    pub fn status(&self) -> FollowStatus {
        self.0.0.status()
    }
}

impl Shed {
    /// Keeps caches up to date from their origin's own log. One node of the fleet runs the follower at a time.
    /// If it falls behind or fails, the caches keep values only for `max_lag`.
    ///
    /// A cache that is followed already stays with its old follower until this one has caught up, and keeps its values.
    pub fn follow(&self, follow: Follow, follower: impl Follower) -> Following {
        let Follow { origin, fingerprint, max_lag, mut caches } = follow;
        caches.sort_by(|one, other| one.parts.contents.name().cmp(other.parts.contents.name()));
        let followed = |cache: &Arc<RunningCache>| FollowedCache {
            contents: cache.parts.contents.clone(),
            succession: Arc::downgrade(&cache.succession),
        };
        let (followed, origin) =
            (caches.iter().map(followed).collect(), (origin.budget, origin.identity));
        let member = Member::new(&self.node().fleet, origin, followed, fingerprint, max_lag);
        let handle = Arc::new(MemberHandle(member.clone()));
        caches.iter().for_each(|cache| cache.succession.add(&handle));
        self.node().followers.start(&member, follower);
        Following(handle)
    }

    /// Once this has returned `Ok`, no read of a followed cache, on any node, gets anything older than the
    /// commits that had returned before the call. If a leader doesn't answer, it takes `max_lag`, and
    /// ends the values that are tagged with its caches' keys. A node that calls this has presence from then on, even
    /// with no cache.
    pub async fn sync(&self) -> Result<(), Error> {
        self.node().followers.sync(None).await
    }

    /// As [`Shed::sync`], for the caches of one origin. It fails if no node has followed that.
    pub async fn sync_origin(&self, origin: &str) -> Result<(), Error> {
        check_name("origin name", origin)?;
        self.node().followers.sync(Some(origin)).await
    }
}

//! snowshed as a contender. It has the scene's `ttl`, a filter against penetration, a cutover at
//! midnight, and follows the database when another program writes; every other setting is the default.

use std::time::Duration;

use snowshed::{BoxError, Cache, Cutover, Filter, Follow, Scan, Shed};

use super::meter::Meter;
use super::midnight::Midnight;
use super::sandbox::{CACHE, Row, Sandbox};
use super::scene::{Plan, Scene};

/// `prefix` starts the keys of this scene.
pub fn node(sandbox: &Sandbox, prefix: &str) -> Result<Shed, BoxError> {
    let mut builder = Shed::builder().namespace(format!("{prefix}:snowshed"));
    if let Some(url) = &sandbox.redis {
        builder = builder.redis(&url.0.url);
    }
    Ok(builder.build()?)
}

pub fn cache(
    node: &Shed,
    sandbox: &Sandbox,
    plan: &Plan,
    meter: &Meter,
    midnight: Option<Midnight>,
) -> Result<Cache<u64, Row>, BoxError> {
    let origin = node.origin(CACHE).build();
    let mut cache = node.cache(CACHE).origin(&origin).ttl(plan.ttl);
    if plan.scene == Scene::Penetration {
        let (meter, query) = (meter.clone(), sandbox.scan_query());
        cache = cache.filter(Filter::new(move |keys: Scan<u64>, call| {
            meter.clone().scan(query.clone(), keys, call)
        }));
    }
    if let Some(midnight) = midnight {
        let daily = midnight.instant.strftime("%-S %-M %-H * * *").to_string();
        cache = cache.cutover(Cutover::new(&daily, "UTC")?);
    }
    let cache = cache.try_build_with(meter.clone())?;
    if plan.scene == Scene::OutsideWrite {
        let follower = sandbox.follower()?;
        let follow = Follow::new(&origin, &follower.fingerprint()).max_lag(plan.max_lag());
        node.follow(follow.cache(&cache), follower);
    }
    Ok(cache)
}

/// Waits until a node has begun to read the log, which it does with a cutover that would undo the warm-up.
pub async fn wait_until_followed(nodes: &[Shed]) {
    while nodes.iter().flat_map(|node| node.status().following).any(|following| following.behind) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

//! snowshed as a contender. It has the scene's `ttl`, a filter against penetration and a cutover at
//! midnight; every other setting is the default.

use snowshed::{BoxError, Cache, Cutover, Filter, Scan, Shed};

use super::meter::Meter;
use super::midnight::Midnight;
use super::sandbox::{Row, Sandbox};
use super::scene::{Plan, Scene};

pub fn node(sandbox: &Sandbox, scene: Scene) -> Result<Shed, BoxError> {
    let mut builder =
        Shed::builder().namespace(format!("{}:{}:snowshed", sandbox.name, scene.name()));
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
    let mut cache = node.cache("row").ttl(plan.ttl);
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
    Ok(cache.try_build_with(meter.clone())?)
}

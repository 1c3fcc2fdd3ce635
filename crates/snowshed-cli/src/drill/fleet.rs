//! snowshed as a contender. It has the scene's `ttl`, a filter against penetration and a cutover at
//! midnight; every other setting is the default.

use snowshed::{BoxError, Cache, Cutover, Filter, Scan, Shed};

use super::contender::Midnight;
use super::meter::Meter;
use super::scene::{Plan, Scene};
use super::site::{Row, Site};

pub fn node(site: &Site, scene: Scene) -> Result<Shed, BoxError> {
    let builder = Shed::builder().namespace(format!("{}:{}:snowshed", site.name, scene.name()));
    Ok(site.redis.iter().fold(builder, |builder, url| builder.redis(&url.0.url)).build()?)
}

pub fn cache(
    node: &Shed,
    site: &Site,
    plan: &Plan,
    meter: &Meter,
    midnight: Option<Midnight>,
) -> Result<Cache<u64, Row>, BoxError> {
    let mut cache = node.cache("row").ttl(plan.ttl);
    if plan.scene == Scene::Penetration {
        let (meter, query) = (meter.clone(), site.scan_query());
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

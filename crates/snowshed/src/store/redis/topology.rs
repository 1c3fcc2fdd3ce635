//! Which primary holds each slot: the one server, the one that Sentinel names, or a cluster's shard.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_ok;
use parking_lot::Mutex;
use redis::{AsyncConnectionConfig, RedisResult, Value, cmd, from_redis_value_ref};

use super::address::{Address, Layout, Purpose, Server};

pub const SLOT_COUNT: u16 = 16_384;

/// The cluster slot of a key, by its hash tag if it has one.
pub fn slot_of(key: &[u8]) -> u16 {
    let tag = key.iter().position(|&byte| byte == b'{').and_then(|open| {
        let length = key[open + 1..].iter().position(|&byte| byte == b'}')?;
        (length > 0).then(|| &key[open + 1..][..length])
    });
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key)) % SLOT_COUNT
}

pub struct Routes {
    /// The last slot of each range, in order, and its primary.
    ranges: Vec<(u16, Server)>,
    /// Every server that can be asked for newer routes.
    known: Vec<Server>,
}

impl Routes {
    fn single(primary: Server) -> Self {
        Self { ranges: vec![(SLOT_COUNT - 1, primary)], known: Vec::new() }
    }

    pub fn primary(&self, slot: u16) -> &Server {
        let range = self.ranges.partition_point(|(last, _)| *last < slot);
        &self.ranges[range.min(self.ranges.len() - 1)].1
    }
}

pub struct Topology {
    pub address: Address,
    /// The last routes found, and whether a failure has since cast doubt on them.
    routes: Mutex<Option<(Arc<Routes>, bool)>>,
}

impl Topology {
    pub fn new(address: Address) -> Self {
        Self { address, routes: Mutex::new(None) }
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self.address.layout, Layout::Cluster)
    }

    pub fn doubt(&self) {
        if let Some((_, doubted)) = &mut *self.routes.lock() {
            *doubted = true;
        }
    }

    pub async fn routes(&self, timeout: Duration) -> RedisResult<Arc<Routes>> {
        let trusted = self.routes.lock().clone().filter(|(_, doubted)| !doubted);
        match trusted {
            Some((routes, _)) => Ok(routes),
            None => self.discover(timeout).await,
        }
    }

    /// Asks for the routes anew. If nobody answers, the last ones stay.
    pub async fn discover(&self, timeout: Duration) -> RedisResult<Arc<Routes>> {
        // Others use the last routes meanwhile, so that one failure causes one discovery.
        let last = self.routes.lock().as_mut().map(|(routes, doubted)| {
            *doubted = false;
            routes.clone()
        });
        let mut servers = self.address.seeds.clone();
        servers.extend(last.iter().flat_map(|routes| routes.known.clone()));
        servers.sort();
        servers.dedup();
        fastrand::shuffle(&mut servers);
        // One server is usually enough. A slow or dead one delays the next only a little.
        let asks = servers.iter().zip(0..).map(|(server, turn)| {
            Box::pin(async move {
                if turn > 0 {
                    tokio::time::sleep(Duration::from_millis(25) * turn).await;
                }
                super::link::within(timeout, self.ask(server, timeout)).await
            })
        });
        match select_ok(asks).await {
            Ok((routes, _)) => Ok(self.routes.lock().insert((Arc::new(routes), false)).0.clone()),
            Err(error) => last.ok_or(error),
        }
    }

    async fn ask(&self, server: &Server, timeout: Duration) -> RedisResult<Routes> {
        let query = async |purpose, command: &redis::Cmd| {
            let config = AsyncConnectionConfig::new();
            let mut connection = self.address.connect(server, purpose, config, timeout).await?;
            command.query_async::<Value>(&mut connection).await
        };
        match &self.address.layout {
            Layout::Standalone => Ok(Routes::single(server.clone())),
            Layout::Cluster => cluster_routes(
                &query(Purpose::Commands, cmd("CLUSTER").arg("SLOTS")).await?,
                server,
            ),
            Layout::Sentinel { primary } => {
                let command = cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(primary).take();
                let reply = match query(Purpose::Sentinel { log_in: false }, &command).await {
                    Err(error) if error.code() == Some("NOAUTH") => {
                        query(Purpose::Sentinel { log_in: true }, &command).await
                    }
                    reply => reply,
                };
                let unknown = || unusable(format!("Sentinel knows no primary named {primary}"));
                Ok(Routes::single(
                    from_redis_value_ref::<Option<Server>>(&reply?)?.ok_or_else(unknown)?,
                ))
            }
        }
    }
}

fn unusable(cause: String) -> redis::RedisError {
    std::io::Error::other(cause).into()
}

fn cluster_routes(slots: &Value, asked: &Server) -> RedisResult<Routes> {
    let mut routes = Routes { ranges: Vec::new(), known: Vec::new() };
    for range in slots.as_sequence().unwrap_or_default() {
        let Some([_, last, servers @ ..]) = range.as_sequence() else { continue };
        for (rank, server) in servers.iter().enumerate() {
            let Some([host, port, ..]) = server.as_sequence() else { continue };
            let host =
                from_redis_value_ref::<Option<String>>(host)?.filter(|host| !host.is_empty());
            let server = (host.unwrap_or_else(|| asked.0.clone()), from_redis_value_ref(port)?);
            if rank == 0 {
                routes.ranges.push((from_redis_value_ref(last)?, server.clone()));
            }
            routes.known.push(server);
        }
    }
    routes.ranges.sort();
    if routes.ranges.is_empty() {
        return Err(unusable("the cluster has no slots assigned".into()));
    }
    Ok(routes)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_key_hashes_by_its_first_tag_unless_that_is_empty() {
        assert_eq!(super::slot_of(b"123456789"), 0x31C3);
        assert_eq!(super::slot_of(b"a{123456789}{b}"), 0x31C3);
        assert_ne!(super::slot_of(b"{}{123456789}"), 0x31C3);
    }
}

//! Which primary holds each slot: the one server, the one that Sentinel names, or a cluster's shard.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::select_ok;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, RedisResult, Value, cmd, from_redis_value_ref};

use super::address::{Address, ConnectionUse, Deployment, Server};
use super::failure::{is_refused_login, unavailable, with_timeout, wrong_setting};

pub const SLOT_COUNT: u16 = 16_384;
/// How long one server has to give the routes before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(25);

/// The cluster slot of a key, by its hash tag if it has one.
pub fn slot_of(key: &[u8]) -> u16 {
    let tag = key.iter().position(|&byte| byte == b'{').and_then(|open| {
        let length = key[open + 1..].iter().position(|&byte| byte == b'}')?;
        (length > 0).then(|| &key[open + 1..][..length])
    });
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key)) % SLOT_COUNT
}

/// The primary of each slot.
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
    /// For a URL with one host, this is unknown until that host has answered.
    is_cluster: OnceLock<bool>,
    last: Mutex<Option<LastRoutes>>,
}

struct LastRoutes {
    routes: Arc<Routes>,
    /// Whether a request has failed since in a way that a failover would explain.
    outdated: bool,
}

impl Topology {
    pub fn new(address: Address) -> Self {
        let is_cluster = match address.deployment {
            Deployment::OneHost => OnceLock::new(),
            Deployment::Sentinel { .. } => false.into(),
            Deployment::Cluster => true.into(),
        };
        Self { address, is_cluster, last: Mutex::new(None) }
    }

    /// True until the server is known not to be one, since what suits a cluster suits any server.
    pub fn may_be_cluster(&self) -> bool {
        self.is_cluster.get() != Some(&false)
    }

    /// Has the next call of [`Topology::routes`] ask for them again.
    pub fn mark_outdated(&self) {
        if let Some(last) = &mut *self.last.lock() {
            last.outdated = true;
        }
    }

    pub async fn routes(&self, timeout: Duration) -> RedisResult<Arc<Routes>> {
        if let Some(LastRoutes { routes, outdated: false }) = &*self.last.lock() {
            return Ok(routes.clone());
        }
        self.discover(timeout).await
    }

    /// Asks for the routes again. If nobody answers, the last ones stay.
    pub async fn discover(&self, timeout: Duration) -> RedisResult<Arc<Routes>> {
        // Others use the last routes meanwhile, so that one failure causes one discovery.
        let last = self.last.lock().as_mut().map(|last| {
            last.outdated = false;
            last.routes.clone()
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
                    tokio::time::sleep(HEAD_START * turn).await;
                }
                with_timeout(timeout, self.ask(server, timeout)).await
            })
        });
        match select_ok(asks).await {
            Ok((routes, _)) => {
                let routes = Arc::new(routes);
                *self.last.lock() = Some(LastRoutes { routes: routes.clone(), outdated: false });
                Ok(routes)
            }
            Err(error) => last.ok_or(error),
        }
    }

    async fn ask(&self, server: &Server, timeout: Duration) -> RedisResult<Routes> {
        if let Deployment::Sentinel { primary } = &self.address.deployment {
            return self.ask_sentinel(server, primary, timeout).await.map(Routes::single);
        }
        if self.may_be_cluster() {
            let mut connection = self.connect(server, ConnectionUse::Commands, timeout).await?;
            if self.find_out_if_cluster(&mut connection).await? {
                let slots = cmd("CLUSTER").arg("SLOTS").query_async(&mut connection).await?;
                return cluster_routes(&slots, server);
            }
        }
        Ok(Routes::single(server.clone()))
    }

    async fn find_out_if_cluster(&self, server: &mut MultiplexedConnection) -> RedisResult<bool> {
        if let Some(&known) = self.is_cluster.get() {
            return Ok(known);
        }
        // Redis calls the field `redis_mode`, and Valkey `server_mode`.
        let info: String = cmd("INFO").arg("server").query_async(server).await?;
        if info.contains("_mode:sentinel") {
            return Err(wrong_setting("this is a sentinel, so the Redis URL needs +sentinel"));
        }
        Ok(*self.is_cluster.get_or_init(|| info.contains("_mode:cluster")))
    }

    async fn ask_sentinel(
        &self,
        sentinel: &Server,
        primary: &str,
        timeout: Duration,
    ) -> RedisResult<Server> {
        let command = cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(primary).take();
        let query = async |purpose| {
            let mut connection = self.connect(sentinel, purpose, timeout).await?;
            command.query_async::<Option<Server>>(&mut connection).await
        };
        let mut reply = query(ConnectionUse::SentinelWithoutLogin).await;
        if reply.as_ref().is_err_and(is_refused_login) {
            reply = query(ConnectionUse::SentinelWithLogin).await;
        }
        match reply {
            Ok(Some(server)) => Ok(server),
            Ok(None) => Err(unavailable(&format!("Sentinel knows no primary named {primary}"))),
            Err(error) if is_refused_login(&error) => Err(wrong_setting(
                "Sentinel refused the password: give its own as sentinel_password",
            )),
            Err(error) => Err(error),
        }
    }

    pub async fn connect(
        &self,
        server: &Server,
        purpose: ConnectionUse,
        timeout: Duration,
    ) -> RedisResult<MultiplexedConnection> {
        self.address.connect(server, purpose, AsyncConnectionConfig::new(), timeout).await
    }
}

/// Reads the reply to `CLUSTER SLOTS`. Each range lists its primary first, and then its replicas.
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
        return Err(unavailable("the cluster has no slots assigned"));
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

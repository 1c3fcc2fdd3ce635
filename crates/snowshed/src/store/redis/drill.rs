//! Ordinary connections for the drill's baselines, to the same Redis that a node would reach.

use std::time::Duration;

use redis::aio::MultiplexedConnection;

use super::address::{Address, ConnectionUse, Settings};
use super::topology::{SLOT_COUNT, Topology, slot_of};
use crate::base::BoxError;

impl Settings {
    /// A connection to each primary, and which of them has a key.
    /// They follow no failover or resharding.
    pub async fn connect_to_primaries(
        &self,
        timeout: Duration,
    ) -> Result<(Vec<MultiplexedConnection>, impl Fn(&[u8]) -> usize + use<>), BoxError> {
        let topology = Topology::new(Address::new(self)?);
        let routes = topology.routes(timeout).await?;
        let (mut servers, mut connections, mut index_by_slot) = (vec![], vec![], vec![]);
        for server in (0..SLOT_COUNT).map(|slot| routes.primary(slot)) {
            let index = servers.iter().position(|known| *known == server);
            index_by_slot.push(index.unwrap_or(servers.len()));
            if index.is_none() {
                let mut connection =
                    topology.connect(server, ConnectionUse::Commands, timeout).await?;
                connection.set_response_timeout(timeout);
                connections.push(connection);
                servers.push(server);
            }
        }
        Ok((connections, move |key: &[u8]| index_by_slot[usize::from(slot_of(key))]))
    }
}

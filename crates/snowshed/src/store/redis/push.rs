//! Pushes, as Pub/Sub messages whose first byte gives their kind. The scripts that send them give
//! their layouts.

use std::convert::Infallible;
use std::sync::Arc;

use redis::{AsyncConnectionConfig, PushInfo, PushKind, RedisResult, Value, cmd};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::address::{ConnectionUse, Deployment};
use super::control::CONTROL_KEY;
use super::failure::{explain, unavailable, with_timeout};
use super::{Redis, node_id, node_name, number};
use crate::base::{Error, until};
use crate::store::{Position, Push, Sink};

/// 'a', the epoch (8 bytes), the index (8) and the node.
pub fn acknowledgement(node: u64, at: Position) -> Vec<u8> {
    [&b"a"[..], &at.epoch.to_le_bytes(), &at.index.to_le_bytes(), node_name(node).as_bytes()]
        .concat()
}

fn decode(message: &[u8], prefix: &[u8]) -> Option<Push> {
    let (kind, mut rest) = message.split_first()?;
    let mut position = || {
        let (epoch, index) = rest.split_off(..16)?.split_at(8);
        Some(Position { epoch: number(epoch), index: number(index) })
    };
    Some(match kind {
        b'e' => Push::Epoch,
        b'p' => Push::Permits,
        b'l' => Push::Left(node_id(rest)?),
        b'r' => Push::Record(position()?, rest.to_vec()),
        b'a' => {
            let at = position()?;
            Push::Acknowledged(node_id(rest)?, at)
        }
        b'w' => {
            let next_key = || {
                let length = number(rest.split_off(..2)?) as usize;
                Some(rest.split_off(..length)?.strip_prefix(prefix)?.into())
            };
            Push::Wake(std::iter::from_fn(next_key).collect())
        }
        _ => return None,
    })
}

impl Redis {
    pub(super) fn channel_of(&self, node: u64) -> String {
        format!("{}/{}", self.channel, node_name(node))
    }

    /// Listens at the control key's primary until that stops answering or is replaced.
    pub(super) async fn subscribe(&self, node: u64, sink: Sink) -> Result<Infallible, Error> {
        self.presence.check_requirements(Instant::now() + self.presence.timeout).await?;
        let Err(error) = self.receive_pushes(node, sink).await;
        self.presence.topology.mark_outdated();
        Err(explain(&error))
    }

    async fn receive_pushes(&self, node: u64, sink: Sink) -> RedisResult<Infallible> {
        let (topology, timeout) = (&self.presence.topology, self.presence.timeout);
        let slot = self.with_key(CONTROL_KEY, |_, slot| slot);
        let server = topology.routes(timeout).await?.primary(slot).clone();

        let closed = Arc::new(Notify::new());
        let (deliver, prefix, on_close) = (sink.clone(), self.prefix.clone(), closed.clone());
        let config = AsyncConnectionConfig::new().set_push_sender(move |push: PushInfo| {
            match (push.kind, &push.data[..]) {
                (PushKind::Message, [_, Value::BulkString(message)]) => {
                    decode(message, &prefix).into_iter().for_each(&*deliver);
                }
                (PushKind::Disconnection, _) => on_close.notify_one(),
                _ => {}
            }
            Ok::<(), ()>(())
        });
        let mut connection =
            topology.address.connect(&server, ConnectionUse::Pushes, config, timeout).await?;
        for channel in [self.channel.clone(), self.channel_of(node)] {
            with_timeout(timeout, connection.subscribe(channel)).await?;
        }
        sink(Push::Listening);

        loop {
            until(closed.notified(), tokio::time::sleep(timeout)).await;
            with_timeout(timeout, cmd("PING").exec_async(&mut connection)).await?;
            // After a planned failover the old primary goes on taking writes for some seconds, so no
            // error would tell of it. Only asking Sentinel does.
            let routes = match topology.address.deployment {
                Deployment::Sentinel { .. } => topology.discover(timeout).await?,
                _ => topology.routes(timeout).await?,
            };
            if *routes.primary(slot) != server {
                return Err(unavailable("the primary has changed"));
            }
        }
    }
}

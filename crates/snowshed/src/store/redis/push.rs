//! Pushes, as Pub/Sub messages whose first byte gives their kind. The scripts that send them give
//! their layouts. A kind that this release doesn't know is ignored, as if it had been lost.

use std::convert::Infallible;
use std::sync::Arc;

use redis::{AsyncConnectionConfig, PushInfo, PushKind, RedisResult, Value, cmd};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::address::{ConnectionUse, Deployment};
use super::control::CONTROL_KEY;
use super::failure::{explain, unavailable, with_timeout};
use super::{Redis, node_name, number};
use crate::base::{Error, until};
use crate::store::{Position, Push, Sink};

fn decode(message: &[u8], prefix: &[u8]) -> Option<Push> {
    let (kind, mut rest) = message.split_first()?;
    let take = |rest: &mut &[u8], width| rest.split_off(..width).map(number);
    let position =
        |rest: &mut &[u8]| Some(Position { epoch: take(rest, 8)?, index: take(rest, 8)? });
    Some(match kind {
        b'e' => Push::Epoch,
        b'p' => Push::Permits,
        b'c' => Push::Confirmed(position(&mut rest)?),
        b'r' => {
            let (from, to) = (position(&mut rest)?, take(&mut rest, 8)?);
            let next_record = || {
                let length = take(&mut rest, 4)? as usize;
                Some(rest.split_off(..length)?.to_vec())
            };
            Push::Round { from, to, records: std::iter::from_fn(next_record).collect() }
        }
        b'w' => {
            let next_key = || {
                let length = take(&mut rest, 2)? as usize;
                Some(rest.split_off(..length)?.strip_prefix(prefix)?.into())
            };
            Push::Wake(std::iter::from_fn(next_key).collect())
        }
        _ => return None,
    })
}

impl Redis {
    fn channel_of(&self, node: u64) -> String {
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

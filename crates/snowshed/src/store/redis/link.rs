//! Gets requests to the right primaries, one round trip for each, through redirections, lost scripts
//! and dropped connections. Every call ends within the link's timeout.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, RedisError, RedisResult, Value, cmd};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::address::{ConnectionUse, Server, parse_server};
use super::failure::{explain, with_timeout};
use super::requirements::Requirements;
use super::script::{self, Script};
use super::topology::{Topology, slot_of};
use crate::base::Error;

const ATTEMPTS: u32 = 5;
/// The pause before the third attempt. It doubles for each later one.
const BACKOFF: Duration = Duration::from_millis(10);
/// How long a shard that has lately timed out gets to connect and answer a ping.
const PROBE_TIMEOUT: Duration = Duration::from_millis(250);
/// One attempt in this many gets the whole timeout instead, in case the shard is only far away.
const PROBES_PER_FULL_TIMEOUT: u32 = 16;

pub struct Request {
    pub slot: u16,
    pub command: Cmd,
    pub script: Option<&'static Script>,
    /// Whether it may be sent again after a dropped connection. The first copy may then still run,
    /// even after the second.
    pub repeatable: bool,
}

impl Request {
    pub fn plain(slot: u16, command: Cmd) -> Self {
        Self { slot, command, script: None, repeatable: true }
    }

    /// A call of `script`, to which the caller adds that many keys and then the arguments.
    pub fn script(slot: u16, script: &'static Script, keys: usize) -> Self {
        let command = cmd("EVALSHA").arg(&script.hash).arg(keys).take();
        Self { slot, command, script: Some(script), repeatable: true }
    }
}

/// A request that has no answer yet, and how to send it next.
#[derive(Default)]
struct Attempt {
    /// The request's index.
    index: usize,
    /// The server that a `MOVED` or `ASK` reply named.
    redirected: Option<Server>,
    /// Whether `ASKING` must come first.
    asking: bool,
    /// Whether the server lacks the script.
    load_script: bool,
}

/// A connection to one server, made when it is first used.
#[derive(Default)]
struct Connection {
    cell: OnceCell<MultiplexedConnection>,
    last_used: Mutex<Option<Instant>>,
    /// How many connections to this shard timed out in a row before this one. Zero outside a cluster.
    timeouts: u32,
}

impl Connection {
    /// Whether the shard must answer a ping quickly before it gets requests. Otherwise a dead shard
    /// would hold up the other shards' keys in every batch until it is replaced.
    fn needs_probe(&self) -> bool {
        !self.timeouts.is_multiple_of(PROBES_PER_FULL_TIMEOUT)
    }
}

/// One connection to each primary.
pub struct Link {
    pub topology: Arc<Topology>,
    requirements: Arc<Requirements>,
    pub timeout: Duration,
    /// A connection that was idle for longer is made anew, since a firewall may have forgotten it.
    max_idle: Duration,
    connections: Mutex<HashMap<Server, Arc<Connection>>>,
}

impl Link {
    pub fn new(
        topology: Arc<Topology>,
        requirements: Arc<Requirements>,
        timeout: Duration,
        max_idle: Duration,
    ) -> Self {
        Self { topology, requirements, timeout, max_idle, connections: Mutex::default() }
    }

    fn connection(&self, server: &Server) -> Arc<Connection> {
        let (mut connections, now) = (self.connections.lock(), Instant::now());
        let connection = connections.entry(server.clone()).or_default();
        if connection.last_used.lock().is_some_and(|last| now - last > self.max_idle) {
            *connection =
                Arc::new(Connection { timeouts: connection.timeouts, ..Connection::default() });
        }
        *connection.last_used.lock() = Some(now);
        connection.clone()
    }

    pub async fn run_one(&self, request: Request) -> Result<Value, Error> {
        self.run(&[request]).await.remove(0)
    }

    /// Gives each request's answer, in order.
    pub async fn run(&self, requests: &[Request]) -> Vec<Result<Value, Error>> {
        let deadline = Instant::now() + self.timeout;
        match self.check_requirements(deadline).await {
            Ok(()) => self.run_until(deadline, requests).await,
            Err(error) => vec![Err(error); requests.len()],
        }
    }

    /// Asks the server, unless it has met the requirements before.
    pub async fn check_requirements(&self, deadline: Instant) -> Result<(), Error> {
        let requirements = &self.requirements;
        if !requirements.are_met() {
            let mut request = Request::script(slot_of(&requirements.key), &script::REQUIREMENTS, 1);
            request.command.arg(&requirements.key).arg(&requirements.channel);
            // Boxed, so that this rare call doesn't add to the size of every request's future.
            Box::pin(self.run_until(deadline, &[request])).await.remove(0)?;
            requirements.mark_met();
        }
        Ok(())
    }

    async fn run_until(
        &self,
        deadline: Instant,
        requests: &[Request],
    ) -> Vec<Result<Value, Error>> {
        let mut answers: Vec<_> = requests.iter().map(|_| Ok(Value::Nil)).collect();
        let mut pending: Vec<_> =
            (0..requests.len()).map(|index| Attempt { index, ..Attempt::default() }).collect();
        for round in 0..ATTEMPTS {
            if round > 1 {
                tokio::time::sleep(BACKOFF * (1 << (round - 2))).await;
            }
            let left = || deadline.saturating_duration_since(Instant::now());
            let routes = match self.topology.routes(left()).await {
                Ok(routes) => routes,
                Err(error) => return vec![Err(explain(&error)); requests.len()],
            };
            let mut shards = BTreeMap::<Server, Vec<Attempt>>::new();
            for attempt in pending.drain(..) {
                let routed = || routes.primary(requests[attempt.index].slot);
                let server = attempt.redirected.as_ref().unwrap_or_else(routed);
                match shards.get_mut(server) {
                    Some(attempts) => attempts.push(attempt),
                    None => drop(shards.insert(server.clone(), vec![attempt])),
                }
            }
            let trips = shards
                .iter()
                .map(|(server, attempts)| self.round_trip(server, requests, attempts, left()));
            let replies = join_all(trips).await;
            for ((server, attempts), replies) in shards.into_iter().zip(replies) {
                for (attempt, reply) in attempts.into_iter().zip(replies) {
                    let (index, request) = (attempt.index, &requests[attempt.index]);
                    if let Err(error) = &reply {
                        pending.extend(self.next_attempt(attempt, request, &server, error));
                    }
                    answers[index] = reply.map_err(|error| explain(&error));
                }
            }
            if pending.is_empty() || left().is_zero() {
                break;
            }
        }
        answers
    }

    /// Sends one pipeline as it is to one server.
    pub async fn send(
        &self,
        server: &Server,
        pipeline: &redis::Pipeline,
        timeout: Duration,
    ) -> RedisResult<Vec<Value>> {
        let shared = self.connection(server);
        let connect = async || {
            let mut connection =
                self.topology.connect(server, ConnectionUse::Commands, timeout).await?;
            if shared.needs_probe() {
                cmd("PING").exec_async(&mut connection).await?;
            }
            Ok(connection)
        };
        let connect_timeout = if shared.needs_probe() { PROBE_TIMEOUT } else { timeout };
        let replies = with_timeout(timeout, async {
            let connected = with_timeout(connect_timeout, shared.cell.get_or_try_init(connect));
            let mut connection = connected.await?.clone();
            connection.send_packed_commands(pipeline, 0, pipeline.len()).await
        });
        replies.await.inspect_err(|error| self.discard(server, &shared, error))
    }

    /// Has the next request make a new connection, unless another caller has already seen to that.
    fn discard(&self, server: &Server, failed: &Arc<Connection>, error: &RedisError) {
        if let Some(current) = self.connections.lock().get_mut(server)
            && Arc::ptr_eq(current, failed)
        {
            let shard_timed_out = error.is_timeout() && self.topology.may_be_cluster();
            let timeouts = if shard_timed_out { failed.timeouts.wrapping_add(1) } else { 0 };
            *current = Arc::new(Connection { timeouts, ..Connection::default() });
        }
        self.topology.mark_outdated();
    }

    /// Sends the attempts to one server as a pipeline, and gives a reply for each.
    async fn round_trip(
        &self,
        server: &Server,
        requests: &[Request],
        attempts: &[Attempt],
        timeout: Duration,
    ) -> Vec<RedisResult<Value>> {
        let mut pipeline = redis::Pipeline::with_capacity(attempts.len());
        let mut places = Vec::with_capacity(attempts.len());
        let mut last_loaded = None;
        for attempt in attempts {
            let request = &requests[attempt.index];
            if let Some(script) = request.script
                && attempt.load_script
                && last_loaded != Some(&script.hash)
            {
                pipeline.cmd("SCRIPT").arg("LOAD").arg(&script.source);
                last_loaded = Some(&script.hash);
            }
            if attempt.asking {
                pipeline.cmd("ASKING");
            }
            places.push(pipeline.len());
            pipeline.add_command(request.command.clone());
        }
        let mut replies = match self.send(server, &pipeline, timeout).await {
            Ok(replies) => replies,
            Err(error) => return vec![Err(error); attempts.len()],
        };
        let mut answer = |place: usize| match std::mem::take(&mut replies[place]) {
            // If `SCRIPT LOAD` failed, its error says why the script is still missing.
            Value::ServerError(error) => Err(match &replies[0] {
                Value::ServerError(refusal) if error.code() == "NOSCRIPT" => refusal.clone().into(),
                _ => error.into(),
            }),
            reply => Ok(reply),
        };
        places.into_iter().map(&mut answer).collect()
    }

    /// How to send a request again after this error, or `None` if the error is its answer.
    fn next_attempt(
        &self,
        last: Attempt,
        request: &Request,
        server: &Server,
        error: &RedisError,
    ) -> Option<Attempt> {
        let by_routes = Attempt { redirected: None, asking: false, ..last };
        match error.code() {
            Some("NOSCRIPT") => Some(Attempt { load_script: true, ..last }),
            Some(code @ ("MOVED" | "ASK")) if self.topology.may_be_cluster() => {
                if code == "MOVED" {
                    self.topology.mark_outdated();
                }
                // The reply ends with `HOST:PORT`. An empty host means the one that replied.
                let (host, port) = parse_server(error.detail()?.rsplit(' ').next()?, server.1)?;
                let host = if host.is_empty() { server.0.clone() } else { host };
                Some(Attempt { redirected: Some((host, port)), asking: code == "ASK", ..by_routes })
            }
            Some("READONLY" | "MASTERDOWN" | "CLUSTERDOWN" | "LOADING" | "TRYAGAIN") => {
                // A managed service keeps its host name in a failover, so only a new connection
                // reaches the new primary.
                self.connections.lock().remove(server);
                self.topology.mark_outdated();
                Some(by_routes)
            }
            None if error.is_io_error() && !error.is_timeout() && request.repeatable => {
                Some(by_routes)
            }
            _ => None,
        }
    }
}

//! Gets requests to the right primaries, one round trip for each, through redirections, lost scripts
//! and dropped connections. Every call ends within the link's timeout.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, ErrorKind, RedisError, RedisResult, Value, cmd};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::address::{Purpose, Server, parse_server};
use super::script::Script;
use super::topology::Topology;
use crate::Error;

const ATTEMPTS: u32 = 5;
const BACKOFF: Duration = Duration::from_millis(10);
const SUSPECT_PATIENCE: Duration = Duration::from_millis(250);

pub struct Request {
    pub slot: u16,
    pub command: Cmd,
    pub script: Option<&'static Script>,
    /// Whether it does no harm to run twice, the first time perhaps much later.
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

/// A request that has no answer yet, and what its last attempt taught.
#[derive(Default)]
struct Attempt {
    index: usize,
    redirected: Option<Server>,
    asking: bool,
    load_script: bool,
}

#[derive(Default)]
struct Connection {
    cell: OnceCell<MultiplexedConnection>,
    last_used: Mutex<Option<Instant>>,
    /// How often in a row a cluster's shard has fallen silent.
    silences: u32,
}

impl Connection {
    /// A silent shard must answer a ping quickly, so that it doesn't hold up the other shards' keys
    /// until it is replaced. Now and then it gets the whole timeout, in case it is only far away.
    fn is_suspect(&self) -> bool {
        !self.silences.is_multiple_of(16)
    }
}

pub struct Link {
    pub topology: Arc<Topology>,
    pub timeout: Duration,
    /// A connection that was idle for longer is made anew, since a firewall may have forgotten it.
    max_idle: Duration,
    connections: Mutex<HashMap<Server, Arc<Connection>>>,
}

pub async fn within<T>(
    timeout: Duration,
    call: impl Future<Output = RedisResult<T>>,
) -> RedisResult<T> {
    let silent = |_| Err(std::io::Error::from(std::io::ErrorKind::TimedOut).into());
    tokio::time::timeout(timeout, call).await.unwrap_or_else(silent)
}

/// A refused login is a wrong setting; anything else may pass.
pub fn failure(error: &RedisError) -> Error {
    let refused = matches!(error.code(), Some("NOAUTH" | "WRONGPASS"));
    if refused || error.kind() == ErrorKind::AuthenticationFailed {
        return Error::invalid("Redis refused the user name or password");
    }
    Error::store(format_args!("Redis: {error}"))
}

impl Link {
    pub fn new(topology: Arc<Topology>, timeout: Duration, max_idle: Duration) -> Self {
        Self { topology, timeout, max_idle, connections: Mutex::default() }
    }

    fn connection(&self, server: &Server) -> Arc<Connection> {
        let (mut connections, now) = (self.connections.lock(), Instant::now());
        let connection = connections.entry(server.clone()).or_default();
        if connection.last_used.lock().is_some_and(|last| now - last > self.max_idle) {
            *connection =
                Arc::new(Connection { silences: connection.silences, ..Connection::default() });
        }
        *connection.last_used.lock() = Some(now);
        connection.clone()
    }

    pub async fn run_one(&self, request: Request) -> Result<Value, Error> {
        self.run(&[request]).await.remove(0)
    }

    pub async fn run(&self, requests: &[Request]) -> Vec<Result<Value, Error>> {
        let deadline = Instant::now() + self.timeout;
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
                Err(error) => return vec![Err(failure(&error)); requests.len()],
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
                .map(|(server, attempts)| self.trip(server, requests, attempts, left()));
            let replies = join_all(trips).await;
            for ((server, attempts), replies) in shards.into_iter().zip(replies) {
                for (attempt, reply) in attempts.into_iter().zip(replies) {
                    let index = attempt.index;
                    if let Err(error) = &reply {
                        pending.extend(self.next_attempt(
                            attempt,
                            &requests[index],
                            &server,
                            error,
                        ));
                    }
                    answers[index] = reply.map_err(|error| failure(&error));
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
            let config = AsyncConnectionConfig::new();
            let mut connection =
                self.topology.address.connect(server, Purpose::Commands, config, timeout).await?;
            if shared.is_suspect() {
                cmd("PING").exec_async(&mut connection).await?;
            }
            Ok(connection)
        };
        let replies = within(timeout, async {
            let patience = if shared.is_suspect() { SUSPECT_PATIENCE } else { timeout };
            let mut connection =
                within(patience, shared.cell.get_or_try_init(connect)).await?.clone();
            connection.send_packed_commands(pipeline, 0, pipeline.len()).await
        });
        replies.await.inspect_err(|error| {
            if let Some(current) = self
                .connections
                .lock()
                .get_mut(server)
                .filter(|current| Arc::ptr_eq(current, &shared))
            {
                let silent = error.is_timeout() && self.topology.is_cluster();
                let silences = if silent { shared.silences.wrapping_add(1) } else { 0 };
                *current = Arc::new(Connection { silences, ..Connection::default() });
            }
            self.topology.doubt();
        })
    }

    async fn trip(
        &self,
        server: &Server,
        requests: &[Request],
        attempts: &[Attempt],
        timeout: Duration,
    ) -> Vec<RedisResult<Value>> {
        let mut pipeline = redis::Pipeline::with_capacity(attempts.len());
        let mut places = Vec::with_capacity(attempts.len());
        let mut loaded = None;
        for attempt in attempts {
            let request = &requests[attempt.index];
            if let Some(script) = request.script.filter(|_| attempt.load_script)
                && loaded.replace(&script.hash) != Some(&script.hash)
            {
                pipeline.cmd("SCRIPT").arg("LOAD").arg(&script.source);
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
            // If the script was refused, that says more than its being missing.
            Value::ServerError(error) => Err(match &replies[0] {
                Value::ServerError(refusal) if error.code() == "NOSCRIPT" => refusal.clone().into(),
                _ => error.into(),
            }),
            reply => Ok(reply),
        };
        places.into_iter().map(&mut answer).collect()
    }

    fn next_attempt(
        &self,
        last: Attempt,
        request: &Request,
        server: &Server,
        error: &RedisError,
    ) -> Option<Attempt> {
        let afresh = Attempt { redirected: None, asking: false, ..last };
        match error.code() {
            Some("NOSCRIPT") => Some(Attempt { load_script: true, ..last }),
            Some(code @ ("MOVED" | "ASK")) if self.topology.is_cluster() => {
                if code == "MOVED" {
                    self.topology.doubt();
                }
                let (host, port) = parse_server(error.detail()?.rsplit(' ').next()?, server.1)?;
                let host = if host.is_empty() { server.0.clone() } else { host };
                Some(Attempt { redirected: Some((host, port)), asking: code == "ASK", ..afresh })
            }
            Some("READONLY" | "MASTERDOWN" | "CLUSTERDOWN" | "LOADING" | "TRYAGAIN") => {
                // Behind one name, a new connection may reach the new primary.
                self.connections.lock().remove(server);
                self.topology.doubt();
                Some(afresh)
            }
            None if error.is_io_error() && !error.is_timeout() && request.repeatable => {
                Some(afresh)
            }
            _ => None,
        }
    }
}

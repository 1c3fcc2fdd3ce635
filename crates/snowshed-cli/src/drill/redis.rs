//! An ordinary Redis client for the baselines and the clean-up: one connection to each primary.
//! No error here repeats the URL.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, RedisResult, Value, cmd};
use snowshed::BoxError;
use snowshed::store::redis as store;

const TIMEOUT: Duration = Duration::from_secs(10);
const SLOTS: u16 = 16_384;

#[derive(Clone)]
pub struct RedisUrl {
    pub text: String,
    scheme: String,
    layout: String,
    login: String,
    seeds: Vec<String>,
    path: Vec<String>,
}

impl RedisUrl {
    pub fn parse(text: &str) -> Result<Self, BoxError> {
        // The library says what is wrong with a URL, and sets up TLS.
        let settings = store::Settings { url: text.into(), ..store::Settings::default() };
        store::Redis::new(&settings, "drill", TIMEOUT)?;
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let (scheme, layout) = scheme.split_once('+').unwrap_or((scheme, ""));
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let mut parts = rest.split('/').filter(|part| !part.is_empty());
        let seeds = parts.next().unwrap_or_default().split(',');
        Ok(Self {
            text: text.into(),
            scheme: scheme.into(),
            layout: layout.into(),
            // The library takes these as they are in a password, but the client does not.
            login: login.replace('/', "%2F").replace('?', "%3F").replace('#', "%23"),
            seeds: seeds.map(|seed| seed.trim().into()).collect(),
            path: parts.map(String::from).collect(),
        })
    }

    pub fn kind(&self) -> &'static str {
        match &*self.layout {
            "cluster" => "Redis Cluster",
            "sentinel" => "Redis with Sentinel",
            _ => "Redis",
        }
    }

    /// The last slot of each range, and its primary, according to one seed.
    async fn primaries(&self, seed: &str) -> RedisResult<Vec<(u16, String)>> {
        match &*self.layout {
            "cluster" => {
                let mut node = self.open(&self.login, seed, "").await?;
                let ranges: Vec<Vec<Value>> =
                    cmd("CLUSTER").arg("SLOTS").query_async(&mut node).await?;
                let range = |range: &Vec<Value>| {
                    let [_, last, primary, ..] = &range[..] else { return None };
                    let [host, port, ..] = primary.as_sequence()? else { return None };
                    let host =
                        String::from_redis_value_ref(host).ok().filter(|host| !host.is_empty());
                    let host = host.as_deref().or(seed.split(':').next())?;
                    let address = address(host, u16::from_redis_value_ref(port).ok()?);
                    Some((u16::from_redis_value_ref(last).ok()?, address))
                };
                Ok(ranges.iter().filter_map(range).collect())
            }
            "sentinel" => {
                let has_port = seed.contains(':') && !seed.ends_with(']');
                let seed = if has_port { seed.into() } else { format!("{seed}:26379") };
                let question =
                    cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(&self.path[0]).take();
                let ask = async |login| {
                    question.query_async(&mut self.open(login, &seed, "").await?).await
                };
                let primary: Option<(String, u16)> = match ask("").await {
                    Err(error) if error.code() == Some("NOAUTH") => ask(&self.login).await,
                    answer => answer,
                }?;
                Ok(primary.iter().map(|(host, port)| (SLOTS, address(host, *port))).collect())
            }
            _ => Ok(vec![(SLOTS, seed.into())]),
        }
    }

    async fn open(
        &self,
        login: &str,
        server: &str,
        database: &str,
    ) -> RedisResult<MultiplexedConnection> {
        let client = Client::open(format!("{}://{login}@{server}/{database}", self.scheme))?;
        let tcp = redis::io::tcp::TcpSettings::default().set_nodelay(true);
        let client = Client::open(client.get_connection_info().clone().set_tcp_settings(tcp))?;
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(Some(TIMEOUT));
        client.get_multiplexed_async_connection_with_config(&config).await
    }
}

fn address(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub struct Redis {
    /// The last slot of each range, in order, and its place among the primaries.
    ranges: Vec<(u16, usize)>,
    primaries: Vec<MultiplexedConnection>,
}

impl Redis {
    pub async fn connect(url: &RedisUrl) -> Result<Self, BoxError> {
        let failed = |error| format!("can't connect to Redis: {error}");
        let asks = url.seeds.iter().map(|seed| Box::pin(url.primaries(seed)));
        let (mut ranges, _) = futures_util::future::select_ok(asks).await.map_err(failed)?;
        if ranges.is_empty() {
            return Err("Redis knows of no primary".into());
        }
        ranges.sort();
        let database =
            url.path.get(usize::from(url.layout == "sentinel")).map_or("", |number| number);
        let (mut servers, mut redis) =
            (Vec::new(), Self { ranges: Vec::new(), primaries: Vec::new() });
        for (last, server) in ranges {
            let place = servers.iter().position(|known| *known == server).unwrap_or(servers.len());
            if place == servers.len() {
                redis
                    .primaries
                    .push(url.open(&url.login, &server, database).await.map_err(failed)?);
                servers.push(server);
            }
            redis.ranges.push((last, place));
        }
        Ok(redis)
    }

    /// Runs a command on the primary of `key`, which has no hash tag.
    pub async fn run<T: FromRedisValue>(&self, key: &str, command: &Cmd) -> Result<T, BoxError> {
        let slot = crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % SLOTS;
        let range = self.ranges.iter().find(|(last, _)| slot <= *last);
        let (_, place) = range.ok_or("the cluster does not cover every slot")?;
        let reply = command.query_async(&mut self.primaries[*place].clone()).await;
        Ok(reply.map_err(|error| format!("Redis: {error}"))?)
    }

    /// The least and the most by which a primary's clock may be ahead of this machine's.
    pub async fn clock_lead(&self) -> Result<[SignedDuration; 2], BoxError> {
        let (mut least, mut most) = (SignedDuration::MAX, SignedDuration::MIN);
        for primary in &self.primaries {
            let (mut low, mut high) = (SignedDuration::MIN, SignedDuration::MAX);
            for _ in 0..8 {
                let sent = Timestamp::now();
                let (seconds, micros): (i64, i32) =
                    cmd("TIME").query_async(&mut primary.clone()).await?;
                let time = Timestamp::new(seconds, micros * 1000)?;
                low = low.max(time.duration_since(Timestamp::now()));
                high = high.min(time.duration_since(sent));
            }
            (least, most) = (least.min(low), most.max(high));
        }
        Ok([least, most])
    }

    /// Fails if this user could not remove the namespace afterwards.
    pub async fn check_removal(&self, namespace: &str) -> Result<(), BoxError> {
        let key = format!("{namespace}:check");
        self.run::<Value>(&key, &scan(namespace, 0)).await?;
        self.run(&key, cmd("UNLINK").arg(&key)).await
    }

    pub async fn remove_namespace(&self, namespace: &str) -> Result<(), BoxError> {
        for primary in &self.primaries {
            let (mut primary, mut cursor) = (primary.clone(), 0);
            loop {
                let keys: Vec<Vec<u8>>;
                (cursor, keys) = scan(namespace, cursor).query_async(&mut primary).await?;
                // One command for each, since on a cluster they are in different slots.
                let mut removals = redis::pipe();
                for key in &keys {
                    removals.cmd("UNLINK").arg(key);
                }
                if !keys.is_empty() {
                    removals.exec_async(&mut primary).await?;
                }
                if cursor == 0 {
                    break;
                }
            }
        }
        Ok(())
    }
}

fn scan(namespace: &str, cursor: u64) -> Cmd {
    cmd("SCAN").arg(cursor).arg("MATCH").arg(format!("{namespace}:*")).arg("COUNT").arg(1000).take()
}

//! About 5,000 reads, 2,000 junk keys and 100 writes a second, and a cutover in each round.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use deadpool_postgres::Pool;
use futures_util::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, cmd};
use snowshed::BoxError;
use testkit::eventually_async;
use testkit::history::{Action, Answer, History};
use tokio::time::sleep;

use crate::client::{self, key};
use crate::database::Database;
use crate::keys::zipf;
use crate::server::Node;

pub const ROWS: u64 = 80_000;
const READERS: usize = 12;
const PAUSE: Duration = Duration::from_millis(10);

pub struct Traffic {
    urls: Vec<String>,
    pool: Pool,
    popular: Vec<u64>,
    /// What each row is now; `None` while it is deleted.
    versions: RefCell<Vec<Option<u64>>>,
    last_version: Cell<u64>,
}

impl Traffic {
    pub fn new(nodes: &[Node], database: &Database) -> Self {
        Self {
            urls: nodes.iter().map(Node::url).collect(),
            pool: database.pool.clone(),
            popular: zipf(ROWS, 1 << 18),
            versions: vec![Some(0); ROWS as usize].into(),
            last_version: Cell::new(0),
        }
    }

    /// A history that starts from the rows as they are.
    pub fn new_history(&self) -> History {
        let history = History::default();
        for (key, version) in (0..).zip(&*self.versions.borrow()) {
            version.inspect(|&version| history.record(Action::Existing { key, version }));
        }
        history
    }

    pub async fn run(&self, history: &History, time: Duration) {
        let end = Instant::now() + time;
        let readers = (0..READERS).map(|reader| self.read(history, reader % self.urls.len(), end));
        let cut_over = async {
            sleep(time.mul_f64(fastrand::f64() * 0.7)).await;
            let command = cmd("SHED.CUTOVER").arg("item").clone();
            self.confirm(&mut self.links(), history, &command, |node| Action::Cutover { node })
                .await;
        };
        tokio::join!(join_all(readers), self.write(history, end), cut_over);
    }

    fn links(&self) -> Vec<Link<'_>> {
        self.urls.iter().map(|url| Link::to(url)).collect()
    }

    fn popular(&self) -> u64 {
        self.popular[fastrand::usize(..self.popular.len())]
    }

    async fn read(&self, history: &History, node: usize, end: Instant) {
        let mut link = self.links().swap_remove(node);
        while Instant::now() < end {
            let any = || fastrand::u64(..ROWS);
            let ids = [self.popular(), self.popular(), self.popular(), any(), any()];
            let junk = [key(fastrand::u64(ROWS..1 << 60)), key(format!("tea-{}", any()))];
            let reads = ids.map(|key| history.begin(Action::Read { node, key }));
            let values: Option<Vec<Option<String>>> =
                link.send(cmd("MGET").arg(&ids.map(key)).arg(&junk)).await;
            for (index, read) in reads.into_iter().enumerate() {
                read.answer(
                    values.as_ref().map_or(Answer::Failed, |all| answer(ids[index], &all[index])),
                );
            }
            assert!(values.is_none_or(|all| all[ids.len()..] == [None, None]), "junk got a row");
            sleep(PAUSE).await;
        }
    }

    /// One write in ten deletes its row, and a later one puts it back.
    async fn write(&self, history: &History, end: Instant) {
        let mut links = self.links();
        while Instant::now() < end {
            let id = self.popular();
            self.last_version.update(|version| version + 1);
            let version = (fastrand::u8(..10) > 0).then(|| self.last_version.get());
            let write = history.begin(Action::Write { key: id, version });
            eventually_async("a write commits", async || self.commit(id, version).await.is_ok())
                .await;
            drop(write);
            self.versions.borrow_mut()[id as usize] = version;
            let action = |node| Action::Invalidate { node, keys: vec![id] };
            self.confirm(&mut links, history, cmd("DEL").arg(key(id)), action).await;
            sleep(PAUSE / 2).await;
        }
    }

    async fn commit(&self, id: u64, version: Option<u64>) -> Result<u64, BoxError> {
        const PUT: &str = "INSERT INTO items (id, version) VALUES ($1, $2)
            ON CONFLICT (id) DO UPDATE SET version = $2";
        let (client, id) = (self.pool.get().await?, id.cast_signed());
        Ok(match version {
            Some(version) => client.execute(PUT, &[&id, &version.cast_signed()]).await?,
            None => client.execute("DELETE FROM items WHERE id = $1", &[&id]).await?,
        })
    }

    /// Sends a command to one node after another until it succeeds.
    async fn confirm(
        &self,
        links: &mut [Link<'_>],
        history: &History,
        command: &Cmd,
        action: impl Fn(usize) -> Action,
    ) {
        eventually_async("the fleet confirms an invalidation", async || {
            let node = fastrand::usize(..links.len());
            let span = history.begin(action(node));
            links[node].send::<()>(command).await.map(|()| span.succeed()).is_some()
        })
        .await;
    }
}

fn answer(id: u64, value: &Option<String>) -> Answer {
    let Some(value) = value else { return Answer::Absent };
    let rest = value.strip_prefix(&format!(r#"{{"id":{id},"version":"#));
    let version = rest.and_then(|rest| rest.split_once(',')?.0.parse().ok());
    Answer::Row { version: version.unwrap_or_else(|| panic!("{id} got {value:.100}")), period: 0 }
}

/// A connection that is opened again after any failure.
pub struct Link<'a> {
    url: &'a str,
    connection: Option<MultiplexedConnection>,
}

impl<'a> Link<'a> {
    pub fn to(url: &'a str) -> Self {
        Self { url, connection: None }
    }

    pub async fn send<T: FromRedisValue>(&mut self, command: &Cmd) -> Option<T> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => client::connect(self.url).await.ok()?,
        };
        let reply = command.query_async(&mut connection).await.ok()?;
        self.connection = Some(connection);
        Some(reply)
    }
}

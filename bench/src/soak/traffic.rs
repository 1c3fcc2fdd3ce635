//! Reads, junk keys and up to 100 writes a second on one cache, and a cutover in each round.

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

use crate::client;
use crate::database::Database;
use crate::keys::zipf;
use crate::server::Node;

pub const ROWS: u64 = 80_000;
const PAUSE: Duration = Duration::from_millis(10);

/// How a cache hears of a write. Each way has a cache and a table of its own.
#[derive(Clone, Copy, Debug)]
pub enum Way {
    Deleted,
    Followed,
    Tagged,
}

impl Way {
    pub const ALL: [Self; 3] = [Self::Deleted, Self::Followed, Self::Tagged];

    fn cache(self) -> &'static str {
        ["item", "followed", "tagged"][self as usize]
    }

    fn table(self) -> &'static str {
        ["items", "followed", "tagged"][self as usize]
    }

    /// Each reads about 400 rows a second.
    fn readers(self) -> usize {
        [12, 3, 3][self as usize]
    }

    fn key(self, id: impl std::fmt::Display) -> String {
        format!("{}:{id}", self.cache())
    }

    /// Once this has succeeded, the last write to the row must show.
    fn barrier(self, id: u64) -> Cmd {
        match self {
            Self::Deleted => cmd("DEL").arg(self.key(id)).clone(),
            Self::Followed => cmd("SHED.SYNC"),
            Self::Tagged => cmd("SHED.PURGE").arg(format!("row:{id}")).clone(),
        }
    }
}

pub struct Traffic {
    way: Way,
    urls: Vec<String>,
    pool: Pool,
    popular: Vec<u64>,
    /// What each row is now; `None` while it is deleted.
    versions: RefCell<Vec<Option<u64>>>,
    last_version: Cell<u64>,
}

impl Traffic {
    pub fn new(way: Way, nodes: &[Node], database: &Database) -> Self {
        Self {
            way,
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
        let readers =
            (0..self.way.readers()).map(|reader| self.read(history, reader % self.urls.len(), end));
        let cut_over = async {
            sleep(time.mul_f64(fastrand::f64() * 0.7)).await;
            let command = cmd("SHED.CUTOVER").arg(self.way.cache()).clone();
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
            let junk = [
                self.way.key(fastrand::u64(ROWS..1 << 60)),
                self.way.key(format!("tea-{}", any())),
            ];
            let reads = ids.map(|key| history.begin(Action::Read { node, key }));
            let values: Option<Vec<Option<String>>> =
                link.send(cmd("MGET").arg(&ids.map(|id| self.way.key(id))).arg(&junk)).await;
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
            self.confirm(&mut links, history, &self.way.barrier(id), action).await;
            sleep(PAUSE / 2).await;
        }
    }

    async fn commit(&self, id: u64, version: Option<u64>) -> Result<u64, BoxError> {
        let table = self.way.table();
        let put = format!(
            "INSERT INTO {table} (id, version) VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET version = $2"
        );
        let (client, id) = (self.pool.get().await?, id.cast_signed());
        Ok(match version {
            Some(version) => client.execute(&put, &[&id, &version.cast_signed()]).await?,
            None => client.execute(&format!("DELETE FROM {table} WHERE id = $1"), &[&id]).await?,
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

//! PostgreSQL on the server's core, with a table of items.

use deadpool_postgres::{Manager, Pool};
use testkit::{Postgres, Usage};
use tokio_postgres::NoTls;

use crate::item::SIZE;
use crate::machine::Core;

/// snowshed's default `max_concurrency`, so that peers get as many connections.
const CONNECTIONS: usize = 16;

pub struct Database {
    pub postgres: testkit::Database,
    pub pool: Pool,
}

impl Database {
    /// A database with the table `items (id, body)`, which has a row for each id.
    pub async fn with(ids: impl IntoIterator<Item = u64>) -> Self {
        let postgres = Core::Server.start(Postgres::start).database();
        let manager = Manager::new(postgres.url().parse().expect("a URL"), NoTls);
        let pool = Pool::builder(manager).max_size(CONNECTIONS).build().expect("a pool");
        let mut clients = Vec::new();
        for _ in 0..CONNECTIONS {
            clients.push(pool.get().await.expect("connect to PostgreSQL"));
        }
        postgres.execute(
            "CREATE EXTENSION pg_stat_statements; CREATE TABLE items (id bigint, body text)",
        );
        let insert = format!(
            "INSERT INTO items SELECT id, rpad(id::text, {SIZE}, '.') FROM unnest($1::bigint[]) id"
        );
        let ids: Vec<_> = ids.into_iter().map(u64::cast_signed).collect();
        clients[0].execute(&insert, &[&ids]).await.expect("fill the table");
        postgres.execute("ALTER TABLE items ADD PRIMARY KEY (id); VACUUM ANALYZE items");
        Self { postgres, pool }
    }

    /// The loads of items since the last call, by PostgreSQL's own count.
    pub async fn take_loads(&self) -> Usage {
        const TOTALS: &str =
            "SELECT coalesce(sum(calls), 0)::bigint, coalesce(sum(rows), 0)::bigint
            FROM pg_stat_statements WHERE strpos(query, $1) > 0";
        let client = self.pool.get().await.expect("connect to PostgreSQL");
        let totals = client.query_one(TOTALS, &[&"FROM items WHERE"]).await.expect("the totals");
        client.batch_execute("SELECT pg_stat_statements_reset()").await.expect("a reset");
        let total = |column| totals.get::<usize, i64>(column).cast_unsigned();
        Usage { queries: total(0), rows: total(1) }
    }
}

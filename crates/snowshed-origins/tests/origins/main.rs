//! Origins against real PostgreSQL, PgBouncer, MariaDB, SQLite and a loopback HTTP server.

/// Runs each named test of the calling module on every database.
macro_rules! on_every_database {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            on_every_database!(@each $test: postgres, pgbouncer, mariadb, sqlite);
        }
    )*};
    (@each $test:ident: $($database:ident),*) => {$(
        #[tokio::test]
        async fn $database() {
            super::$test(crate::fixture::Db::$database()).await;
        }
    )*};
}

mod caches;
mod cancel;
mod certificates;
mod connect;
mod feeds;
mod fixture;
mod following;
mod http;
mod http_answers;
mod keys;
mod loads;
mod own_answer;
mod plans;
mod queries;
mod rare_letters;
mod replicas;
mod spellings;
mod tables;
mod tags;
mod times;
mod types;
mod urls;

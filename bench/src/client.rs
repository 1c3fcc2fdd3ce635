//! The `redis` crate as a client, of Redis or of snowshed.

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, IntoConnectionInfo, RedisResult};

use crate::item::json;

pub async fn connect(url: &str) -> RedisResult<MultiplexedConnection> {
    let tcp = TcpSettings::default().set_nodelay(true);
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(testkit::PATIENCE))
        .set_response_timeout(Some(testkit::PATIENCE))
        .set_pipeline_buffer_size(256);
    let client = redis::Client::open(url.into_connection_info()?.set_tcp_settings(tcp))?;
    client.get_multiplexed_async_connection_with_config(&config).await
}

pub fn key(id: impl std::fmt::Display) -> String {
    format!("item:{id}")
}

/// One `GET` for each id, written together.
pub fn gets(ids: &[u64]) -> redis::Pipeline {
    let mut pipeline = redis::pipe();
    ids.iter().for_each(|id| _ = pipeline.get(key(id)));
    pipeline
}

pub async fn get_all(connection: &mut MultiplexedConnection, ids: &[u64]) -> Vec<Option<String>> {
    let values: Vec<_> = gets(ids).query_async(connection).await.expect("reads");
    assert_eq!(values.len(), ids.len());
    values
}

/// Reads rows of the table `items` in one pipeline, and panics unless each is right.
pub async fn check_rows(connection: &mut MultiplexedConnection, ids: &[u64]) {
    for (value, &id) in get_all(connection, ids).await.into_iter().zip(ids) {
        assert_eq!(value, Some(json(id)));
    }
}

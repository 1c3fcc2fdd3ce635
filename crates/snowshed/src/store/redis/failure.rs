//! Turns the client's errors into ours, with the cause in words that say what to change.

use std::time::Duration;

use redis::{ErrorKind, RedisError, RedisResult};

use crate::base::Error;

/// [`Error::Invalid`] if somebody must change a setting, and [`Error::Store`] if it may pass.
pub fn explain(error: &RedisError) -> Error {
    let detail = error.detail().unwrap_or_default();
    if is_refused_login(error) {
        Error::invalid("Redis refused the user name or password")
    } else if error.kind() == ErrorKind::InvalidClientConfig && !detail.is_empty() {
        Error::invalid(detail)
    } else if error.code() == Some("NOPERM") || detail.contains("has no permissions") {
        // The client drops the code when `SELECT` is refused.
        Error::invalid(format_args!("Redis denied access: {detail}"))
    } else if detail.contains("unexpected symbol near '#'") {
        // Each script starts with `#!lua`, which came with 7.0.
        Error::invalid("this Redis is too old: snowshed needs 7.0 or later")
    } else if error.to_string().contains("CertificateRequired") {
        Error::invalid("Redis wants a client certificate: set cert and key")
    } else {
        Error::store(format_args!("Redis: {error}"))
    }
}

pub fn is_refused_login(error: &RedisError) -> bool {
    matches!(error.code(), Some("NOAUTH" | "WRONGPASS"))
        || error.kind() == ErrorKind::AuthenticationFailed
}

/// An error that [`explain`] passes on as a wrong setting, in these words.
pub fn wrong_setting(cause: &str) -> RedisError {
    (ErrorKind::InvalidClientConfig, "wrong setting", cause.to_owned()).into()
}

/// An error that may pass.
pub fn unavailable(cause: &str) -> RedisError {
    std::io::Error::other(cause).into()
}

pub async fn with_timeout<T>(
    timeout: Duration,
    call: impl Future<Output = RedisResult<T>>,
) -> RedisResult<T> {
    match tokio::time::timeout(timeout, call).await {
        Ok(outcome) => outcome,
        Err(_) => Err(std::io::Error::from(std::io::ErrorKind::TimedOut).into()),
    }
}

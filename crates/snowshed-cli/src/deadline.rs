//! No command waits for ever.

use std::time::Duration;

use snowshed::BoxError;

#[derive(clap::Args, Clone, Copy)]
pub struct Deadline {
    /// How long to wait for each answer
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Deadline {
    pub async fn run<T, E: Into<BoxError>>(
        self,
        call: impl Future<Output = Result<T, E>>,
    ) -> Result<T, BoxError> {
        let late = |_| format!("no answer within {}", humantime::format_duration(self.timeout));
        tokio::time::timeout(self.timeout, call).await.map_err(late)?.map_err(Into::into)
    }
}

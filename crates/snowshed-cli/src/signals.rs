//! Signals that end a command.

use futures_util::future::select_all;
use snowshed::BoxError;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals(Vec<Signal>);

impl Signals {
    /// From here on these no longer kill the process.
    pub fn listen(kinds: &[SignalKind]) -> std::io::Result<Self> {
        kinds.iter().copied().map(signal).collect::<Result<_, _>>().map(Self)
    }

    pub async fn next(&mut self) {
        select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }

    /// The outcome of `work`, or an error if a signal comes first.
    pub async fn or<T>(
        &mut self,
        work: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, BoxError> {
        tokio::select! {
            ended = work => ended,
            () = self.next() => Err("interrupted".into()),
        }
    }
}

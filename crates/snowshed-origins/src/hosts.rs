//! The hosts of one database. They are tried in the URL's order, but those that have just failed
//! come last, so that a dead one doesn't delay each new connection.

use std::fmt;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::timeout;

use crate::Error;

/// How long a host gets to answer while there are others to try.
const HOST_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a host that failed comes last.
const DISFAVOUR: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Host {
    pub(crate) name: String,
    pub(crate) port: u16,
}

pub(crate) struct Hosts {
    pub(crate) list: Vec<Host>,
    failed_at: Mutex<Vec<Option<Instant>>>,
}

impl Hosts {
    pub(crate) fn new(list: Vec<Host>) -> Self {
        Self { failed_at: Mutex::new(vec![None; list.len()]), list }
    }

    /// The first success of `connect`, which is given an index into the list.
    pub(crate) async fn first<T, F: Future<Output = Result<T, Error>>>(
        &self,
        connect: impl Fn(usize) -> F,
    ) -> Result<T, Error> {
        if self.list.len() == 1 {
            return connect(0).await;
        }
        let mut order: Vec<_> = (0..self.list.len()).collect();
        let failed_at = self.failed_at.lock().clone();
        order.sort_by_cached_key(|at| failed_at[*at].filter(|time| time.elapsed() < DISFAVOUR));
        let mut failures = Vec::new();
        for index in order {
            let is_last = failures.len() + 1 == self.list.len();
            let limit = if is_last { Duration::MAX } else { HOST_TIMEOUT };
            let failure = match timeout(limit, connect(index)).await {
                Ok(Ok(connection)) => return Ok(connection),
                Ok(Err(error)) => error.to_string(),
                Err(_) => format!("no answer in {HOST_TIMEOUT:?}"),
            };
            self.failed_at.lock()[index] = Some(Instant::now());
            failures.push(format!("{}: {failure}", self.list[index]));
        }
        Err(Error::new(failures.join("; ")))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.contains(':') {
            true => write!(formatter, "[{}]:{}", self.name, self.port),
            false => write!(formatter, "{}:{}", self.name, self.port),
        }
    }
}

//! Tells a connection that has fallen silent, as when a firewall forgets it, from one whose query is
//! slow. An idle connection must answer before it is given work. About a busy one the database is
//! asked on another connection, so no query that still runs is started a second time.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use snowshed::Call;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Pool, Pooled};
use crate::Error;
use crate::error::Fault;

/// How long a connection may say nothing before it is doubted.
const PATIENCE: Duration = Duration::from_secs(1);
/// A connection that was used this recently is spared the round trip of a ping.
const RECENT: Duration = Duration::from_millis(100);
/// How long an answer that the database has sent may still be on its way.
const IN_TRANSIT: Duration = Duration::from_millis(200);
/// How long one list of the sessions that wait for their client serves all who ask.
const LIST_LIFE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct WaitingSessions(tokio::sync::Mutex<Option<(Instant, Vec<String>)>>);

pub(super) async fn answers(pooled: &mut Pooled) -> bool {
    if !pooled.connection.is_remote() || pooled.used.is_some_and(|used| used.elapsed() < RECENT) {
        return true;
    }
    matches!(timeout(PATIENCE, pooled.connection.execute("SELECT 1".into())).await, Ok(Ok(_)))
}

impl Pool {
    /// The result of `work`, unless it waits for the database while the database waits for it.
    pub(super) async fn unless_silent<T>(
        self: &Arc<Self>,
        work: impl Future<Output = Result<T, Error>>,
        session: Option<Arc<str>>,
        call: &Call,
    ) -> Result<T, Error> {
        let Some(session) = session else { return work.await };
        let (mut work, heard) = (pin!(work), Mutex::new(Instant::now()));
        // In this set, the work is polled only when its own connection has woken it.
        let mut work = FuturesUnordered::from_iter([poll_fn(|context| {
            let progress = work.as_mut().poll(context);
            *heard.lock() = Instant::now();
            progress
        })]);
        tokio::select! {
            biased;
            Some(result) = work.next() => result,
            () = self.silence(&session, &heard, call) => {
                Err(Error::with_fault(Fault::Silent, "the connection fell silent"))
            }
        }
    }

    async fn silence(self: &Arc<Self>, session: &str, heard: &Mutex<Instant>, call: &Call) {
        loop {
            let since = *heard.lock();
            sleep_until(since + PATIENCE).await;
            if *heard.lock() == since && self.is_waiting(session, since, call).await {
                sleep(IN_TRANSIT).await;
                if *heard.lock() == since {
                    return;
                }
            }
            sleep(LIST_LIFE).await;
        }
    }

    /// Whether the database has said, at some time after `since`, that `session` waits for its client.
    async fn is_waiting(self: &Arc<Self>, session: &str, since: Instant, call: &Call) -> bool {
        let mut known = self.waiting_sessions.0.lock().await;
        let is_recent = |asked: Instant| asked > since + IN_TRANSIT && asked.elapsed() < LIST_LIFE;
        if !known.as_ref().is_some_and(|(asked, _)| is_recent(*asked)) {
            let (asked, query) = (Instant::now(), self.driver.waiting_sessions_query().into());
            let list = self.run_errand(call, |other| other.execute(query)).await;
            // Those who waited their turn meanwhile share even a slow failure.
            *known = Some(list.map_or_else(|_| (Instant::now(), Vec::new()), |list| (asked, list)));
        }
        known.as_ref().is_some_and(|(_, list)| list.iter().any(|listed| listed == session))
    }
}

//! The network between one node and the store. Calls overtake each other, time out as the Redis store's do, and may
//! still take effect afterwards. Pushes keep their order.

use std::collections::BTreeSet;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select};
use parking_lot::Mutex;
use snowshed::Error;
use snowshed::testing::Embedded;
use snowshed::testing::*;
use testkit::history::History;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::dice::Dice;
use crate::presence::Presences;
use crate::spin::Spin;

/// What is wrong with a link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// Messages take up to this many hundredths of `liveness`.
    Slow(u32),
    /// One message in three is lost.
    Lossy,
    /// Pushes are lost.
    Deaf,
    /// Calls take effect, but nothing comes back.
    OneWay,
    /// Messages are lost, or arrive when the trouble ends.
    Silent,
    /// Only renewals are lost, which have a connection of their own.
    NoRenewals,
    /// Calls fail at once.
    Refused,
}

/// The kinds of call that a fault can lie in wait for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Renew,
    Claim,
    Delete,
    Append,
    Report,
    Permits,
    Other,
}

/// What all links share.
pub struct Network {
    pub store: Embedded,
    pub presences: Arc<Presences>,
    pub history: History,
    pub dice: Dice,
    pub latency: Duration,
    pub liveness: Duration,
    pub is_forgetful: bool,
    pub spin: Spin,
    /// Every key and stamp that has been claimed.
    pub claimed: Mutex<BTreeSet<(StoreKey, u64)>>,
}

#[derive(Clone)]
pub struct Link {
    network: Arc<Network>,
    node: usize,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    trouble: Mutex<Option<(Trouble, Instant)>>,
    troubled: Notify,
    steps: [Notify; Step::Other as usize + 1],
}

#[derive(Clone, Copy, PartialEq)]
enum Message {
    Request,
    Reply,
    Push,
}

fn failure(cause: &str) -> Error {
    Error::Store(cause.into())
}

/// The embedded store answers at once.
pub fn at_once<T>(answer: BoxFuture<'_, T>) -> T {
    answer.now_or_never().expect("the embedded store never waits")
}

impl Link {
    pub fn new(network: Arc<Network>, node: usize) -> Self {
        Self { network, node, state: Arc::default() }
    }

    pub fn suffer(&self, trouble: Trouble, span: Duration) {
        *self.state.trouble.lock() = Some((trouble, Instant::now() + span));
        self.state.troubled.notify_waiters();
    }

    /// Ends when the store has next carried out such a call, and the reply is on its way.
    pub async fn next(&self, step: Step) {
        self.state.steps[step as usize].notified().await;
    }

    fn trouble(&self) -> Option<(Trouble, Instant)> {
        self.state.trouble.lock().filter(|(_, until)| Instant::now() < *until)
    }

    /// When a message that is sent now arrives, if it does.
    fn arrival(&self, message: Message) -> Option<Instant> {
        let Network { dice, latency, liveness, .. } = &*self.network;
        let after = |most| Some(Instant::now() + dice.up_to(most));
        match self.trouble() {
            Some((Trouble::Slow(percent), _)) => after(*liveness * percent / 100),
            Some((Trouble::Lossy, _)) if dice.chance(0.33) => None,
            Some((Trouble::Deaf, _)) if message == Message::Push => None,
            Some((Trouble::OneWay, _)) if message != Message::Request => None,
            Some((Trouble::Silent, until)) => {
                dice.chance(0.5).then(|| until + dice.up_to(*latency))
            }
            Some((Trouble::Refused, _)) => None,
            _ => after(*latency),
        }
    }

    async fn call<T: Send + 'static>(
        &self,
        step: Step,
        patience: Duration,
        work: impl FnOnce(&Embedded) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        if let Some((Trouble::Refused, _)) = self.trouble() {
            sleep(Duration::from_millis(1)).await;
            return Err(failure("connection refused"));
        }
        if let (Some((Trouble::NoRenewals, _)), Step::Renew) = (self.trouble(), step) {
            sleep(patience).await;
            return Err(failure("no reply"));
        }
        if self.network.spin.count(self.network.history.now()) {
            sleep(Duration::from_millis(1)).await;
        }
        let ((reply, replied), link) = (oneshot::channel(), self.clone());
        tokio::spawn(async move {
            sleep_until(link.arrival(Message::Request)?).await;
            let answer = work(&link.network.store);
            link.state.steps[step as usize].notify_waiters();
            sleep_until(link.arrival(Message::Reply)?).await;
            reply.send(answer).ok()
        });
        let answer = async {
            let Ok(answer) = replied.await else { return pending().await };
            answer
        };
        timeout(patience, answer).await.unwrap_or_else(|_| Err(failure("no reply")))
    }

    fn work<T: Send + 'static>(
        &self,
        step: Step,
        work: impl FnOnce(&Embedded) -> Result<T, Error> + Send + 'static,
    ) -> Reply<'_, T> {
        self.call(step, self.network.liveness, work).boxed()
    }

    /// A call on the connection that keeps presence, which is less patient.
    fn urgent<T: Send + 'static>(
        &self,
        step: Step,
        work: impl FnOnce(&Embedded) -> Result<T, Error> + Send + 'static,
    ) -> Reply<'_, T> {
        self.call(step, self.network.liveness / 3, work).boxed()
    }

    fn batch<I: Clone + Send + 'static, T: Send + 'static>(
        &self,
        step: Step,
        items: &[I],
        work: impl for<'a> FnOnce(&'a Embedded, &'a [I]) -> Answers<'a, T> + Send + 'static,
    ) -> Answers<'_, T> {
        let (count, items) = (items.len(), items.to_vec());
        let failed = move |error: Error| (0..count).map(|_| Err(error.clone())).collect();
        let answers = self.work(step, move |store| Ok(at_once(work(store, &items))));
        answers.map(move |answers| answers.unwrap_or_else(failed)).boxed()
    }

    /// A page may end early, as it does when records are large.
    fn shorten(&self, records: &mut Records) {
        if let Records::Following(records) = records {
            records.truncate(self.network.dice.pick(&[1, 2, usize::MAX, usize::MAX]));
        }
    }

    /// The store may have dropped its oldest marks, as it does when there are many.
    fn forget_marks(&self, page: &mut Page) {
        let dice = &self.network.dice;
        if self.network.is_forgetful && !page.marks.marks.is_empty() {
            let floor = dice.number(0..=page.head.index);
            page.marks.marks.retain(|(index, _)| *index > floor);
            page.marks.floor = floor;
        }
    }

    /// Ends when the connection for pushes is found to be dead.
    async fn disconnection(&self) {
        let is_down = || {
            matches!(
                self.trouble(),
                Some((Trouble::OneWay | Trouble::Silent | Trouble::Refused, _))
            )
        };
        loop {
            if !is_down() {
                self.state.troubled.notified().await;
            }
            sleep(self.network.dice.up_to(self.network.liveness * 2 / 3)).await;
            if is_down() {
                return;
            }
        }
    }
}

impl Entries for Link {
    fn claim<'a>(&'a self, claims: &'a [Claim], length: Duration) -> Answers<'a, Claimed> {
        let slots = claims.iter().map(|claim| (claim.lease.key.clone(), claim.lease.stamp));
        self.network.claimed.lock().extend(slots);
        self.batch(Step::Claim, claims, move |store, claims| store.claim(claims, length))
    }

    fn extend<'a>(&'a self, leases: &'a [Lease], length: Duration) -> Answers<'a, bool> {
        self.batch(Step::Other, leases, move |store, leases| store.extend(leases, length))
    }

    fn settle<'a>(&'a self, settlements: &'a [Settlement]) -> Answers<'a, bool> {
        self.batch(Step::Other, settlements, |store, settlements| store.settle(settlements))
    }

    fn sizes<'a>(&'a self, keys: &'a [StoreKey]) -> Answers<'a, usize> {
        self.batch(Step::Other, keys, |store, keys| store.sizes(keys))
    }

    fn inspect<'a>(&'a self, key: &'a StoreKey, stamp: u64) -> Reply<'a, SlotContents> {
        let key = key.clone();
        self.work(Step::Other, move |store| at_once(store.inspect(&key, stamp)))
    }

    fn delete<'a>(&'a self, keys: &'a [StoreKey]) -> Reply<'a, ()> {
        let keys = keys.to_vec();
        self.work(Step::Delete, move |store| at_once(store.delete(&keys)))
    }
}

impl Control for Link {
    fn renew<'a>(&'a self, renewal: &'a Renewal) -> Reply<'a, Page> {
        Box::pin(async move {
            let (sent, request) = (self.network.history.now(), renewal.clone());
            let mut page =
                self.urgent(Step::Renew, move |store| at_once(store.renew(&request))).await;
            if let Ok(page) = &mut page {
                self.shorten(&mut page.records);
                self.forget_marks(page);
            }
            self.network.presences.renewed(self.node, sent, renewal, page.as_ref().ok());
            page
        })
    }

    fn read_log(&self, from: Position) -> Reply<'_, Records> {
        Box::pin(async move {
            let mut records =
                self.work(Step::Other, move |store| at_once(store.read_log(from))).await?;
            self.shorten(&mut records);
            Ok(records)
        })
    }

    fn leave(&self, node: u64) -> Reply<'_, ()> {
        self.network.presences.ended(self.node);
        self.urgent(Step::Other, move |store| at_once(store.leave(node)))
    }

    fn append<'a>(&'a self, append: &'a Append) -> Reply<'a, Appended> {
        let append = append.clone();
        self.work(Step::Append, move |store| at_once(store.append(&append)))
    }

    fn report(&self, node: u64, at: Position) -> Reply<'_, ()> {
        self.urgent(Step::Report, move |store| at_once(store.report(node, at)))
    }

    fn confirmed(&self) -> Reply<'_, Confirmed> {
        self.work(Step::Other, |store| at_once(store.confirmed()))
    }

    fn nodes(&self) -> Reply<'_, Vec<PresentNode>> {
        self.work(Step::Other, |store| at_once(store.nodes()))
    }

    fn listen(&self, node: u64, sink: Sink) -> BoxFuture<'_, Error> {
        Box::pin(async move {
            if let Err(error) = self.urgent(Step::Other, |_| Ok(())).await {
                return error;
            }
            let ((wire, mut pushes), link) = (mpsc::unbounded_channel(), self.clone());
            let open = wire.clone();
            let send = move |push| {
                let arrival = match push {
                    Push::Listening => Some(Instant::now()),
                    _ => link.arrival(Message::Push),
                };
                let _ = wire.send((arrival, push));
            };
            let deliver = pin!(async {
                while let Some((arrival, push)) = pushes.recv().await {
                    let Some(arrival) = arrival else { continue };
                    sleep_until(arrival).await;
                    sink(push);
                }
            });
            // The store and the network go on while the node is paused.
            let network = self.network.clone();
            tokio::spawn(async move {
                select(network.store.listen(node, Arc::new(send)), pin!(open.closed())).await;
            });
            select(deliver, pin!(self.disconnection())).await;
            failure("the connection was lost")
        })
    }

    fn permits<'a>(&'a self, request: &'a PermitRequest) -> Reply<'a, Grant> {
        let request = request.clone();
        self.work(Step::Permits, move |store| at_once(store.permits(&request)))
    }

    fn read_blob<'a>(&'a self, key: &'a StoreKey, most: Option<usize>) -> Reply<'a, Vec<u8>> {
        let key = key.clone();
        self.work(Step::Other, move |store| at_once(store.read_blob(&key, most)))
    }

    fn write_blob<'a>(
        &'a self,
        key: &'a StoreKey,
        bytes: &'a [u8],
        life: Option<Duration>,
    ) -> Reply<'a, ()> {
        let (key, bytes) = (key.clone(), bytes.to_vec());
        self.work(Step::Other, move |store| at_once(store.write_blob(&key, &bytes, life)))
    }
}

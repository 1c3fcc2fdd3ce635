//! Turns many small requests into few round trips. It merges what is already waiting, and never
//! delays a lone request.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::node::Node;

/// The total weight of one batch, unless a single item is heavier.
const BATCH_WEIGHT: usize = 1000;

/// The lightest half into which a batch is split.
const HALF_CROWD: usize = 100;

/// Bytes that weigh as much as one small item.
const BYTES_PER_WEIGHT: usize = 4 << 10;

pub(crate) fn weight_of(bytes: usize) -> usize {
    1 + bytes / BYTES_PER_WEIGHT
}

/// Something that sends items of type `T` in batches.
pub(crate) trait Merges<T>: Send + Sync + Sized + 'static {
    /// How many batches may be on the wire at once.
    const WORKERS: usize;

    fn queue(&self) -> &Queue<T>;
    fn node(&self) -> &Node;
    fn weight(&self, item: &T) -> usize;
    fn send(self: &Arc<Self>, batch: Vec<T>) -> impl Future<Output = ()> + Send;
}

pub(crate) struct Queue<T>(Mutex<State<T>>);

struct State<T> {
    items: VecDeque<(usize, T)>,
    weight: usize,
    sending: usize,
    workers: usize,
    /// Whether a worker has been spawned that has not yet taken a batch.
    starting: bool,
}

impl<T> State<T> {
    fn hire(&mut self, most: usize) -> bool {
        let needed = !self.items.is_empty() && !self.starting && self.workers < most;
        self.starting |= needed;
        self.workers += usize::from(needed);
        needed
    }

    /// A batch, and its weight.
    fn take(&mut self) -> (Vec<T>, usize) {
        // A crowd that would go as one batch goes as two, so that the store works on one while this
        // node works on the other.
        let crowd = self.workers == 1 && self.weight >= 2 * HALF_CROWD;
        let limit = if crowd { BATCH_WEIGHT.min(self.weight / 2) } else { BATCH_WEIGHT };
        let mut batch = Vec::with_capacity(self.items.len().min(BATCH_WEIGHT));
        let mut taken = 0;
        while taken < limit
            && let Some((weight, item)) = self.items.pop_front()
        {
            taken += weight;
            batch.push(item);
        }
        self.weight -= taken;
        self.sending += taken;
        (batch, taken)
    }
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self(Mutex::new(State {
            items: VecDeque::new(),
            weight: 0,
            sending: 0,
            workers: 0,
            starting: false,
        }))
    }

    /// The weight of what is waiting or being sent.
    pub fn weight(&self) -> usize {
        let state = self.0.lock();
        state.weight + state.sending
    }

    pub fn is_idle(&self) -> bool {
        self.0.lock().workers == 0
    }
}

pub(crate) fn submit<T: Send + 'static, M: Merges<T>>(
    owner: &Arc<M>,
    items: impl IntoIterator<Item = T>,
) {
    let mut state = owner.queue().0.lock();
    for item in items {
        let weight = owner.weight(&item);
        state.weight += weight;
        state.items.push_back((weight, item));
    }
    let hired = state.hire(M::WORKERS);
    drop(state);
    if hired {
        start_worker(owner);
    }
}

fn start_worker<T: Send + 'static, M: Merges<T>>(owner: &Arc<M>) {
    let worker = Worker {
        owner: owner.clone(),
        queue: M::queue,
        sending: 0,
        started: false,
        retired: false,
    };
    owner.node().spawn(worker.run());
}

struct Worker<T, M> {
    owner: Arc<M>,
    queue: fn(&M) -> &Queue<T>,
    /// The weight of its batch.
    sending: usize,
    started: bool,
    retired: bool,
}

impl<T: Send + 'static, M: Merges<T>> Worker<T, M> {
    async fn run(mut self) {
        // Tasks that are ready to run add their items first.
        tokio::task::yield_now().await;
        while let Some(batch) = self.next_batch() {
            self.owner.send(batch).await;
        }
    }

    fn next_batch(&mut self) -> Option<Vec<T>> {
        let mut state = self.owner.queue().0.lock();
        state.starting &= std::mem::replace(&mut self.started, true);
        let (batch, weight) = state.take();
        state.sending -= std::mem::replace(&mut self.sending, weight);
        self.retired = batch.is_empty();
        state.workers -= usize::from(self.retired);
        let hired = state.hire(M::WORKERS);
        drop(state);
        if hired {
            start_worker(&self.owner);
        }
        (!self.retired).then_some(batch)
    }
}

impl<T, M> Drop for Worker<T, M> {
    /// After a panic, or once the runtime is gone, the items are dropped so that nobody waits for them.
    fn drop(&mut self) {
        if !self.retired {
            let mut state = (self.queue)(&self.owner).0.lock();
            state.workers -= 1;
            state.sending -= self.sending;
            state.starting &= self.started;
            state.weight = 0;
            let abandoned = std::mem::take(&mut state.items);
            drop(state);
            drop(abandoned);
        }
    }
}

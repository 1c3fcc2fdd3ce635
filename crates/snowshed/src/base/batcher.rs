//! Turns many small requests into few round trips. It merges what is already waiting, and never
//! delays a lone request.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Host;

/// The total weight of one batch, unless a single item is heavier.
const BATCH_WEIGHT: usize = 1000;

/// A batch of at least this weight is split in two if no other is under way, unless this many of its items
/// came together. Those stay together, since they may share a query too.
const SPLIT_WEIGHT: usize = 200;

/// Bytes that weigh as much as one small item.
const BYTES_PER_WEIGHT: usize = 4 << 10;

pub(crate) fn weight_of(bytes: usize) -> usize {
    1 + bytes / BYTES_PER_WEIGHT
}

/// Something that takes items one at a time, and sends them in batches.
pub(crate) trait SendsBatches: Send + Sync + Sized + 'static {
    type Item: Send + 'static;

    /// How many batches may be under way at once.
    const TURNS: usize;

    fn queue(&self) -> &BatchQueue<Self::Item>;

    fn weight(&self, item: &Self::Item) -> usize;

    /// Runs in a task of its own. Dropping `turn` lets the next batch start.
    fn send(
        self: Arc<Self>,
        batch: Vec<Self::Item>,
        turn: Turn<Self>,
    ) -> impl Future<Output = ()> + Send;

    fn submit(self: &Arc<Self>, items: impl IntoIterator<Item = Self::Item>) {
        let mut state = self.queue().state.lock();
        let before = state.waiting_weight;
        for item in items {
            let weight = self.weight(&item);
            state.waiting_weight += weight;
            state.waiting.push_back((weight, item));
        }
        let is_large = state.waiting_weight - before >= SPLIT_WEIGHT;
        state.came_together = is_large || state.came_together && before > 0;
        drop(state);
        start_if_needed(self, BatchStart::AfterReadyTasks);
    }
}

pub(crate) struct BatchQueue<T> {
    host: Arc<Host>,
    state: Mutex<QueueState<T>>,
    answering: tokio::sync::Mutex<()>,
}

struct QueueState<T> {
    waiting: VecDeque<(usize, T)>,
    waiting_weight: usize,
    /// Whether many of the items that wait were submitted at once.
    came_together: bool,
    sending_weight: usize,
    /// The turns in use, counting a task that is starting.
    turns: usize,
    /// Whether a task has been spawned that has not yet taken its batch.
    starting: bool,
}

impl<T> BatchQueue<T> {
    pub fn new(host: Arc<Host>) -> Self {
        let state = QueueState {
            waiting: VecDeque::new(),
            waiting_weight: 0,
            came_together: false,
            sending_weight: 0,
            turns: 0,
            starting: false,
        };
        Self { host, state: Mutex::new(state), answering: Default::default() }
    }

    /// Runs `answer`, which wakes that many `callers`. A store that was idle replies to two halves at once. If the
    /// callers of both then asked again together, it would stay idle half the time. So crowds go one by one.
    pub async fn answer_in_turn(&self, callers: usize, answer: impl FnOnce()) {
        if callers < SPLIT_WEIGHT / 4 {
            return answer();
        }
        let _turn = self.answering.lock().await;
        answer();
        // The runtime takes a pass each to run the callers, to build their next batch, and to write it.
        for _ in 0..3 {
            tokio::task::yield_now().await;
        }
    }

    /// The weight of what is waiting or being sent.
    pub fn weight(&self) -> usize {
        let state = self.state.lock();
        state.waiting_weight + state.sending_weight
    }

    pub fn is_idle(&self) -> bool {
        let state = self.state.lock();
        state.turns == 0 && state.waiting.is_empty()
    }
}

impl<T> QueueState<T> {
    /// A batch, and its weight.
    fn take_batch(&mut self) -> (Vec<T>, usize) {
        // With two halves, the store works on one while this node works on the other.
        let split = self.turns == 1 && !self.came_together && self.waiting_weight >= SPLIT_WEIGHT;
        let limit = if split { BATCH_WEIGHT.min(self.waiting_weight / 2) } else { BATCH_WEIGHT };
        let mut batch = Vec::with_capacity(self.waiting.len().min(BATCH_WEIGHT));
        let mut taken = 0;
        while taken < limit
            && let Some((weight, item)) = self.waiting.pop_front()
        {
            taken += weight;
            batch.push(item);
        }
        self.waiting_weight -= taken;
        self.sending_weight += taken;
        self.starting = false;
        (batch, taken)
    }
}

#[derive(PartialEq)]
enum BatchStart {
    /// The items have already waited.
    AtOnce,
    /// Tasks that are ready to run get to add their items first.
    AfterReadyTasks,
}

/// Spawns a task for the next batch, if items wait and a turn is free.
fn start_if_needed<S: SendsBatches>(sender: &Arc<S>, start: BatchStart) {
    let queue = sender.queue();
    {
        let mut state = queue.state.lock();
        if state.waiting.is_empty() || state.starting || state.turns >= S::TURNS {
            return;
        }
        state.starting = true;
        state.turns += 1;
    }
    let mut turn = Turn { sender: sender.clone(), weight: None };
    queue.host.spawn(async move {
        if start == BatchStart::AfterReadyTasks {
            tokio::task::yield_now().await;
        }
        let sender = turn.sender.clone();
        let (batch, weight) = sender.queue().state.lock().take_batch();
        turn.weight = Some(weight);
        // If the next batch went out in the same write, both replies would come together, and the store
        // and this node would take turns at being idle.
        start_if_needed(&sender, BatchStart::AfterReadyTasks);
        sender.send(batch, turn).await;
    });
}

/// One batch's place among those under way.
pub(crate) struct Turn<S: SendsBatches> {
    sender: Arc<S>,
    /// `None` until its task has taken a batch.
    weight: Option<usize>,
}

impl<S: SendsBatches> Drop for Turn<S> {
    fn drop(&mut self) {
        let mut state = self.sender.queue().state.lock();
        state.turns -= 1;
        if let Some(weight) = self.weight {
            state.sending_weight -= weight;
            drop(state);
            start_if_needed(&self.sender, BatchStart::AtOnce);
        } else {
            // The task never ran, so the runtime is gone. Dropping the items tells those who wait.
            state.starting = false;
            state.waiting_weight = 0;
            let abandoned = std::mem::take(&mut state.waiting);
            drop(state);
            drop(abandoned);
        }
    }
}

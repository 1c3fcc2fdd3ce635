//! The scheduler's hold on one node's tasks: it puts them off, pauses them and kills them.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Sleep, sleep};

use crate::dice::Dice;

#[derive(Clone, Copy, PartialEq)]
pub enum Pause {
    /// As SIGSTOP does.
    Everything,
    /// As a blocked runtime does. The node's first task keeps its presence, and has a thread of its own.
    Application,
}

pub struct Process {
    dice: Dice,
    unfairness: f64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    has_tasks: bool,
    pause: Option<Pause>,
    parked: Vec<Waker>,
    killed: bool,
    panicked: bool,
}

impl Process {
    pub fn new(dice: Dice, unfairness: f64) -> Arc<Self> {
        Arc::new(Self { dice, unfairness, state: Mutex::default() })
    }

    /// Makes a task one of this process's.
    pub fn wrap(self: &Arc<Self>, task: BoxFuture<'static, ()>) -> BoxFuture<'static, ()> {
        let is_first = !std::mem::replace(&mut self.state.lock().has_tasks, true);
        let (process, mut task) = (self.clone(), AssertUnwindSafe(task).catch_unwind());
        let mut delay = None;
        Box::pin(poll_fn(move |context| {
            if process.is_killed() {
                return Poll::Ready(());
            }
            ready!(process.turn(is_first, &mut delay, context));
            let outcome = ready!(task.poll_unpin(context));
            process.state.lock().panicked |= outcome.is_err();
            Poll::Ready(())
        }))
    }

    /// Ready when a task that has been woken may run.
    fn turn(
        &self,
        is_first: bool,
        delay: &mut Option<Pin<Box<Sleep>>>,
        context: &mut Context<'_>,
    ) -> Poll<()> {
        if self.dice.chance(self.unfairness / 10.0) && delay.is_none() {
            *delay = Some(Box::pin(sleep(self.dice.up_to(Duration::from_millis(5)))));
        }
        if let Some(delay) = delay {
            ready!(delay.poll_unpin(context));
        }
        *delay = None;
        let mut state = self.state.lock();
        if state.pause.is_some_and(|pause| pause == Pause::Everything || !is_first) {
            state.parked.push(context.waker().clone());
            return Poll::Pending;
        }
        if self.dice.chance(self.unfairness) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(())
    }

    pub fn pause(&self, pause: Pause) {
        self.state.lock().pause = Some(pause);
    }

    pub fn resume(&self) {
        let mut state = self.state.lock();
        state.pause = None;
        self.dice.shuffle(&mut state.parked);
        state.parked.drain(..).for_each(Waker::wake);
    }

    /// No task runs again, so nothing more is sent. Each is dropped when it is next woken.
    pub fn kill(&self) {
        self.state.lock().killed = true;
    }

    pub fn is_killed(&self) -> bool {
        self.state.lock().killed
    }

    pub fn has_panicked(&self) -> bool {
        self.state.lock().panicked
    }
}

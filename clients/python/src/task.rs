//! A call of the library that Python waits for, on a thread or on an event loop. The waiter polls it, with
//! the GIL, and sleeps without.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use snowshed::Error;
use tokio::runtime::Handle;

use crate::errors::raised;
use crate::fork::NotInherited;
use crate::mailbox::{Letters, Mailbox, Unmade};
use crate::process::Process;

#[pyclass(frozen, module = "snowshed._native")]
pub struct Task {
    runtime: &'static Handle,
    state: NotInherited<Mutex<State>>,
}

#[derive(Default)]
enum State {
    Running(BoxFuture<'static, Unmade>),
    Done(Unmade),
    #[default]
    Gone,
}

impl Task {
    /// Work that only its waiter drives, and that ends if it is cancelled.
    pub fn new(
        process: &'static Process,
        work: impl Future<Output = Unmade> + Send + 'static,
    ) -> Self {
        let state = NotInherited::new(Mutex::new(State::Running(Box::pin(work))));
        Self { runtime: process.runtime.handle(), state }
    }

    /// Work that starts now, and goes on whether or not anybody waits.
    pub fn spawned(
        process: &'static Process,
        work: impl Future<Output = Result<(), Error>> + Send + 'static,
    ) -> Self {
        let (sender, outcome) = tokio::sync::oneshot::channel();
        let work = Box::pin(async { drop(sender.send(work.await)) });
        process.runtime.spawn(crate::fork::between_forks(work));
        Self::new(process, async {
            let outcome = outcome.await.unwrap_or(Err(Error::Closed));
            Box::new(|py: Python<'_>| outcome.map(|()| py.None()).map_err(raised)) as Unmade
        })
    }

    fn poll_with(&self, waker: Waker) -> PyResult<bool> {
        let (mut state, _context) = (self.state.need()?.lock(), self.runtime.enter());
        if let State::Running(work) = &mut *state {
            match work.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(outcome) => *state = State::Done(outcome),
                Poll::Pending => return Ok(false),
            }
        }
        Ok(true)
    }

    fn take(&self) -> State {
        self.state.get().map(|state| std::mem::take(&mut *state.lock())).unwrap_or_default()
    }
}

#[pymethods]
impl Task {
    /// Says whether it is done. If not, it first sleeps until it is worth asking again, for `seconds` at most.
    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let is_done = self.poll_with(Arc::new(Unpark(thread::current())).into())?;
        if !is_done && seconds > 0.0 {
            py.detach(|| thread::park_timeout(Duration::from_secs_f64(seconds)));
        }
        Ok(is_done)
    }

    /// Says whether it is done. If not, the mailbox will get `number` when it is worth asking again.
    fn poll(&self, mailbox: &Mailbox, number: usize) -> PyResult<bool> {
        self.poll_with(Arc::new(Post(mailbox.0.need()?.clone(), number)).into())
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self.take() {
            State::Done(outcome) => outcome(py),
            _ => Err(PyRuntimeError::new_err("this call has been waited for already")),
        }
    }

    fn cancel(&self) {
        drop(self.take());
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

struct Post(Arc<Letters>, usize);

impl Wake for Post {
    fn wake(self: Arc<Self>) {
        let number = self.1;
        self.0.post(Box::new(move |py| number.into_py_any(py)));
    }
}

//! What each process has one of: a runtime, a mailbox for Python, and a list of the nodes that must leave
//! the fleet when it exits.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use futures_util::future::join_all;
use parking_lot::Mutex;
use pyo3::prelude::*;
use snowshed::Shed;
use tokio::runtime::{Builder, Runtime};

use crate::mailbox::{Letters, Mailbox};
use crate::task::Task;
use crate::{fork, sigterm};

pub struct Process {
    generation: u64,
    pub runtime: Runtime,
    pub letters: Arc<Letters>,
    pub nodes: Mutex<HashMap<String, Shed>>,
    /// Set in a forked child. With a chain, any thread finds the present one without a lock.
    child: OnceLock<&'static Process>,
}

static FIRST: OnceLock<&'static Process> = OnceLock::new();

impl Process {
    fn latest() -> Option<&'static Self> {
        std::iter::successors(FIRST.get(), |process| process.child.get()).last().copied()
    }

    pub fn if_started() -> Option<&'static Self> {
        Self::latest().filter(|process| process.generation == fork::generation())
    }

    /// The GIL keeps two threads from starting it at once.
    pub fn get(_: Python<'_>) -> PyResult<&'static Self> {
        if let Some(process) = Self::if_started() {
            return Ok(process);
        }
        let mut runtime = Builder::new_multi_thread();
        let process = &*Box::leak(Box::new(Self {
            generation: fork::generation(),
            runtime: runtime.worker_threads(1).thread_name("snowshed").enable_all().build()?,
            letters: Letters::new()?,
            nodes: Mutex::default(),
            child: OnceLock::new(),
        }));
        let _context = process.runtime.enter();
        sigterm::delay_for(process.close_nodes())?;
        Ok(Self::latest().map_or(&FIRST, |parent| &parent.child).get_or_init(|| process))
    }

    async fn close_nodes(&self) {
        let nodes: Vec<_> = self.nodes.lock().values().cloned().collect();
        join_all(nodes.iter().map(Shed::close)).await;
    }
}

/// Closes every node that this process has started.
#[pyfunction]
pub fn leave() -> Option<Task> {
    let process = Process::if_started()?;
    Some(Task::spawned(process, async {
        process.close_nodes().await;
        Ok(())
    }))
}

/// Where the library's logs and its calls of Python functions arrive.
#[pyfunction]
pub fn process_mailbox(py: Python<'_>) -> PyResult<Mailbox> {
    Ok(Mailbox::of(Process::get(py)?.letters.clone()))
}

//! The threads that serve connections. Each has a runtime of its own, so a hit wakes no other
//! thread, and loads and filter scans on the main runtime never stand in its way.

use std::io;
use std::sync::Arc;

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::{CancellationToken, DropGuard};

/// The threads end when this is dropped or [ended](Self::end), and their connections with them.
pub struct Workers {
    /// Each connection holds a clone of its worker's `Arc`, which is how load is counted.
    workers: Vec<(Handle, Arc<()>)>,
    end: DropGuard,
}

impl Workers {
    pub fn start(threads: usize) -> io::Result<Self> {
        let end = CancellationToken::new().drop_guard();
        let mut workers = Vec::new();
        for index in 0..threads {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            workers.push((runtime.handle().clone(), Arc::new(())));
            let ended = end.token().clone().cancelled_owned();
            let thread = std::thread::Builder::new().name(format!("snowshed-{index}"));
            thread.spawn(move || runtime.block_on(ended))?;
        }
        Ok(Self { workers, end })
    }

    pub fn runtimes(&self) -> impl Iterator<Item = Handle> {
        self.workers.iter().map(|(runtime, _)| runtime.clone())
    }

    /// Runs `connection` on the worker that has the fewest.
    pub fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        let least = self.workers.iter().min_by_key(|(_, load)| Arc::strong_count(load));
        let (runtime, load) = least.expect("there is at least one worker");
        let load = load.clone();
        runtime.spawn(async move {
            connection.await;
            drop(load);
        });
    }

    pub fn end(&self) {
        self.end.token().cancel();
    }
}

//! How a thread without the GIL tells Python something: it queues a letter, and makes a socket readable.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::fork::NotInherited;

/// A Python object that is yet to be made, once there is the GIL.
pub type Unmade = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

pub struct Letters {
    queue: Mutex<Vec<Unmade>>,
    bell: UnixStream,
    heard: UnixStream,
}

impl Letters {
    pub fn new() -> io::Result<Arc<Self>> {
        let (bell, heard) = UnixStream::pair()?;
        bell.set_nonblocking(true)?;
        heard.set_nonblocking(true)?;
        Ok(Arc::new(Self { queue: Mutex::default(), bell, heard }))
    }

    pub fn post(&self, letter: Unmade) {
        let mut queue = self.queue.lock();
        queue.push(letter);
        if queue.len() == 1 {
            drop(queue);
            // If the socket is full, it is readable already.
            let _ = (&self.bell).write(b"!");
        }
    }

    pub fn unread(&self) -> usize {
        self.queue.lock().len()
    }
}

#[pyclass(frozen, module = "snowshed._native")]
pub struct Mailbox(pub NotInherited<Arc<Letters>>);

impl Mailbox {
    pub fn of(letters: Arc<Letters>) -> Self {
        Self(NotInherited::new(letters))
    }
}

#[pymethods]
impl Mailbox {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self::of(Letters::new()?))
    }

    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.0.need()?.heard.as_raw_fd())
    }

    /// The letters that have come, or `None` in a forked child.
    fn take(&self, py: Python<'_>) -> PyResult<Option<Vec<Py<PyAny>>>> {
        let Some(letters) = self.0.get() else { return Ok(None) };
        // The socket is emptied first, so that a later letter leaves it readable.
        let _ = (&letters.heard).read(&mut [0; 64]);
        let taken = std::mem::take(&mut *letters.queue.lock());
        taken.into_iter().map(|letter| letter(py)).collect::<PyResult<_>>().map(Some)
    }
}

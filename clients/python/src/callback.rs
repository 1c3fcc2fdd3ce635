//! The Python functions that the library calls by itself: a filter's scan, a cutover's `ready`, and the poll for
//! changes. Each call is a letter, which a Python thread answers.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use snowshed::{BoxError, Call, Scan, Timestamp};
use tokio::sync::oneshot;

use crate::fork::NotInherited;
use crate::process::Process;

type Function = Arc<Py<PyAny>>;
/// Keys, each with a time in microseconds since 1970.
type Changed = Vec<(Vec<u8>, i64)>;

/// What a function returned. A scan uses neither field.
struct Answer {
    is_ready: bool,
    changed: Changed,
}

struct Asked {
    /// It holds the origin's permit for as long as the function runs.
    _call: Call,
    scan: Option<Scan<Vec<u8>>>,
    answer: oneshot::Sender<Result<Answer, String>>,
}

#[pyclass(frozen, module = "snowshed._native")]
pub struct Reply(NotInherited<Mutex<Option<Asked>>>);

pub async fn scan(function: Function, keys: Scan<Vec<u8>>, call: Call) -> Result<(), BoxError> {
    ask(function, call.as_of(), call, Some(keys)).await.map(drop)
}

pub async fn ready(function: Function, call: Call) -> Result<bool, BoxError> {
    Ok(ask(function, call.as_of(), call, None).await?.is_ready)
}

pub async fn changes(
    function: Function,
    since: Timestamp,
    call: Call,
) -> Result<Vec<(Vec<u8>, Timestamp)>, BoxError> {
    let changed = ask(function, since, call, None).await?.changed;
    changed.into_iter().map(|(key, time)| Ok((key, Timestamp::from_microsecond(time)?))).collect()
}

async fn ask(
    function: Function,
    time: Timestamp,
    call: Call,
    scan: Option<Scan<Vec<u8>>>,
) -> Result<Answer, BoxError> {
    let (answer, answered) = oneshot::channel();
    let reply = Reply(NotInherited::new(Mutex::new(Some(Asked { _call: call, scan, answer }))));
    let letter = move |py: Python<'_>| (&*function, time.as_microsecond(), reply).into_py_any(py);
    Process::if_started().ok_or("the process has no node")?.letters.post(Box::new(letter));
    Ok(answered.await??)
}

impl Reply {
    fn send(&self, answer: Result<Answer, String>) {
        if let Some(asked) = self.0.get().and_then(|asked| asked.lock().take()) {
            // The library may have stopped waiting.
            let _ = asked.answer.send(answer);
        }
    }
}

#[pymethods]
impl Reply {
    /// Adds a key to a scan.
    fn add(&self, key: &[u8]) -> PyResult<()> {
        let asked = self.0.need()?.lock();
        asked.iter().flat_map(|asked| &asked.scan).for_each(|scan| scan.add(key));
        Ok(())
    }

    #[pyo3(signature = (*, is_ready = false, changed = Vec::new()))]
    fn done(&self, is_ready: bool, changed: Changed) {
        self.send(Ok(Answer { is_ready, changed }));
    }

    fn fail(&self, message: String) {
        self.send(Err(message));
    }
}

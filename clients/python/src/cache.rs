//! Misses. A claim's task ends with the keys' answers, or with a [`Load`]. Ending that gives the next such task.

use futures_util::future::Either;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use snowshed::{Answer, BadKey, BatchGuard, Claims, Error, Loaded, Timestamp};

use crate::errors::raised;
use crate::fork::NotInherited;
use crate::mailbox::Unmade;
use crate::process::Process;
use crate::task::Task;
use crate::value::{Stored, Value};

#[pyclass(frozen, module = "snowshed._native")]
pub struct Cache {
    pub process: &'static Process,
    pub cache: NotInherited<snowshed::Cache<Vec<u8>, Stored>>,
}

/// Makes reads the sources of one load's values.
#[pyclass(frozen, module = "snowshed._native")]
pub struct Recorder(NotInherited<snowshed::Recorder>);

/// The right to load some of the keys that were claimed.
#[pyclass(frozen, module = "snowshed._native")]
pub struct Load {
    process: &'static Process,
    /// Those keys' places in the claim.
    #[pyo3(get)]
    indexes: Vec<usize>,
    /// In microseconds since 1970.
    #[pyo3(get)]
    as_of: i64,
    #[pyo3(get)]
    recorder: Py<Recorder>,
    held: NotInherited<Mutex<Option<Held>>>,
}

type Held = (BatchGuard<Stored>, Claims<Stored>);
/// A value or an absence, its tags, and its end in microseconds since 1970.
type Fill<'py> = (Option<Bound<'py, PyBytes>>, Vec<String>, Option<i64>);

#[pymethods]
impl Cache {
    fn claim(&self, keys: Vec<Vec<u8>>, recorder: Option<&Recorder>) -> PyResult<Task> {
        let (process, cache) = (self.process, self.cache.need()?.clone());
        let claim = async move {
            match cache.claim_many(&keys) {
                Ok(claims) => next_step(process, claims).await,
                Err(error) => Box::new(|_: Python<'_>| Err(raised(error))),
            }
        };
        let recorded = match recorder.and_then(|recorder| recorder.0.get()) {
            Some(recorder) => Either::Left(recorder.run(claim)),
            None => Either::Right(claim),
        };
        Ok(Task::new(process, recorded))
    }

    /// Reads what either tier has, and loads nothing.
    fn read(&self, keys: Vec<Vec<u8>>) -> PyResult<Task> {
        let cache = self.cache.need()?.clone();
        Ok(Task::new(self.process, async move { answers(cache.get_each(&keys, None).await) }))
    }

    /// Explains a key, in JSON.
    fn inspect(&self, key: Vec<u8>) -> PyResult<Task> {
        let cache = self.cache.need()?.clone();
        Ok(Task::new(self.process, async move {
            let json = cache.inspect(&key).await.map(|found| serde_json::json!(found).to_string());
            Box::new(|py: Python<'_>| json.map_err(raised)?.into_py_any(py)) as Unmade
        }))
    }

    /// Makes a value that can't be decoded a miss for this process. Other processes keep it.
    fn reject(&self, key: &[u8], value: &Value) {
        value.0.mark_undecodable();
        self.cache.get().inspect(|cache| cache.evict(key));
    }
}

async fn next_step(process: &'static Process, mut claims: Claims<Stored>) -> Unmade {
    let Some(guard) = claims.next().await else { return answers(claims.into_answers()) };
    Box::new(move |py| {
        let load = Load {
            process,
            indexes: guard.indexes().collect(),
            as_of: guard.as_of().as_microsecond(),
            recorder: Py::new(py, Recorder(NotInherited::new(guard.recorder())))?,
            held: NotInherited::new(Mutex::new(Some((guard, claims)))),
        };
        load.into_py_any(py)
    })
}

/// For each key a [`Value`], `None` or an exception.
fn answers(answers: Vec<Result<Answer<Stored>, Error>>) -> Unmade {
    Box::new(|py| {
        let object = |answer: Result<Answer<_>, _>| match answer {
            Ok(answer) => answer.value.map(Value).into_py_any(py),
            Err(error) => Ok(raised(error).into_value(py).into_any()),
        };
        answers.into_iter().map(object).collect::<PyResult<Vec<_>>>()?.into_py_any(py)
    })
}

impl Load {
    fn take(&self) -> Option<Held> {
        self.held.get()?.lock().take()
    }

    /// `None` in a child that was forked during the load.
    fn end(&self, end: impl FnOnce(BatchGuard<Stored>)) -> Option<Task> {
        let (guard, claims) = self.take()?;
        end(guard);
        Some(Task::new(self.process, next_step(self.process, claims)))
    }
}

#[pymethods]
impl Load {
    fn fill(&self, fills: Vec<Fill<'_>>) -> Option<Task> {
        self.end(|guard| guard.fill(fills.into_iter().map(loaded)))
    }

    /// Python code also raises for "no such row", so one key's exception must not pause the loads of others.
    fn fail(&self, message: String) -> Option<Task> {
        self.end(|guard| guard.fail(BadKey(message.into())))
    }

    /// Hands on this load and the rest of its claim, unless it has ended.
    fn give_up(&self) {
        drop(self.take());
    }
}

fn loaded((bytes, tags, until): Fill<'_>) -> Loaded<Stored> {
    // Python's last day is a little later than the library's.
    let until =
        until.map(|time| Timestamp::from_microsecond(time.max(0)).unwrap_or(Timestamp::MAX));
    let loaded = match (bytes.map(|bytes| Stored::new(bytes.as_bytes())), until) {
        (Some(value), Some(until)) => Loaded::RowUntil(value, until),
        (value, _) => value.into(),
    };
    loaded.tagged(tags)
}

//! One node of the fleet, in one process.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use snowshed::{Error, Shed, check_name, check_tags};

use crate::errors::raised;
use crate::fork::{NotInherited, between_forks};
use crate::process::Process;
use crate::settings::configure;
use crate::task::Task;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct NodeSettings {
    redis: Option<String>,
    username: Option<String>,
    password: Option<String>,
    sentinel_password: Option<String>,
    ca_file: Option<PathBuf>,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    namespace: Option<String>,
    liveness: Option<Duration>,
    memory: Option<usize>,
}

#[pyclass(frozen, module = "snowshed._native")]
pub struct Node {
    pub process: &'static Process,
    pub shed: NotInherited<Shed>,
    id: String,
}

impl Node {
    fn spawn<F>(&self, call: impl FnOnce(Shed) -> F) -> PyResult<Task>
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        Ok(Task::spawned(self.process, call(self.shed.need()?.clone())))
    }
}

#[pymethods]
impl Node {
    #[new]
    fn new(py: Python<'_>, settings: NodeSettings) -> PyResult<Self> {
        let process = Process::get(py)?;
        let _context = process.runtime.enter();
        let builder = Shed::builder().wrap_tasks(Arc::new(between_forks));
        let builder = configure!(builder, settings, [redis, namespace, liveness, memory]);
        let builder = configure!(builder, settings, [username, password, sentinel_password]);
        let shed = configure!(builder, settings, [ca_file, cert, key]).build().map_err(raised)?;
        let id = shed.status().node;
        process.nodes.lock().insert(id.clone(), shed.clone());
        Ok(Self { process, shed: NotInherited::new(shed), id })
    }

    fn check(&self) -> PyResult<Task> {
        self.spawn(async |shed| shed.check().await)
    }

    fn ready(&self) -> PyResult<Task> {
        self.spawn(async |shed| shed.ready().await)
    }

    fn invalidate(&self, cache: String, keys: Vec<Vec<u8>>) -> PyResult<Task> {
        self.spawn(async move |shed| shed.invalidate(&cache, &keys).await)
    }

    fn purge(&self, tags: Vec<String>) -> PyResult<Task> {
        self.spawn(async move |shed| shed.purge(tags).await)
    }

    fn cutover(&self, cache: String) -> PyResult<Task> {
        self.spawn(async move |shed| shed.cutover(&cache).await)
    }

    fn sync(&self, origin: Option<String>) -> PyResult<Task> {
        self.spawn(async move |shed| match origin {
            Some(origin) => shed.sync_origin(&origin).await,
            None => shed.sync().await,
        })
    }

    fn close(&self) -> PyResult<Task> {
        self.spawn(async |shed| {
            shed.close().await;
            Ok(())
        })
    }

    #[staticmethod]
    fn check_name(what: &str, name: &str) -> PyResult<()> {
        check_name(what, name).map_err(raised)
    }

    #[staticmethod]
    fn check_tag(tag: String) -> PyResult<()> {
        check_tags(&[tag.into()]).map_err(raised)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if self.shed.get().is_some() {
            self.process.nodes.lock().remove(&self.id);
        }
    }
}

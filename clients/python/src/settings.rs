//! A cached function's settings, as the library's builders take them.

use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use snowshed::{CacheBuilder, Changes, Cutover, Filter, KeyPart, KeyRule, Shed};

use crate::callback;
use crate::errors::raised;
use crate::value::Stored;

/// Calls the builder's method of each name whose setting was given.
macro_rules! configure {
    ($builder:expr, $settings:expr, [$($name:ident),*]) => {{
        let mut builder = $builder;
        $(if let Some(value) = $settings.$name {
            builder = builder.$name(value);
        })*
        builder
    }};
}
pub(crate) use configure;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct CacheSettings {
    name: String,
    version: String,
    ttl: Option<Duration>,
    jitter: Option<f64>,
    absent_ttl: Option<Duration>,
    stale_for: Option<Duration>,
    max_wait: Option<Duration>,
    key: Option<Py<Rule>>,
    origin: OriginSettings,
    filter: Option<FilterSettings>,
    cutover: Option<CutoverSettings>,
    changes: Option<ChangesSettings>,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct OriginSettings {
    name: String,
    identity: Option<String>,
    max_concurrency: Option<usize>,
    max_per_second: Option<u32>,
    timeout: Option<Duration>,
    queue_wait: Option<Duration>,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct FilterSettings {
    scan: Py<PyAny>,
    kind: String,
    false_positive_rate: Option<f64>,
    rebuild: Option<Duration>,
    timeout: Option<Duration>,
    version: Option<String>,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct CutoverSettings {
    schedule: String,
    timezone: String,
    hold: Option<Duration>,
    ready: Option<Py<PyAny>>,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct ChangesSettings {
    since: Py<PyAny>,
    every: Option<Duration>,
    overlap: Option<Duration>,
}

fn invalid(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

impl CacheSettings {
    pub fn builder(self, shed: &Shed, variant: &str) -> PyResult<CacheBuilder<Vec<u8>, Stored>> {
        let origin = shed.origin(&self.origin.name);
        let origin = configure!(origin, self.origin, [identity, max_concurrency, max_per_second]);
        let origin = configure!(origin, self.origin, [timeout, queue_wait]).build();
        let builder = shed.cache(&self.name).origin(&origin).version(self.version + variant);
        let mut builder = configure!(builder, self, [ttl, jitter, absent_ttl, stale_for, max_wait]);
        if let Some(rule) = self.key {
            builder = builder.key(rule.get().0.clone());
        }
        if let Some(filter) = self.filter {
            builder = builder.filter(filter.build()?);
        }
        if let Some(cutover) = self.cutover {
            builder = builder.cutover(cutover.build()?);
        }
        if let Some(changes) = self.changes {
            builder = builder.changes(changes.build());
        }
        Ok(builder)
    }
}

impl FilterSettings {
    fn build(self) -> PyResult<Filter<Vec<u8>>> {
        let scan = Arc::new(self.scan);
        let filter = Filter::new(move |keys, call| callback::scan(scan.clone(), keys, call));
        let filter = filter.kind(self.kind.parse().map_err(invalid)?);
        Ok(configure!(filter, self, [false_positive_rate, rebuild, timeout, version]))
    }
}

impl CutoverSettings {
    fn build(self) -> PyResult<Cutover> {
        let mut cutover = Cutover::new(&self.schedule, &self.timezone).map_err(raised)?;
        if let Some(ready) = self.ready.map(Arc::new) {
            cutover = cutover.ready(move |call| callback::ready(ready.clone(), call));
        }
        Ok(configure!(cutover, self, [hold]))
    }
}

impl ChangesSettings {
    fn build(self) -> Changes<Vec<u8>> {
        let since = Arc::new(self.since);
        let changes = Changes::new(move |time, call| callback::changes(since.clone(), time, call));
        configure!(changes, self, [every, overlap])
    }
}

/// A cache's `key` setting.
#[pyclass(frozen, module = "snowshed._native")]
pub struct Rule(KeyRule);

#[pymethods]
impl Rule {
    #[new]
    fn new(json: &str) -> PyResult<Self> {
        // By way of a `Value`, so that an error names no line and column.
        let settings = serde_json::from_str(json).and_then(serde_json::from_value);
        let settings = settings.map_err(|error| invalid(format_args!("key: {error}")))?;
        KeyRule::new(&settings).map(Self).map_err(raised)
    }

    /// The type of each part.
    #[getter]
    fn types(&self) -> Vec<&'static str> {
        let name = |part: &KeyPart| match part {
            KeyPart::Int(_) => "int",
            KeyPart::Uuid => "uuid",
            KeyPart::Text { .. } => "text",
        };
        self.0.parts().iter().map(name).collect()
    }

    /// The key's canonical form and the parts of that, or `None` if it breaks the rule.
    fn canonical(&self, key: &[u8]) -> Option<(Vec<u8>, Vec<String>)> {
        let key = self.0.canonical(key)?;
        let parts = self.0.split(&key).map(|part| String::from_utf8_lossy(part).into()).collect();
        Some((key.into(), parts))
    }
}

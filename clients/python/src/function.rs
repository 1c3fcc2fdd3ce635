//! The base class of a cached function. A hit runs no Python code but the value's decoder.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString, PyTuple};
use snowshed::Cached;

use crate::cache::Cache;
use crate::call_python;
use crate::errors::raised;
use crate::fork::NotInherited;
use crate::node::Node;
use crate::settings::CacheSettings;
use crate::signature::Signature;
use crate::spelling::Key;
use crate::value::{Stored, Value};

static SLOW_HITS: AtomicUsize = AtomicUsize::new(0);

/// While any of these is open, each hit first asks Python whether its caller may have one.
#[pyclass(frozen, module = "snowshed._native")]
pub struct SlowHits(AtomicBool);

#[pymethods]
impl SlowHits {
    #[new]
    fn new() -> Self {
        SLOW_HITS.fetch_add(1, Relaxed);
        Self(AtomicBool::new(true))
    }

    fn close(&self) {
        if self.0.swap(false, Relaxed) {
            SLOW_HITS.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for SlowHits {
    fn drop(&mut self) {
        self.close();
    }
}

#[pyclass(frozen, subclass, module = "snowshed._native")]
pub struct Function {
    signature: Py<Signature>,
    /// A [`Cache`] for each [variant](Key::variant) that has been called.
    caches: Py<PyDict>,
    decode: Py<PyAny>,
    copy: bool,
    is_async: bool,
}

/// What the local tier had. Decoding may run any code, so it waits until the tier has been left.
enum Found<'py> {
    Object(Bound<'py, PyAny>),
    Encoded(Bound<'py, PyBytes>),
    NotSharedYet,
}

impl Function {
    #[inline]
    fn hit<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, function, mut key) = (this.py(), this.get(), Key::default());
        if SLOW_HITS.load(Relaxed) > 0
            && !call_python::method(this, intern!(py, "_may_hit"), None)?.is_truthy()?
        {
            return Ok(None);
        }
        if !function.signature.get().write_key(args, kwargs, &mut key)? {
            return Ok(None);
        }
        let cache = match key.variant.as_str() {
            "" => function.caches.bind(py).get_item(intern!(py, "")),
            variant => function.caches.bind(py).get_item(variant),
        };
        let Some(cache) = cache? else { return Ok(None) };
        let Some(cache) = cache.cast_exact::<Cache>()?.get().cache.get() else { return Ok(None) };
        let found = cache.peek(&key.bytes, |value, _| match value {
            None => Found::Object(py.None().into_bound(py)),
            Some(value) if function.copy => Found::Encoded(PyBytes::new(py, &value.bytes)),
            Some(value) => match value.shared.get() {
                Some(object) => Found::Object(object.bind(py).clone()),
                None => Found::NotSharedYet,
            },
        });
        match found {
            Some(Found::Object(object)) => Ok(Some(object)),
            Some(Found::Encoded(bytes)) => {
                match call_python::function(function.decode.bind(py), &bytes) {
                    Err(error) if error.is_instance_of::<PyException>(py) => Ok(None),
                    decoded => decoded.map(Some),
                }
            }
            Some(Found::NotSharedYet) | None => Ok(None),
        }
    }

    fn object(&self, py: Python<'_>, value: &Cached<Stored>) -> PyResult<Py<PyAny>> {
        if let Some(shared) = value.shared.get() {
            return Ok(shared.clone_ref(py));
        }
        let object =
            call_python::function(self.decode.bind(py), &PyBytes::new(py, &value.bytes))?.unbind();
        Ok(if self.copy { object } else { value.shared.get_or_init(|| object).clone_ref(py) })
    }
}

#[pymethods]
impl Function {
    #[new]
    fn new(signature: Py<Signature>, decode: Bound<'_, PyAny>, copy: bool, is_async: bool) -> Self {
        let caches = PyDict::new(decode.py()).unbind();
        Self { signature, caches, decode: decode.unbind(), copy, is_async }
    }

    /// The subclass's `_read` does the rest. An `async def` goes there at once, since its read starts only when
    /// it is awaited.
    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if !this.get().is_async
            && let Some(value) = Self::hit(this, args, kwargs)?
        {
            return Ok(value);
        }
        let none = this.py().None().into_bound(this.py());
        let kwargs = kwargs.map_or(&none, Bound::as_any);
        call_python::method(this, intern!(this.py(), "_read"), Some([args, kwargs]))
    }

    /// The value, or this function itself for a miss.
    fn _hit<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Ok(Self::hit(this, args, kwargs)?.unwrap_or_else(|| this.clone().into_any()))
    }

    fn _decode(&self, py: Python<'_>, value: &Value) -> PyResult<Py<PyAny>> {
        self.object(py, &value.0)
    }

    /// This process's cache for a variant, which is built when it is first needed.
    fn _cache<'py>(
        &self,
        node: &Node,
        settings: &Bound<'py, PyAny>,
        variant: &Bound<'py, PyString>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, caches) = (variant.py(), self.caches.bind(variant.py()));
        let is_own = |cache: &Bound<'_, PyAny>| {
            cache.cast_exact::<Cache>().is_ok_and(|cache| cache.get().cache.get().is_some())
        };
        if let Some(cache) = caches.get_item(variant)?.filter(is_own) {
            return Ok(cache);
        }
        let builder = settings.extract::<CacheSettings>()?;
        let builder = builder.builder(node.shed.need()?, variant.to_str()?)?;
        // Reading the settings may have let another thread run.
        if let Some(cache) = caches.get_item(variant)?.filter(is_own) {
            return Ok(cache);
        }
        let cache = {
            let _context = node.process.runtime.enter();
            NotInherited::new(builder.try_build_without_loader().map_err(raised)?)
        };
        let cache = Bound::new(py, Cache { process: node.process, cache })?.into_any();
        caches.set_item(variant, &cache)?;
        Ok(cache)
    }

    /// Says which setting is wrong. Building the cache would make the node join the fleet.
    #[staticmethod]
    fn _check(node: &Node, settings: CacheSettings) -> PyResult<()> {
        let _context = node.process.runtime.enter();
        settings.builder(node.shed.need()?, "")?.check().map_err(raised)
    }
}

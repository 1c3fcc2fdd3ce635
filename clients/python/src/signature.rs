//! Binds a call's arguments to a function's parameters, as Python does, and makes its key of them.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString, PyTuple};

use crate::spelling::{Key, Part};

/// The numbers of `inspect.Parameter.kind`.
const POSITIONAL_ONLY: u8 = 0;
const VAR_POSITIONAL: u8 = 2;
const KEYWORD_ONLY: u8 = 3;
const VAR_KEYWORD: u8 = 4;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Parameter {
    name: Py<PyString>,
    kind: u8,
    /// One item, or none.
    default: Vec<Py<PyAny>>,
    /// `None` if the key leaves it out.
    part: Option<Part>,
}

#[pyclass(frozen, module = "snowshed._native")]
pub struct Signature(Vec<Parameter>);

impl Signature {
    /// False if the arguments don't fit.
    #[inline]
    pub fn write_key(
        &self,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
        key: &mut Key,
    ) -> PyResult<bool> {
        let (py, count) = (args.py(), args.len());
        let (mut next, mut named_left) = (0, kwargs.map_or(0, |kwargs| kwargs.len()));
        for parameter in &self.0 {
            let value = match parameter.kind {
                VAR_POSITIONAL => {
                    args.get_slice(std::mem::replace(&mut next, count), count).into_any()
                }
                VAR_KEYWORD => {
                    let others = self.other_keywords(py, kwargs)?;
                    named_left -= others.len();
                    others.into_any()
                }
                kind if kind != KEYWORD_ONLY && next < count => {
                    next += 1;
                    args.get_item(next - 1)?
                }
                kind => {
                    let kwargs = kwargs.filter(|_| kind != POSITIONAL_ONLY);
                    let named = kwargs.map_or(Ok(None), |all| all.get_item(&parameter.name))?;
                    named_left -= usize::from(named.is_some());
                    match named.or_else(|| Some(parameter.default.first()?.bind(py).clone())) {
                        Some(value) => value,
                        None => return Ok(false),
                    }
                }
            };
            if let Some(part) = &parameter.part {
                key.push(part, &value)?;
            }
        }
        key.finish(py)?;
        Ok(next == count && named_left == 0)
    }

    fn other_keywords<'py>(
        &self,
        py: Python<'py>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let others = kwargs.map_or_else(|| Ok(PyDict::new(py)), |kwargs| kwargs.copy())?;
        for parameter in &self.0 {
            let takes_name =
                !matches!(parameter.kind, POSITIONAL_ONLY | VAR_POSITIONAL | VAR_KEYWORD);
            if takes_name && others.contains(&parameter.name)? {
                others.del_item(&parameter.name)?;
            }
        }
        Ok(others)
    }
}

#[pymethods]
impl Signature {
    #[new]
    fn new(parameters: Vec<Parameter>) -> Self {
        Self(parameters)
    }

    /// The key's variant and bytes, or `None` if the arguments don't fit.
    fn key<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Option<(String, Bound<'py, PyBytes>)>> {
        let mut key = Key::default();
        let fits = self.write_key(args, kwargs, &mut key)?;
        Ok(fits.then(|| (key.variant, PyBytes::new(args.py(), &key.bytes))))
    }
}

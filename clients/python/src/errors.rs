//! The library's errors, as Python's exceptions.

use pyo3::exceptions::PyValueError;
use pyo3::{PyErr, import_exception};

import_exception!(snowshed._errors, Closed);
import_exception!(snowshed._errors, Cycle);
import_exception!(snowshed._errors, Error);
import_exception!(snowshed._errors, NotCached);
import_exception!(snowshed._errors, NotReady);
import_exception!(snowshed._errors, OriginError);
import_exception!(snowshed._errors, Overloaded);
import_exception!(snowshed._errors, StoreError);
import_exception!(snowshed._errors, Timeout);

pub fn raised(error: snowshed::Error) -> PyErr {
    use snowshed::Error as Library;
    let text = error.to_string();
    match error {
        Library::Origin { message, .. } => {
            OriginError::new_err(format!("the load of this key failed: {message}"))
        }
        Library::Timeout => Timeout::new_err(text),
        Library::Overloaded => Overloaded::new_err(text),
        Library::NotReady => NotReady::new_err(text),
        Library::Store(_) => StoreError::new_err(text),
        Library::Cycle => Cycle::new_err("a cached function asked for a key that it is loading"),
        Library::NotCached => NotCached::new_err(text),
        Library::Invalid(_) => PyValueError::new_err(text),
        Library::Closed => Closed::new_err(text),
        _ => Error::new_err(text),
    }
}

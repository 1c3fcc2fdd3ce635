//! The native part of the Python package: the library's calls, and the whole of a hit.
//!
//! Two rules keep it safe. A Python thread is inside the library only while it holds the GIL, so none is
//! there during a `fork`. And the library's own threads never take the GIL, so Python code can delay neither
//! presence nor an acknowledgement.

mod cache;
mod call_python;
mod callback;
mod errors;
mod fork;
mod function;
mod logs;
mod mailbox;
mod node;
mod process;
mod settings;
mod signature;
mod sigterm;
mod spelling;
mod task;
mod value;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    fork::watch();
    logs::forward();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<cache::Cache>()?;
    module.add_class::<cache::Load>()?;
    module.add_class::<cache::Recorder>()?;
    module.add_class::<callback::Reply>()?;
    module.add_class::<function::Function>()?;
    module.add_class::<function::SlowHits>()?;
    module.add_class::<mailbox::Mailbox>()?;
    module.add_class::<node::Node>()?;
    module.add_class::<settings::Rule>()?;
    module.add_class::<signature::Signature>()?;
    module.add_class::<task::Task>()?;
    module.add_class::<value::Value>()?;
    module.add_function(wrap_pyfunction!(fork::generation, module)?)?;
    module.add_function(wrap_pyfunction!(process::leave, module)?)?;
    module.add_function(wrap_pyfunction!(process::process_mailbox, module)?)
}

//! Calls from Rust into Python code. When the interpreter exits, Python before 3.14 ends a daemon thread by
//! unwinding its stack, which would crash the process in PyO3's frames. Here such a thread sleeps instead,
//! as it does from 3.14 on.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::ptr::null_mut;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyString;

// PyO3 declares these as never unwinding, and the compiler merges the declarations. So they are called
// through pointers that it can't see through.
unsafe extern "C-unwind" {
    fn PyObject_CallFunctionObjArgs(function: *mut PyObject, ...) -> *mut PyObject;
    fn PyObject_CallMethodObjArgs(object: *mut PyObject, name: *mut PyObject, ...)
    -> *mut PyObject;
}

type CallFunction = unsafe extern "C-unwind" fn(*mut PyObject, ...) -> *mut PyObject;
type CallMethod = unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject, ...) -> *mut PyObject;

const END: *mut PyObject = null_mut();

struct SleepForEver;

impl Drop for SleepForEver {
    fn drop(&mut self) {
        loop {
            std::thread::park();
        }
    }
}

#[inline]
pub fn function<'py>(
    function: &Bound<'py, PyAny>,
    argument: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let if_unwound = SleepForEver;
    // SAFETY: The objects are alive, the thread has the GIL, and the call gives a new reference or null.
    unsafe {
        let call = black_box::<CallFunction>(PyObject_CallFunctionObjArgs);
        let result = call(function.as_ptr(), argument.as_ptr(), END);
        std::mem::forget(if_unwound);
        Bound::from_owned_ptr_or_err(function.py(), result)
    }
}

/// Calls a method with two arguments, or none.
#[inline]
pub fn method<'py>(
    object: &Bound<'py, PyAny>,
    name: &Bound<'py, PyString>,
    arguments: Option<[&Bound<'py, PyAny>; 2]>,
) -> PyResult<Bound<'py, PyAny>> {
    let [first, second] = arguments.map_or([END; 2], |arguments| arguments.map(Bound::as_ptr));
    let if_unwound = SleepForEver;
    // SAFETY: As above.
    unsafe {
        let call = black_box::<CallMethod>(PyObject_CallMethodObjArgs);
        let result = call(object.as_ptr(), name.as_ptr(), first, second, END);
        std::mem::forget(if_unwound);
        Bound::from_owned_ptr_or_err(object.py(), result)
    }
}

//! The bytes that stand for a call's arguments. Two calls of a function have the same bytes and variant only if
//! their arguments are equal and of the same types.
//!
//! An argument with a natural text, such as an integer or a string, is spelt as a server spells it, and the
//! arguments are joined by `:`. Any other is [`MARK`] and then a spelling that shows where it ends.

use std::fmt::Write;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{
    PyBool, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString, PyTuple,
};
use smallvec::SmallVec;
use snowshed::MAX_KEY_BYTES;

use crate::call_python;

/// Never in UTF-8, so no text starts with it.
const MARK: u8 = 0xff;
const MAX_DEPTH: usize = 32;

type Bytes = SmallVec<[u8; 64]>;

#[derive(Default)]
pub struct Key {
    pub bytes: Bytes,
    /// The types that the bytes don't show, as for `"42"`, which is spelt like `42`. Each variant is a version of
    /// the cache, so it has its own values, and an invalidation reaches them all.
    pub variant: String,
    parts: usize,
}

/// How one parameter is spelt.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Part {
    /// Takes an object of any other type, and returns its type's name, plain data that stands for it, and whether
    /// that is its natural text.
    describe: Py<PyAny>,
    /// Only one part of a key may.
    may_have_colon: bool,
    /// Whether a key rule says which type it has.
    is_typed: bool,
}

impl Key {
    #[inline]
    pub fn push(&mut self, part: &Part, value: &Bound<'_, PyAny>) -> PyResult<()> {
        if self.parts > 0 {
            self.bytes.push(b':');
        }
        self.parts += 1;
        if value.is_exact_instance_of::<PyInt>() {
            return write_int(&mut self.bytes, value);
        }
        if let Ok(text) = value.cast_exact::<PyString>()
            && let Some(text) = part.plain_text(text)
        {
            let digits = text.strip_prefix('-').unwrap_or(text);
            if !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) {
                self.note_type(part, "str");
            }
            self.bytes.extend_from_slice(text.as_bytes());
            return Ok(());
        }
        self.push_other(part, value)
    }

    fn push_other(&mut self, part: &Part, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let start = self.bytes.len();
        self.bytes.push(MARK);
        if write_plain(&mut self.bytes, part, value, 0)? {
            return Ok(());
        }
        let (name, data, is_text) = part.describe(value)?;
        let text = data.cast_exact::<PyString>().ok().filter(|_| is_text);
        let Some(text) = text.and_then(|text| part.plain_text(text)) else {
            return write_object(&mut self.bytes, part, &name, &data, 0);
        };
        self.bytes.truncate(start);
        self.bytes.extend_from_slice(text.as_bytes());
        self.note_type(part, &name);
        Ok(())
    }

    fn note_type(&mut self, part: &Part, name: &str) {
        if !part.is_typed {
            let _ = write!(self.variant, "\n{}={name}", self.parts);
        }
    }

    /// Puts a digest in the place of a key that is too long.
    #[inline]
    pub fn finish(&mut self, py: Python<'_>) -> PyResult<()> {
        if self.bytes.len() > MAX_KEY_BYTES {
            static SHA256: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
            let sha256 = SHA256.import(py, "hashlib", "sha256")?;
            let hash = call_python::function(sha256, &PyBytes::new(py, &self.bytes))?;
            self.bytes = Bytes::from_slice(&[MARK, b'#']);
            self.bytes
                .extend_from_slice(hash.call_method0("digest")?.cast::<PyBytes>()?.as_bytes());
        }
        Ok(())
    }
}

impl Part {
    #[inline]
    fn plain_text<'a>(&self, text: &'a Bound<'_, PyString>) -> Option<&'a str> {
        text.to_str().ok().filter(|text| self.may_have_colon || !text.contains(':'))
    }

    fn describe<'py>(
        &self,
        value: &Bound<'py, PyAny>,
    ) -> PyResult<(String, Bound<'py, PyAny>, bool)> {
        call_python::function(self.describe.bind(value.py()), value)?.extract()
    }
}

#[inline]
fn write_int(bytes: &mut Bytes, value: &Bound<'_, PyAny>) -> PyResult<()> {
    match value.extract::<i64>() {
        Ok(number) => bytes.extend_from_slice(itoa::Buffer::new().format(number).as_bytes()),
        Err(_) => bytes.extend_from_slice(value.str()?.to_str()?.as_bytes()),
    }
    Ok(())
}

fn write_counted(bytes: &mut Bytes, kind: u8, content: &[u8]) {
    bytes.push(kind);
    bytes.extend_from_slice(itoa::Buffer::new().format(content.len()).as_bytes());
    bytes.push(b' ');
    bytes.extend_from_slice(content);
}

fn write_any(
    bytes: &mut Bytes,
    part: &Part,
    value: &Bound<'_, PyAny>,
    depth: usize,
) -> PyResult<()> {
    if depth > MAX_DEPTH {
        let message = format!("an argument is nested more than {MAX_DEPTH} deep");
        return Err(PyValueError::new_err(message));
    }
    if !write_plain(bytes, part, value, depth)? {
        let (name, data, _) = part.describe(value)?;
        write_object(bytes, part, &name, &data, depth)?;
    }
    Ok(())
}

fn write_object(
    bytes: &mut Bytes,
    part: &Part,
    name: &str,
    data: &Bound<'_, PyAny>,
    depth: usize,
) -> PyResult<()> {
    write_counted(bytes, b'o', name.as_bytes());
    write_any(bytes, part, data, depth + 1)
}

/// Writes nothing and returns false, unless the value has exactly one of the built-in types.
fn write_plain(
    bytes: &mut Bytes,
    part: &Part,
    value: &Bound<'_, PyAny>,
    depth: usize,
) -> PyResult<bool> {
    let items = |all: &Bound<'_, PyAny>| -> PyResult<Vec<Bytes>> {
        let spell = |item: PyResult<Bound<'_, PyAny>>| {
            let mut bytes = Bytes::new();
            write_any(&mut bytes, part, &item?, depth + 1).map(|()| bytes)
        };
        all.try_iter()?.map(spell).collect()
    };
    let sorted = |mut items: Vec<Bytes>| {
        items.sort_unstable();
        items.concat()
    };
    if value.is_none() {
        bytes.push(b'N');
    } else if let Ok(flag) = value.cast_exact::<PyBool>() {
        bytes.push(if flag.is_true() { b'T' } else { b'F' });
    } else if value.is_exact_instance_of::<PyInt>() {
        bytes.push(b'i');
        write_int(bytes, value)?;
        bytes.push(b' ');
    } else if let Ok(number) = value.cast_exact::<PyFloat>() {
        write_counted(bytes, b'f', &number.value().to_be_bytes());
    } else if value.is_exact_instance_of::<PyString>() {
        let encoded = value.call_method1("encode", ("utf-8", "surrogatepass"))?;
        write_counted(bytes, b's', encoded.cast::<PyBytes>()?.as_bytes());
    } else if let Ok(content) = value.cast_exact::<PyBytes>() {
        write_counted(bytes, b'b', content.as_bytes());
    } else if value.is_exact_instance_of::<PyTuple>() {
        write_counted(bytes, b't', &items(value)?.concat());
    } else if value.is_exact_instance_of::<PyList>() {
        write_counted(bytes, b'l', &items(value)?.concat());
    } else if value.is_exact_instance_of::<PySet>() {
        write_counted(bytes, b'e', &sorted(items(value)?));
    } else if value.is_exact_instance_of::<PyFrozenSet>() {
        write_counted(bytes, b'z', &sorted(items(value)?));
    } else if let Ok(dict) = value.cast_exact::<PyDict>() {
        write_counted(bytes, b'd', &sorted(items(dict.items().as_any())?));
    } else {
        return Ok(false);
    }
    Ok(true)
}

//! Running SQL through a database's command-line client.

use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::process::try_run;

/// A database name that this process has not used yet.
pub(crate) fn fresh_name() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    format!("test_{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Feeds `sql` to `client`, and gives what it printed.
#[track_caller]
pub(crate) fn execute(client: &mut Command, sql: &str) -> String {
    match try_run(client, sql) {
        Ok(output) => output,
        Err(errors) => panic!("{errors}in: {sql:.500}"),
    }
}

/// The only column of the only row.
#[track_caller]
pub(crate) fn only_value(mut rows: Vec<Vec<String>>) -> String {
    assert!(rows.len() == 1 && rows[0].len() == 1, "expected one value, got {rows:?}");
    rows.remove(0).remove(0)
}

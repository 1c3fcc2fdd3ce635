//! What a database says of itself. It must tell any two databases apart, also a copy from its original,
//! and should stay the same through a restart. Taking one database for two costs only loads.

use std::path::Path;

use super::{Connection, Pending};
use crate::Error;
use crate::error::Fault;

/// A server that was restored from another's files has that one's system identifier. What differs is
/// its address and, after a recovery, its timeline.
pub(super) const POSTGRES: &[&str] = &[
    "SELECT system_identifier::text FROM pg_control_system()",
    "SELECT timeline_id::text FROM pg_control_checkpoint()",
    "SELECT concat_ws(' ', inet_server_addr(), inet_server_port(), current_setting('port'))",
    "SELECT concat_ws(' ', current_database(), current_user, current_setting('search_path'))",
];

/// Only MySQL has the first, and only a recent MariaDB the second.
pub(super) const MYSQL: &[&str] = &[
    "SELECT @@server_uuid",
    "SELECT @@server_uid",
    "SELECT concat_ws(' ', @@hostname, @@port, @@server_id, @@datadir)",
    "SELECT database()",
];

/// A server's answers to `questions`. An old or merely compatible one refuses some, and the rest must do.
pub(super) fn of_server<'a>(
    connection: &'a mut dyn Connection,
    questions: &'static [&'static str],
) -> Pending<'a, String> {
    Box::pin(async move {
        let mut answers = Vec::new();
        for &question in questions {
            answers.push(match connection.execute(question.into()).await {
                Ok(answer) => answer,
                Err(error) if error.fault == Fault::Lost => return Err(error),
                Err(_) => Vec::new(),
            });
        }
        Ok(format!("{answers:?}"))
    })
}

/// Machines and containers can each have their own file at one path, so this also has the file's place
/// on its disk and its time of birth, and on Linux the machine's boot.
pub(super) fn of_file(path: &Path) -> Result<String, Error> {
    let path = path.canonicalize().map_err(Error::new)?;
    let file = path.metadata().map_err(Error::new)?;
    #[cfg(unix)]
    let place = {
        use std::os::unix::fs::MetadataExt;
        (file.dev(), file.ino())
    };
    #[cfg(not(unix))]
    let place = ();
    let born = file.created().ok().and_then(|time| jiff::Timestamp::try_from(time).ok());
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    Ok(format!("{:?}", (path, place, born, boot)))
}

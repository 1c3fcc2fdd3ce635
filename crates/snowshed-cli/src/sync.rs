//! `snowshed sync`.

use std::fmt;

use hyper::StatusCode;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use snowshed::BoxError;
use snowshed_server::NeededPermission;

use crate::output::Output;
use crate::remote::RemoteArgs;

/// Wait until every node has heard of all commits so far, in the databases that the fleet follows
///
/// It exits with 0 only once no node can serve anything older. The caller needs the `invalidate` permission.
#[derive(clap::Args)]
#[command(after_help = "Example:
  psql -f migration.sql && snowshed sync --config snowshed.toml")]
pub struct SyncArgs {
    /// Only this origin
    origin: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    remote: RemoteArgs,
}

#[derive(Serialize)]
struct SyncReport {
    ok: bool,
    error: Option<String>,
}

pub async fn run(args: SyncArgs) -> Result<(), BoxError> {
    let synced = sync(&args).await;
    let error = synced.as_ref().err().map(ToString::to_string);
    args.output.print(&SyncReport { ok: synced.is_ok(), error })?;
    synced
}

async fn sync(SyncArgs { origin, remote, .. }: &SyncArgs) -> Result<(), BoxError> {
    let remote = remote.open(Some(NeededPermission { permission: "invalidate", cache: None }))?;
    let query = |name| format!("?origin={}", utf8_percent_encode(name, NON_ALPHANUMERIC));
    let path = format!("/admin/sync{}", origin.as_deref().map(query).unwrap_or_default());
    remote.post(&path, Vec::new(), StatusCode::NO_CONTENT).await.map(drop)
}

impl fmt::Display for SyncReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.ok { writeln!(f, "Every node is up to date") } else { Ok(()) }
    }
}

//! `snowshed cutover`.

use std::fmt;

use hyper::StatusCode;
use serde::Serialize;
use snowshed::BoxError;
use snowshed_server::NeededPermission;

use crate::output::{Output, progress};
use crate::remote::RemoteArgs;

/// Invalidate a whole cache at once; each node then reloads its hot keys in batches
///
/// It exits with 0 only if the whole fleet has confirmed it. The caller needs the `admin` permission.
#[derive(clap::Args)]
#[command(after_help = "Example:
  psql -f new-rates.sql && snowshed cutover rate --config snowshed.toml")]
pub struct CutoverArgs {
    /// The cache's name
    cache: String,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    remote: RemoteArgs,
}

#[derive(Serialize)]
struct CutoverReport<'a> {
    ok: bool,
    cache: &'a str,
    error: Option<String>,
}

pub async fn run(args: CutoverArgs) -> Result<(), BoxError> {
    let cutover = cut_over(&args).await;
    let error = cutover.as_ref().err().map(ToString::to_string);
    args.output.print(&CutoverReport { ok: cutover.is_ok(), cache: &args.cache, error })?;
    cutover
}

async fn cut_over(CutoverArgs { cache, remote, .. }: &CutoverArgs) -> Result<(), BoxError> {
    let remote = remote.open(Some(NeededPermission { permission: "admin", cache: Some(cache) }))?;
    let _spinner = progress(None).with_message("waiting for every node");
    match remote.admin(cache, "cutover", Vec::new(), StatusCode::NO_CONTENT).await {
        Ok(_) => Ok(()),
        Err(error) => Err(format!("the cutover is not confirmed: {error}").into()),
    }
}

impl fmt::Display for CutoverReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.ok { writeln!(f, "{}: cut over on every node", self.cache) } else { Ok(()) }
    }
}

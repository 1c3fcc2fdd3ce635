//! `snowshed inspect`.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use snowshed::{BoxError, Inspection};
use snowshed_server::NeededPermission;

use crate::output::print;
use crate::remote::RemoteArgs;

/// Print what one node and Redis hold for a key, and why it may be stale or slow, as JSON
///
/// It loads nothing and changes nothing. The caller needs the `admin` permission.
#[derive(clap::Args)]
#[command(after_help = "Example:
  snowshed inspect product 42 --config snowshed.toml")]
pub struct InspectArgs {
    /// The cache's name
    cache: String,
    /// The key, without the cache's name. A cache with one value needs none
    #[arg(allow_negative_numbers = true)]
    key: Option<String>,
    /// Changes nothing, since the result is always JSON
    #[arg(long, hide = true)]
    json: bool,
    #[command(flatten)]
    remote: RemoteArgs,
}

pub async fn run(InspectArgs { cache, key, remote, .. }: InspectArgs) -> Result<(), BoxError> {
    let remote =
        remote.open(Some(NeededPermission { permission: "admin", cache: Some(&cache) }))?;
    let encode = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
    let query = key.as_deref().map(|key| format!("?key={}", encode(key))).unwrap_or_default();
    let body = remote.get(&format!("/admin/{}/inspect{query}", encode(&cache))).await?;
    let inspection: Inspection = serde_json::from_slice(&body)
        .map_err(|error| format!("the answer is not a snowshed node's: {error}"))?;
    print(&(serde_json::to_string_pretty(&inspection)? + "\n"))
}

//! `snowshed purge`.

use std::fmt;

use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use snowshed::BoxError;
use snowshed_server::NeededPermission;

use crate::output::{Output, counted, one_line};
use crate::remote::RemoteArgs;

/// Drop every value that has any of these tags, from every node and from Redis
///
/// It exits with 0 only if the whole fleet has confirmed, and is safe to run again. The caller needs
/// the `invalidate` permission, and reaches only the caches that are open to it.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  snowshed purge actor:7 category:3
  xargs -a changed.txt snowshed purge --config snowshed.toml")]
pub struct PurgeArgs {
    /// Tags, as the cache's `tags`, its origin or a fill gave them
    #[arg(value_name = "TAG", required = true)]
    tags: Vec<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    remote: RemoteArgs,
}

#[derive(Deserialize)]
struct Receipt {
    tags: usize,
    only_in: Option<Vec<String>>,
}

#[derive(Serialize)]
struct Purged {
    ok: bool,
    tags: usize,
    /// The caches, if the caller is limited to some.
    only_in: Option<Vec<String>>,
    error: Option<String>,
}

pub async fn run(args: PurgeArgs) -> Result<(), BoxError> {
    let purged = match send(&args).await {
        Ok(Receipt { tags, only_in }) => Purged { ok: true, tags, only_in, error: None },
        Err(error) => Purged { ok: false, tags: 0, only_in: None, error: Some(error.to_string()) },
    };
    args.output.print(&purged)?;
    purged.error.map_or(Ok(()), |error| Err(error.into()))
}

async fn send(PurgeArgs { tags, remote, .. }: &PurgeArgs) -> Result<Receipt, BoxError> {
    // It would come from a file with CRLF, and purging the wrong tag looks just like success.
    if let Some(tag) = tags.iter().find(|tag| tag.contains(['\r', '\u{feff}'])) {
        return Err(format!("{tag:.80?} has a carriage return or a byte order mark").into());
    }
    let remote = remote.open(Some(NeededPermission { permission: "invalidate", cache: None }))?;
    let reply = remote.post("/admin/purge", serde_json::to_vec(tags)?, StatusCode::OK).await?;
    let receipt = serde_json::from_slice::<Receipt>(&reply).ok();
    let receipt = receipt.filter(|receipt| receipt.tags == tags.len());
    Ok(receipt.ok_or("the answer is not a snowshed node's receipt for these tags")?)
}

impl fmt::Display for Purged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tags = counted(self.tags, "tag");
        match &self.only_in {
            _ if !self.ok => Ok(()),
            None => writeln!(f, "{tags} purged"),
            Some(caches) => writeln!(f, "{tags} purged, only in {}", one_line(&caches.join(", "))),
        }
    }
}

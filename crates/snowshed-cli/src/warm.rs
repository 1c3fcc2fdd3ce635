//! `snowshed warm`.

use snowshed::BoxError;

use crate::bulk::Bulk;
use crate::keys::KeyArgs;
use crate::output::Output;
use crate::remote::RemoteArgs;

/// Load keys ahead of their readers, behind callers' loads and within the origin's budget
///
/// Keys that are cached already cost the origin nothing. The caller needs the `admin` permission.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  snowshed warm product 1 2 3
  snowshed warm product --pin --file bestsellers.txt
  psql -Atc 'SELECT id FROM products' | snowshed warm product --config snowshed.toml")]
pub struct WarmArgs {
    #[command(flatten)]
    keys: KeyArgs,
    /// Also keep the keys loaded on every node, until they are unpinned
    #[arg(long)]
    pin: bool,
    /// Load nothing, and let pinned keys expire again
    #[arg(long, conflicts_with = "pin")]
    unpin: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    remote: RemoteArgs,
}

pub async fn run(args: WarmArgs) -> Result<(), BoxError> {
    let (operation, done) = match (args.pin, args.unpin) {
        (true, _) => ("pin", "pinned"),
        (_, true) => ("unpin", "unpinned"),
        _ => ("warm", "warmed"),
    };
    let bulk = Bulk { operation, done, permission: "admin", batch_size: 1000 };
    bulk.run(&args.keys, &args.remote, &args.output).await
}

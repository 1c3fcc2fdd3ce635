//! `snowshed invalidate`.

use snowshed::BoxError;

use crate::bulk::Bulk;
use crate::keys::KeyArgs;
use crate::output::Output;
use crate::remote::RemoteArgs;

/// Drop keys from every node and from Redis, after their rows have changed
///
/// It exits with 0 only if the whole fleet has confirmed every key, and is safe to run again.
/// The caller needs the `invalidate` permission.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  snowshed invalidate product 42 43
  snowshed invalidate product --file changed.txt --config snowshed.toml")]
pub struct InvalidateArgs {
    #[command(flatten)]
    keys: KeyArgs,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    remote: RemoteArgs,
}

pub async fn run(args: InvalidateArgs) -> Result<(), BoxError> {
    let bulk = Bulk {
        operation: "invalidate",
        done: "invalidated",
        permission: "invalidate",
        batch_size: 5000,
    };
    bulk.run(&args.keys, &args.remote, &args.output).await
}

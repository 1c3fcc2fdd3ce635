//! `snowshed setup`.

use std::path::PathBuf;

use snowshed::BoxError;
use snowshed_server::Config;

use crate::deadline::Deadline;
use crate::output::{one_line, print};

/// Print the SQL that prepares a database for `follow`
///
/// It changes nothing itself. Run the SQL as an administrator; it is safe to run twice, and must be run
/// again when a cache starts to read another table.
#[derive(clap::Args)]
#[command(after_help = r#"Example:
  snowshed setup --config snowshed.toml | psql -v ON_ERROR_STOP=1 "$ADMIN_URL"
  snowshed setup --config snowshed.toml | mysql -u root -p"#)]
pub struct SetupArgs {
    /// The config file
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
    /// Which origin, if several are followed
    #[arg(long, value_name = "NAME")]
    origin: Option<String>,
    #[command(flatten)]
    deadline: Deadline,
}

pub async fn run(args: SetupArgs) -> Result<(), BoxError> {
    let config = Config::read(&args.config)?;
    let origins = config.origins.iter();
    let chosen =
        origins.filter(|origin| args.origin.as_ref().is_none_or(|name| *name == origin.name));
    let followed: Vec<_> =
        chosen.filter_map(|origin| Some((origin.name.as_str(), origin.follow.as_ref()?))).collect();
    match followed[..] {
        [(_, follow)] => {
            let sql = args.deadline.run(follow.follower.setup()).await;
            print(&sql.map_err(|error| one_line(&follow.place.error(error).to_string()))?)
        }
        [] => {
            let named = args.origin.map(|name| format!(" named {name:?}")).unwrap_or_default();
            Err(format!("no origin{named} has `follow = true` and a cache that follows it").into())
        }
        _ => {
            let names: Vec<_> = followed.iter().map(|(name, _)| *name).collect();
            Err(format!(
                "each database has its own SQL; give --origin, one of {}",
                names.join(", ")
            )
            .into())
        }
    }
}

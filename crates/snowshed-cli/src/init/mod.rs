//! `snowshed init`.

mod cache;
mod secrets;

use std::fmt;

use serde::Serialize;
use snowshed::BoxError;
use snowshed_origins::{DatabaseFollower, Kind, Origin, Table, anchor_url};
use snowshed_server::CLIENT_URL;

use self::cache::{Cache, Names, quoted};
use crate::deadline::Deadline;
use crate::output::{Output, counted, one_line, progress};

const UNFOLLOWED: &str = "\
# A row that changes is served as it was for up to `ttl` (5 minutes), unless its writer sends
# `DEL CACHE:KEY`. A key that was read before its row existed stays absent for up to `absent_ttl`
# (30 seconds). Once writers send DEL after each INSERT too, switch on the `filter` lines: reads of
# rows that don't exist then stop short of the database. Or run `snowshed init --follow`, for a
# config that needs no DEL.
";

const FOLLOWED: &str = "\
# snowshed reads the database's log, so writers send no DEL. `snowshed setup --config FILE` prints the
# SQL that the database needs for that.
";

const FLEET: &str = r#"# To run more than one node, give them all one Redis.
# [store]
# url = "redis://127.0.0.1:6379"

# To listen beyond this machine, name a caller.
# [server]
# resp = "0.0.0.0:6380"
# http = "0.0.0.0:8380"
# [caller.app]
# token = "${APP_TOKEN}"
# can = ["read", "invalidate"]
"#;

const CLIENT_CONFIG: &str = r#"# The application loads these values itself: `SHED.CLAIM page:KEY` gives the value, or a token to one
# caller, who sends `SHED.FILL TOKEN VALUE`.
[origin.app]
url = "client://"

[cache.page]
origin = "app"
"#;

const ZONE_COMMENT: &str = "\
# The zone of times that have none. This is the database's; many frameworks write UTC whatever that is.";

/// Read a database's tables and print a working config
///
/// Each table with a primary key becomes a cache. Columns that look like secrets are left out. A URL
/// with a password is never copied: the config names the environment variable that holds it.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  snowshed init sqlite://shop.db > snowshed.toml && snowshed serve --config snowshed.toml

  export DATABASE_URL=postgres://app:PASSWORD@db/shop
  snowshed init > snowshed.toml && snowshed serve --config snowshed.toml")]
pub struct InitArgs {
    /// A postgres://, mysql:// or sqlite:// URL; or client://, for values that the application loads
    #[arg(env = "DATABASE_URL", hide_env_values = true)]
    url: String,
    /// Only this table; may be repeated
    #[arg(long = "table", short, value_name = "NAME")]
    tables: Vec<String>,
    /// Follow the database's log, so that writers send no DEL, and turn the filters on
    #[arg(long)]
    follow: bool,
    #[command(flatten)]
    deadline: Deadline,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Draft {
    config: String,
    caches: Vec<Cache>,
    skipped: Vec<Skipped>,
    /// The environment variable that must hold the URL.
    variable: Option<String>,
}

#[derive(Serialize)]
struct Skipped {
    table: String,
    reason: String,
}

pub async fn run(args: InitArgs) -> Result<(), BoxError> {
    if args.url.trim().eq_ignore_ascii_case(CLIENT_URL) {
        note("Wrote 1 cache. Load a key with: redis-cli -p 6380 SHED.CLAIM page:home");
        let (config, caches, skipped) = (CLIENT_CONFIG.into(), Vec::new(), Vec::new());
        return args.output.print(&Draft { config, caches, skipped, variable: None });
    }
    // A config reads a relative path from its own folder, and nobody knows where it will be saved.
    let url = anchor_url(args.url.trim(), &std::env::current_dir()?);
    let origin = Origin::from_url(&url)?;
    if origin.kind() == Kind::Http {
        return Err("an HTTP service lists no tables; write its config by hand, with `path`".into());
    }
    if args.follow {
        // What is wrong with the whole server must not be taken for each table's fault.
        args.deadline.run(DatabaseFollower::new(&origin)?.setup()).await?;
    }
    let (caches, skipped) = caches(&origin, &args).await?;
    for Skipped { table, reason } in &skipped {
        note(&format!("Skipped `{table}`: {reason}."));
    }
    let Some(first) = caches.first() else {
        return Err(format!("{origin} has no readable table that can be a cache").into());
    };
    for cache in &caches {
        cache.notes().for_each(|text| note(&format!("{}: {text}.", cache.name)));
    }
    note(&format!("Wrote {}. Read one with: {}", counted(caches.len(), "cache"), first.example()));

    let needs_variable = origin.kind() != Kind::Sqlite && secrets::has_password(&url);
    let variable = needs_variable.then(|| variable_for(&url));
    let url = variable.as_ref().map_or_else(|| quoted(&url), |name| format!("\"${{{name}}}\""));
    let (head, name) =
        (if args.follow { FOLLOWED } else { UNFOLLOWED }, one_line(&origin.to_string()));
    let mut config = format!("{head}\n{FLEET}\n# {name}\n[origin.db]\nurl = {url}\n");
    if args.follow {
        config += "follow = true\n";
    }
    if args.follow && origin.kind() != Kind::Sqlite {
        note("Next, run the SQL that `snowshed setup --config FILE` prints, as an administrator.");
    }
    if let Some(zone) = args.deadline.run(origin.timezone()).await? {
        config += &format!("{ZONE_COMMENT}\ntimezone = {}\n", quoted(&zone));
    }
    config.extend(caches.iter().map(|cache| format!("\n{cache}")));
    args.output.print(&Draft { config, caches, skipped, variable })
}

async fn caches(origin: &Origin, args: &InitArgs) -> Result<(Vec<Cache>, Vec<Skipped>), BoxError> {
    let spinner = progress(None).with_message("reading the tables");
    let tables = chosen(args.deadline.run(origin.tables()).await?, &args.tables)?;
    drop(spinner);
    let bar = progress(Some(tables.len() as u64));
    let (mut names, mut caches, mut skipped) = (Names::new(&tables), Vec::new(), Vec::new());
    for table in bar.wrap_iter(tables.iter()) {
        bar.set_message(one_line(&table.name));
        match args.deadline.run(Cache::new(origin, table, names.of(table), args.follow)).await {
            Ok(cache) => caches.push(cache),
            Err(error) => {
                skipped.push(Skipped { table: table.name.clone(), reason: error.to_string() })
            }
        }
    }
    Ok((caches, skipped))
}

fn chosen(mut tables: Vec<Table>, wanted: &[String]) -> Result<Vec<Table>, BoxError> {
    if let Some(name) = wanted.iter().find(|name| tables.iter().all(|table| table.name != **name)) {
        return Err(format!("this user can see no table {name:?}").into());
    }
    tables.retain(|table| wanted.is_empty() || wanted.contains(&table.name));
    Ok(tables)
}

/// The variable that already holds `url`, or else one that holds no other database's.
fn variable_for(url: &str) -> String {
    let usual = ["DATABASE_URL", "SNOWSHED_DATABASE_URL"].map(String::from);
    let all = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let is_plain = |name: &String| {
        name != "_" && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let holds_url = |name: &String| std::env::var(name).is_ok_and(|value| value.trim() == url);
    if let Some(name) = usual.clone().into_iter().chain(all).filter(is_plain).find(holds_url) {
        note(&format!("The URL has a password, so the config reads it from {name}, which is set."));
        return name;
    }
    let numbered = (2..).map(|number| format!("SNOWSHED_DATABASE_URL_{number}"));
    let name = usual.into_iter().chain(numbered).find(|name| std::env::var_os(name).is_none());
    let name = name.expect("the environment is finite");
    note("The URL has a password, so it is not in the config. Before `snowshed serve`, run:");
    note(&format!("  export {name}='THE URL THAT YOU GAVE TO INIT'"));
    name
}

fn note(text: &str) {
    eprintln!("{}", one_line(text));
}

impl fmt::Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.config)
    }
}

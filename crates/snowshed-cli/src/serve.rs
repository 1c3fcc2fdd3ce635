//! `snowshed serve`.

use std::io::Write;
use std::path::PathBuf;

use snowshed::BoxError;
use snowshed_server::{Config, Demo, Server};
use tokio::runtime::Builder;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Serve RESP and HTTP until SIGTERM or SIGINT, then drain and leave the fleet. SIGHUP reloads the config
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct ServeArgs {
    /// The config file
    #[arg(long, short, value_name = "FILE", group = "what")]
    config: Option<PathBuf>,
    /// Serve a generated SQLite shop, with no Redis and no set-up
    #[arg(long, group = "what")]
    demo: bool,
    /// The RESP port, in place of the config's or 6380; 0 takes a free one
    #[arg(long, value_name = "PORT")]
    resp_port: Option<u16>,
    /// The HTTP port, in place of the config's or 8380; 0 takes a free one
    #[arg(long, value_name = "PORT")]
    http_port: Option<u16>,
}

pub fn run(args: ServeArgs) -> Result<(), BoxError> {
    // SIGHUP must not kill a node that is still reading its config. The listener outlasts this runtime.
    let hangup = (Builder::new_current_thread().enable_io().build()?)
        .block_on(async { signal(SignalKind::hangup()) })?;
    let config = args.config.as_deref().map(Config::read).transpose()?;
    let mut runtime = Builder::new_multi_thread();
    if let Some(config) = &config {
        crate::log::set_format(config.server.log);
        runtime.worker_threads(config.server.threads);
    }
    let runtime = runtime.enable_all().build()?;
    let served = runtime.block_on(serve(&args, config, hangup));
    // A query that is still running must not hold up the exit.
    runtime.shutdown_background();
    served
}

async fn serve(
    args: &ServeArgs,
    config: Option<Config>,
    mut hangup: Signal,
) -> Result<(), BoxError> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (mut config, demo) = match config {
        Some(config) => (config, None),
        None => {
            let demo = Demo::create().await?;
            (demo.config()?, Some(demo))
        }
    };
    let ports = &mut config.server;
    ports.resp.set_port(args.resp_port.unwrap_or(ports.resp.port()));
    ports.http.set_port(args.http_port.unwrap_or(ports.http.port()));

    let server = Server::start(config).await?;
    if let Some(demo) = &demo {
        server.shed().ready().await?;
        // A closed pipe is no reason to stop serving.
        let _ = std::io::stdout().write_all(tour(&server, demo).as_bytes());
    }
    let reloads = async {
        while hangup.recv().await.is_some() {
            // The server logs how it ended.
            let _ = server.reload().await;
        }
    };
    // Ctrl-C comes from a person, who has no load balancer to wait for.
    let is_from_a_person = tokio::select! {
        _ = terminate.recv() => false,
        _ = interrupt.recv() => true,
        () = reloads => false,
    };
    let stop = async {
        if !is_from_a_person {
            server.withdraw().await;
        }
        server.shutdown().await;
    };
    tokio::select! {
        () = stop => return Ok(()),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Err("stopped by a second signal, before draining had ended".into())
}

fn tour(server: &Server, demo: &Demo) -> String {
    let cli = format!("redis-cli -p {}", server.resp_addr().port());
    let (http, database, config) = (server.http_addr(), demo.database(), demo.config_file());
    let (database, config) = (database.display(), config.display());
    format!(
        "
The demo shop is open, with 100,000 products. In another terminal, try:

  # One query loads a row. After that it comes from memory.
  {cli} GET product:42
  {cli} MGET product:1 product:2 product:3
  curl -i http://{http}/v1/product/42

  # Ask where a key is held, and how old it is.
  {cli} SHED.INSPECT product:42

  # Rows that don't exist. The key rule turns the first two away. The filter turns
  # away keys like the third, but lets five a second through as spot checks, in case
  # it hides a row. So on a quiet server this one does reach the database.
  {cli} MGET product:-10 product:tea product:7654321

  # Write to the database. It is followed, so the change shows with no DEL.
  sqlite3 {database} 'UPDATE products SET price = 1 WHERE id = 42'
  {cli} SHED.SYNC    # optional: waits until it does
  {cli} GET product:42

  # The rates of accounts 1 to 1000 change on the minute, all at once.
  {cli} -r -1 -i 1 GET rate:7

Status page: http://{http}/
Config:      {config}
Ctrl-C stops the demo and deletes its files.
"
    )
}

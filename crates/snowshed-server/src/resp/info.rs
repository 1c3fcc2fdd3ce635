//! The commands that clients send about the server.

use std::sync::atomic::Ordering::Relaxed;

use super::command::{Command, REDIS_VERSION, TABLE, keyword, unknown_subcommand};
use super::parser::Args;
use super::session::Session;
use crate::app::VERSION;

pub fn commands(session: &mut Session<'_>, mut args: Args<'_>) -> Result<(), String> {
    match args.next().map(keyword).as_deref() {
        Some("count") => session.replies.integer(TABLE.len()),
        Some("docs") => session.replies.map(0),
        Some("list") => {
            session.replies.array(TABLE.len());
            TABLE.iter().for_each(|(name, ..)| session.replies.bulk(name));
        }
        None | Some("info") if args.len() == 0 => {
            session.replies.array(TABLE.len());
            TABLE.iter().for_each(|row| describe(session, row));
        }
        Some("info") if args.len() <= 1000 => {
            session.replies.array(args.len());
            for name in args.map(keyword) {
                match TABLE.iter().find(|row| row.0 == name) {
                    Some(row) => describe(session, row),
                    None => session.replies.nil(),
                }
            }
        }
        other => return Err(unknown_subcommand("command", other.unwrap_or_default())),
    }
    Ok(())
}

fn describe(session: &mut Session<'_>, &(name, arity, command): &(&str, isize, Command)) {
    let (first, last) = command.key_positions();
    let reads = matches!(command, Command::Get | Command::Mget | Command::Exists);
    session.replies.array(10);
    session.replies.bulk(name);
    session.replies.integer(arity);
    session.replies.array(1);
    session.replies.status(match first {
        0 => "fast",
        _ if reads => "readonly",
        _ => "write",
    });
    [first, last, first].into_iter().for_each(|position| session.replies.integer(position));
    // Categories, tips, key specifications and subcommands.
    (0..4).for_each(|_| session.replies.array(0));
}

pub fn config(session: &mut Session<'_>, mut args: Args<'_>) -> Result<(), String> {
    let subcommand = keyword(args.next().unwrap_or_default());
    if subcommand != "get" || args.len() == 0 {
        return Err(unknown_subcommand("config", &subcommand));
    }
    let mut settings = vec![
        ("appendonly", "no".to_owned()),
        ("databases", "1".to_owned()),
        ("maxclients", session.app.max_connections.to_string()),
        ("maxmemory", session.app.shed.status().memory_limit.to_string()),
        ("save", String::new()),
        ("timeout", "0".to_owned()),
    ];
    settings.retain(|(name, _)| {
        args.clone().map(keyword).any(|pattern| match pattern.split_once('*') {
            Some((start, end)) => name.starts_with(start) && name.ends_with(end),
            None => *name == pattern,
        })
    });
    session.replies.map(settings.len());
    for (name, value) in settings {
        session.replies.bulk(name);
        session.replies.bulk(value);
    }
    Ok(())
}

pub fn info(session: &mut Session<'_>, args: Args<'_>) {
    let (app, status) = (session.app, session.app.shed.status());
    let sections = [
        format!(
            "Server\nredis_version:{REDIS_VERSION}\nredis_mode:standalone\n\
             snowshed_version:{VERSION}\nprocess_id:{}\nuptime_in_seconds:{}",
            std::process::id(),
            app.started.elapsed().as_secs()
        ),
        format!(
            "Clients\nconnected_clients:{}\nmaxclients:{}",
            app.resp.open.load(Relaxed),
            app.max_connections
        ),
        format!("Memory\nused_memory:{}\nmaxmemory:{}", status.memory_used, status.memory_limit),
        "Persistence\nloading:0".to_owned(),
        "Replication\nrole:master\nconnected_slaves:0".to_owned(),
        "Cluster\ncluster_enabled:0".to_owned(),
        format!("Fleet\nattached:{}\nnodes:{}", u8::from(status.attached), status.nodes),
    ];
    let is_asked = |title: &str| {
        args.len() == 0
            || args.clone().map(keyword).any(|name| {
                title.eq_ignore_ascii_case(&name)
                    || matches!(name.as_str(), "all" | "default" | "everything")
            })
    };
    let asked: Vec<_> = (sections.iter())
        .filter(|section| section.lines().next().is_some_and(is_asked))
        .map(|section| format!("# {section}\n"))
        .collect();
    session.replies.bulk(asked.join("\n").replace('\n', "\r\n"));
}

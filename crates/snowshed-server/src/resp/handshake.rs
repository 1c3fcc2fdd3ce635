//! The commands that clients send about the connection and the server.

use std::sync::atomic::Ordering::Relaxed;

use super::command::{Command, TABLE, shown, wrong_arity};
use super::parser::Args;
use super::session::Session;
use crate::app::VERSION;

/// The Redis whose protocol clients may assume.
const REDIS_VERSION: &str = "7.0.0";
const NAME_BYTES: usize = 1024;

impl Session<'_> {
    pub fn auth(&mut self, mut args: Args<'_>) -> Result<(), String> {
        match (args.next(), args.next(), args.next()) {
            (Some(_), None, _) if self.app.callers.anyone().is_some() => {
                return Err("ERR AUTH <password> called without any password configured \
                            for the default user: this server has no callers"
                    .into());
            }
            (Some(token), None, _) => self.log_in(b"default", token)?,
            (Some(name), Some(token), None) => self.log_in(name, token)?,
            _ => return Err(wrong_arity("auth")),
        }
        self.replies.status("OK");
        Ok(())
    }

    fn log_in(&mut self, name: &[u8], token: &[u8]) -> Result<(), String> {
        let name = Some(name).filter(|name| *name != b"default");
        if name.is_some() || self.app.callers.anyone().is_none() {
            let identity = self.app.callers.authenticate(name, token);
            self.identity = Some(identity.map_err(|denied| format!("WRONGPASS {denied}"))?);
        }
        Ok(())
    }

    pub fn hello(&mut self, mut args: Args<'_>) -> Result<(), String> {
        let resp3 = match args.next() {
            None => self.replies.resp3,
            Some(b"2") => false,
            Some(b"3") => true,
            Some(_) => return Err("NOPROTO unsupported protocol version".into()),
        };
        let syntax = "ERR Syntax error in HELLO";
        let mut name = None;
        while let Some(option) = args.next() {
            match keyword(option).as_str() {
                "auth" => self.log_in(args.next().ok_or(syntax)?, args.next().ok_or(syntax)?)?,
                "setname" => name = Some(args.next().ok_or(syntax)?),
                _ => return Err(syntax.into()),
            }
        }
        self.identity()?;
        name.map_or(Ok(()), |name| self.set_name(name))?;

        let replies = &mut self.replies;
        replies.resp3 = resp3;
        replies.map(7);
        for word in ["server", "redis", "version", REDIS_VERSION, "proto"] {
            replies.bulk(word);
        }
        replies.integer(2 + u8::from(resp3));
        replies.bulk("id");
        replies.integer(self.id);
        for word in ["mode", "standalone", "role", "master", "modules"] {
            replies.bulk(word);
        }
        replies.array(0);
        Ok(())
    }

    pub fn quit(&mut self) {
        self.has_quit = true;
        self.replies.status("OK");
    }

    pub fn ping(&mut self, mut args: Args<'_>) -> Result<(), String> {
        match (args.next(), args.next()) {
            (None, _) => self.replies.status("PONG"),
            (Some(message), None) => self.replies.bulk(message),
            _ => return Err(wrong_arity("ping")),
        }
        Ok(())
    }

    pub fn select(&mut self, database: &[u8]) -> Result<(), String> {
        if database != b"0" {
            return Err("ERR DB index is out of range".into());
        }
        self.replies.status("OK");
        Ok(())
    }

    pub fn client(&mut self, mut args: Args<'_>) -> Result<(), String> {
        match (keyword(args.next().unwrap_or_default()).as_str(), args.next(), args.len()) {
            ("id", None, _) => self.replies.integer(self.id),
            ("getname", None, _) if self.name.is_empty() => self.replies.nil(),
            ("getname", None, _) => self.replies.bulk(&self.name),
            ("setname", Some(name), 0) => {
                self.set_name(name)?;
                self.replies.status("OK");
            }
            ("setinfo", Some(_), 1) | ("no-evict" | "no-touch", Some(_), 0) => {
                self.replies.status("OK");
            }
            ("info" | "list", None, _) => {
                let (id, name, user) = (self.id, self.name.escape_ascii(), self.identity()?.name());
                let resp = 2 + u8::from(self.replies.resp3);
                self.replies.bulk(format!("id={id} name={name} db=0 user={user} resp={resp}\n"));
            }
            (other, ..) => return Err(unknown_subcommand("client", other)),
        }
        Ok(())
    }

    fn set_name(&mut self, name: &[u8]) -> Result<(), String> {
        if name.len() > NAME_BYTES || !name.iter().all(u8::is_ascii_graphic) {
            return Err(format!("ERR a client name is at most {NAME_BYTES} visible characters"));
        }
        self.name = name.to_vec();
        Ok(())
    }

    pub fn commands(&mut self, mut args: Args<'_>) -> Result<(), String> {
        match args.next().map(keyword).as_deref() {
            Some("count") => self.replies.integer(TABLE.len()),
            Some("docs") => self.replies.map(0),
            Some("list") => {
                self.replies.array(TABLE.len());
                TABLE.iter().for_each(|(name, ..)| self.replies.bulk(name));
            }
            None | Some("info") if args.len() == 0 => {
                self.replies.array(TABLE.len());
                TABLE.iter().for_each(|row| self.describe(row));
            }
            Some("info") if args.len() <= 1000 => {
                self.replies.array(args.len());
                for name in args.map(keyword) {
                    match TABLE.iter().find(|row| row.0 == name) {
                        Some(row) => self.describe(row),
                        None => self.replies.nil(),
                    }
                }
            }
            other => return Err(unknown_subcommand("command", other.unwrap_or_default())),
        }
        Ok(())
    }

    fn describe(&mut self, &(name, arity, command): &(&str, isize, Command)) {
        let (first, last) = command.key_positions();
        let reads = matches!(command, Command::Get | Command::Mget | Command::Exists);
        self.replies.array(10);
        self.replies.bulk(name);
        self.replies.integer(arity);
        self.replies.array(1);
        self.replies.status(match first {
            0 => "fast",
            _ if reads => "readonly",
            _ => "write",
        });
        [first, last, first].into_iter().for_each(|position| self.replies.integer(position));
        // Categories, tips, key specifications and subcommands.
        (0..4).for_each(|_| self.replies.array(0));
    }

    pub fn config(&mut self, mut args: Args<'_>) -> Result<(), String> {
        let subcommand = keyword(args.next().unwrap_or_default());
        if subcommand != "get" || args.len() == 0 {
            return Err(unknown_subcommand("config", &subcommand));
        }
        let mut settings = vec![
            ("appendonly", "no".to_owned()),
            ("databases", "1".to_owned()),
            ("maxclients", self.app.max_connections.to_string()),
            ("maxmemory", self.app.shed.status().memory_limit.to_string()),
            ("save", String::new()),
            ("timeout", "0".to_owned()),
        ];
        settings.retain(|(name, _)| {
            args.clone().map(keyword).any(|pattern| match pattern.split_once('*') {
                Some((start, end)) => name.starts_with(start) && name.ends_with(end),
                None => *name == pattern,
            })
        });
        self.replies.map(settings.len());
        for (name, value) in settings {
            self.replies.bulk(name);
            self.replies.bulk(value);
        }
        Ok(())
    }

    pub fn info(&mut self, args: Args<'_>) {
        let (app, status) = (self.app, self.app.shed.status());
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
            format!(
                "Memory\nused_memory:{}\nmaxmemory:{}",
                status.memory_used, status.memory_limit
            ),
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
        self.replies.bulk(asked.join("\n").replace('\n', "\r\n"));
    }
}

fn keyword(word: &[u8]) -> String {
    shown(word).to_ascii_lowercase()
}

fn unknown_subcommand(command: &str, subcommand: &str) -> String {
    format!("ERR unknown subcommand or wrong number of arguments for '{command} {subcommand}'")
}

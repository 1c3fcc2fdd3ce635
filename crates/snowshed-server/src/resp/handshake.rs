//! The commands that clients send about their own connection.

use super::command::{REDIS_VERSION, keyword, unknown_subcommand, wrong_arity};
use super::parser::Args;
use super::session::{Login, Session};

const NAME_BYTES: usize = 1024;

pub async fn auth(session: &mut Session<'_>, mut args: Args<'_>) -> Result<(), String> {
    match (args.next(), args.next(), args.next()) {
        (Some(_), None, _) if session.app.callers.anyone().is_some() => {
            return Err("ERR AUTH <password> called without any password configured \
                            for the default user: this server has no callers"
                .into());
        }
        (Some(token), None, _) => log_in(session, b"default", token).await?,
        (Some(name), Some(token), None) => log_in(session, name, token).await?,
        _ => return Err(wrong_arity("auth")),
    }
    session.replies.status("OK");
    Ok(())
}

async fn log_in(session: &mut Session<'_>, name: &[u8], token: &[u8]) -> Result<(), String> {
    let name = Some(name).filter(|name| *name != b"default");
    if name.is_some() || session.app.callers.anyone().is_none() {
        session.app.callers.learn_key_of(token).await;
        let identity = session.app.callers.authenticate(name, token);
        session.identity = Some(identity.map_err(|denied| format!("WRONGPASS {denied}"))?);
        session.login = Some(Box::new(Login { caller: name.map(Vec::from), token: token.into() }));
    }
    Ok(())
}

pub async fn hello(session: &mut Session<'_>, mut args: Args<'_>) -> Result<(), String> {
    let resp3 = match args.next() {
        None => session.replies.resp3,
        Some(b"2") => false,
        Some(b"3") => true,
        Some(_) => return Err("NOPROTO unsupported protocol version".into()),
    };
    let syntax = "ERR Syntax error in HELLO";
    let mut name = None;
    while let Some(option) = args.next() {
        match keyword(option).as_str() {
            "auth" => {
                log_in(session, args.next().ok_or(syntax)?, args.next().ok_or(syntax)?).await?
            }
            "setname" => name = Some(args.next().ok_or(syntax)?),
            _ => return Err(syntax.into()),
        }
    }
    session.identity()?;
    name.map_or(Ok(()), |name| set_name(session, name))?;

    let replies = &mut session.replies;
    replies.resp3 = resp3;
    replies.map(7);
    for word in ["server", "redis", "version", REDIS_VERSION, "proto"] {
        replies.bulk(word);
    }
    replies.integer(2 + u8::from(resp3));
    replies.bulk("id");
    replies.integer(session.id);
    for word in ["mode", "standalone", "role", "master", "modules"] {
        replies.bulk(word);
    }
    replies.array(0);
    Ok(())
}

pub fn quit(session: &mut Session<'_>) {
    session.has_quit = true;
    session.replies.status("OK");
}

pub fn ping(session: &mut Session<'_>, mut args: Args<'_>) -> Result<(), String> {
    match (args.next(), args.next()) {
        (None, _) => session.replies.status("PONG"),
        (Some(message), None) => session.replies.bulk(message),
        _ => return Err(wrong_arity("ping")),
    }
    Ok(())
}

pub fn select(session: &mut Session<'_>, database: &[u8]) -> Result<(), String> {
    if database != b"0" {
        return Err("ERR DB index is out of range".into());
    }
    session.replies.status("OK");
    Ok(())
}

pub fn client(session: &mut Session<'_>, mut args: Args<'_>) -> Result<(), String> {
    match (keyword(args.next().unwrap_or_default()).as_str(), args.next(), args.len()) {
        ("id", None, _) => session.replies.integer(session.id),
        ("getname", None, _) if session.name.is_empty() => session.replies.nil(),
        ("getname", None, _) => session.replies.bulk(&session.name),
        ("setname", Some(name), 0) => {
            set_name(session, name)?;
            session.replies.status("OK");
        }
        ("setinfo", Some(_), 1) | ("no-evict" | "no-touch", Some(_), 0) => {
            session.replies.status("OK");
        }
        ("info" | "list", None, _) => {
            let (id, name, user) =
                (session.id, session.name.escape_ascii(), session.identity()?.name());
            let resp = 2 + u8::from(session.replies.resp3);
            session.replies.bulk(format!("id={id} name={name} db=0 user={user} resp={resp}\n"));
        }
        (other, ..) => return Err(unknown_subcommand("client", other)),
    }
    Ok(())
}

fn set_name(session: &mut Session<'_>, name: &[u8]) -> Result<(), String> {
    if name.len() > NAME_BYTES || !name.iter().all(u8::is_ascii_graphic) {
        return Err(format!("ERR a client name is at most {NAME_BYTES} visible characters"));
    }
    session.name = name.to_vec();
    Ok(())
}

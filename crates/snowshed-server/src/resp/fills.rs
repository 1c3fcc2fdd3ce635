//! `SHED.FILL`, `SHED.ABSENT` and `SHED.FAIL`, with which a client ends its load. Each takes effect at
//! once, and its reply waits in the session's batch.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use futures_util::future::ready;
use snowshed::{Loaded, check_tags};

use super::access;
use super::command::{keyword, shortened};
use super::parser::Args;
use super::replies::PendingReply;
use super::session::Session;
use crate::body::Body;
use crate::callers::Permission;
use crate::limits::FAILURE_BYTES;
use crate::load_tokens::{Load, LoadToken};

/// `token value [TAGS tag…]`
pub fn fill(session: &mut Session<'_>, mut args: Args<'_>) -> Result<(), String> {
    let (token, value) = (args.next().unwrap_or_default(), args.next().unwrap_or_default());
    store(session, token, Some(value), args)
}

/// `token [TAGS tag…]`
pub fn absent(session: &mut Session<'_>, mut args: Args<'_>) -> Result<(), String> {
    store(session, args.next().unwrap_or_default(), None, args)
}

/// `token message`
pub fn fail(session: &mut Session<'_>, mut args: Args<'_>) -> Result<(), String> {
    let (token, message) = (args.next().unwrap_or_default(), args.next().unwrap_or_default());
    let message = String::from_utf8_lossy(&message[..message.len().min(FAILURE_BYTES)]);
    // It goes to the log too.
    let message = message.replace(char::is_control, " ");
    match take(session, token, |_| Ok(()))? {
        Some(Load { guard, .. }) => reply_with(session, guard.fail(message)),
        None => reply_with(session, ready(false)),
    }
    Ok(())
}

fn store(
    session: &mut Session<'_>,
    token: &[u8],
    value: Option<&[u8]>,
    options: Args<'_>,
) -> Result<(), String> {
    let mut tags = given_tags(options)?;
    let complete_tags = |Load { route, key, .. }: &Load| {
        tags.extend(route.tags_of_key(key).map_err(|error| format!("ERR {error}"))?);
        tags.sort_unstable();
        tags.dedup();
        check_tags(&tags).map_err(|error| format!("ERR {error}"))
    };
    let Some(Load { guard, .. }) = take(session, token, complete_tags)? else {
        reply_with(session, ready(false));
        return Ok(());
    };
    let loaded = Loaded::from(value.map(Body::new));
    reply_with(session, guard.fill(if tags.is_empty() { loaded } else { loaded.tagged(tags) }));
    Ok(())
}

fn given_tags(mut options: Args<'_>) -> Result<Vec<Vec<u8>>, String> {
    if let Some(option) = options.next().filter(|option| keyword(option) != "tags") {
        return Err(format!("ERR syntax error: expected TAGS, not '{}'", shortened(option)));
    }
    Ok(options.map(<[u8]>::to_vec).collect())
}

/// Uses the token up, if it is known, the caller may fill its cache, and `check` passes.
fn take(
    session: &Session<'_>,
    token: &[u8],
    check: impl FnOnce(&Load) -> Result<(), String>,
) -> Result<Option<Load>, String> {
    access::permit_somewhere(session, Permission::Fill)?;
    let Some(token) = LoadToken::parse(token) else { return Ok(None) };
    session.app.load_tokens.take(token, |load| {
        access::permit_fill(session, load)?;
        check(load)
    })
}

fn reply_with<'a>(session: &mut Session<'a>, counted: impl Future<Output = bool> + Send + 'a) {
    let refused = &session.app.load_tokens.refused;
    let counted = counted.inspect(|&counted| _ = refused.fetch_add(u64::from(!counted), Relaxed));
    session.replies.pending(PendingReply::Filled(session.fills.len()));
    session.fills.push(counted.boxed());
}

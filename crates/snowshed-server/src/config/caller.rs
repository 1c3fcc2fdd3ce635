//! The `caller.NAME` tables.

use std::sync::Arc;

use snowshed::MissBudget;
use snowshed_origins::Download;

use super::cache::CacheConfig;
use super::reader::{Result, Setting, Table};
use crate::callers::{Caller, Credential, Digest, Jwt, KeySet, Permission, SigningKeys};
use crate::limits::TOKEN_BYTES;

type Callers = Vec<(Credential, Caller)>;

/// Also gives the keys of each `jwks_url`, which are those in `last` where that has the URL.
pub fn read_all(
    tables: &[(&str, Setting)],
    caches: &[CacheConfig],
    last: &[Arc<KeySet>],
) -> Result<(Callers, Vec<Arc<KeySet>>)> {
    let (mut callers, mut key_sets) = (Callers::new(), Vec::<Arc<KeySet>>::new());
    let mut key_set = |url: Download| {
        if let Some(shared) = key_sets.iter().find(|keys| keys.url == url) {
            return shared.clone();
        }
        let kept = last.iter().find(|keys| keys.url == url).cloned();
        let keys = kept.unwrap_or_else(|| KeySet::new(url).into());
        key_sets.push(keys.clone());
        keys
    };
    for (name, setting) in tables {
        let table = setting.table(&["token", "jwt", "can", "caches", "misses_per_second"])?;
        let credential = credential(&table, &mut key_set)?;
        let twin = callers.iter().find(|(other, _)| match (other, &credential) {
            (Credential::Token(other), Credential::Token(token)) => other == token,
            _ => false,
        });
        if let Some((_, twin)) = twin {
            let cause = format!("caller `{}` has the same token", twin.name);
            return Err(table.need("token")?.error(cause));
        }
        callers.push((credential, caller(name, &table, caches)?));
    }
    Ok((callers, key_sets))
}

fn caller(name: &str, table: &Table, caches: &[CacheConfig]) -> Result<Caller> {
    let permission = |item: &Setting| item.choice("permission", &Permission::ALL);
    Ok(Caller {
        name: name.into(),
        can: table.get("can", |list| list.list(permission))?.unwrap_or(vec![Permission::Read]),
        caches: open_caches(table, caches)?,
        misses: (table.get("misses_per_second", |n| n.number(1..=10_000_000))?)
            .map(MissBudget::per_second),
    })
}

/// A caller with `bind` has only caches whose key has each bound part, since the others hold every tenant's rows.
fn open_caches(table: &Table, caches: &[CacheConfig]) -> Result<Option<Vec<bool>>> {
    let bind = table.whole.at(&["jwt", "bind"]);
    let parts = bind.as_ref().map(Setting::entries).transpose()?.unwrap_or_default();
    let missing_part = |cache: &CacheConfig| {
        let mut parts = parts.iter().map(|(part, _)| *part);
        parts.find(|part| !cache.key.names().iter().flatten().any(|name| name == part))
    };
    let names: Vec<_> = caches.iter().map(|cache| cache.name.as_str()).zip(0..).collect();
    let listed = |item: &Setting| {
        let index: usize = item.choice("cache", &names)?;
        match missing_part(&caches[index]) {
            Some(part) => Err(item.error(format_args!(
                "the key of `{}` has no part named `{}`, which `bind` needs",
                caches[index].name,
                part.escape_debug()
            ))),
            None => Ok(index),
        }
    };
    if let Some(listed) = table.get("caches", |list| list.list(listed))? {
        return Ok(Some((0..caches.len()).map(|index| listed.contains(&index)).collect()));
    }
    let Some(bind) = bind else { return Ok(None) };
    let open: Vec<_> = caches.iter().map(|cache| missing_part(cache).is_none()).collect();
    match open.contains(&true) {
        true => Ok(Some(open)),
        false => Err(bind
            .error("no cache has a key with these parts; give each a `name` in the cache's `key`")),
    }
}

fn credential(table: &Table, key_set: impl FnOnce(Download) -> Arc<KeySet>) -> Result<Credential> {
    match (table.find("token"), table.find("jwt")) {
        (Some(setting), None) => match setting.word()? {
            token if token.len() > TOKEN_BYTES || token.contains(char::is_control) => {
                Err(setting.error("a token is one line of at most 16 KiB"))
            }
            token => Ok(Credential::Token(Digest::of(token.as_bytes()))),
        },
        (None, Some(setting)) => Ok(Credential::Jwt(Box::new(jwt(setting, key_set)?))),
        _ => Err(table.whole.error("needs either `token` or `jwt`")),
    }
}

fn jwt(setting: &Setting, key_set: impl FnOnce(Download) -> Arc<KeySet>) -> Result<Jwt> {
    let table =
        setting.table(&["secret", "public_key", "jwks_url", "issuer", "audience", "bind"])?;
    let keys = match (table.find("secret"), table.find("public_key"), table.find("jwks_url")) {
        (Some(secret), None, None) if secret.word()?.contains("-----BEGIN") => {
            return Err(secret.error("is a PEM key, which belongs in `public_key`"));
        }
        (Some(secret), None, None) => {
            SigningKeys::secret(&secret.text()?).ok_or_else(|| secret.error("is empty"))?
        }
        (None, Some(key), None) => SigningKeys::public_key(&key.pem()?)
            .ok_or_else(|| key.error("holds no RSA, EC or Ed25519 public key in PEM"))?,
        (None, None, Some(url)) => SigningKeys::Published(key_set(
            Download::new(&url.word()?).map_err(|error| url.error(error))?,
        )),
        _ => return Err(setting.error("needs either `secret` or `public_key`, or else `jwks_url`")),
    };
    Ok(Jwt {
        keys,
        issuer: table.get("issuer", Setting::word)?,
        audience: table.get("audience", Setting::word)?,
        bind: table.get("bind", bind)?.unwrap_or_default(),
    })
}

fn bind(setting: &Setting) -> Result<Vec<(String, String)>> {
    match setting.entries()? {
        parts if parts.is_empty() => {
            Err(setting.error(r#"binds nothing; write { PART = "CLAIM" }"#))
        }
        parts => parts.iter().map(|(part, claim)| Ok(((*part).into(), claim.word()?))).collect(),
    }
}

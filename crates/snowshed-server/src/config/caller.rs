//! The `caller.NAME` tables.

use snowshed::MissBudget;

use super::cache::CacheConfig;
use super::reader::{Result, Setting, Table};
use crate::callers::{Caller, Credential, Digest, Jwt, Permission};
use crate::limits::TOKEN_BYTES;

pub fn read_all(
    tables: &[(&str, Setting)],
    caches: &[CacheConfig],
) -> Result<Vec<(Credential, Caller)>> {
    let mut callers: Vec<(Credential, Caller)> = Vec::new();
    for (name, setting) in tables {
        let table = setting.table(&["token", "jwt", "can", "caches", "misses_per_second"])?;
        let credential = credential(&table)?;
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
    Ok(callers)
}

fn caller(name: &str, table: &Table, caches: &[CacheConfig]) -> Result<Caller> {
    let names: Vec<_> = caches.iter().map(|cache| cache.name.as_str()).zip(0..).collect();
    let listed = table.get("caches", |list| list.list(|item| item.choice("cache", &names)))?;
    let permission = |item: &Setting| item.choice("permission", &Permission::ALL);
    Ok(Caller {
        name: name.into(),
        can: table.get("can", |list| list.list(permission))?.unwrap_or(vec![Permission::Read]),
        caches: listed
            .map(|listed| (0..caches.len()).map(|index| listed.contains(&index)).collect()),
        misses: (table.get("misses_per_second", |n| n.number(1..=10_000_000))?)
            .map(MissBudget::per_second),
    })
}

fn credential(table: &Table) -> Result<Credential> {
    match (table.find("token"), table.find("jwt")) {
        (Some(setting), None) => match setting.word()? {
            token if token.len() > TOKEN_BYTES || token.contains(char::is_control) => {
                Err(setting.error("a token is one line of at most 16 KiB"))
            }
            token => Ok(Credential::Token(Digest::of(token.as_bytes()))),
        },
        (None, Some(setting)) => Ok(Credential::Jwt(Box::new(jwt(setting)?))),
        _ => Err(table.whole.error("needs either `token` or `jwt`")),
    }
}

fn jwt(setting: &Setting) -> Result<Jwt> {
    let table = setting.table(&["secret", "public_key", "issuer", "audience"])?;
    let mut jwt = match (table.find("secret"), table.find("public_key")) {
        (Some(secret), None) if secret.word()?.contains("-----BEGIN") => {
            return Err(secret.error("is a PEM key, which belongs in `public_key`"));
        }
        (Some(secret), None) => {
            Jwt::with_secret(&secret.text()?).ok_or_else(|| secret.error("is empty"))?
        }
        (None, Some(key)) => Jwt::with_public_key(&key.pem()?)
            .ok_or_else(|| key.error("holds no RSA, EC or Ed25519 public key in PEM"))?,
        _ => return Err(setting.error("needs either `secret` or `public_key`")),
    };
    if let Some(issuer) = table.get("issuer", Setting::word)? {
        jwt.require_issuer(&issuer);
    }
    if let Some(audience) = table.get("audience", Setting::word)? {
        jwt.require_audience(&audience);
    }
    Ok(jwt)
}

//! One operation on a stream of keys. A key counts only once the node has confirmed its batch.

use std::fmt;

use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use snowshed::BoxError;
use snowshed_server::NeededPermission;

use crate::keys::{Key, KeyArgs};
use crate::output::{Output, counted, one_line, progress};
use crate::remote::{Remote, RemoteArgs};

pub struct Bulk {
    /// The last segment of the API's path.
    pub operation: &'static str,
    /// The operation's past participle.
    pub done: &'static str,
    pub permission: &'static str,
    pub batch_size: usize,
}

#[derive(Serialize)]
struct Tally<'a> {
    ok: bool,
    cache: &'a str,
    confirmed: usize,
    /// Keys that break the cache's rules.
    refused: usize,
    error: Option<String>,
    #[serde(skip)]
    first_refused: Option<String>,
    #[serde(skip)]
    done: &'static str,
}

#[derive(Deserialize)]
struct Receipt {
    keys: usize,
    refused: usize,
    #[serde(default)]
    keyless: bool,
}

impl Bulk {
    pub async fn run(
        &self,
        keys: &KeyArgs,
        remote: &RemoteArgs,
        output: &Output,
    ) -> Result<(), BoxError> {
        let mut tally = Tally {
            ok: false,
            cache: &keys.cache,
            confirmed: 0,
            refused: 0,
            error: None,
            first_refused: None,
            done: self.done,
        };
        let failure = self.send_all(keys, remote, &mut tally).await.err();
        let refusal = tally.first_refused.take().map(|first| {
            format!(
                "the cache's key rules refused {}, first {first}",
                counted(tally.refused, "key")
            )
        });
        tally.error = failure.map(|failure| failure.to_string()).or(refusal);
        tally.ok = tally.error.is_none();
        output.print(&tally)?;
        tally.error.map_or(Ok(()), |error| Err(error.into()))
    }

    async fn send_all(
        &self,
        keys: &KeyArgs,
        remote: &RemoteArgs,
        tally: &mut Tally<'_>,
    ) -> Result<(), BoxError> {
        let cache = tally.cache;
        let remote = remote
            .open(Some(NeededPermission { permission: self.permission, cache: Some(cache) }))?;
        // A wrong address, token or cache shows at once, however slow or empty the input.
        let Receipt { keyless, .. } = self.send(&remote, cache, &[]).await?;
        let mut keys = keys.open(self.batch_size, keyless)?;
        let (bar, unit) = (progress(keys.length), keys.unit);
        loop {
            bar.set_message(format!("{} {}", counted(tally.confirmed, "key"), self.done));
            let batch = keys.batch().await?;
            let (Some(first), Some(last)) = (batch.first(), batch.last()) else { return Ok(()) };
            let Receipt { refused, .. } =
                self.send(&remote, cache, &batch).await.map_err(|error| {
                    format!("nothing from {unit} {} on is confirmed: {error}", first.number)
                })?;
            tally.confirmed += batch.len() - refused;
            tally.refused += refused;
            if refused > 0 && tally.first_refused.is_none() {
                let Key { text, number, .. } = self.first_refused(&remote, cache, &batch).await?;
                tally.first_refused = Some(format!("{text:.80?} ({unit} {number})"));
            }
            bar.set_position(last.offset);
        }
    }

    async fn send(&self, remote: &Remote, cache: &str, keys: &[Key]) -> Result<Receipt, BoxError> {
        let body = serde_json::to_vec(&keys.iter().map(|key| &key.text).collect::<Vec<_>>())?;
        let reply = remote.admin(cache, self.operation, body, StatusCode::OK).await?;
        let receipt = serde_json::from_slice::<Receipt>(&reply).ok();
        let receipt = receipt.filter(|got| got.keys == keys.len() && got.refused <= got.keys);
        Ok(receipt.ok_or("the answer is not a snowshed node's receipt for these keys")?)
    }

    /// The node only counts refusals, but every operation can be repeated, so halving finds the key.
    async fn first_refused<'k>(
        &self,
        remote: &Remote,
        cache: &str,
        mut keys: &'k [Key],
    ) -> Result<&'k Key, BoxError> {
        while keys.len() > 1 {
            let (front, back) = keys.split_at(keys.len() / 2);
            keys = if self.send(remote, cache, front).await?.refused > 0 { front } else { back };
        }
        Ok(&keys[0])
    }
}

impl fmt::Display for Tally<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (keys, cache) = (counted(self.confirmed, "key"), one_line(self.cache));
        match (self.ok, self.confirmed) {
            (true, _) => writeln!(f, "{cache}: {keys} {}", self.done),
            (false, 0) => Ok(()),
            (false, _) => writeln!(f, "{cache}: only {keys} {}", self.done),
        }
    }
}

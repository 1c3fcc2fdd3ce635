//! Blobs in the store, such as pins and filter snapshots: a format byte, the xxh3 of the rest (8 bytes,
//! little endian), then the content. One that is damaged or of another format reads as missing.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use super::{Store, StoreKey};
use crate::base::Error;

/// Users' pins are stored with this byte, so it can't change without converting them.
const BLOB_FORMAT: u8 = 1;

/// The length of the format byte and the checksum.
pub const HEADER: usize = 9;

pub fn seal(content: &[u8]) -> Vec<u8> {
    [&[BLOB_FORMAT][..], &xxh3_64(content).to_le_bytes(), content].concat()
}

/// A sealed blob whose content is `value` in postcard.
pub fn seal_value(value: &impl Serialize) -> Vec<u8> {
    seal(&postcard::to_stdvec(value).expect("a blob has nothing that postcard refuses"))
}

fn open(blob: &[u8]) -> Option<&[u8]> {
    let (checksum, content) = blob.strip_prefix(&[BLOB_FORMAT])?.split_first_chunk()?;
    (xxh3_64(content) == u64::from_le_bytes(*checksum)).then_some(content)
}

pub fn open_value<T: DeserializeOwned>(blob: &[u8]) -> Option<T> {
    postcard::from_bytes(open(blob)?).ok()
}

pub async fn read_bytes(store: &dyn Store, key: &StoreKey) -> Result<Option<Vec<u8>>, Error> {
    Ok(open(&store.read_blob(key, None).await?).map(<[u8]>::to_vec))
}

pub async fn read_value<T: DeserializeOwned>(
    store: &dyn Store,
    key: &StoreKey,
) -> Result<Option<T>, Error> {
    Ok(open_value(&store.read_blob(key, None).await?))
}

pub async fn write_value(
    store: &dyn Store,
    key: &StoreKey,
    value: &impl Serialize,
    life: Duration,
) -> Result<(), Error> {
    store.write_blob(key, &seal_value(value), Some(life)).await
}

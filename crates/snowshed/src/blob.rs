//! Blobs in the store, such as pins and filter snapshots: the format byte, the xxh3 of the rest (8 bytes,
//! little endian), then the content. One that is damaged or of another format reads as missing.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use crate::Error;
use crate::node::Node;
use crate::store::{FORMAT, StoreKey};

pub(crate) const HEADER: usize = 9;

pub(crate) fn seal(content: &[u8]) -> Vec<u8> {
    [&[FORMAT][..], &xxh3_64(content).to_le_bytes(), content].concat()
}

/// A sealed blob whose content is `value` in postcard.
pub(crate) fn seal_value(value: &impl Serialize) -> Vec<u8> {
    seal(&postcard::to_stdvec(value).expect("a blob has nothing that postcard refuses"))
}

fn open(blob: &[u8]) -> Option<&[u8]> {
    let (checksum, content) = blob.strip_prefix(&[FORMAT])?.split_first_chunk()?;
    (xxh3_64(content) == u64::from_le_bytes(*checksum)).then_some(content)
}

pub(crate) fn open_value<T: DeserializeOwned>(blob: &[u8]) -> Option<T> {
    postcard::from_bytes(open(blob)?).ok()
}

impl Node {
    pub async fn read_bytes(&self, key: &StoreKey) -> Result<Option<Vec<u8>>, Error> {
        Ok(open(&self.store.read_blob(key, None).await?).map(<[u8]>::to_vec))
    }

    pub async fn read_value<T: DeserializeOwned>(
        &self,
        key: &StoreKey,
    ) -> Result<Option<T>, Error> {
        Ok(open_value(&self.store.read_blob(key, None).await?))
    }

    pub async fn write_value(
        &self,
        key: &StoreKey,
        value: &impl Serialize,
        life: Duration,
    ) -> Result<(), Error> {
        self.store.write_blob(key, &seal_value(value), Some(life)).await
    }
}

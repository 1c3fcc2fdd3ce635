//! The header and checksum around every filter's table, as `FORMAT.md` lays them out. A length in
//! the header is believed only if the bytes are really there.

use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, Kind};

const MAGIC: [u8; 4] = *b"SHDF";
const VERSION: u8 = 1;
const HEADER_BYTES: usize = 16;
const CHECKSUM_BYTES: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub kind: Kind,
    /// Probes for each key, or bits in a fingerprint.
    pub width: u8,
    pub seed: u8,
    /// Blocks or buckets in the table.
    pub len: u64,
}

impl Header {
    /// The snapshot of a table of `size` bytes, which `write_table` appends.
    pub(crate) fn seal(self, size: usize, write_table: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        let mut out = Vec::with_capacity(HEADER_BYTES + size + CHECKSUM_BYTES);
        out.extend(MAGIC);
        out.extend([VERSION, code(self.kind), self.width, self.seed]);
        out.extend(self.len.to_le_bytes());
        write_table(&mut out);
        out.extend(xxh3_64(&out).to_le_bytes());
        out
    }
}

/// A snapshot whose checksum is right.
pub(crate) struct Snapshot<'a> {
    pub header: Header,
    table: &'a [u8],
}

impl<'a> Snapshot<'a> {
    pub(crate) fn open(bytes: &'a [u8]) -> Result<Self, Error> {
        const SHORT: Error = Error::Damaged("it is shorter than a header and a checksum");
        let (body, checksum) = bytes.split_last_chunk::<CHECKSUM_BYTES>().ok_or(SHORT)?;
        let (header, table) = body.split_first_chunk::<HEADER_BYTES>().ok_or(SHORT)?;
        if !header.starts_with(&MAGIC) {
            return Err(Error::Damaged("it doesn't start with \"SHDF\""));
        }
        let [_, _, _, _, version, kind, width, seed, len @ ..] = *header;
        if version != VERSION {
            return Err(Error::Version(version));
        }
        if xxh3_64(body) != u64::from_le_bytes(*checksum) {
            return Err(Error::Damaged("its checksum is wrong, so it was cut short or changed"));
        }
        let kind = Kind::ALL.into_iter().find(|&known| code(known) == kind);
        let kind = kind.ok_or(Error::Damaged("its kind is unknown"))?;
        Ok(Self { header: Header { kind, width, seed, len: u64::from_le_bytes(len) }, table })
    }

    pub(crate) fn open_as(expected: Kind, bytes: &'a [u8]) -> Result<Self, Error> {
        let snapshot = Self::open(bytes)?;
        match snapshot.header.kind {
            found if found == expected => Ok(snapshot),
            found => Err(Error::WrongKind { expected, found }),
        }
    }

    /// The table, if it is exactly the header's number of blocks or buckets, of `bits_each`.
    pub(crate) fn table(&self, bits_each: usize) -> Result<&'a [u8], Error> {
        let size = (u128::from(self.header.len) * bits_each as u128).div_ceil(8);
        if size == 0 || size != self.table.len() as u128 {
            return Err(Error::Damaged("its table is empty, or not the size its header gives"));
        }
        Ok(self.table)
    }
}

fn code(kind: Kind) -> u8 {
    match kind {
        Kind::Bloom => 1,
        Kind::Counting => 2,
        Kind::Cuckoo => 3,
    }
}

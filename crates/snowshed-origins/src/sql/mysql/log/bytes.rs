//! Reads the fields of an event. Each gives `None` if the event is too short.

use std::io::Read;

/// The most that one of MariaDB's compressed events is unpacked to.
const MAX_UNPACKED_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
pub(super) struct Bytes<'a>(pub(super) &'a [u8]);

impl<'a> Bytes<'a> {
    pub(super) fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub(super) fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub(super) fn little_endian(&mut self, width: usize) -> Option<u64> {
        Some(self.take(width)?.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub(super) fn big_endian(&mut self, width: usize) -> Option<u64> {
        Some(self.take(width)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    /// A number whose first byte says how wide it is.
    pub(super) fn packed(&mut self) -> Option<usize> {
        let number = match self.byte()? {
            252 => self.little_endian(2)?,
            253 => self.little_endian(3)?,
            254 => self.little_endian(8)?,
            small => small.into(),
        };
        number.try_into().ok()
    }

    /// Bytes that follow their length, which has this width.
    pub(super) fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        let count = self.little_endian(width)?;
        self.take(count.try_into().ok()?)
    }

    pub(super) fn bitmap(&mut self, bits: usize) -> Option<Bitmap<'a>> {
        self.take(bits.div_ceil(8)).map(Bitmap)
    }

    /// The rest, which MariaDB has compressed.
    pub(super) fn unpack(mut self) -> Option<Vec<u8>> {
        let width = self.byte()? & 7;
        let size = usize::try_from(self.big_endian(width.into())?).ok()?;
        let mut unpacked = vec![0; (size <= MAX_UNPACKED_BYTES).then_some(size)?];
        flate2::read::ZlibDecoder::new(self.0).read_exact(&mut unpacked).ok()?;
        Some(unpacked)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Bitmap<'a>(&'a [u8]);

impl Bitmap<'_> {
    pub(super) fn has(self, bit: usize) -> bool {
        self.0.get(bit / 8).is_some_and(|byte| byte >> (bit % 8) & 1 == 1)
    }
}

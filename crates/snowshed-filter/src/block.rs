//! A Bloom filter's block: eight 32-bit words that never straddle a cache line. A key owns one bit
//! of each word, and all eight are set or tested at once.

use bytemuck::cast;
use wide::{f32x8, i32x8, u32x4, u32x8};

use crate::hash::GOLDEN;

pub(crate) type Block = u32x8;

pub(crate) const BYTES: usize = size_of::<Block>();

/// The eight bits that `hash` owns.
#[inline]
pub(crate) fn mask(hash: u64) -> Block {
    let mixed = hash.wrapping_mul(GOLDEN);
    let (low, high) = (mixed as u32, (mixed >> 32) as u32);
    let fields = u32x4::from_array([low, high, low << 10, high << 10]);
    // SSE2 can't shift each lane by its own amount, but it can turn floats into integers. So five
    // bits of each lane become the exponent of -1.0. The sign is there because -2^31 fits an `i32`
    // and 2^31 doesn't.
    let exponents = cast::<[u32x4; 2], u32x8>([fields >> 4, fields << 1]) & u32x8::splat(31 << 23);
    let powers: f32x8 = cast(exponents + u32x8::splat((-1.0f32).to_bits()));
    cast(i32x8::ZERO - powers.fast_trunc_int())
}

/// Whether `block` has every bit of `mask`.
#[inline]
pub(crate) fn covers(block: Block, mask: Block) -> bool {
    let [front, back]: [u32x4; 2] = cast(mask & !block);
    front | back == u32x4::ZERO
}

pub(crate) fn write(blocks: &[Block], out: &mut Vec<u8>) {
    for block in blocks {
        out.extend_from_slice(block.to_array().map(u32::to_le_bytes).as_flattened());
    }
}

/// Fills `blocks` from the front of `bytes`.
pub(crate) fn read(blocks: &mut [Block], bytes: &[u8]) {
    for (block, &bytes) in blocks.iter_mut().zip(bytes.as_chunks::<BYTES>().0) {
        *block = Block::from_array(cast::<_, [u32; 8]>(bytes).map(u32::from_le));
    }
}

/// The most keys a block may hold on average, if at most `rate` of other keys are to pass it.
pub(crate) fn load_for(rate: f64) -> f64 {
    let (mut low, mut high) = (0.0, 128.0);
    for _ in 0..20 {
        let middle = f64::midpoint(low, high);
        if rate_at(middle) <= rate { low = middle } else { high = middle }
    }
    low
}

/// Keys fall unevenly, and crowded blocks cause most false positives, so this sums over the Poisson
/// distribution of keys in a block. The textbook formula would undersize the filter.
fn rate_at(load: f64) -> f64 {
    let (mut share_of_blocks, mut unset, mut rate) = ((-load).exp(), 1.0f64, 0.0);
    for keys in 1..256 {
        share_of_blocks *= load / f64::from(keys);
        unset *= 31.0 / 32.0;
        rate += share_of_blocks * (1.0 - unset).powi(8);
    }
    rate
}

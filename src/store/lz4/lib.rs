//! LZ4 blocks with their length in front, compiled for speed.
//!
//! lz4_flex's functions are all inline, so they take the optimization level of the crate that calls them. The
//! agent's is for size, at which they were over a quarter of a first sync's instructions.

use lz4_flex::block::{compress_prepend_size_with_dict, decompress_size_prepended_with_dict};

#[inline(never)]
pub fn compress(value: &[u8], dictionary: &[u8]) -> Vec<u8> {
    compress_prepend_size_with_dict(value, dictionary)
}

/// `None` if it is damaged.
#[inline(never)]
pub fn decompress(packed: &[u8], dictionary: &[u8]) -> Option<Vec<u8>> {
    // The stated size is allocated at once, and no byte of LZ4 stands for more than 255.
    let size = u32::from_le_bytes(*packed.first_chunk()?);
    if u64::from(size) > 255 * packed.len() as u64 {
        return None;
    }
    decompress_size_prepended_with_dict(packed, dictionary).ok()
}

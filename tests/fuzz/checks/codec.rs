//! Stored values.

use super::{CHECKED, Codec, checksum};
use crate::fuzz::Check;

impl Check {
    pub fn codec(input: &[u8]) {
        let codec = Codec::new(&[7; 32]);
        let _ = codec.decode(b"here", input);
        // One damaged value in four billion has the right checksum.
        let lucky = [&[CHECKED], &checksum(b"here", input)[..], input].concat();
        let _ = codec.decode(b"here", &lucky);

        let choice = crc32fast::hash(input) as usize;
        let mut stored = codec.encode(b"here", input, choice & 1 == 0);
        assert_eq!(codec.decode(b"here", &stored).ok().as_deref(), Some(input));
        assert!(codec.decode(b"hare", &stored).is_err());
        let bit = (choice >> 1) % (8 * stored.len());
        stored[bit / 8] ^= 1 << (bit % 8);
        assert!(codec.decode(b"here", &stored).is_err());
    }
}

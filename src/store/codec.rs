//! The bytes of a stored value: compressed, then checksummed or encrypted.
//!
//! redb verifies its pages only when a file is opened, so each value has its own checksum or authentication
//! tag. That also covers the row's key, so an intact value under the wrong key counts as damage.

use holdfast_lz4::{compress, decompress};
use parking_lot::RwLock;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};

use super::StoreError;

/// Strings that most objects share; one object alone is too short to compress well.
/// It is part of the format: a changed dictionary needs new tags.
const DICTIONARY: &[u8] = include_bytes!("dictionary.txt");

/// Followed by a CRC-32 and the compressed value.
const CHECKED: u8 = 1;
/// Followed by a nonce and the compressed value under ChaCha20-Poly1305.
const SEALED: u8 = 2;
/// Only in memory. Followed by a CRC-32 of the plain value, and the value compressed against an earlier one.
const DIFF: u8 = 3;

pub type CipherKey = [u8; 32];

/// The key, and its id.
pub struct Codec(RwLock<(LessSafeKey, u32)>);

fn prepared(key: &CipherKey) -> (LessSafeKey, u32) {
    let digest = ring::digest::digest(&ring::digest::SHA256, key);
    let unbound =
        UnboundKey::new(&CHACHA20_POLY1305, key).expect("the key has the cipher's length");
    (LessSafeKey::new(unbound), crc32fast::hash(digest.as_ref()))
}

impl Codec {
    pub fn new(key: &CipherKey) -> Self {
        Self(RwLock::new(prepared(key)))
    }

    /// Switches to the stored key, if that could not be read at the start.
    pub fn rekey(&self, key: &CipherKey) {
        *self.0.write() = prepared(key);
    }

    /// Identifies the key, so that a bucket encrypted with a lost key is recognised without reading its
    /// rows.
    pub fn key_id(&self) -> u32 {
        self.0.read().1
    }

    pub fn encode(&self, row_key: &[u8], value: &[u8], secret: bool) -> Vec<u8> {
        let mut packed = compress(value, DICTIONARY);
        if !secret {
            return tagged(CHECKED, &checksum(row_key, &packed), packed);
        }
        let mut nonce = [0; NONCE_LEN];
        SystemRandom::new()
            .fill(&mut nonce)
            .expect("the kernel gives random bytes");
        let once = Nonce::assume_unique_for_key(nonce);
        (self.0.read().0)
            .seal_in_place_append_tag(once, Aad::from(row_key), &mut packed)
            .expect("values are far below the cipher's limit");
        tagged(SEALED, &nonce, packed)
    }

    pub fn decode(&self, row_key: &[u8], stored: &[u8]) -> Result<Vec<u8>, StoreError> {
        let value = match stored.split_first() {
            Some((&CHECKED, rest)) => rest
                .split_first_chunk()
                .filter(|(sum, packed)| **sum == checksum(row_key, packed))
                .and_then(|(_, packed)| decompress(packed, DICTIONARY)),
            Some((&SEALED, rest)) => rest.split_first_chunk().and_then(|(nonce, sealed)| {
                let (nonce, aad) = (Nonce::assume_unique_for_key(*nonce), Aad::from(row_key));
                let mut sealed = sealed.to_vec();
                let packed = self.0.read().0.open_in_place(nonce, aad, &mut sealed);
                decompress(packed.ok()?, DICTIONARY)
            }),
            _ => None,
        };
        value.ok_or(StoreError::Damaged)
    }
}

/// Encodes a value as its difference from `base`.
pub fn diff(row_key: &[u8], value: &[u8], base: &[u8]) -> Vec<u8> {
    tagged(DIFF, &checksum(row_key, value), compress(value, base))
}

pub fn is_diff(encoded: &[u8]) -> bool {
    encoded.first() == Some(&DIFF)
}

/// Undoes [`diff`]. The checksum is of the result, so another base counts as damage.
pub fn patch(row_key: &[u8], diff: &[u8], base: &[u8]) -> Result<Vec<u8>, StoreError> {
    (diff.strip_prefix(&[DIFF]))
        .and_then(<[u8]>::split_first_chunk)
        .and_then(|(sum, packed)| {
            decompress(packed, base).filter(|value| *sum == checksum(row_key, value))
        })
        .ok_or(StoreError::Damaged)
}

/// Prepends the tag in place, since a value may be a megabyte.
fn tagged(tag: u8, proof: &[u8], mut packed: Vec<u8>) -> Vec<u8> {
    packed.reserve_exact(1 + proof.len());
    packed.splice(..0, [&[tag], proof].concat());
    packed
}

fn checksum(row_key: &[u8], packed: &[u8]) -> [u8; 4] {
    let mut crc = crc32fast::Hasher::new();
    crc.update(row_key);
    crc.update(packed);
    crc.finalize().to_le_bytes()
}

#[cfg(any(test, fuzzing))]
#[path = "../../tests/fuzz/checks/codec.rs"]
mod fuzz;

#[cfg(test)]
mod tests {
    use super::*;

    const VALUE: &[u8] = br#"{"kind":"Secret","apiVersion":"v1","data":{"k":"bWFya2Vy"}}"#;

    #[test]
    fn every_flipped_bit_truncation_and_move_is_damage() {
        let codec = Codec::new(&[7; 32]);
        for secret in [false, true] {
            let stored = codec.encode(b"here", VALUE, secret);
            assert_eq!(codec.decode(b"here", &stored).unwrap(), VALUE);
            assert_eq!(codec.decode(b"there", &stored), Err(StoreError::Damaged));
            for bit in 0..stored.len() * 8 {
                let mut flipped = stored.clone();
                flipped[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(codec.decode(b"here", &flipped), Err(StoreError::Damaged));
                assert_eq!(
                    codec.decode(b"here", &stored[..bit / 8]),
                    Err(StoreError::Damaged)
                );
            }
        }
    }

    #[test]
    fn a_sealed_value_shows_nothing_and_needs_its_key() {
        let stored = Codec::new(&[7; 32]).encode(b"here", VALUE, true);
        assert!(memchr::memmem::find(&stored, b"bWFya2Vy").is_none());
        assert_eq!(
            Codec::new(&[8; 32]).decode(b"here", &stored),
            Err(StoreError::Damaged)
        );
    }

    #[test]
    fn a_diff_needs_its_own_base() {
        let diff = diff(b"here", VALUE, VALUE);
        assert!(diff.len() < VALUE.len() / 2);
        assert_eq!(patch(b"here", &diff, VALUE).unwrap(), VALUE);
        let other = VALUE.to_ascii_uppercase();
        assert_eq!(patch(b"here", &diff, &other), Err(StoreError::Damaged));
    }

    #[test]
    fn the_dictionary_is_the_one_that_stored_values_were_written_with() {
        assert_eq!(crc32fast::hash(DICTIONARY), 0xedc9ccdd);
    }
}

//! A message's fields by number, and proof that none was left unread.

use super::TranscodeError;
use super::wire::{self, Value};

/// Above every number in the schemas.
const NUMBERS: usize = 24;

pub struct Message<'a> {
    name: &'static str,
    /// For each number, its fields as they are on the wire.
    runs: [&'a [u8]; NUMBERS],
    /// A bit for each number.
    unread: u32,
}

impl<'a> Message<'a> {
    /// The server writes fields in the order of their numbers, so the repeats of one lie together.
    pub fn read(name: &'static str, mut rest: &'a [u8]) -> Result<Self, TranscodeError> {
        let (mut runs, mut unread) = ([&rest[..0]; NUMBERS], 0);
        let (mut last, mut run) = (0, rest);
        while !rest.is_empty() {
            let here = rest;
            let number = match wire::field(&mut rest) {
                Some((number, _)) if number >= NUMBERS as u64 => {
                    return Err(TranscodeError::Unknown(name, number));
                }
                Some((number, _)) if number as usize >= last => number as usize,
                _ => return Err(TranscodeError::Unexpected(name)),
            };
            if number > last {
                (last, run) = (number, here);
            }
            runs[number] = &run[..run.len() - rest.len()];
            unread |= 1 << number;
        }
        Ok(Self { name, runs, unread })
    }

    /// The fields with this number, for [`wire::field`] to take apart.
    pub fn repeated(&mut self, number: u8) -> &'a [u8] {
        self.unread &= !(1 << number);
        self.runs[usize::from(number)]
    }

    pub fn optional(&mut self, number: u8) -> Result<Option<Value<'a>>, TranscodeError> {
        let mut run = self.repeated(number);
        match wire::field(&mut run) {
            _ if !run.is_empty() => Err(TranscodeError::Unexpected(self.name)),
            Some((_, value)) => Ok(Some(value)),
            None => Ok(None),
        }
    }

    /// Empty if it is absent.
    pub fn bytes(&mut self, number: u8) -> Result<&'a [u8], TranscodeError> {
        match self.optional(number)? {
            Some(Value::Delimited(bytes)) => Ok(bytes),
            None => Ok(&[]),
            Some(_) => Err(TranscodeError::Unexpected(self.name)),
        }
    }

    /// 0 if it is absent.
    pub fn integer(&mut self, number: u8) -> Result<i64, TranscodeError> {
        match self.optional(number)? {
            Some(Value::Varint(integer)) => Ok(integer.cast_signed()),
            None => Ok(0),
            Some(_) => Err(TranscodeError::Unexpected(self.name)),
        }
    }

    pub fn finish(&self) -> Result<(), TranscodeError> {
        match self.unread {
            0 => Ok(()),
            bits => Err(TranscodeError::Unknown(
                self.name,
                bits.trailing_zeros().into(),
            )),
        }
    }
}

/// The values of a message that has no fields but the first `N`, all length-delimited.
pub fn parts<'a, const N: usize>(
    name: &'static str,
    message: &'a [u8],
) -> Result<[&'a [u8]; N], TranscodeError> {
    let (mut message, mut parts) = (Message::read(name, message)?, [&message[..0]; N]);
    for (part, number) in parts.iter_mut().zip(1..) {
        *part = message.bytes(number)?;
    }
    message.finish().map(|()| parts)
}

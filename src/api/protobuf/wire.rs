//! Protobuf's wire format.

/// What a Kubernetes object in protobuf begins with. A `runtime.Unknown` follows.
pub const MAGIC: &[u8] = b"k8s\0";

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Value<'a> {
    Varint(u64),
    Delimited(&'a [u8]),
    Fixed,
}

/// Takes the next field's number and value off a message. `None` if it is malformed or cut short.
pub fn field<'a>(message: &mut &'a [u8]) -> Option<(u64, Value<'a>)> {
    let tag = varint(message)?;
    let value = match tag & 7 {
        // No valid tag is longer, and Go would take the lower bits of one for another field's.
        _ if tag > u32::MAX.into() => return None,
        VARINT => Value::Varint(varint(message)?),
        DELIMITED => {
            let length = usize::try_from(varint(message)?).ok()?;
            Value::Delimited(take(message, length)?)
        }
        FIXED_64 => take(message, 8).map(|_| Value::Fixed)?,
        FIXED_32 => take(message, 4).map(|_| Value::Fixed)?,
        _ => return None,
    };
    Some((tag >> 3, value))
}

/// Takes the head of the length-delimited field `number`, whose value need not have arrived, and
/// returns its length.
pub fn length_of(message: &mut &[u8], number: u64) -> Option<usize> {
    (varint(message)? == number << 3 | DELIMITED).then_some(())?;
    varint(message)?.try_into().ok()
}

/// Encodes a length-delimited field.
pub fn delimited(number: u64, value: &[u8]) -> Vec<u8> {
    [
        &varints([number << 3 | DELIMITED, value.len() as u64]),
        value,
    ]
    .concat()
}

/// Encodes a number, or with 0 or 1 a boolean.
pub fn integer(number: u64, value: u64) -> Vec<u8> {
    varints([number << 3 | VARINT, value])
}

fn varints(numbers: [u64; 2]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for mut number in numbers {
        while number >= 0x80 {
            bytes.push(number as u8 | 0x80);
            number >>= 7;
        }
        bytes.push(number as u8);
    }
    bytes
}

/// The object in a `runtime.Unknown`. As in Go, the last of several wins.
pub fn raw_object(envelope: &[u8]) -> Option<&[u8]> {
    const RAW: u64 = 2;
    values(envelope, RAW)?.pop()
}

/// Every value of the length-delimited field `number`. `None` if the message is malformed.
pub fn values(mut message: &[u8], number: u64) -> Option<Vec<&[u8]>> {
    let mut found = Vec::new();
    while !message.is_empty() {
        if let (this, Value::Delimited(value)) = field(&mut message)?
            && this == number
        {
            found.push(value);
        }
    }
    Some(found)
}

#[inline(always)]
fn take<'a>(bytes: &mut &'a [u8], length: usize) -> Option<&'a [u8]> {
    let (taken, rest) = bytes.split_at_checked(length)?;
    *bytes = rest;
    Some(taken)
}

#[inline(always)]
fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let (mut value, mut shift) = (0, 0);
    while let [byte, rest @ ..] = *bytes
        && shift < 64
    {
        *bytes = rest;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
        shift += 7;
    }
    None
}

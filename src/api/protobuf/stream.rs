//! Transcodes a response that arrives in pieces, holding one event or item at a time.

use bytes::{Buf, BytesMut};

use super::TranscodeError;
use super::json::{open_object, write_object, write_struct};
use super::message::parts;
use super::schema::{LIST_META, Schema};
use super::text::write_string;
use super::wire::{self, MAGIC};
use crate::api::MAX_OBJECT_BYTES;

/// JSON is let out in pieces of about this size, or one object if that is more.
const PIECE_BYTES: usize = 32 << 10;
/// Of a field's tag and length.
const LONGEST_HEAD: usize = 20;
/// The envelope's empty `contentEncoding` and `contentType`.
const AFTER_LIST: &[u8] = b"\x1a\0\x22\0";

/// What comes next.
#[derive(Clone, Copy)]
pub enum Expected {
    /// A watch's events, each with four bytes of length before it.
    Events,
    List,
    Object,
    /// An event whose line has been begun.
    RestOfEvent,
    Items {
        kind: &'static str,
        schema: Schema,
        bytes_left: usize,
        first: bool,
    },
}

/// Why a step cannot be taken.
enum Stop {
    Incomplete,
    TranscodeError(TranscodeError),
}

impl From<TranscodeError> for Stop {
    fn from(doubt: TranscodeError) -> Self {
        Self::TranscodeError(doubt)
    }
}

pub struct Transcoder {
    expected: Expected,
    unread: BytesMut,
}

impl Transcoder {
    pub fn new(expected: Expected) -> Self {
        let unread = BytesMut::new();
        Self { expected, unread }
    }

    pub fn push(&mut self, piece: &[u8]) {
        self.unread.extend_from_slice(piece);
    }

    /// The next piece of JSON, which is empty if more must be pushed. All that comes before a
    /// doubtful event or item is let out first, and nothing of that object.
    pub fn pull(&mut self) -> Result<Vec<u8>, TranscodeError> {
        let mut out = Vec::new();
        while out.len() < PIECE_BYTES {
            let (mut input, sound) = (&self.unread[..], out.len());
            match step(self.expected, &mut input, &mut out) {
                Ok(next) => {
                    self.expected = next;
                    self.unread.advance(self.unread.len() - input.len());
                }
                Err(Stop::TranscodeError(doubt)) if sound == 0 => return Err(doubt),
                Err(_) => {
                    out.truncate(sound);
                    break;
                }
            }
        }
        if self.unread.is_empty() {
            // An idle watch keeps no buffer.
            self.unread = BytesMut::new();
        }
        Ok(out)
    }

    /// The last piece, once the response has ended and all else has been pulled.
    pub fn finish(self) -> Result<Vec<u8>, TranscodeError> {
        let mut out = Vec::new();
        match (self.expected, &self.unread[..]) {
            // A watch that was cut short ends in the middle of a line.
            (Expected::Events | Expected::RestOfEvent, _) => return Ok(out),
            (Expected::Object, object) => write_object(&mut out, object)?,
            (Expected::Items { bytes_left: 0, .. }, AFTER_LIST | []) => out.extend(b"]}"),
            _ => return Err(TranscodeError::Unexpected("end of the list")),
        }
        out.push(b'\n');
        Ok(out)
    }
}

/// Transcodes what is expected, and returns what comes after it.
fn step(expected: Expected, input: &mut &[u8], out: &mut Vec<u8>) -> Result<Expected, Stop> {
    match expected {
        Expected::Events if input.is_empty() => Err(Stop::Incomplete),
        // The line begins with the event's first byte, so that its reader knows that one is on its way.
        Expected::Events => {
            out.extend_from_slice(br#"{"type":"#);
            Ok(Expected::RestOfEvent)
        }
        Expected::RestOfEvent => {
            let length = take(input, 4)?.get_u32() as usize;
            let [kind, extension] = parts("event", take(input, length)?)?;
            let [object] = parts("event", extension)?;
            write_string(out, kind);
            out.extend_from_slice(br#","object":"#);
            write_object(out, object)?;
            out.extend_from_slice(b"}\n");
            Ok(Expected::Events)
        }
        Expected::List => {
            if take(input, MAGIC.len())? != MAGIC {
                return Err(TranscodeError::Unexpected("envelope").into());
            }
            let (kind, schema) = open_object(out, take_field(input, 1)?, "List")?;
            let mut bytes_left = take_head(input, 2)?;
            let metadata = take_within(input, 1, &mut bytes_left)?;
            out.extend_from_slice(br#""metadata":"#);
            write_struct(out, "list's metadata", LIST_META, metadata)?;
            out.extend_from_slice(br#","items":["#);
            Ok(Expected::Items {
                kind,
                schema,
                bytes_left,
                first: true,
            })
        }
        Expected::Object | Expected::Items { bytes_left: 0, .. } => {
            // Waits for the end, within the limit.
            take(input, input.len() + 1).map(|_| expected)
        }
        Expected::Items {
            kind,
            schema,
            mut bytes_left,
            first,
        } => {
            let item = take_within(input, 2, &mut bytes_left)?;
            out.extend((!first).then_some(b','));
            write_struct(out, kind, schema, item)?;
            Ok(Expected::Items {
                kind,
                schema,
                bytes_left,
                first: false,
            })
        }
    }
}

fn take<'a>(input: &mut &'a [u8], length: usize) -> Result<&'a [u8], Stop> {
    if length > MAX_OBJECT_BYTES {
        return Err(TranscodeError::Unexpected("size").into());
    }
    input.split_off(..length).ok_or(Stop::Incomplete)
}

/// The length of field `number`, which must come next.
fn take_head(input: &mut &[u8], number: u64) -> Result<usize, Stop> {
    let stop = match input.len() {
        ..LONGEST_HEAD => Stop::Incomplete,
        _ => TranscodeError::Unexpected("list").into(),
    };
    wire::length_of(input, number).ok_or(stop)
}

fn take_field<'a>(input: &mut &'a [u8], number: u64) -> Result<&'a [u8], Stop> {
    let length = take_head(input, number)?;
    take(input, length)
}

/// The same, of a message that has only so many bytes left.
fn take_within<'a>(input: &mut &'a [u8], number: u64, left: &mut usize) -> Result<&'a [u8], Stop> {
    let before = input.len();
    let value = take_field(input, number)?;
    *left = (left.checked_sub(before - input.len())).ok_or(TranscodeError::Unexpected("list"))?;
    Ok(value)
}

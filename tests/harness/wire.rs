//! The little that a reflector must read of lists and watches, in JSON and in protobuf.

use std::io::{self, Read};

use bytes::Bytes;
use hyper::HeaderMap;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::http::PROTOBUF;

#[derive(Clone, Copy)]
pub enum Encoding {
    Json,
    Protobuf,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
    #[serde(default)]
    items: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(default, rename = "resourceVersion")]
    version: String,
    #[serde(default, rename = "continue")]
    next_page: String,
}

#[derive(Deserialize)]
struct Event {
    object: Object,
}

impl Encoding {
    pub fn of(headers: &HeaderMap) -> Self {
        match headers.get("content-type") {
            Some(kind) if kind.as_bytes().starts_with(PROTOBUF.as_bytes()) => Self::Protobuf,
            _ => Self::Json,
        }
    }

    /// A list's `continue` token, which is empty on the last page.
    pub fn next_page(self, list: &[u8]) -> Option<String> {
        match self {
            Self::Json => {
                let list: Object = serde_json::from_slice(list).ok()?;
                Some(list.metadata.next_page)
            }
            Self::Protobuf => {
                let metadata = field(field(list.strip_prefix(b"k8s\0")?, 2)?, 1)?;
                String::from_utf8(field(metadata, 3).unwrap_or_default().into()).ok()
            }
        }
    }

    /// A list's version, and how many items it has.
    pub fn list(self, list: &[u8]) -> Option<(u64, usize)> {
        match self {
            Self::Json => {
                let list: Object = serde_json::from_slice(list).ok()?;
                let items = list.items.unwrap_or_default().len();
                Some((list.metadata.version.parse().ok()?, items))
            }
            Self::Protobuf => {
                let list = field(list.strip_prefix(b"k8s\0")?, 2)?;
                Some((number(list, &[1, 2])?, fields(list, 2).count()))
            }
        }
    }

    /// Takes a whole event off the front, and returns its version, which an error has not.
    pub fn event(self, arrived: &mut Vec<u8>) -> Option<Option<u64>> {
        let length = match self {
            Self::Json => memchr::memchr(b'\n', arrived)? + 1,
            Self::Protobuf => 4 + u32::from_be_bytes(*arrived.first_chunk()?) as usize,
        };
        let version = self.event_version(arrived.get(..length)?);
        arrived.drain(..length);
        Some(version)
    }

    fn event_version(self, event: &[u8]) -> Option<u64> {
        match self {
            Self::Json => {
                let event: Event = serde_json::from_slice(event).ok()?;
                event.object.metadata.version.parse().ok()
            }
            Self::Protobuf => {
                let object = field(field(&event[4..], 2)?, 1)?;
                number(object.strip_prefix(b"k8s\0")?, &[2, 1, 6])
            }
        }
    }
}

/// The body of a reply with these headers, as it was before the server compressed it.
pub fn unzipped(headers: &HeaderMap, body: Bytes) -> io::Result<Bytes> {
    if !headers.contains_key("content-encoding") {
        return Ok(body);
    }
    let mut content = Vec::new();
    flate2::read::GzDecoder::new(&body[..]).read_to_end(&mut content)?;
    Ok(content.into())
}

fn number(message: &[u8], path: &[usize]) -> Option<u64> {
    let text = (path.iter()).try_fold(message, |message, &wanted| field(message, wanted))?;
    str::from_utf8(text).ok()?.parse().ok()
}

pub fn field(message: &[u8], wanted: usize) -> Option<&[u8]> {
    fields(message, wanted).next()
}

/// Length-delimited fields, in a message that has only those and integers.
fn fields(mut message: &[u8], wanted: usize) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        loop {
            let (tag, value) = (varint(&mut message)?, varint(&mut message)?);
            if tag & 7 == 2 {
                let content = message.split_off(..value)?;
                if tag >> 3 == wanted {
                    return Some(content);
                }
            }
        }
    })
}

pub fn varint(bytes: &mut &[u8]) -> Option<usize> {
    let last = bytes.iter().position(|byte| byte & 0x80 == 0)?;
    let digits = bytes.split_off(..=last)?.iter();
    Some(digits.rfold(0, |value, byte| value << 7 | usize::from(byte & 0x7f)))
}

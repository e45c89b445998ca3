//! Watch streams: one JSON event on each line.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::list::{ListError, ListHeader};
use super::object::Object;
use super::{MAX_OBJECT_BYTES, Version};

/// The parameters of a watch that only asks whether the caller may, for half the bytes of a review.
/// The server accepts a version that it will never reach, and sends no event.
pub const EMPTY_WATCH: [(&str, &str); 3] = [
    ("watch", "true"),
    ("resourceVersion", "9223372036854775807"),
    ("timeoutSeconds", "1"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

impl EventType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Added => "ADDED",
            Self::Modified => "MODIFIED",
            Self::Deleted => "DELETED",
            Self::Bookmark => "BOOKMARK",
            Self::Error => "ERROR",
        }
    }
}

pub struct Event {
    pub kind: EventType,
    pub key: String,
    pub version: Version,
    pub labels_digest: u64,
    pub object: Bytes,
    /// The event as the server wrote it, with its newline.
    pub line: Bytes,
}

impl Event {
    pub fn parse(line: Bytes) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Usual<'a> {
            r#type: EventType,
            #[serde(borrow)]
            object: Object<'a>,
        }
        #[derive(Deserialize)]
        struct Any<'a> {
            r#type: EventType,
            #[serde(borrow)]
            object: &'a RawValue,
        }
        // As the server lays an event out, one pass tells both what the object is and where.
        let usual = || {
            let rest = line.strip_prefix(br#"{"type":""#)?.strip_suffix(b"}\n")?;
            let rest = &rest[memchr::memchr(b'"', rest)?..];
            let json = rest.strip_prefix(br#"","object":"#)?;
            (json.ends_with(b"}") && line.is_ascii()).then_some(())?;
            let Usual { r#type, object } = serde_json::from_slice(&line).ok()?;
            json.starts_with(b"{").then_some((r#type, json, object))
        };
        let (kind, json, Object { metadata, .. }) = match usual() {
            Some(parts) => parts,
            None => {
                let Any { r#type, object } = serde_json::from_slice(&line)?;
                let json = object.get().as_bytes();
                // serde would fill a struct from an array too.
                if !json.starts_with(b"{") {
                    return Err(serde::de::Error::custom("an event holds no object"));
                }
                (r#type, json, Object::parse(json)?)
            }
        };
        Ok(Self {
            kind,
            key: metadata.key(),
            version: metadata.version(),
            labels_digest: metadata.labels_digest(),
            object: line.slice_ref(json),
            line: line.clone(),
        })
    }

    /// The row that it leaves behind; `None` for an event that changes no object.
    pub fn row(&self) -> Option<(&str, Option<&[u8]>)> {
        match self.kind {
            EventType::Added | EventType::Modified => Some((&self.key, Some(&self.object))),
            EventType::Deleted => Some((&self.key, None)),
            EventType::Bookmark | EventType::Error => None,
        }
    }

    /// The code in an `ERROR` event's `Status`.
    pub fn error_code(&self) -> Option<u64> {
        serde_json::from_slice::<serde_json::Value>(&self.object).ok()?["code"].as_u64()
    }
}

/// Cuts a stream into lines. It holds no buffer between them, since most watches are idle.
#[derive(Default)]
pub struct Lines {
    partial: Vec<u8>,
}

impl Lines {
    /// Consumes `input` up to the end of the next line, and returns that.
    pub fn next_line(&mut self, input: &mut &[u8]) -> Result<Option<Bytes>, ListError> {
        let end = memchr::memchr(b'\n', input);
        let (taken, rest) = input.split_at(end.map_or(input.len(), |at| at + 1));
        *input = rest;
        self.partial.extend_from_slice(taken);
        if self.partial.len() > MAX_OBJECT_BYTES {
            return Err(ListError::TooLarge);
        }
        Ok(end.map(|_| std::mem::take(&mut self.partial).into_boxed_slice().into()))
    }

    /// How much of the next line has arrived.
    pub fn held(&self) -> usize {
        self.partial.len()
    }

    pub fn is_mid_line(&self) -> bool {
        !self.partial.is_empty()
    }
}

pub fn write_event(out: &mut Vec<u8>, kind: &str, object: &[u8]) {
    out.extend_from_slice(br#"{"type":""#);
    out.extend_from_slice(kind.as_bytes());
    out.extend_from_slice(br#"","object":"#);
    out.extend_from_slice(object);
    out.extend_from_slice(b"}\n");
}

pub fn write_bookmark(
    out: &mut Vec<u8>,
    header: &ListHeader,
    version: Version,
    ends_initial_events: bool,
) {
    let annotations = if ends_initial_events {
        r#","annotations":{"k8s.io/initial-events-end":"true"}"#
    } else {
        ""
    };
    let object = format!(
        r#"{}"metadata":{{"resourceVersion":"{version}"{annotations}}}}}"#,
        header.item_prefix()
    );
    write_event(out, "BOOKMARK", object.as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_survive_being_cut_anywhere() {
        let header = ListHeader {
            kind: "PodList".into(),
            api_version: "v1".into(),
            column_definitions: None,
        };
        let pod = br#"{"metadata":{"namespace":"a","name":"b","resourceVersion":"7"}}"#;
        let mut stream = Vec::new();
        write_event(&mut stream, "DELETED", pod);
        write_bookmark(&mut stream, &header, 9, true);

        for size in 1..stream.len() {
            let (mut lines, mut events) = (Lines::default(), Vec::new());
            for mut piece in stream.chunks(size) {
                while let Some(line) = lines.next_line(&mut piece).unwrap() {
                    events.push(Event::parse(line).unwrap());
                }
            }
            let seen: Vec<_> = events
                .iter()
                .map(|event| (event.version, event.row()))
                .collect();
            assert_eq!(seen, [(7, Some(("a/b", None))), (9, None)]);
            assert_eq!(Object::parse(&events[1].object).unwrap().kind, "Pod");
            assert!(!lines.is_mid_line());
        }
    }
}

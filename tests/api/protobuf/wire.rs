//! The little protobuf that a stand-in for the server has to write.

use serde_json::{Value, json};

/// Whether a piece of a watch that begins with an event also ends with one.
pub fn is_whole(mut events: &[u8], protobuf: bool) -> bool {
    if !protobuf {
        return events.ends_with(b"\n");
    }
    while let Some((length, rest)) = events.split_first_chunk()
        && let Some(rest) = rest.get(u32::from_be_bytes(*length) as usize..)
    {
        events = rest;
    }
    events.is_empty()
}

/// Turns a finalizer, field 14 of an object's metadata, into a field 16.
pub fn make_unknown(protobuf: &mut [u8], finalizer: &str) {
    let known = delimited(14, finalizer.as_bytes());
    // Its tag is a byte longer.
    let unknown = delimited(16, &finalizer.as_bytes()[1..]);
    while let Some(at) = memchr::memmem::find(protobuf, &known) {
        protobuf[at..][..known.len()].copy_from_slice(&unknown);
    }
}

pub fn error_event(status: &Value, protobuf: bool) -> Vec<u8> {
    if !protobuf {
        return format!("{}\n", json!({"type": "ERROR", "object": status})).into();
    }
    let text = |number, name: &str| delimited(number, status[name].as_str().unwrap().as_bytes());
    let integer =
        |number: usize, value: u64| [varint(number << 3), varint(value as usize)].concat();
    let wait = status["details"]["retryAfterSeconds"].as_u64();
    let raw = [
        delimited(1, b""),
        text(2, "status"),
        text(3, "message"),
        wait.map_or(Vec::new(), |wait| delimited(5, &integer(5, wait))),
        integer(6, status["code"].as_u64().unwrap()),
    ];
    let kind = [text(1, "apiVersion"), text(2, "kind")].concat();
    let object = [
        b"k8s\0".into(),
        delimited(1, &kind),
        delimited(2, &raw.concat()),
    ];
    let event = [
        delimited(1, b"ERROR"),
        delimited(2, &delimited(1, &object.concat())),
    ]
    .concat();
    [&(event.len() as u32).to_be_bytes(), &event[..]].concat()
}

fn delimited(number: usize, value: &[u8]) -> Vec<u8> {
    [&varint(number << 3 | 2), &varint(value.len()), value].concat()
}

fn varint(value: usize) -> Vec<u8> {
    match value {
        ..0x80 => vec![value as u8],
        _ => [vec![value as u8 | 0x80], varint(value >> 7)].concat(),
    }
}

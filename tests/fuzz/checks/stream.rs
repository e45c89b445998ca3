//! Lists and watches: any pieces give what the whole gives, and that is what serde_json reads.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::api::list::{ListHeader, ListMeta, Splitter};
use crate::api::object::Object;
use crate::api::watch::{Event, Lines, write_bookmark, write_event};

/// Whole, byte by byte, and in a size that the input chooses.
pub fn piece_sizes(input: &[u8]) -> [usize; 3] {
    [usize::MAX, 1, 2 + crc32fast::hash(input) as usize % 61]
}

#[derive(Debug, PartialEq)]
struct Split {
    items: Vec<Vec<u8>>,
    frame: ListHeader,
    closing: String,
}

fn split(list: &[u8], size: usize) -> Result<Split, String> {
    let (mut splitter, mut items) = (Splitter::default(), Vec::new());
    for mut piece in list.chunks(size) {
        while let Some(item) = splitter.next_item(&mut piece).map_err(|e| e.to_string())? {
            // The splitter leaves the inside of an item to its callers.
            Object::parse(&item).map_err(|e| e.to_string())?;
            if items.is_empty() {
                let _ = splitter.header_so_far();
            }
            items.push(item);
        }
    }
    let (frame, metadata) = splitter.finish().map_err(|e| e.to_string())?;
    Ok(Split {
        items,
        frame,
        closing: ListHeader::closing(&metadata),
    })
}

/// Unlike a `Value`, it refuses a field that is given twice.
#[derive(Deserialize)]
struct List {
    items: Option<Vec<Value>>,
    rows: Option<Vec<Value>>,
}

pub fn list(input: &[u8]) {
    let [whole, bytes, pieces] = piece_sizes(input).map(|size| split(input, size));
    assert_eq!(whole, bytes);
    assert_eq!(whole, pieces);
    let Ok(found) = whole else {
        return;
    };
    serde_json::from_slice::<IgnoredAny>(input).expect("only JSON is a list");
    for item in &found.items {
        assert!(item.starts_with(b"{") && !item.contains(&b'\n'));
    }
    if let Ok(List { items, rows }) = serde_json::from_slice(input) {
        let parse = |item: &Vec<u8>| serde_json::from_slice(item).expect("an item is JSON");
        let ours: Vec<Value> = found.items.iter().map(parse).collect();
        // A name that is spelt with escapes is not looked for.
        assert!([items, rows].map(Option::unwrap_or_default).contains(&ours));
    }
    let metadata = ListMeta::of(input).expect("the whole has the same metadata");
    assert_eq!(ListHeader::closing(&metadata), found.closing);

    let (opening, items) = (found.frame.opening(), found.items.join(&b','));
    let again = [opening.as_bytes(), &items, found.closing.as_bytes()].concat();
    assert_eq!(split(&again, usize::MAX).as_ref(), Ok(&found));
    let mut bookmark = Vec::new();
    write_bookmark(&mut bookmark, &found.frame, metadata.version(), true);
    let bookmark = Event::parse(bookmark.into()).expect("our own bookmark");
    assert_eq!(bookmark.version, metadata.version());
}

pub fn watch(input: &[u8]) {
    let whole_lines = || {
        let lines = input.split_inclusive(|&byte| byte == b'\n');
        lines.filter(|line| line.ends_with(b"\n"))
    };
    for size in piece_sizes(input) {
        let (mut lines, mut expected) = (Lines::default(), whole_lines());
        for mut piece in input.chunks(size) {
            while let Some(line) = lines.next_line(&mut piece).expect("it is short") {
                assert_eq!(Some(&line[..]), expected.next());
            }
        }
        assert_eq!(expected.next(), None);
        let cut_short = input.last().is_some_and(|&byte| byte != b'\n');
        assert_eq!(lines.is_mid_line(), cut_short);
    }
    for event in whole_lines().filter_map(|line| Event::parse(line.to_vec().into()).ok()) {
        assert!(event.object.starts_with(b"{"));
        if let Ok(Value::Object(line)) = serde_json::from_slice(&event.line) {
            assert_eq!(line["type"], event.kind.name());
            let object = serde_json::from_slice::<Value>(&event.object).ok();
            assert_eq!(object.as_ref(), line.get("object"));
            assert_eq!(event.error_code(), line["object"]["code"].as_u64());
        }
        let mut line = Vec::new();
        write_event(&mut line, event.kind.name(), &event.object);
        let again = Event::parse(line.into()).expect("our own event");
        assert_eq!(
            (again.kind, again.version, again.row()),
            (event.kind, event.version, event.row())
        );
    }
}

//! Lists, taken apart and put together one object at a time.

use std::borrow::Cow;
use std::num::NonZero;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{MAX_OBJECT_BYTES, Version};

#[derive(Debug, thiserror::Error)]
pub enum ListError {
    #[error("the reply is not a whole list")]
    NotAList,
    #[error("an object is over {} MiB", MAX_OBJECT_BYTES >> 20)]
    TooLarge,
    #[error("the reply is not valid JSON ({:?} error at byte {})", .0.classify(), .0.column())]
    Json(#[from] serde_json::Error),
}

/// What a list says besides its items and metadata.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListHeader {
    pub kind: String,
    pub api_version: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column_definitions: Option<Box<RawValue>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListMeta {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub resource_version: String,
    #[serde(rename = "continue", skip_serializing_if = "Option::is_none")]
    pub continue_token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remaining_item_count: Option<u64>,
}

impl ListMeta {
    pub fn at(version: Version) -> Self {
        let known = NonZero::new(version).map(|version| version.to_string());
        Self {
            resource_version: known.unwrap_or_default(),
            ..Self::default()
        }
    }

    pub fn version(&self) -> Version {
        self.resource_version.parse().unwrap_or(0)
    }

    /// The metadata of a list that is held whole.
    pub fn of(list: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct List {
            metadata: Option<ListMeta>,
        }
        let List { metadata } = serde_json::from_slice(list)?;
        Ok(metadata.unwrap_or_default())
    }
}

impl PartialEq for ListHeader {
    fn eq(&self, other: &Self) -> bool {
        self.opening() == other.opening()
    }
}

impl ListHeader {
    pub fn is_table(&self) -> bool {
        self.kind == "Table"
    }

    /// How the server begins one of these objects when it stands alone.
    pub fn item_prefix(&self) -> String {
        self.start(self.kind.strip_suffix("List").unwrap_or(&self.kind))
    }

    /// The list up to its first item.
    pub fn opening(&self) -> String {
        let start = self.start(&self.kind);
        if !self.is_table() {
            return start + r#""items":["#;
        }
        let columns = self.column_definitions.as_deref();
        let columns = columns.map_or("null", RawValue::get);
        format!(r#"{start}"columnDefinitions":{columns},"rows":["#)
    }

    fn start(&self, kind: &str) -> String {
        let (kind, api_version) = (Value::from(kind), Value::from(&*self.api_version));
        format!(r#"{{"kind":{kind},"apiVersion":{api_version},"#)
    }

    /// The list after its last item. The metadata comes last because only then is it known.
    pub fn closing(metadata: &ListMeta) -> String {
        let metadata = serde_json::to_string(metadata).unwrap_or_default();
        format!(r#"],"metadata":{metadata}}}"#)
    }

    /// A stored row as an object of its own: for a Table, a Table of one row.
    pub fn alone<'a>(&self, row: &'a [u8], version: Version) -> Cow<'a, [u8]> {
        if !self.is_table() {
            return row.into();
        }
        let (opening, closing) = (self.opening(), Self::closing(&ListMeta::at(version)));
        Cow::Owned([opening.as_bytes(), row, closing.as_bytes()].concat())
    }
}

/// Finds the items in a list that arrives in pieces, holding one at a time.
#[derive(Default)]
pub struct Splitter {
    /// The list without its items.
    envelope: Vec<u8>,
    item: Vec<u8>,
    depth: usize,
    in_items: bool,
    seen_items: bool,
    in_string: bool,
    escaped: bool,
    /// The last byte outside a string that was not white space, and whether any has followed it.
    previous: u8,
    spaced: bool,
}

impl Splitter {
    /// Consumes `input` up to the end of the next item, and returns that.
    pub fn next_item(&mut self, input: &mut &[u8]) -> Result<Option<Vec<u8>>, ListError> {
        while let Some(&byte) = input.first() {
            if self.item.len().max(self.envelope.len()) > MAX_OBJECT_BYTES {
                return Err(ListError::TooLarge);
            }
            if self.in_string {
                self.take_string(input);
                continue;
            }
            *input = &input[1..];
            if matches!(byte, b' ' | b'\n' | b'\r' | b'\t') {
                self.spaced = true;
                continue;
            }
            if !self.may_come(byte) {
                return Err(ListError::NotAList);
            }
            (self.previous, self.spaced) = (byte, false);
            match byte {
                b',' if self.in_items && self.depth == 2 => {}
                b'[' if self.depth == 1 && self.at_items() => {
                    self.envelope.push(byte);
                    (self.in_items, self.seen_items, self.depth) = (true, true, 2);
                }
                b']' if self.in_items && self.depth == 2 => {
                    self.envelope.push(byte);
                    (self.in_items, self.depth) = (false, 1);
                }
                b'{' | b'[' => {
                    self.depth += 1;
                    self.target().push(byte);
                }
                b'}' | b']' => {
                    self.depth = self.depth.checked_sub(1).ok_or(ListError::NotAList)?;
                    self.target().push(byte);
                    if self.in_items && self.depth == 2 {
                        return Ok(Some(std::mem::take(&mut self.item)));
                    }
                }
                _ => {
                    self.seen_items |= byte == b'n' && self.depth == 1 && self.at_items();
                    self.in_string = byte == b'"';
                    self.target().push(byte);
                }
            }
        }
        Ok(None)
    }

    /// How much of the next item has arrived.
    pub fn held(&self) -> usize {
        self.item.len()
    }

    /// Whether the list has said so far that another page follows.
    pub fn is_continued(&self) -> bool {
        let metadata = ListMeta::of(&self.closed_envelope());
        metadata.is_ok_and(|it| it.continue_token.is_some_and(|token| !token.is_empty()))
    }

    /// The part of the header that came before the items. Built-in kinds put `kind` there, and not in each
    /// item.
    pub fn header_so_far(&self) -> Result<ListHeader, ListError> {
        Ok(serde_json::from_slice(&self.closed_envelope())?)
    }

    fn closed_envelope(&self) -> Vec<u8> {
        [&self.envelope[..], b"]}"].concat()
    }

    pub fn finish(self) -> Result<(ListHeader, ListMeta), ListError> {
        // Without this, any JSON object from a confused proxy would pass for an empty list.
        if self.depth != 0 || !self.seen_items {
            return Err(ListError::NotAList);
        }
        let header = serde_json::from_slice(&self.envelope)?;
        Ok((header, ListMeta::of(&self.envelope)?))
    }

    /// Checks what no later parser will see: what lies between the items, and white space.
    fn may_come(&self, byte: u8) -> bool {
        let is_word = |byte: u8| !b"{}[],:\"".contains(&byte);
        match self.depth {
            2 if self.in_items => matches!(
                (self.previous, byte),
                (b'[' | b',', b'{') | (b'}', b',') | (b'[' | b'}', b']')
            ),
            1 if self.seen_items && self.at_items() => false,
            _ => !(self.spaced && is_word(self.previous) && is_word(byte)),
        }
    }

    fn at_items(&self) -> bool {
        let before = |name: &[u8]| self.envelope.strip_suffix(name);
        // Otherwise the quote is an escaped one, inside another name.
        matches!(
            before(br#""items":"#).or(before(br#""rows":"#)),
            Some([.., b'{' | b','])
        )
    }

    fn target(&mut self) -> &mut Vec<u8> {
        if self.in_items {
            &mut self.item
        } else {
            &mut self.envelope
        }
    }

    fn take_string(&mut self, input: &mut &[u8]) {
        let taken = if std::mem::take(&mut self.escaped) {
            1
        } else if let Some(at) = memchr::memchr2(b'"', b'\\', input) {
            self.escaped = input[at] == b'\\';
            self.in_string = self.escaped;
            at + 1
        } else {
            input.len()
        };
        self.target().extend_from_slice(&input[..taken]);
        *input = &input[taken..];
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn split(
        list: &[u8],
        rng: &mut fastrand::Rng,
    ) -> Result<(Vec<Vec<u8>>, ListHeader, ListMeta), ListError> {
        let (mut splitter, mut items) = (Splitter::default(), Vec::new());
        for mut piece in list.chunks(rng.usize(1..40)) {
            while let Some(item) = splitter.next_item(&mut piece)? {
                items.push(item);
            }
        }
        let (header, metadata) = splitter.finish()?;
        Ok((items, header, metadata))
    }

    fn text(rng: &mut fastrand::Rng) -> String {
        let parts = ["items", "\"", "\\", "]", "}", "{", " ", "\n", "é", ":"];
        let length = rng.u8(0..4);
        (0..length).map(|_| rng.choice(parts).unwrap()).collect()
    }

    fn value(rng: &mut fastrand::Rng, depth: u8) -> Value {
        match rng.u8(0..if depth == 0 { 3 } else { 5 }) {
            0 => Value::Null,
            1 => rng.i32(..).into(),
            2 => text(rng).into(),
            3 => (0..rng.u8(0..4)).map(|_| value(rng, depth - 1)).collect(),
            _ => (0..rng.u8(0..4))
                .map(|_| (text(rng), value(rng, depth - 1)))
                .collect(),
        }
    }

    #[test]
    fn any_list_in_any_pieces_comes_apart_and_together_again() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let items: Vec<_> = (0..rng.u8(0..5))
                .map(|_| json!({"items": value(&mut rng, 3)}))
                .collect();
            let list = json!({"apiVersion": "v1", "kind": "PodList", "items": items, "metadata": {"resourceVersion": "7", "continue": "x"}});
            let text = if rng.bool() {
                list.to_string()
            } else {
                format!("{list:#}")
            };

            let (items, header, metadata) = split(text.as_bytes(), &mut rng).unwrap();
            let again = [
                header.opening().as_bytes(),
                &items.join(&b','),
                ListHeader::closing(&metadata).as_bytes(),
            ]
            .concat();
            assert!(!again.contains(&b'\n'));
            assert_eq!(serde_json::from_slice::<Value>(&again).unwrap(), list);

            let cut = rng.usize(0..text.len());
            assert!(split(&text.as_bytes()[..cut], &mut rng).is_err());
        }
    }

    #[test]
    fn only_a_list_counts_as_an_empty_list() {
        let mut rng = fastrand::Rng::with_seed(1);
        assert!(split(br#"{"kind":"PodList","items":null}"#, &mut rng).is_ok());
        for reply in [
            "",
            "{}",
            "[]",
            "<html>",
            r#"{"kind":"Status"}"#,
            r#"{"items":[1]}"#,
            r#"{"a":{"items":[]}}"#,
        ] {
            assert!(split(reply.as_bytes(), &mut rng).is_err(), "{reply}");
        }
    }
}

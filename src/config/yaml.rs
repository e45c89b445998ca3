//! A YAML or JSON document as a tree whose nodes know their line and column.
//!
//! serde-saphyr would add 390 kB to the agent, on top of the parser that both it and this file use.

use std::collections::HashMap;
use std::rc::Rc;

use granit_parser::{Event, Marker, Parser, ScalarStyle, StrInput, Tag};

use crate::certs;

/// Aliases can nest a tree without limit, and dropping a tree takes one stack frame for each level.
const DEEPEST: usize = 512;
/// The most that all aliases and merges may repeat. Whoever reads the tree copies it, so a few
/// lines of aliases of aliases could otherwise fill the memory.
const MOST_REPEATED_BYTES: usize = 4 << 20;
/// About what the copy of a node takes, besides its text.
const NODE_BYTES: usize = 128;
const INVALID: &str = "this is not valid YAML or JSON; check the indentation, tabs and quotes";
const REPETITIVE: &str = "aliases and merge keys repeat too much";
const UNEXPECTED: &str = "a kubeconfig has another kind of value here";

/// The parser's own messages quote the input, which may be secret, so only their position is kept.
#[derive(Debug, thiserror::Error)]
#[error("line {line}, column {column}: {what}")]
pub struct Error {
    pub line: usize,
    pub column: usize,
    pub what: &'static str,
}

impl Error {
    fn at(position: &Marker, what: &'static str) -> Error {
        let (line, column) = (position.line(), position.col() + 1);
        Error { line, column, what }
    }
}

#[derive(Clone)]
pub struct Node {
    position: Marker,
    depth: usize,
    /// The node's size with every alias in it expanded.
    bytes: usize,
    /// Shared with its aliases.
    value: Rc<Value>,
}

enum Value {
    Null,
    /// Any other scalar as it was written, so that a cluster may be named `1.10`.
    Text(String),
    List(Vec<Node>),
    Map(HashMap<String, Node>),
}

impl Value {
    fn bytes(&self) -> usize {
        match self {
            Value::Null => 0,
            Value::Text(text) => text.len(),
            Value::List(items) => items.iter().map(|node| node.bytes).sum(),
            Value::Map(fields) => fields.iter().map(|(key, it)| key.len() + it.bytes).sum(),
        }
    }
}

/// The only document of `text` that is not empty, if it has one.
pub fn parse(text: &str) -> Result<Option<Node>, Error> {
    let mut reader = Reader {
        parser: Parser::new_from_str(text),
        anchors: HashMap::new(),
        repeated_bytes: 0,
    };
    let mut document = None;
    while let Some(node) = reader.node()? {
        match (&*node.value, &document) {
            (Value::Null, _) => {}
            (_, None) => document = Some(node),
            (_, Some(_)) => return Err(node.error("a second YAML document starts here")),
        }
    }
    Ok(document)
}

impl Node {
    pub fn text(&self) -> Result<Option<&str>, Error> {
        match &*self.value {
            Value::Null => Ok(None),
            Value::Text(text) => Ok(Some(text)),
            _ => Err(self.error(UNEXPECTED)),
        }
    }

    /// As YAML 1.1 spells it, which is the version that kubectl reads. Null is false.
    pub fn flag(&self) -> Result<bool, Error> {
        match self.text()?.map(str::to_ascii_lowercase).as_deref() {
            Some("true" | "yes" | "y" | "on") => Ok(true),
            Some("false" | "no" | "n" | "off") | None => Ok(false),
            Some(_) => Err(self.error(UNEXPECTED)),
        }
    }

    /// Null has none.
    pub fn items(&self) -> Result<&[Node], Error> {
        match &*self.value {
            Value::Null => Ok(&[]),
            Value::List(items) => Ok(items),
            _ => Err(self.error(UNEXPECTED)),
        }
    }

    /// Null has none.
    pub fn fields(&self) -> Result<HashMap<String, Node>, Error> {
        match &*self.value {
            Value::Null => Ok(HashMap::new()),
            Value::Map(fields) => Ok(fields.clone()),
            _ => Err(self.error(UNEXPECTED)),
        }
    }

    pub fn is_blank(&self) -> bool {
        match &*self.value {
            Value::Null => true,
            Value::Text(text) => text.is_empty(),
            Value::List(items) => items.is_empty(),
            Value::Map(fields) => fields.is_empty(),
        }
    }

    fn error(&self, what: &'static str) -> Error {
        Error::at(&self.position, what)
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    repeated_bytes: usize,
}

impl Reader<'_> {
    /// The next node, or none at the end of a collection or of the text.
    /// The parser limits the nesting, and with it this recursion.
    fn node(&mut self) -> Result<Option<Node>, Error> {
        while let Some(next) = self.parser.next_event() {
            let (event, span) = next.map_err(|error| Error::at(error.marker(), INVALID))?;
            let position = span.start;
            let invalid = || Error::at(&position, INVALID);
            let (value, anchor) = match event {
                Event::Scalar(text, style, anchor, tag) => {
                    let value = scalar(&text, style, tag.as_deref());
                    (value.ok_or_else(invalid)?, anchor)
                }
                Event::SequenceStart(_, anchor, _) => (self.list()?, anchor),
                Event::MappingStart(_, anchor, _) => (self.map()?, anchor),
                Event::Alias(anchor) => {
                    let node = self.anchors.get(&anchor).ok_or_else(invalid)?.clone();
                    self.repeat(node.bytes, &position)?;
                    return Ok(Some(Node { position, ..node }));
                }
                Event::SequenceEnd | Event::MappingEnd => break,
                _ => continue,
            };
            let below = match &value {
                Value::List(items) => items.iter().map(|node| node.depth).max(),
                Value::Map(fields) => fields.values().map(|node| node.depth).max(),
                _ => None,
            };
            let node = Node {
                position,
                depth: below.map_or(0, |depth| depth + 1),
                bytes: NODE_BYTES + value.bytes(),
                value: Rc::new(value),
            };
            if node.depth > DEEPEST {
                return Err(node.error("this is nested too deeply"));
            }
            if anchor != 0 {
                self.anchors.insert(anchor, node.clone());
            }
            return Ok(Some(node));
        }
        Ok(None)
    }

    fn repeat(&mut self, bytes: usize, position: &Marker) -> Result<(), Error> {
        self.repeated_bytes = self.repeated_bytes.saturating_add(bytes);
        if self.repeated_bytes > MOST_REPEATED_BYTES {
            return Err(Error::at(position, REPETITIVE));
        }
        Ok(())
    }

    fn list(&mut self) -> Result<Value, Error> {
        let items = std::iter::from_fn(|| self.node().transpose());
        items.collect::<Result<_, _>>().map(Value::List)
    }

    fn map(&mut self) -> Result<Value, Error> {
        let mut fields = HashMap::new();
        while let Some(key) = self.node()? {
            let name = key.text()?.unwrap_or_default().to_owned();
            let value = self.node()?.ok_or_else(|| key.error(INVALID))?;
            if fields.insert(name, value).is_some() {
                return Err(key.error("this field is given twice"));
            }
        }
        // A merge key copies in the fields of one or more maps. The first map that has a field wins.
        if let Some(merged) = fields.remove("<<") {
            for source in merged.items().unwrap_or(std::slice::from_ref(&merged)) {
                for (name, value) in source.fields()? {
                    self.repeat(NODE_BYTES + name.len(), &source.position)?;
                    fields.entry(name).or_insert(value);
                }
            }
        }
        Ok(Value::Map(fields))
    }
}

fn scalar(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Option<Value> {
    let tag = tag.and_then(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:"));
    let null = style == ScalarStyle::Plain && matches!(text, "" | "~" | "null" | "Null" | "NULL");
    Some(match tag.as_deref() {
        // How Python writes a string that it holds as bytes.
        Some("binary") => Value::Text(String::from_utf8(certs::decode_base64(text)?).ok()?),
        Some("null") => Value::Null,
        None if null => Value::Null,
        _ => Value::Text(text.to_owned()),
    })
}

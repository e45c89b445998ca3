//! The client's end of a Kubernetes watch.

use std::io::{BufRead, BufReader, Read};

use serde_json::Value;

use super::http::Response;
use super::objects::name;

pub struct Watch {
    pub content_type: String,
    lines: BufReader<Response>,
}

impl Watch {
    #[track_caller]
    pub fn new(path: &str, mut response: Response) -> Self {
        if response.status != 200 {
            let mut body = String::new();
            response.read_to_string(&mut body).unwrap();
            panic!("watch {path}: {} {body}", response.status);
        }
        let content_type = response.headers["content-type"].clone();
        Self {
            content_type,
            lines: BufReader::new(response),
        }
    }

    /// The next event, or `None` at a clean end. Silence and a broken stream are failures.
    #[track_caller]
    pub fn event(&mut self) -> Option<Value> {
        let mut line = String::new();
        let count = self
            .lines
            .read_line(&mut line)
            .expect("an event or a clean end");
        (count > 0).then(|| serde_json::from_str(&line).expect(&line))
    }

    /// The next event that is not a bookmark.
    #[track_caller]
    pub fn change(&mut self) -> Value {
        loop {
            let event = self.event().expect("the watch stays open");
            if event["type"] != "BOOKMARK" {
                return event;
            }
        }
    }

    /// The object of the next change, which must be of this type and name.
    #[track_caller]
    pub fn expect(&mut self, kind: &str, object: &str) -> Value {
        let mut event = self.change();
        assert!(
            event["type"] == kind && name(&event["object"]) == object,
            "expected {kind} {object}, got {:.500}",
            event.to_string()
        );
        event["object"].take()
    }

    /// The next change must be a 410, and the last.
    #[track_caller]
    pub fn expect_gone(&mut self) {
        let event = self.change();
        assert!(
            event["type"] == "ERROR" && event["object"]["code"] == 410,
            "{event}"
        );
        assert_eq!(self.event(), None);
    }

    /// Every event up to a clean end.
    #[track_caller]
    pub fn rest(&mut self) -> Vec<Value> {
        std::iter::from_fn(|| self.event()).collect()
    }
}

//! What came of a request, less only what may differ between two right answers.

use std::io::Read;

use serde_json::{Value, json};

use super::request::{Request, Verb};
use crate::harness::http::{Client, Response};

#[derive(PartialEq)]
pub struct Answer {
    pub status: u16,
    content_type: String,
    /// The one body, each page of a list, or each event of a watch.
    parts: Vec<Value>,
    streamed: bool,
}

pub enum Pending {
    Whole(Answer),
    Watch(Response),
}

impl Pending {
    /// A watch will last for this many seconds.
    pub fn send(client: &Client, request: &Request, seconds: u32) -> Self {
        let (client, mut request) = (client.with("accept", &request.accept), request.clone());
        if request.verb == Verb::Watch {
            request.set("timeoutSeconds", &seconds.to_string());
        }
        let open = |request: &Request| {
            let response = client.open("GET", &request.uri(), &[]);
            response.unwrap_or_else(|error| panic!("{request}: {error}"))
        };
        let mut response = open(&request);
        if request.verb == Verb::Watch && response.status == 200 {
            return Self::Watch(response);
        }
        let mut answer = Answer::begin(&response, false);
        let mut versions = Versions::asked_by(&request);
        loop {
            let mut page = parse(&body(response, &request));
            let token = page["metadata"]["continue"]
                .as_str()
                .unwrap_or_default()
                .to_owned();
            // The server writes an empty list of metadata as null, which decodes alike.
            if page.get("items").is_some_and(Value::is_null) {
                page["items"] = json!([]);
            }
            // A stated exception: kubelet's watch is refused in the words that the agent's list was.
            if let Some(Value::String(message)) = page.get_mut("message")
                && request.is_for_kubelet()
            {
                *message = message.replace("cannot watch", "cannot list");
            }
            if request.verb == Verb::List && answer.status == 200 {
                versions.check(&mut page);
            }
            answer.parts.push(without_ages(page));
            // Pages that go round in a circle end here, and differ from the server's.
            if token.is_empty() || answer.parts.len() == 50 {
                break;
            }
            request.set("resourceVersion", "");
            request.set("resourceVersionMatch", "");
            request.set("continue", &token);
            response = open(&request);
            answer.status = response.status;
        }
        // Tokens are the agent's own, a stated exception. It gives one only if a match is left,
        // where the server gives one if any object is.
        if answer.parts.len() > 1 && answer.parts.last().is_some_and(is_empty_page) {
            answer.parts.pop();
        }
        for page in &mut answer.parts {
            if let Some(metadata) = page.get_mut("metadata").and_then(Value::as_object_mut) {
                metadata.remove("continue");
            }
        }
        Self::Whole(answer)
    }

    pub fn answer(self, request: &Request) -> Answer {
        let response = match self {
            Self::Whole(answer) => return answer,
            Self::Watch(response) => response,
        };
        let mut answer = Answer::begin(&response, true);
        for mut event in body(response, request).lines().map(parse) {
            // No bookmark is promised but the one that `sendInitialEvents` asks for.
            if event["type"] == "BOOKMARK" {
                if event["object"]["metadata"]["annotations"].is_null()
                    || request.get("sendInitialEvents") != "true"
                {
                    continue;
                }
                // The server adds the zero values of the kind's Go type, which decode alike.
                let fields = event["object"].as_object_mut().unwrap();
                fields.retain(|field, _| matches!(&**field, "kind" | "apiVersion" | "metadata"));
                Versions::asked_by(request).check(&mut event["object"]);
            }
            if let Some(object) = event.get_mut("object") {
                *object = without_ages(object.take());
            }
            answer.parts.push(event);
        }
        answer
    }
}

impl Answer {
    fn begin(response: &Response, streamed: bool) -> Self {
        Self {
            status: response.status,
            content_type: (response.headers.get("content-type").cloned()).unwrap_or_default(),
            parts: Vec::new(),
            streamed,
        }
    }

    pub fn has_objects(&self) -> bool {
        let is_content = |part: &Value| match self.streamed {
            true => part["type"] != "ERROR" && part["type"] != "BOOKMARK",
            false => !is_empty_page(part),
        };
        self.status == 200 && self.parts.iter().any(is_content)
    }

    pub fn is_gone(&self) -> bool {
        matches!(&self.parts[..], [part] if part["code"] == 410 || part["object"]["code"] == 410)
    }

    pub fn is_cut_short_of(&self, other: &Self) -> bool {
        self.streamed
            && other.streamed
            && !other.is_gone()
            && self.parts.len() < other.parts.len()
            && other.parts.starts_with(&self.parts)
    }

    /// Both answers, from shortly before they part.
    pub fn contrast(&self, server: &Self) -> String {
        let texts = [self, server].map(|answer| json!(answer.parts).to_string());
        let pairs = texts[0].chars().zip(texts[1].chars());
        let skipped = pairs
            .take_while(|(a, b)| a == b)
            .count()
            .saturating_sub(150);
        let show = |answer: &Self, text: &str| {
            let text: String = text.chars().skip(skipped).take(450).collect();
            let (status, media, parts) = (answer.status, &answer.content_type, answer.parts.len());
            format!("{status} {media}, {parts} parts, from character {skipped}: {text}")
        };
        let (ours, theirs) = (show(self, &texts[0]), show(server, &texts[1]));
        format!("  agent:  {ours}\n  server: {theirs}")
    }
}

/// A list's version moves with any write to the cluster, so two of the server's own differ too.
struct Versions {
    oldest: u64,
    exact: bool,
}

impl Versions {
    fn asked_by(request: &Request) -> Self {
        Self {
            oldest: request.version(),
            exact: request.get("resourceVersionMatch") == "Exact",
        }
    }

    /// Blanks a version that is as asked, covers the items, and is that of the earlier pages.
    fn check(&mut self, page: &mut Value) {
        let of = |object: &Value| object["metadata"]["resourceVersion"].as_str()?.parse().ok();
        let Some(version) = of(page) else { return };
        let newest: Option<u64> = page["items"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(of)
            .max();
        let as_asked = version == self.oldest || (version > self.oldest && !self.exact);
        if as_asked && newest <= Some(version) {
            page["metadata"]["resourceVersion"] = json!("as asked");
        }
        (self.oldest, self.exact) = (version, true);
    }
}

fn body(mut response: Response, request: &Request) -> String {
    let mut text = String::new();
    let read = response.read_to_string(&mut text);
    read.unwrap_or_else(|error| panic!("{request}: {error}"));
    text
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| json!(text))
}

fn is_empty_page(page: &Value) -> bool {
    let is_empty = |field| (page.get(field)).is_some_and(|all: &Value| all.get(0).is_none());
    is_empty("items") || is_empty("rows")
}

/// A Table's ages grow between any two answers.
fn without_ages(mut table: Value) -> Value {
    let is_age = |text: &str| {
        text.starts_with(|c: char| c.is_ascii_digit())
            && text.ends_with(['s', 'm', 'h'])
            && text.chars().all(|c| "0123456789smh".contains(c))
    };
    let rows = table.get_mut("rows").and_then(Value::as_array_mut);
    let cells = (rows.into_iter().flatten()).filter_map(|row| row["cells"].as_array_mut());
    for cell in cells.flatten() {
        if cell.as_str().is_some_and(is_age) {
            *cell = json!("an age");
        }
    }
    table
}

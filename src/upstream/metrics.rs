//! Requests and their bytes, counted by client, verb and resource in bounded memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Method;
use hyper::header::USER_AGENT;
use hyper::http::request::Parts;
use parking_lot::Mutex;

use crate::api::body::Body;
use crate::api::path::{Path, Target};
use crate::telemetry::metrics::{Label, Page};

/// Pods choose their User-Agents and paths, so they may use only some of the label sets, and the node keeps
/// the rest.
const MAX_TOPICS: usize = 256;
const MAX_TOPICS_FOR_CALLERS: usize = 160;
const MAX_LABEL_BYTES: usize = 63;
const OTHER: &str = "other";

/// What a request is counted under.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestLabels {
    pub client: String,
    pub verb: &'static str,
    /// Empty for a path that names none.
    pub resource: String,
    pub subresource: String,
}

impl RequestLabels {
    pub fn labels(&self) -> [Label<'_>; 4] {
        [
            ("client", &self.client),
            ("verb", self.verb),
            ("resource", &self.resource),
            ("subresources", &self.subresource),
        ]
    }

    pub fn of(head: &Parts) -> Self {
        let agent = head.headers.get(USER_AGENT);
        let agent = agent.and_then(|agent| agent.to_str().ok()).unwrap_or("");
        let component = agent.split(['/', ' ']).next().unwrap_or(agent);
        let asks_to_watch = || {
            let mut parameters = head.uri.query().unwrap_or("").split('&');
            parameters.any(|each| matches!(each, "watch=true" | "watch=1"))
        };
        let (target, watch) = match Path::parse(head.uri.path()) {
            Path::Resource(target) => (target, asks_to_watch()),
            Path::Watch(target) => (target, true),
            Path::Discovery | Path::Other => (Target::default(), false),
        };
        let collection = target.name.is_empty() && !target.resource.plural.is_empty();
        let verb = match head.method {
            Method::GET if watch => "watch",
            Method::GET if collection => "list",
            Method::GET | Method::HEAD => "get",
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE if collection => "deletecollection",
            Method::DELETE => "delete",
            _ => OTHER,
        };
        Self {
            client: cut(component.to_ascii_lowercase()),
            verb,
            resource: cut(target.resource.plural),
            subresource: cut(target.subresource),
        }
    }

    /// Whether it is a list or a watch of the agent's own.
    pub(super) fn fills_a_view(&self) -> bool {
        self.client == "holdfast" && matches!(self.verb, "list" | "watch")
    }
}

fn cut(mut label: String) -> String {
    label.truncate(label.floor_char_boundary(MAX_LABEL_BYTES));
    label.shrink_to_fit();
    label
}

#[derive(Clone, Copy)]
pub enum Count {
    Begun,
    Open,
    /// Open, and for a resource that all clients share.
    OpenShared,
    RequestBytes,
    ReplyBytes,
}

#[derive(Default)]
pub struct Counts([AtomicU64; Count::ReplyBytes as usize + 1]);

impl Counts {
    pub fn get(&self, count: Count) -> u64 {
        self.0[count as usize].load(Relaxed)
    }

    fn add(&self, count: Count, amount: usize) {
        self.0[count as usize].fetch_add(amount as u64, Relaxed);
    }
}

/// The topics are kept in order.
#[derive(Default)]
pub struct RequestMetrics(Mutex<Vec<(RequestLabels, Arc<Counts>)>>);

impl RequestMetrics {
    /// A counter's series begin with their first count, which keeps a scrape small.
    pub fn write(&self, page: &mut Page, count: Count, further: &[Label]) {
        self.each(&mut |topic, counts| {
            if let value @ 1.. = counts.get(count) {
                page.sample(&[&topic.labels(), further].concat(), value);
            }
        });
    }

    /// Counts a request, as `open` until the result is dropped.
    pub fn begin(&self, mut topic: RequestLabels, of_node: bool, open: Count) -> InFlight {
        let room = match of_node {
            true => MAX_TOPICS,
            false => MAX_TOPICS_FOR_CALLERS,
        };
        let mut topics = self.0.lock();
        let find = |topic: &RequestLabels| topics.binary_search_by(|(known, _)| known.cmp(topic));
        if topics.len() >= room && find(&topic).is_err() {
            (topic.client, topic.resource) = (OTHER.into(), OTHER.into());
            topic.subresource = String::new();
        }
        let at = find(&topic).unwrap_or_else(|at| {
            topics.insert(at, (topic, Arc::default()));
            at
        });
        let counts = topics[at].1.clone();
        counts.add(Count::Begun, 1);
        counts.add(open, 1);
        InFlight { counts, open }
    }

    pub fn each(&self, visit: &mut dyn FnMut(&RequestLabels, &Counts)) {
        for (topic, counts) in self.0.lock().iter() {
            visit(topic, counts);
        }
    }
}

/// A request that is under way.
pub struct InFlight {
    counts: Arc<Counts>,
    open: Count,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.counts.0[self.open as usize].fetch_sub(1, Relaxed);
    }
}

impl InFlight {
    pub(super) fn request(&self, body: Body) -> Body {
        if hyper::body::Body::is_end_stream(&body) {
            return body;
        }
        let counts = self.counts.clone();
        measured(body, move |bytes| counts.add(Count::RequestBytes, bytes))
    }

    /// The request stays open until its reply is dropped.
    pub fn reply(self, body: Body) -> Body {
        measured(body, move |bytes| self.add_reply_bytes(bytes))
    }

    fn add_reply_bytes(&self, bytes: usize) {
        self.counts.add(Count::ReplyBytes, bytes);
    }
}

fn measured(body: Body, count: impl Fn(usize) + Send + 'static) -> Body {
    Body::new(body.inspect_frame(move |frame| count(frame.data_ref().map_or(0, Bytes::len))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn topic(method: &str, uri: &str, agent: &str) -> RequestLabels {
        let request = hyper::Request::builder().method(method).uri(uri);
        let request = request.header(USER_AGENT, agent).body(()).unwrap();
        RequestLabels::of(&request.into_parts().0)
    }

    #[test]
    fn verbs_are_the_api_servers() {
        for (method, uri, expected) in [
            ("GET", "/api/v1/pods?limit=1", "list pods "),
            ("GET", "/api/v1/pods?limit=1&watch=true", "watch pods "),
            ("GET", "/api/v1/watch/pods", "watch pods "),
            ("PATCH", "/api/v1/nodes/a/status", "patch nodes status"),
            ("DELETE", "/apis/g/v1/things", "deletecollection things "),
            ("GET", "/version", "get  "),
            ("BREW", "/api/v1/pods", "other pods "),
        ] {
            let topic = topic(method, uri, "Kubelet/v1.34.3 (linux/arm64)");
            let found = [topic.verb, &topic.resource, &topic.subresource].join(" ");
            assert_eq!((&*topic.client, &*found), ("kubelet", expected));
        }
    }

    #[test]
    fn callers_overflow_into_one_topic_and_leave_room_for_the_node() {
        let metrics = RequestMetrics::default();
        for index in 0..1000 {
            let path = format!("/api/v1/{}", "%C3%A9".repeat(100));
            let topic = topic("GET", &path, &index.to_string());
            metrics.begin(topic, false, Count::Open);
        }
        let _open = metrics.begin(topic("GET", "/api/v1/pods", "kubelet"), true, Count::Open);
        let (mut topics, mut begun, mut open) = (0, 0, Vec::new());
        metrics.each(&mut |topic, counts| {
            assert!(topic.resource.len() <= MAX_LABEL_BYTES);
            topics += 1;
            begun += counts.get(Count::Begun);
            open.extend((counts.get(Count::Open) > 0).then(|| topic.client.clone()));
        });
        assert_eq!((topics, begun), (MAX_TOPICS_FOR_CALLERS + 2, 1001));
        assert_eq!(open, ["kubelet"]);
    }
}

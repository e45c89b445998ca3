//! The generator: reads that are mostly valid, and wrong in one place often enough.
//!
//! It names no version from the future, for which the server itself waits for seconds.

use std::fmt;

use fastrand::Rng;

use super::fixture::{Fixture, Kind, NAMES, NAMESPACES, NODE};

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Get,
    List,
    Watch,
}

#[derive(Clone)]
pub struct Request {
    pub caller: usize,
    pub verb: Verb,
    pub accept: String,
    path: String,
    parameters: Vec<(&'static str, String)>,
}

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

/// One of the first, or now and then one of the second.
fn mostly<'a>(rng: &mut Rng, usual: &[&'a str], odd: &[&'a str]) -> &'a str {
    let choices = if rng.u8(..14) == 0 { odd } else { usual };
    pick(rng, choices)
}

impl Request {
    pub fn generate(rng: &mut Rng, fixture: &Fixture) -> Self {
        use Verb::*;
        // The shared resources come first, and the agent decides most about them.
        let kind = &fixture.kinds[rng.choice([0, 0, 0, 1, 1, 2, 3, 4, 4, 5]).unwrap()];
        let verb = rng
            .choice([Get, List, List, List, List, Watch, Watch])
            .unwrap();
        let old_watch = verb == Watch && rng.u8(..8) == 0;
        let odd = ["absent", "default", "Edge", "a%20b", "a%25b", "a%2Fb"];
        let namespace = mostly(rng, &["", "", NODE, NODE, NAMESPACES[1]], &odd);

        let mut path = kind.root.to_owned();
        if old_watch {
            path += "/watch";
        }
        if !namespace.is_empty() || verb == Get {
            path += "/namespaces/";
            path += if namespace.is_empty() {
                NODE
            } else {
                namespace
            };
        }
        path += "/";
        path += if rng.u8(..50) == 0 {
            "sprockets"
        } else {
            kind.plural
        };
        // A stated exception: the agent cannot tell which resources need a namespace before a name.
        if verb == Get || (old_watch && !namespace.is_empty() && rng.bool()) {
            path += "/";
            path += match rng.u8(..4) {
                0 => pick(
                    rng,
                    &["deleted", "A", "a%20b", "a%25", "a,b", "a/status", "a/x"],
                ),
                _ => pick(rng, &NAMES),
            };
        }
        path += mostly(rng, &[""], &["/"]);

        let mut request = Self {
            caller: rng.choice([0, 0, 0, 1, 1, 1, 1, 2, 2, 3]).unwrap(),
            verb,
            accept: accept(rng, verb),
            path,
            parameters: Vec::new(),
        };
        if verb == Watch && !old_watch {
            request.set("watch", pick(rng, &["true", "1"]));
        }
        if verb != Get {
            request.select(rng, kind);
        }
        // There the server tells its authorizers no selector, which is a stated exception.
        if old_watch {
            request.set("fieldSelector", "");
        }
        request.add_options(rng, kind);
        // Kubernetes 1.34 itself repeats objects in the pages of such a list.
        if namespace.is_empty() && request.get("fieldSelector").contains("metadata.namespace=") {
            request.set("limit", "");
        }
        request
    }

    fn select(&mut self, rng: &mut Rng, kind: &Kind) {
        // What kubelet asks is kept apart from all else.
        if self.caller == 0 && rng.u8(..4) > 0 {
            match kind.plural {
                "pods" => return self.set("fieldSelector", "spec.nodeName=edge"),
                "configmaps" | "secrets" => return self.set("fieldSelector", "metadata.name=a"),
                _ => {}
            }
        }
        let labels: Vec<_> = (0..rng.usize(..5) / 2).map(|_| label(rng)).collect();
        let fields: Vec<_> = (0..rng.usize(..7) / 3).map(|_| field(rng, kind)).collect();
        self.set("labelSelector", &labels.join(","));
        self.set("fieldSelector", &fields.join(","));
    }

    fn add_options(&mut self, rng: &mut Rng, kind: &Kind) {
        let past = rng.choice(&kind.versions).unwrap().to_string();
        let last = kind.versions.last().unwrap().to_string();
        let odd = ["soon", "-1", "00", "1.5", "18446744073709551616"];
        let version = mostly(rng, &["", "", "0", "0", &past, &last], &odd);
        self.set("resourceVersion", version);
        let any_match = ["", "Exact", "NotOlderThan", "exact"];
        let (matching, initial): (&[_], _) = match self.verb {
            Verb::Watch if rng.u8(..3) == 0 => (&["NotOlderThan"], &["true", "true", "false"][..]),
            Verb::List if version == "0" => (&["", "", "NotOlderThan"], &[""]),
            Verb::List if !version.is_empty() => (&["", "NotOlderThan", "Exact"], &[""]),
            _ => (&[""], &[""]),
        };
        self.set("resourceVersionMatch", mostly(rng, matching, &any_match));
        self.set(
            "sendInitialEvents",
            mostly(rng, initial, &["", "", "true", "false"]),
        );
        let odd = ["0", "-1", "many", "9223372036854775808"];
        self.set(
            "limit",
            mostly(rng, &["", "", "", "1", "2", "5", "500"], &odd),
        );
        self.set("continue", mostly(rng, &[""], &["", "", "nonsense", "e30"]));
        if self.verb == Verb::Watch {
            self.set(
                "allowWatchBookmarks",
                pick(rng, &["", "true", "true", "false"]),
            );
        }
        if self.accept.contains("Table") {
            self.set(
                "includeObject",
                mostly(rng, &["", "", "Object", "None"], &["All"]),
            );
        }
        self.set("timeout", mostly(rng, &[""], &["32s", "32s", "soon"]));
        self.set("unknown", mostly(rng, &[""], &["", "1"]));
    }

    /// An empty value takes the parameter away.
    pub fn set(&mut self, name: &'static str, value: &str) {
        self.parameters.retain(|(other, _)| *other != name);
        if !value.is_empty() {
            self.parameters.push((name, value.into()));
        }
    }

    pub fn get(&self, name: &str) -> &str {
        let found = self.parameters.iter().find(|(other, _)| *other == name);
        found.map_or("", |(_, value)| value)
    }

    /// 0 if it names none.
    pub fn version(&self) -> u64 {
        self.get("resourceVersion").parse().unwrap_or(0)
    }

    /// Whether it is a watch that asks for events alone, from before this version.
    pub fn resumes_before(&self, version: u64) -> bool {
        self.verb == Verb::Watch
            && self.get("sendInitialEvents") != "true"
            && (1..version).contains(&self.version())
    }

    /// Whether it is the node's, for its pods or for what they might mount.
    pub fn is_for_kubelet(&self) -> bool {
        let fields = self.get("fieldSelector").replace("==", "=");
        let is_about = |plural: &str| self.path.contains(plural);
        let mounted = is_about("/configmaps") || is_about("/secrets");
        let named = fields.starts_with("metadata.name=") || self.path.contains("/watch/");
        self.caller == 0
            && ((is_about("/pods") && fields == "spec.nodeName=edge") || (mounted && named))
    }

    /// Whether it is a list at one exact version.
    pub fn is_exact(&self) -> bool {
        let exact = match self.get("resourceVersionMatch") {
            "" => !self.get("limit").is_empty(),
            matching => matching == "Exact",
        };
        self.verb == Verb::List && self.version() > 0 && exact
    }

    pub fn uri(&self) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        let query = query.extend_pairs(&self.parameters).finish();
        crate::harness::http::query(&self.path, &query)
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GET {}\n  Accept: {}", self.uri(), self.accept)
    }
}

fn accept(rng: &mut Rng, verb: Verb) -> String {
    let form = |kind: &str| format!("application/json;as={kind};g=meta.k8s.io;v=v1");
    let mut metadata = ["PartialObjectMetadata", "PartialObjectMetadataList"];
    if verb == Verb::List {
        metadata.reverse();
    }
    match rng.u8(..24) {
        0..2 => form(metadata[0]),
        2 => form(metadata[0]) + ",application/json",
        3..5 => form("Table") + ",application/json",
        5 => form("Table"),
        6 => form(pick(rng, &[metadata[1], "Absent"])) + pick(rng, &["", ",application/json"]),
        7 => pick(rng, &["text/html", "text/html,application/json;q=0.5"]).into(),
        8..10 => "*/*".into(),
        _ => "application/json".into(),
    }
}

fn label(rng: &mut Rng) -> String {
    let key = mostly(
        rng,
        &["a", "a", "x.io/b", "in"],
        &["A.io/b", "-a", "", "absent"],
    );
    let [v, w] = [(); 2].map(|()| mostly(rng, &["1", "1", "2", "z"], &["", "in", "01", "-1"]));
    let gap = pick(rng, &["", "", " "]);
    let operators = ["", "!", "=", "==", "!=", "!=", "<", ">", "in", "notin"];
    match mostly(rng, &operators, &["=!", ",", ">=", " "]) {
        operator @ ("" | "!") => format!("{gap}{operator}{gap}{key}"),
        operator @ ("in" | "notin") => format!("{key} {operator}{gap}({v},{gap}{w}){gap}"),
        operator => format!("{key}{gap}{operator}{gap}{v}"),
    }
}

fn field(rng: &mut Rng, kind: &Kind) -> String {
    let (name, values): (_, &[_]) = match (rng.u8(..4), kind.plural) {
        (0, "services") => ("spec.clusterIP", &["None", ""]),
        (1, "services") => ("spec.type", &["ClusterIP", "ExternalName"]),
        (0 | 1, "pods") => ("spec.nodeName", &[NODE, "elsewhere"]),
        (0, "secrets") => ("type", &["Opaque"]),
        (2, _) => ("metadata.namespace", &NAMESPACES),
        _ => ("metadata.name", &NAMES),
    };
    [
        mostly(rng, &[name], &["spec.x", "spec.type", " metadata.name", ""]),
        mostly(rng, &["=", "==", "!=", "!="], &["!==", "===", "", ">"]),
        mostly(
            rng,
            values,
            &["", "absent", " a", "a\\,b", "a/b", "..", "a=b"],
        ),
    ]
    .concat()
}

//! A request, parsed once. Whatever the server might read differently than we do is
//! [`RequestInfo::Other`], and so gets the server's own answer.

use std::collections::BTreeMap;
use std::time::Duration;

use hyper::Method;
use hyper::header::{ACCEPT, UPGRADE};
use hyper::http::request::Parts;
use serde::{Deserialize, Serialize};

use super::media_type::MediaType;
use super::path::{self, Path, Resource, Target};
use super::{Version, invented};
use crate::policy;

#[derive(Debug, PartialEq)]
pub enum RequestInfo {
    Get(Get),
    List(List),
    Watch(Watch),
    Write(Write),
    /// Asks to switch protocols: exec, port-forward, a WebSocket.
    Upgrade,
    /// A read that cannot be stored, and why.
    Uncovered(&'static str),
    /// A list or a watch from a version that the agent [`invented`].
    Invented,
    Other,
}

/// A read that has one answer: an object, or a discovery document.
#[derive(Debug, PartialEq)]
pub struct Get {
    pub subject: Subject,
    /// Never empty.
    pub media_types: Vec<MediaType>,
    /// Query parameters that may change the answer, encoded.
    pub extra: String,
    /// It names no version, so the server may not answer from a cache that lags.
    pub latest: bool,
}

#[derive(Debug, PartialEq)]
pub enum Subject {
    Object(Target),
    Discovery(String),
}

/// Which objects of a resource are asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Selection {
    /// Empty for all, and for a resource that has none.
    pub namespace: String,
    pub labels: String,
    pub fields: String,
}

impl Selection {
    /// The request for it. `extra` is already encoded, and parameters with no value are left out.
    pub fn uri(&self, resource: &Resource, extra: &str, parameters: &[(&str, &str)]) -> String {
        let selectors = [
            ("labelSelector", &*self.labels),
            ("fieldSelector", &*self.fields),
        ];
        let given = selectors
            .iter()
            .chain(parameters)
            .filter(|(_, value)| !value.is_empty());
        let query = form_urlencoded::Serializer::for_suffix(extra.to_owned(), 0)
            .extend_pairs(given)
            .finish();
        format!("{}?{query}", resource.path(&self.namespace, ""))
    }

    pub fn by_field(namespace: &str, field: &str, value: &str) -> Self {
        Self {
            namespace: namespace.into(),
            labels: String::new(),
            fields: format!("{field}={value}"),
        }
    }

    pub fn by_name(namespace: &str, name: &str) -> Self {
        Self::by_field(namespace, "metadata.name", name)
    }

    /// What is left to select of its objects, if they include all that `asked` selects.
    pub fn narrowed_to(&self, asked: &Self) -> Option<Self> {
        let rest = |own: &str, asked: &str| match own {
            "" => Some(asked.to_owned()),
            _ => (own == asked).then(String::new),
        };
        rest(&self.namespace, &asked.namespace)?;
        Some(Self {
            namespace: asked.namespace.clone(),
            labels: rest(&self.labels, &asked.labels)?,
            fields: rest(&self.fields, &asked.fields)?,
        })
    }

    /// The name, if nothing else selects.
    pub fn name(&self) -> Option<&str> {
        self.fields
            .strip_prefix("metadata.name=")
            .filter(|name| self.labels.is_empty() && !name.contains([',', '\\']))
    }

    /// The one name that it allows, whatever else selects. Authorizers are told it.
    pub fn required_name(&self) -> Option<&str> {
        let mut terms = self.fields.split(',');
        terms.find_map(|term| term.strip_prefix("metadata.name="))
    }

    /// The server drops blanks, and terms with neither a field nor a value.
    pub fn has_selectors(&self) -> bool {
        let is_dropped = |term: &str| matches!(term, "" | "=" | "==" | "!=");
        !self.labels.trim_matches([' ', '\t', '\r', '\n']).is_empty()
            || !self.fields.split(',').all(is_dropped)
    }
}

/// What lists and watches have in common.
#[derive(Debug, PartialEq)]
pub struct Collection {
    pub resource: Resource,
    pub selection: Selection,
    /// Never empty.
    pub media_types: Vec<MediaType>,
    pub extra: String,
}

impl Collection {
    pub fn of(resource: Resource, selection: Selection) -> Self {
        Self {
            resource,
            selection,
            media_types: vec![MediaType::Full],
            extra: String::new(),
        }
    }
}

/// Which state a client asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VersionMatch {
    Latest,
    /// With 0, any.
    NotOlderThan(Version),
    Exactly(Version),
}

impl VersionMatch {
    pub fn oldest(self) -> Version {
        match self {
            Self::Latest => 0,
            Self::NotOlderThan(version) | Self::Exactly(version) => version,
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct List {
    pub collection: Collection,
    pub version_match: VersionMatch,
    pub limit: Option<u64>,
    pub continue_token: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// With the events after a version.
    After(Version),
    /// With an `ADDED` for each object. `sendInitialEvents` also asks for a bookmark at their end.
    State {
        version_match: VersionMatch,
        end_marked: bool,
    },
    /// With the events after some state, which is not sent.
    Now(VersionMatch),
}

#[derive(Debug, PartialEq)]
pub struct Watch {
    pub collection: Collection,
    pub start: Start,
    pub bookmarks: bool,
    pub timeout: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub struct Write {
    /// Has a name, unless an object is being created or a collection deleted.
    pub target: Target,
    /// Whether the reply can be had as a whole object in JSON.
    pub accepts_json: bool,
}

impl RequestInfo {
    pub fn parse(request: &Parts) -> Self {
        if request.headers.contains_key(UPGRADE) {
            return Self::Upgrade;
        }
        // The answer belongs to an identity that we know nothing about.
        let mut names = request.headers.keys();
        let impersonates = names.any(|name| name.as_str().starts_with("impersonate-"));
        let accept = request.headers.get(ACCEPT);
        let accept = accept.map_or(Some(""), |accept| accept.to_str().ok());
        let is_read = |info: &Self| matches!(info, Self::Get(_) | Self::List(_) | Self::Watch(_));
        match accept.and_then(|accept| Self::parse_plain(request, accept)) {
            Some(info) if !impersonates => info,
            _ if !Self::parse_plain(request, "").is_some_and(|info| is_read(&info)) => Self::Other,
            _ if impersonates => Self::Uncovered("it impersonates another user"),
            _ => Self::Uncovered("it accepts no JSON"),
        }
    }

    pub fn uncovered(&self) -> Option<&'static str> {
        match self {
            Self::Uncovered(reason) => Some(reason),
            _ => None,
        }
    }

    fn parse_plain(request: &Parts, accept: &str) -> Option<Self> {
        let mut query = Query::parse(request.uri.query().unwrap_or_default())?;
        let media_types = |list: bool| {
            Some(MediaType::accepted(accept, list)).filter(|media_types| !media_types.is_empty())
        };
        let path = Path::parse(request.uri.path());

        if matches!(
            request.method,
            Method::POST | Method::PUT | Method::PATCH | Method::DELETE
        ) {
            let Path::Resource(target) = path else {
                return None;
            };
            // Deleting a collection returns a list of any size.
            let of_one_object = !target.name.is_empty() || request.method == Method::POST;
            let accepts_json = of_one_object
                && MediaType::accepted(accept, false).first() == Some(&MediaType::Full);
            return query.take("dryRun").is_none().then_some(Self::Write(Write {
                target,
                accepts_json,
            }));
        }
        if request.method != Method::GET {
            return None;
        }
        let get = |subject, latest, query: Query| {
            Some(Self::Get(Get {
                subject,
                media_types: media_types(false)?,
                extra: query.rest(),
                latest,
            }))
        };
        let (target, watch) = match path {
            Path::Other => return None,
            Path::Discovery => {
                let subject = Subject::Discovery(request.uri.path().trim_end_matches('/').into());
                return get(subject, true, query);
            }
            Path::Resource(target) if !target.name.is_empty() => {
                // The other subresources stream, or reach past the server.
                if !matches!(&*target.subresource, "" | "status" | "scale")
                    || query.take("watch").is_some()
                {
                    return None;
                }
                // The server fails on a malformed version with 500, which would pass for an outage.
                let version = query.take("resourceVersion");
                let is_sound =
                    |it: &str| it.parse::<Version>().is_ok() || invented::is_invented(it);
                if !version.as_deref().is_none_or(is_sound) {
                    return None;
                }
                return get(Subject::Object(target), version.is_none(), query);
            }
            Path::Resource(target) => (target, query.flag("watch").unwrap_or(false)),
            // On this path the server checks the options as those of a list.
            Path::Watch(target)
                if target.subresource.is_empty()
                    && query.take("watch").is_none()
                    && query.flag("sendInitialEvents").is_none() =>
            {
                (target, true)
            }
            Path::Watch(_) => return None,
        };
        parse_collection(target, watch, media_types(!watch)?, query)
    }
}

fn parse_collection(
    target: Target,
    watch: bool,
    media_types: Vec<MediaType>,
    mut query: Query,
) -> Option<RequestInfo> {
    let mut selection = Selection {
        namespace: target.namespace,
        labels: query.take("labelSelector").unwrap_or_default(),
        fields: canonical_fields(query.take("fieldSelector").unwrap_or_default()),
    };
    if !target.name.is_empty() {
        if selection.has_selectors() || target.name.contains([',', '=', '\\']) {
            return None;
        }
        selection = Selection::by_name(&selection.namespace, &target.name);
    }
    let version = query.0.get("resourceVersion");
    if version.is_some_and(|version| invented::is_invented(version)) {
        return Some(RequestInfo::Invented);
    }
    let version = query.number("resourceVersion")?;
    let matching = query.take("resourceVersionMatch");
    let limit = query.count("limit")?.filter(|&limit| limit > 0);
    let continue_token = query.take("continue");
    let timeout = query.count("timeoutSeconds")?.filter(|&it| it > 0);
    let bookmarks = query.flag("allowWatchBookmarks").unwrap_or(false);
    let initial_events = query.flag("sendInitialEvents");
    if matches!(media_types[0], MediaType::Other(_)) {
        return None;
    }
    let collection = Collection {
        resource: target.resource,
        selection,
        media_types,
        extra: query.rest(),
    };
    let at_least = version.map_or(VersionMatch::Latest, VersionMatch::NotOlderThan);

    if watch {
        let state = |end_marked| Start::State {
            version_match: at_least,
            end_marked,
        };
        let start = match (initial_events, matching.as_deref(), version) {
            _ if continue_token.is_some() => return None,
            (None, None, Some(version @ 1..))
            | (Some(false), Some("NotOlderThan"), Some(version @ 1..)) => Start::After(version),
            (None, None, _) => state(false),
            (Some(true), Some("NotOlderThan"), _) => state(true),
            (Some(false), Some("NotOlderThan"), _) => Start::Now(at_least),
            _ => return None,
        };
        let timeout = timeout.map(|seconds| Duration::from_secs(seconds.min(u32::MAX.into())));
        return Some(RequestInfo::Watch(Watch {
            collection,
            start,
            bookmarks,
            timeout,
        }));
    }
    let version_match = match (matching.as_deref(), version) {
        _ if initial_events.is_some() => return None,
        (Some(_), _) | (_, Some(1..)) if continue_token.is_some() => return None,
        (Some("Exact"), Some(version @ 1..)) => VersionMatch::Exactly(version),
        (None, Some(version @ 1..)) if limit.is_some() => VersionMatch::Exactly(version),
        (None, _) | (Some("NotOlderThan"), Some(_)) => at_least,
        _ => return None,
    };
    // The server's cache answers version 0 whole.
    let limit = limit.filter(|_| version != Some(0) || continue_token.is_some());
    Some(RequestInfo::List(List {
        collection,
        version_match,
        limit,
        continue_token,
    }))
}

/// With two `metadata.name` terms, their spelling decides which one the server passes to its authorizers.
pub(super) fn has_two_names(fields: &str) -> bool {
    fields.matches("metadata.name=").count() > 1
}

/// Gives equivalent spellings of a field selector one form, so that they share a cache entry.
fn canonical_fields(fields: String) -> String {
    let is_odd = ["\\", "===", "!=="].iter().any(|odd| fields.contains(odd));
    if is_odd || has_two_names(&fields) {
        return fields;
    }
    let mut terms: Vec<_> = fields
        .split(',')
        .map(|term| match term.split_once("==") {
            Some((field, value)) if !field.contains('=') => format!("{field}={value}"),
            _ => term.to_owned(),
        })
        .collect();
    terms.sort_unstable();
    terms.join(",")
}

struct Query(BTreeMap<String, String>);

impl Query {
    /// `None` if a parameter is repeated, Go would drop one, or the timeout is in doubt.
    fn parse(query: &str) -> Option<Self> {
        path::decode(query)?;
        let mut parameters = BTreeMap::new();
        for (name, value) in form_urlencoded::parse(query.as_bytes()).into_owned() {
            if parameters.insert(name, value).is_some() {
                return None;
            }
        }
        parameters.remove("pretty");
        let timeout = parameters.remove("timeout").unwrap_or_default();
        let is_timeout = timeout.is_empty() || policy::go_duration(&timeout).is_some();
        (!query.contains(';') && is_timeout).then_some(Self(parameters))
    }

    fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name).filter(|value| !value.is_empty())
    }

    /// To the server, all but `0` and `false` is true.
    fn flag(&mut self, name: &str) -> Option<bool> {
        self.0
            .remove(name)
            .map(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    /// `None` if it is there and not a number.
    fn number(&mut self, name: &str) -> Option<Option<u64>> {
        let Some(value) = self.take(name) else {
            return Some(None);
        };
        let number: u64 = value.parse().ok()?;
        (number.to_string() == value).then_some(Some(number))
    }

    /// A number that the server reads as signed.
    fn count(&mut self, name: &str) -> Option<Option<u64>> {
        self.number(name)
            .filter(|count| count.is_none_or(|count| i64::try_from(count).is_ok()))
    }

    fn rest(self) -> String {
        form_urlencoded::Serializer::new(String::new())
            .extend_pairs(self.0)
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::VersionMatch::*;
    use super::*;

    fn info(method: &str, uri: &str, headers: &[(&str, &str)]) -> RequestInfo {
        let mut request = hyper::Request::builder().method(method).uri(uri);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        RequestInfo::parse(&request.body(()).unwrap().into_parts().0)
    }

    fn get(uri: &str) -> RequestInfo {
        info("GET", uri, &[])
    }

    fn pods(query: &str) -> RequestInfo {
        get(&format!("/api/v1/pods?{query}"))
    }

    #[test]
    fn list_options_mean_what_they_mean_to_the_server() {
        for (query, version_match, limit) in [
            ("", Latest, None),
            ("limit=500&watch=false", Latest, Some(500)),
            ("limit=500&resourceVersion=0", NotOlderThan(0), None),
            ("resourceVersion=7", NotOlderThan(7), None),
            ("resourceVersion=7&limit=5", Exactly(7), Some(5)),
            (
                "resourceVersion=7&limit=5&resourceVersionMatch=NotOlderThan",
                NotOlderThan(7),
                Some(5),
            ),
        ] {
            let RequestInfo::List(list) = pods(query) else {
                panic!("{query}")
            };
            assert_eq!(list.version_match, version_match, "{query}");
            assert_eq!(list.limit, limit, "{query}");
        }
    }

    #[test]
    fn watch_options_mean_what_they_mean_to_the_server() {
        let streaming = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan";
        let from_now = "sendInitialEvents=false&resourceVersionMatch=NotOlderThan";
        let state = |version_match, end_marked| Start::State {
            version_match,
            end_marked,
        };
        for (query, start) in [
            ("", state(Latest, false)),
            ("resourceVersion=0", state(NotOlderThan(0), false)),
            ("resourceVersion=7", Start::After(7)),
            (streaming, state(Latest, true)),
            (from_now, Start::Now(Latest)),
        ] {
            let RequestInfo::Watch(watch) = pods(&format!("watch=1&{query}")) else {
                panic!("{query}")
            };
            assert_eq!(watch.start, start, "{query}");
        }
    }

    #[test]
    fn what_is_wrong_or_unusual_is_left_to_the_server() {
        for query in [
            "limit=x",
            "limit=1&limit=2",
            "limit=9223372036854775808",
            "timeout=soon",
            "timeout=5",
            "timeout=1d",
            "resourceVersion=-1",
            "resourceVersionMatch=Exact",
            "resourceVersion=7&continue=x",
            "sendInitialEvents=true",
            "watch=true&sendInitialEvents=true",
            "watch=true&resourceVersionMatch=NotOlderThan&resourceVersion=7",
        ] {
            assert_eq!(pods(query), RequestInfo::Other, "{query}");
        }
        for (header, reason) in [
            (("impersonate-user", "x"), "it impersonates another user"),
            (("accept", "application/yaml"), "it accepts no JSON"),
        ] {
            let request = info("GET", "/api/v1/pods", &[header]);
            assert_eq!(request, RequestInfo::Uncovered(reason));
        }
        let old_path = get("/api/v1/watch/pods?fieldSelector=a=b");
        assert!(matches!(old_path, RequestInfo::Watch(_)));
        for uri in [
            "/api/v1/namespaces/a/pods/b/log",
            "/api/v1/nodes/a?resourceVersion=soon",
            "/api/v1/watch/nodes?sendInitialEvents=true&resourceVersionMatch=NotOlderThan",
        ] {
            assert_eq!(get(uri), RequestInfo::Other, "{uri}");
        }
        let dry_run = info("PUT", "/api/v1/nodes/a?dryRun=All", &[]);
        assert_eq!(dry_run, RequestInfo::Other);
    }

    #[test]
    fn spellings_of_one_question_are_equal_and_different_questions_are_not() {
        assert_eq!(
            pods("fieldSelector=a%3D%3D1,b!%3D2&timeout=5s"),
            pods("fieldSelector=b!=2,a=1")
        );
        assert_eq!(
            get("/api/v1/watch/nodes/a"),
            get("/api/v1/nodes?watch=1&fieldSelector=metadata.name=a")
        );
        for timeout in ["", "0", "7m31s", "1h0m0s", "9.5s", "500ms"] {
            assert_eq!(pods(&format!("timeout={timeout}")), pods(""), "{timeout}");
        }
        assert_ne!(
            pods("fieldSelector=metadata.name==b,metadata.name=a"),
            pods("fieldSelector=metadata.name=b,metadata.name=a")
        );
        assert_ne!(pods("includeObject=Object"), pods(""));
    }

    #[test]
    fn a_selector_that_the_server_drops_is_none() {
        for (labels, fields, expected) in [
            (" \t", "", false),
            ("", "!=", false),
            ("", ",=,==", false),
            ("", "=,a=", true),
            ("", "=a", true),
            (" a", "", true),
        ] {
            let selection = Selection {
                namespace: String::new(),
                labels: labels.into(),
                fields: fields.into(),
            };
            assert_eq!(selection.has_selectors(), expected, "{selection:?}");
        }
    }
}

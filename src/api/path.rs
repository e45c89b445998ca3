//! Resource paths.

use std::borrow::Cow;
use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b':');

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Resource {
    /// `v1`, or `group/version`.
    pub api_version: String,
    pub plural: String,
}

impl Resource {
    pub fn new(api_version: &str, plural: &str) -> Self {
        Self {
            api_version: api_version.into(),
            plural: plural.into(),
        }
    }

    pub fn core(plural: &str) -> Self {
        Self::new("v1", plural)
    }

    pub fn csi_nodes() -> Self {
        Self::new("storage.k8s.io/v1", "csinodes")
    }

    pub fn nodes() -> Self {
        Self::core("nodes")
    }

    pub fn services() -> Self {
        Self::core("services")
    }

    pub fn slices() -> Self {
        Self::new("discovery.k8s.io/v1", "endpointslices")
    }

    pub fn group(&self) -> &str {
        self.api_version.split_once('/').unwrap_or_default().0
    }

    /// Whether the API server has it of itself, or it is in a group that only Kubernetes may use.
    pub fn is_built_in(&self) -> bool {
        !self.group().contains('.') || self.group().ends_with(".k8s.io")
    }

    /// Whether it is this resource, in any version.
    pub fn is(&self, group: &str, plural: &str) -> bool {
        self.plural == plural && self.group() == group
    }

    /// The path of the collection, or with a name, of one object.
    pub fn path(&self, namespace: &str, name: &str) -> String {
        let mut parts = match self.group() {
            "" => vec!["api"],
            _ => vec!["apis"],
        };
        parts.extend(self.api_version.split('/'));
        if !namespace.is_empty() {
            parts.extend(["namespaces", namespace]);
        }
        parts.extend([&self.plural, name]);
        (parts.iter().filter(|part| !part.is_empty()))
            .map(|part| format!("/{}", utf8_percent_encode(part, ESCAPED)))
            .collect()
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group() {
            "" => write!(f, "{}", self.plural.escape_debug()),
            group => write!(f, "{}.{}", self.plural.escape_debug(), group.escape_debug()),
        }
    }
}

/// `None` for a broken escape, which Go refuses, and for what is not UTF-8.
pub(super) fn decode(text: &str) -> Option<Cow<'_, str>> {
    let decoded = percent_decode_str(text).decode_utf8().ok();
    decoded.filter(|_| is_well_escaped(text))
}

pub fn is_well_escaped(text: &str) -> bool {
    text.split('%').skip(1).all(|rest| {
        let digits = rest.as_bytes().first_chunk::<2>();
        digits.is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
    })
}

/// What a resource path points at. Parts that it does not have are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub resource: Resource,
    pub namespace: String,
    pub name: String,
    pub subresource: String,
}

impl Target {
    /// An object itself, and no subresource.
    pub fn new(resource: Resource, namespace: &str, name: &str) -> Self {
        Self {
            resource,
            namespace: namespace.into(),
            name: name.into(),
            subresource: String::new(),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Path {
    /// `/version`, and the documents under `/api` and `/apis`.
    Discovery,
    Resource(Target),
    /// The deprecated `/watch/` form.
    Watch(Target),
    Other,
}

impl Path {
    /// What a path is about, in a word.
    pub fn subject(path: &str) -> String {
        match Self::parse(path) {
            Self::Resource(target) | Self::Watch(target) => target.resource.to_string(),
            Self::Discovery | Self::Other => path.into(),
        }
    }

    /// Anything unusual is [`Path::Other`], and so left to the server.
    pub fn parse(path: &str) -> Self {
        let Some(inner) = path.strip_prefix('/') else {
            return Self::Other;
        };
        let is_plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains(['/', '\0']);
        let parts = inner.strip_suffix('/').unwrap_or(inner).split('/');
        let decoded = parts.map(|part| decode(part).filter(|part| is_plain(part)));
        let Some(parts) = decoded.collect::<Option<Vec<_>>>() else {
            return Self::Other;
        };
        let parts: Vec<&str> = parts.iter().map(AsRef::as_ref).collect();
        let (api_version, rest) = match parts[..] {
            ["version" | "api" | "apis"] | ["api" | "apis", _] | ["apis", _, _] => {
                return Self::Discovery;
            }
            ["api", version, ref rest @ ..] => (version.to_owned(), rest),
            ["apis", group, version, ref rest @ ..] => (format!("{group}/{version}"), rest),
            _ => return Self::Other,
        };
        let (watch, rest) = rest
            .strip_prefix(&["watch"])
            .map_or((false, rest), |rest| (true, rest));
        let (namespace, rest) = match *rest {
            ["namespaces", _, "status" | "finalize"] => ("", rest),
            ["namespaces", namespace, _, ..] => (namespace, &rest[2..]),
            _ => ("", rest),
        };
        if rest.is_empty() || rest.len() > 3 {
            return Self::Other;
        }
        let part = |at: usize| rest.get(at).copied().unwrap_or_default();
        let target = Target {
            subresource: part(2).into(),
            ..Target::new(Resource::new(&api_version, part(0)), namespace, part(1))
        };
        if watch {
            Self::Watch(target)
        } else {
            Self::Resource(target)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_parse_as_the_server_reads_them() {
        for (path, expected) in [
            ("/api/v1/pods", ["v1", "pods", "", "", ""]),
            ("/api/v1/namespaces/", ["v1", "namespaces", "", "", ""]),
            ("/api/v1/namespaces/a", ["v1", "namespaces", "", "a", ""]),
            (
                "/api/v1/namespaces/a/status",
                ["v1", "namespaces", "", "a", "status"],
            ),
            (
                "/api/v1/namespaces/a/pods/b/status",
                ["v1", "pods", "a", "b", "status"],
            ),
            (
                "/apis/x.io/v2/things/system%3Aa%20b",
                ["x.io/v2", "things", "", "system:a b", ""],
            ),
        ] {
            let [api_version, plural, namespace, name, subresource] = expected;
            let mut target = Target::new(Resource::new(api_version, plural), namespace, name);
            let again = Path::parse(&target.resource.path(namespace, name));
            assert_eq!(again, Path::Resource(target.clone()), "{path}");
            target.subresource = subresource.into();
            assert_eq!(Path::parse(path), Path::Resource(target), "{path}");
        }
        for path in [
            "/version",
            "/api",
            "/api/v1",
            "/apis/",
            "/apis/x.io",
            "/apis/x.io/v2",
        ] {
            assert_eq!(Path::parse(path), Path::Discovery, "{path}");
        }
        for path in [
            "/",
            "*",
            "/healthz",
            "/api/v1//pods",
            "/api/v1/pods/..",
            "/api/v1/pods/a%2Fb",
            "/api/v1/nodes/a/proxy/x",
        ] {
            assert_eq!(Path::parse(path), Path::Other, "{path}");
        }
    }
}

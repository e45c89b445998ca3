//! Where a server is, and through which proxy it is reached.

use std::fmt;

use hyper::Uri;
use hyper::header::HeaderValue;
use hyper::http::uri::Authority;
use hyper_util::client::proxy::matcher::Matcher;
use rustls::pki_types::ServerName;

#[derive(Debug, thiserror::Error)]
pub enum EndpointError {
    #[error("the server address {0:?} is not a URL like https://host:6443")]
    Malformed(String),
    #[error(
        "the server address {0:?} is not https; give holdfast the API server itself, not its own listener"
    )]
    NotHttps(String),
    #[error("{0:?} is not a valid TLS server name")]
    ServerName(String),
    #[error(
        "the proxy (HTTPS_PROXY, or proxy-url in the kubeconfig) must be an http:// URL; SOCKS and TLS to the proxy are not supported"
    )]
    Proxy,
}

/// `HTTPS_PROXY` and `NO_PROXY`.
#[derive(Default)]
pub struct Proxies {
    url: String,
    exceptions: String,
}

impl Proxies {
    /// A kubeconfig's `proxy-url` replaces the environment, as it does for kubelet.
    pub fn new(proxy_url: Option<&str>) -> Self {
        let variable = |names: [&str; 2]| {
            let mut values = names.iter().filter_map(|name| std::env::var(name).ok());
            values.find(|value| !value.is_empty()).unwrap_or_default()
        };
        match proxy_url {
            Some(url) => Self {
                url: url.into(),
                exceptions: String::new(),
            },
            None => Self {
                url: variable(["HTTPS_PROXY", "https_proxy"]),
                exceptions: variable(["NO_PROXY", "no_proxy"]),
            },
        }
    }

    fn for_server(&self, server: &Uri, port: u16) -> Result<Option<Proxy>, EndpointError> {
        // Go also takes `host:port` and `*.domain`, and the variable is usually written for kubelet.
        let port = format!(":{port}");
        let plain = |entry: &'_ str| {
            let entry = entry.trim();
            let entry = entry.strip_suffix(&port).unwrap_or(entry);
            let entry = entry.trim_matches(['[', ']']);
            entry.strip_prefix("*.").unwrap_or(entry).to_owned()
        };
        let exceptions: Vec<_> = self.exceptions.split(',').map(plain).collect();
        let matcher = |url: &str, exceptions: &str| {
            let matcher = Matcher::builder().https(url).no(exceptions).build();
            matcher.intercept(server)
        };
        let excepted = exceptions.iter().any(|entry| entry == "*")
            || matcher("http://proxy", &exceptions.join(",")).is_none();
        if self.url.trim().is_empty() || excepted {
            return Ok(None);
        }
        let proxy = matcher(self.url.trim(), "")
            .filter(|proxy| proxy.uri().scheme_str() == Some("http"))
            .ok_or(EndpointError::Proxy)?;
        let address = Address::of(proxy.uri(), 80).ok_or(EndpointError::Proxy)?;
        Ok(Some(Proxy {
            address,
            authorization: proxy.basic_auth().cloned(),
        }))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    fn of(uri: &Uri, default_port: u16) -> Option<Self> {
        let host = uri.host().filter(|host| !host.is_empty())?;
        let port = match uri.authority()?.as_str().ends_with(host) {
            true => default_port,
            false => uri.port_u16()?,
        };
        Some(Self {
            host: host.trim_matches(['[', ']']).into(),
            port,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

#[derive(Clone)]
pub struct Proxy {
    pub address: Address,
    pub authorization: Option<HeaderValue>,
}

#[derive(Clone)]
pub struct Endpoint {
    pub(super) address: Address,
    pub(super) authority: Authority,
    /// The prefix of every path, behind a gateway that serves several clusters.
    pub(super) prefix: String,
    pub(super) server_name: ServerName<'static>,
    pub(super) proxy: Option<Proxy>,
}

impl Endpoint {
    pub fn new(
        url: &str,
        tls_server_name: Option<&str>,
        proxies: &Proxies,
    ) -> Result<Self, EndpointError> {
        let url = url.trim();
        let malformed = || EndpointError::Malformed(url.rsplit('@').next().unwrap_or(url).into());
        let with_scheme = if url.contains("://") {
            url.into()
        } else {
            format!("https://{url}")
        };
        let uri: Uri = with_scheme.parse().map_err(|_| malformed())?;
        let authority = uri
            .authority()
            .filter(|authority| !authority.as_str().contains('@'))
            .ok_or_else(malformed)?
            .clone();
        if uri.scheme_str() != Some("https") {
            return Err(EndpointError::NotHttps(url.into()));
        }
        let address = Address::of(&uri, 443).ok_or_else(malformed)?;
        let name = tls_server_name.unwrap_or(&address.host).to_owned();
        Ok(Self {
            server_name: ServerName::try_from(name.clone())
                .map_err(|_| EndpointError::ServerName(name))?,
            prefix: uri.path().trim_end_matches('/').into(),
            proxy: proxies.for_server(&uri, address.port)?,
            authority,
            address,
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "https://{}{}", self.address, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(url: &str, proxy: &str, exceptions: &str) -> Result<Endpoint, EndpointError> {
        let proxies = Proxies {
            url: proxy.into(),
            exceptions: exceptions.into(),
        };
        Endpoint::new(url, None, &proxies)
    }

    #[test]
    fn addresses_are_read_as_people_type_them() {
        for (url, expected) in [
            (" api.example:6443", "https://api.example:6443"),
            ("https://api.example/", "https://api.example:443"),
            (
                "https://[fd00::1]:6443/k8s/a/",
                "https://[fd00::1]:6443/k8s/a",
            ),
        ] {
            assert_eq!(endpoint(url, "", "").unwrap().to_string(), expected);
        }
        for url in [
            "",
            "http://api.example",
            "https://api.example:port",
            "https://api.example:70000",
            "https://me:hunter2@api.example",
        ] {
            let refusal = endpoint(url, "", "").err().unwrap().to_string();
            assert!(!refusal.contains("hunter2"), "{url}");
        }
    }

    #[test]
    fn no_proxy_is_read_as_kubelet_reads_it() {
        for (url, exceptions, proxied) in [
            ("api.example:6443", "", true),
            ("api.example:6443", "other, .example", false),
            ("api.example:6443", "*.example", false),
            ("api.example:6443", "api.example:6443", false),
            ("api.example:6443", "api.example:443", true),
            ("192.0.2.1:6443", "192.0.2.0/24", false),
            ("192.0.2.1:6443", "*", false),
            ("[fd00::1]:6443", "[fd00::1]:6443", false),
        ] {
            let endpoint = endpoint(url, "me:secret@proxy.example:3128", exceptions).unwrap();
            let authorization = endpoint.proxy.and_then(|proxy| proxy.authorization);
            assert_eq!(authorization.is_some(), proxied, "{url} {exceptions}");
        }
        let socks = endpoint("api.example", "socks5://proxy.example", "");
        assert!(matches!(socks, Err(EndpointError::Proxy)));
    }
}

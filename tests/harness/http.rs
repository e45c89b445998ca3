//! A blocking HTTP/1.1 client with one connection per request, which hides nothing of the wire.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::Value;

use super::wait::PATIENCE;
use super::watch::Watch;

pub const JSON: &str = "application/json";
pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

pub trait Socket: Read + Write + Send {}
impl<T: Read + Write + Send> Socket for T {}

/// Header names are in lower case. The values of a repeated header are joined by commas.
pub type Headers = BTreeMap<String, String>;

/// The first line and the headers of a request or a response.
pub fn read_head(reader: &mut impl BufRead) -> io::Result<(String, Headers)> {
    let mut lines = reader.lines();
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let mut headers = Headers::new();
    for line in lines {
        let line = line?;
        let Some((name, value)) = line.split_once(':') else {
            break;
        };
        headers
            .entry(name.to_lowercase())
            .and_modify(|earlier| *earlier += &format!(",{value}"))
            .or_insert_with(|| value.trim().to_owned());
    }
    Ok((first, headers))
}

/// TLS settings that trust one CA, given as PEM, and show no certificate.
pub fn trusting(authority: &str) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    let root = CertificateDer::from_pem_slice(authority.as_bytes());
    roots.add(root.unwrap()).unwrap();
    #[expect(deprecated, reason = "ring is the only provider that we link")]
    let provider = rustls::crypto::ring::default_provider();
    let builder = ClientConfig::builder_with_provider(provider.into());
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
}

#[derive(Clone)]
pub struct Client {
    address: SocketAddr,
    tls: Option<Arc<ClientConfig>>,
    headers: Headers,
    timeout: Duration,
}

impl Client {
    pub fn new(address: SocketAddr, tls: Option<Arc<ClientConfig>>) -> Self {
        Self {
            address,
            tls,
            headers: Headers::new(),
            timeout: PATIENCE,
        }
        .with("host", &address.to_string())
        .with("accept", JSON)
        .with("user-agent", "Go-http-client/2.0")
    }

    pub fn with(&self, header: &str, value: &str) -> Self {
        let mut client = self.clone();
        client
            .headers
            .insert(header.to_lowercase(), value.to_owned());
        client
    }

    pub fn bearer(&self, token: &str) -> Self {
        self.with("authorization", &format!("Bearer {token}"))
    }

    /// How long the server may stay silent.
    pub fn timeout(&self, timeout: Duration) -> Self {
        Self {
            timeout,
            ..self.clone()
        }
    }

    /// Sends a request and reads no further than the response's headers.
    pub fn open(&self, method: &str, path: &str, body: &[u8]) -> io::Result<Response> {
        let tcp = TcpStream::connect(self.address)?;
        tcp.set_nodelay(true)?;
        tcp.set_read_timeout(Some(self.timeout))?;
        let mut socket: Box<dyn Socket> = match &self.tls {
            None => Box::new(tcp),
            Some(config) => {
                let tls = ClientConnection::new(config.clone(), self.address.ip().into()).unwrap();
                Box::new(StreamOwned::new(tls, tcp))
            }
        };
        let mut head = format!("{method} {path} HTTP/1.1\r\n");
        head.extend(
            self.headers
                .iter()
                .map(|(name, value)| format!("{name}: {value}\r\n")),
        );
        if !body.is_empty() && !self.headers.contains_key("transfer-encoding") {
            head += &format!("content-length: {}\r\n", body.len());
        }
        socket.write_all(&[head.as_bytes(), b"\r\n", body].concat())?;
        socket.flush()?;

        let mut socket = BufReader::new(socket);
        let (line, headers) = read_head(&mut socket)?;
        let status = line.split(' ').nth(1).unwrap().parse().unwrap();
        let framing = match headers.get("content-length") {
            _ if method == "HEAD" || status == 204 || status == 304 => Framing::Length(0),
            Some(length) => Framing::Length(length.parse().unwrap()),
            None if headers.contains_key("transfer-encoding") => Framing::Chunk(0),
            None => Framing::UntilClosed,
        };
        Ok(Response {
            status,
            headers,
            socket,
            framing,
        })
    }

    pub fn try_send(&self, method: &str, path: &str, body: &[u8]) -> io::Result<Reply> {
        let mut response = self.open(method, path, body)?;
        let mut body = Vec::new();
        response.read_to_end(&mut body)?;
        let request = format!("{method} {path}");
        Ok(Reply {
            request,
            status: response.status,
            headers: response.headers,
            body,
        })
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, content_type: &str, body: &[u8]) -> Reply {
        let client = match body {
            [] => self.clone(),
            _ => self.with("content-type", content_type),
        };
        match client.try_send(method, path, body) {
            Ok(reply) => reply,
            Err(error) => panic!("{method} {path}: {error}"),
        }
    }

    /// Whether a GET gets 200. A server that is not listening yet is no error here.
    pub fn answers(&self, path: &str) -> bool {
        self.try_send("GET", path, &[])
            .is_ok_and(|reply| reply.status == 200)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, JSON, &[])
    }

    #[track_caller]
    pub fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, JSON, &[])
    }

    #[track_caller]
    pub fn post(&self, path: &str, object: &Value) -> Reply {
        self.send("POST", path, JSON, object.to_string().as_bytes())
    }

    #[track_caller]
    pub fn put(&self, path: &str, object: &Value) -> Reply {
        self.send("PUT", path, JSON, object.to_string().as_bytes())
    }

    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Reply {
        let content_type = "application/strategic-merge-patch+json";
        self.send("PATCH", path, content_type, patch.to_string().as_bytes())
    }

    /// Watches a collection; `path` may have a query. The server must answer 200.
    #[track_caller]
    pub fn watch(&self, path: &str, parameters: &str) -> Watch {
        let path = query(&query(path, "watch=true"), parameters);
        Watch::new(&path, self.open("GET", &path, &[]).expect(&path))
    }
}

/// Adds parameters to a path that may have some already.
pub fn query(path: &str, parameters: &str) -> String {
    match parameters {
        "" => path.to_owned(),
        _ if path.contains('?') => format!("{path}&{parameters}"),
        _ => format!("{path}?{parameters}"),
    }
}

enum Framing {
    Length(usize),
    /// What is left of the current chunk.
    Chunk(usize),
    UntilClosed,
}

/// A response whose body is still on the wire. Reading a body that was cut short is an error.
pub struct Response {
    pub status: u16,
    pub headers: Headers,
    pub socket: BufReader<Box<dyn Socket>>,
    framing: Framing,
}

impl Read for Response {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Framing::Chunk(0) = self.framing {
            let mut lines = (&mut self.socket).lines();
            let size = lines.find(|line| !line.as_ref().is_ok_and(String::is_empty));
            let size = size.ok_or(io::ErrorKind::UnexpectedEof)??;
            self.framing = match usize::from_str_radix(&size, 16).map_err(io::Error::other)? {
                0 => Framing::Length(0),
                size => Framing::Chunk(size),
            };
        }
        match &mut self.framing {
            Framing::UntilClosed => self.socket.read(buffer),
            Framing::Length(0) => Ok(0),
            Framing::Length(left) | Framing::Chunk(left) => {
                match (&mut self.socket).take(*left as u64).read(buffer)? {
                    0 if !buffer.is_empty() => Err(io::ErrorKind::UnexpectedEof.into()),
                    count => {
                        *left -= count;
                        Ok(count)
                    }
                }
            }
        }
    }
}

/// A whole response.
pub struct Reply {
    request: String,
    pub status: u16,
    pub headers: Headers,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    fn json(&self) -> Value {
        match serde_json::from_slice(&self.body) {
            Ok(value) => value,
            Err(error) => panic!("{}: {error}: {:.500}", self.request, self.text()),
        }
    }

    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert_eq!(
            self.status,
            status,
            "{}: {:.500}",
            self.request,
            self.text()
        );
        self
    }

    /// The JSON of a success.
    #[track_caller]
    pub fn ok(self) -> Value {
        let (request, status) = (&self.request, self.status);
        assert!(
            (200..300).contains(&status),
            "{request}: {status} {:.500}",
            self.text()
        );
        self.json()
    }

    /// The Kubernetes `Status` of a refusal with this code.
    #[track_caller]
    pub fn refused(self, code: u16) -> Value {
        let status = self.expect(code).json();
        assert_eq!(status["kind"], "Status", "{status}");
        assert_eq!(status["status"], "Failure", "{status}");
        assert_eq!(status["code"], code, "{status}");
        status
    }
}

//! One context of a kubeconfig: where the API server is, and where its credentials are kept.

mod exec;
mod yaml;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use hyper::header::HeaderValue;
use rustls::pki_types::CertificateDer;

pub use self::exec::Plugin;
use self::yaml::Node;
use super::decode_text;
use crate::certs::{self, Certified, Credentials, PemError};

pub struct Kubeconfig {
    pub server: String,
    pub tls_server_name: Option<String>,
    pub proxy_url: Option<String>,
    pub plugin: Option<Plugin>,
    authority: Source,
    /// The certificate and its key.
    client: Option<(Source, Source)>,
    token: Option<Source>,
}

/// Why a kubeconfig cannot be used. No message quotes a value that could be a secret.
#[derive(Debug, thiserror::Error)]
#[error("kubeconfig {}: {cause}", path.display())]
pub struct KubeconfigError {
    path: PathBuf,
    cause: FileError,
}

#[derive(Debug, thiserror::Error)]
enum FileError {
    #[error("cannot read it: {0}")]
    Read(io::Error),
    #[error("line {line}, column {column}: {what}")]
    Parse {
        line: usize,
        column: usize,
        what: &'static str,
    },
    #[error("it defines no contexts")]
    NoContexts,
    #[error("it has no current-context; choose one of {0} with --context")]
    NoCurrentContext(String),
    #[error("it has no {kind} named {name:?}; it has {present}")]
    NotFound {
        kind: &'static str,
        name: String,
        present: String,
    },
    #[error("it has more than one {kind} named {name:?}")]
    Repeated { kind: &'static str, name: String },
    #[error("{kind} {name:?} {cause}")]
    Entry {
        kind: &'static str,
        name: String,
        cause: EntryError,
    },
}

/// What is wrong with one cluster, user or context.
#[derive(Debug, thiserror::Error)]
enum EntryError {
    #[error("has no {0}")]
    Missing(&'static str),
    #[error("has both {0} and {0}-data; remove one")]
    Both(&'static str),
    #[error("has an unknown field {0:?}; check its spelling and indentation")]
    UnknownField(String),
    #[error(
        "uses {0}, which is not supported; give it a client certificate, a token or an exec plugin"
    )]
    Unsupported(&'static str),
    #[error("has an exec plugin {0}")]
    Plugin(&'static str),
    #[error("uses impersonation (as, as-groups and the like), which is not supported")]
    Impersonation,
    #[error(
        "sets insecure-skip-tls-verify, which is not supported; give it a certificate-authority"
    )]
    Insecure,
}

/// Why the credentials that a kubeconfig names cannot be used just now.
#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error("cannot read {origin}: {cause}")]
    Read { origin: String, cause: io::Error },
    #[error("cannot decode {origin}: it is not base64")]
    Decode { origin: String },
    #[error("cannot use {origin}: {cause}")]
    Pem { origin: String, cause: PemError },
    #[error("cannot use {origin}: a token must be one word of printable ASCII")]
    Token { origin: String },
}

impl Kubeconfig {
    /// Reads `context`, or else the current or only one. The files that it names need not exist yet.
    pub fn load(path: &Path, context: Option<&str>) -> Result<Kubeconfig, KubeconfigError> {
        let load = || {
            let text = decode_text(&fs::read(path).map_err(FileError::Read)?);
            let mut directory = std::path::absolute(path).map_err(FileError::Read)?;
            directory.pop();
            File::parse(&text)?.select(context, &directory)
        };
        load().map_err(|cause| KubeconfigError {
            path: path.to_owned(),
            cause,
        })
    }

    /// Makes a kubeconfig without a server. The file `client` holds both the certificate and its key.
    pub fn of_files(authority: PathBuf, client: PathBuf) -> Kubeconfig {
        let file = |field, path| Source {
            field,
            location: Location::File(path),
        };
        Kubeconfig {
            server: String::new(),
            tls_server_name: None,
            proxy_url: None,
            plugin: None,
            authority: file("the cluster's CA", authority),
            client: Some((
                file("the node's certificate", client.clone()),
                file("the node's key", client),
            )),
            token: None,
        }
    }

    /// The CA in the kubeconfig that a cluster publishes, which has one cluster and no context.
    pub fn published_roots(text: &str) -> Option<Vec<CertificateDer<'static>>> {
        let [cluster] = <[_; 1]>::try_from(File::parse(text).ok()?.clusters).ok()?;
        let pem = certs::decode_base64(cluster.body.certificate_authority_data.as_str())?;
        certs::roots(&decode_text(&pem)).ok()
    }

    pub fn has_certificate(&self) -> bool {
        self.client.is_some()
    }

    pub fn roots(&self) -> Result<Vec<CertificateDer<'static>>, CredentialError> {
        certs::roots(&self.authority.read()?).map_err(|cause| self.authority.unusable(cause))
    }

    /// Reads the files anew at each call, since kubelet rotates its certificate behind a symlink.
    /// A plugin's part is left out.
    pub fn credentials(&self) -> Result<Credentials, CredentialError> {
        let client = self.client.as_ref();
        Ok(Credentials {
            roots: self.roots()?,
            client: client.map(|(c, k)| read_pair(c, k)).transpose()?,
            token: self.token.as_ref().map(read_token).transpose()?,
        })
    }
}

impl fmt::Debug for Kubeconfig {
    // Even the proxy's URL may hold a password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kubeconfig")
            .field("server", &self.server)
            .finish_non_exhaustive()
    }
}

fn read_pair(certificate: &Source, key: &Source) -> Result<Certified, CredentialError> {
    let certificate_pem = certificate.read()?;
    let chain = certs::certificates(&certificate_pem).map_err(|e| certificate.unusable(e))?;
    // Two reads of one file could fall on either side of a rotation.
    let key_pem = if key.location == certificate.location {
        certificate_pem
    } else {
        key.read()?
    };
    certs::private_key(&key_pem)
        .and_then(|der| Certified::new(chain, der))
        .map_err(|cause| key.unusable(cause))
}

fn read_token(source: &Source) -> Result<HeaderValue, CredentialError> {
    certs::bearer(&source.read()?).ok_or_else(|| CredentialError::Token {
        origin: source.origin(),
    })
}

/// Where one credential is kept, and the field that said so.
struct Source {
    field: &'static str,
    location: Location,
}

#[derive(PartialEq)]
enum Location {
    File(PathBuf),
    Base64(String),
    Literal(String),
}

impl Source {
    /// Reads a pair of alternative fields, such as `client-key` and `client-key-data`.
    fn either(
        field: &'static str,
        path: Text,
        data: Text,
        directory: &Path,
    ) -> Result<Option<Source>, EntryError> {
        let location = match (path.0, data.0) {
            (Some(_), Some(_)) => return Err(EntryError::Both(field)),
            (Some(path), None) => Location::File(directory.join(path)),
            (None, Some(data)) => Location::Base64(data),
            (None, None) => return Ok(None),
        };
        Ok(Some(Source { field, location }))
    }

    fn read(&self) -> Result<String, CredentialError> {
        let origin = self.origin();
        let bytes = match &self.location {
            Location::File(path) => {
                fs::read(path).map_err(|cause| CredentialError::Read { origin, cause })?
            }
            Location::Base64(data) => {
                certs::decode_base64(data).ok_or(CredentialError::Decode { origin })?
            }
            Location::Literal(text) => return Ok(text.clone()),
        };
        Ok(decode_text(&bytes))
    }

    fn origin(&self) -> String {
        let field = self.field;
        match &self.location {
            Location::File(path) if is_pasted_content(path) => {
                format!("{field}, which takes a path and seems to hold the content itself")
            }
            Location::File(path) => format!("{field} {}", path.display()),
            Location::Base64(_) => format!("{field}-data"),
            Location::Literal(_) => field.to_owned(),
        }
    }

    fn unusable(&self, cause: PemError) -> CredentialError {
        let origin = self.origin();
        CredentialError::Pem { origin, cause }
    }
}

/// A key or token under `client-key` or `tokenFile` must not be logged as a missing file's name.
fn is_pasted_content(path: &Path) -> bool {
    // How PEM, base64 of PEM, and a JSON web token begin.
    let path = path.to_string_lossy();
    ["-----BEGIN", "LS0tLS1CRUdJT", "/eyJ"]
        .iter()
        .any(|start| path.contains(start))
}

#[derive(Default)]
struct File {
    clusters: Vec<Named<Cluster>>,
    users: Vec<Named<User>>,
    contexts: Vec<Named<Context>>,
    current_context: Text,
}

struct Named<T> {
    name: Text,
    body: T,
    others: Fields,
}

struct Context {
    cluster: Text,
    user: Text,
}

struct Cluster {
    server: Text,
    tls_server_name: Text,
    proxy_url: Text,
    insecure_skip_tls_verify: bool,
    certificate_authority: Text,
    certificate_authority_data: Text,
    others: Fields,
}

struct User {
    client_certificate: Text,
    client_certificate_data: Text,
    client_key: Text,
    client_key_data: Text,
    token: Text,
    token_file: Text,
    exec: Option<exec::Entry>,
    others: Fields,
}

/// A string for which null, empty and absent are the same, as they are to kubectl.
#[derive(Default)]
struct Text(Option<String>);

impl Text {
    fn as_str(&self) -> &str {
        self.0.as_deref().unwrap_or_default()
    }
}

/// The fields of a map that have not been read.
#[derive(Default)]
struct Fields(BTreeMap<String, Node>);

impl Fields {
    fn take<T: Default>(
        &mut self,
        name: &str,
        read: impl FnOnce(&Node) -> Result<T, yaml::Error>,
    ) -> Result<T, yaml::Error> {
        let value = self.0.remove(name).as_ref().map(read).transpose()?;
        Ok(value.unwrap_or_default())
    }

    fn text(&mut self, name: &str) -> Result<Text, yaml::Error> {
        self.take(name, |node| {
            let text = node.text()?.map(str::trim).filter(|text| !text.is_empty());
            Ok(Text(text.map(str::to_owned)))
        })
    }

    /// A list such as `users`, whose entries each have a name and a `kind` such as `user`.
    fn entries<T>(
        &mut self,
        list: &str,
        kind: &str,
        read: fn(Fields) -> Result<T, yaml::Error>,
    ) -> Result<Vec<Named<T>>, yaml::Error> {
        let entry = |node: &Node| {
            let mut fields = Fields(node.fields()?);
            Ok(Named {
                name: fields.text("name")?,
                body: read(Fields(fields.take(kind, Node::fields)?))?,
                others: fields,
            })
        };
        self.take(list, |node| node.items()?.iter().map(entry).collect())
    }

    /// kubectl ignores unknown fields. Here that would turn a typo into a refused connection later.
    fn check(&self) -> Result<(), EntryError> {
        let mut set = self.0.iter().filter(|(_, value)| !value.is_blank());
        set.try_for_each(|(field, _)| match field.as_str() {
            "extensions" | "disable-compression" => Ok(()),
            "auth-provider" => Err(EntryError::Unsupported("an auth-provider")),
            "username" | "password" => Err(EntryError::Unsupported("a username and password")),
            "as" | "as-uid" | "as-groups" | "as-user-extra" => Err(EntryError::Impersonation),
            // With a colon or a space missing, a secret becomes part of the field's name.
            _ => Err(EntryError::UnknownField(
                field
                    .chars()
                    .take_while(|c| c.is_ascii_alphabetic() || "-_".contains(*c))
                    .take(32)
                    .collect(),
            )),
        })
    }
}

impl File {
    fn parse(text: &str) -> Result<File, FileError> {
        File::read(text).map_err(|yaml::Error { line, column, what }| {
            // Text copied from a web page looks right, so no other message would lead to this.
            let what = match text.lines().nth(line.saturating_sub(1)) {
                Some(line) if line.contains('\u{a0}') => {
                    "this line has a no-break space; replace it with a plain one"
                }
                _ => what,
            };
            FileError::Parse { line, column, what }
        })
    }

    fn read(text: &str) -> Result<File, yaml::Error> {
        let Some(document) = yaml::parse(text)? else {
            return Ok(File::default());
        };
        let mut fields = Fields(document.fields()?);
        Ok(File {
            clusters: fields.entries("clusters", "cluster", Cluster::read)?,
            contexts: fields.entries("contexts", "context", Context::read)?,
            current_context: fields.text("current-context")?,
            users: fields.entries("users", "user", User::read)?,
        })
    }

    fn select(self, context: Option<&str>, directory: &Path) -> Result<Kubeconfig, FileError> {
        let contexts = self.contexts;
        let chosen = context.filter(|name| !name.is_empty());
        let name = match (chosen.or(self.current_context.0.as_deref()), &*contexts) {
            (_, []) => return Err(FileError::NoContexts),
            (Some(name), _) => name.to_owned(),
            (None, [only]) => only.name.as_str().to_owned(),
            (None, several) => return Err(FileError::NoCurrentContext(names(several))),
        };
        let context = resolve("context", &name, contexts, Ok)?;
        let cluster = context.cluster.as_str();
        let mut config = resolve("cluster", cluster, self.clusters, |c| c.check(directory))?;
        resolve("user", context.user.as_str(), self.users, |user| {
            user.add_to(&mut config, directory)
        })?;
        Ok(config)
    }
}

/// Finds the entry called `name`, and reports errors from `check` under that name. Other entries are not
/// checked.
fn resolve<T, U>(
    kind: &'static str,
    name: &str,
    entries: Vec<Named<T>>,
    check: impl FnOnce(T) -> Result<U, EntryError>,
) -> Result<U, FileError> {
    let present = names(&entries);
    let mut matches = entries.into_iter().filter(|e| e.name.as_str() == name);
    let found = (matches.next(), matches.next());
    let name = name.to_owned();
    match found {
        (None, _) => Err(FileError::NotFound {
            kind,
            name,
            present,
        }),
        (Some(_), Some(_)) => Err(FileError::Repeated { kind, name }),
        (Some(Named { body, others, .. }), None) => others
            .check()
            .and_then(|()| check(body))
            .map_err(|cause| FileError::Entry { kind, name, cause }),
    }
}

fn names<T>(entries: &[Named<T>]) -> String {
    if entries.is_empty() {
        return "none".to_owned();
    }
    let quoted = entries.iter().map(|e| format!("{:?}", e.name.as_str()));
    quoted.collect::<Vec<_>>().join(", ")
}

impl Context {
    fn read(mut fields: Fields) -> Result<Context, yaml::Error> {
        Ok(Context {
            cluster: fields.text("cluster")?,
            user: fields.text("user")?,
        })
    }
}

impl Cluster {
    fn read(mut fields: Fields) -> Result<Cluster, yaml::Error> {
        Ok(Cluster {
            server: fields.text("server")?,
            tls_server_name: fields.text("tls-server-name")?,
            proxy_url: fields.text("proxy-url")?,
            insecure_skip_tls_verify: fields.take("insecure-skip-tls-verify", Node::flag)?,
            certificate_authority: fields.text("certificate-authority")?,
            certificate_authority_data: fields.text("certificate-authority-data")?,
            others: fields,
        })
    }

    fn check(self, directory: &Path) -> Result<Kubeconfig, EntryError> {
        self.others.check()?;
        if self.insecure_skip_tls_verify {
            return Err(EntryError::Insecure);
        }
        let (path, data) = (self.certificate_authority, self.certificate_authority_data);
        Ok(Kubeconfig {
            server: self.server.0.ok_or(EntryError::Missing("server"))?,
            tls_server_name: self.tls_server_name.0,
            proxy_url: self.proxy_url.0,
            authority: Source::either("certificate-authority", path, data, directory)?.ok_or(
                EntryError::Missing("certificate-authority or certificate-authority-data"),
            )?,
            plugin: None,
            client: None,
            token: None,
        })
    }
}

impl User {
    fn read(mut fields: Fields) -> Result<User, yaml::Error> {
        Ok(User {
            client_certificate: fields.text("client-certificate")?,
            client_certificate_data: fields.text("client-certificate-data")?,
            client_key: fields.text("client-key")?,
            client_key_data: fields.text("client-key-data")?,
            token: fields.text("token")?,
            token_file: fields.text("tokenFile")?,
            exec: fields.take("exec", exec::Entry::read)?,
            others: fields,
        })
    }

    fn add_to(self, config: &mut Kubeconfig, directory: &Path) -> Result<(), EntryError> {
        self.others.check()?;
        let (path, data) = (self.client_certificate, self.client_certificate_data);
        let certificate = Source::either("client-certificate", path, data, directory)?;
        let (path, data) = (self.client_key, self.client_key_data);
        let key = Source::either("client-key", path, data, directory)?;
        config.client = match (certificate, key) {
            (Some(_), None) => return Err(EntryError::Missing("client-key for its certificate")),
            (None, Some(_)) => return Err(EntryError::Missing("client-certificate for its key")),
            (certificate, key) => certificate.zip(key),
        };
        // As in client-go, the file wins: it is the one that gets renewed.
        config.token = match (self.token_file.0, self.token.0) {
            (Some(path), _) => Some(("tokenFile", Location::File(directory.join(path)))),
            (None, token) => token.map(|token| ("token", Location::Literal(token))),
        }
        .map(|(field, location)| Source { field, location });
        // As in client-go, a plugin is not run for a user who has other credentials.
        if config.client.is_none() && config.token.is_none() {
            let entry = self.exec.ok_or(EntryError::Missing(
                "credentials; give it a client certificate, a token or an exec plugin",
            ))?;
            config.plugin = Some(entry.check(directory)?);
        }
        Ok(())
    }
}

#[cfg(any(test, fuzzing))]
#[path = "../../tests/fuzz/checks/kubeconfig.rs"]
mod fuzz;

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde_json::json;
    use tempfile::TempDir;

    use super::*;
    use crate::certs::fixtures::*;

    const SERVER: &str = "https://api.example:6443";
    const CA_FILE: &str = "certificate-authority: pki/ca.crt";
    const TOKEN: &str = "token: hunter2";

    /// A kubeconfig as kubeadm lays it out, with these lines for its cluster and its user.
    fn yaml(cluster: &[&str], user: &[&str]) -> String {
        let (cluster, user) = (cluster.join("\n    "), user.join("\n    "));
        format!(
            "apiVersion: v1
clusters:
- cluster:
    server: {SERVER}
    {cluster}
  name: edge
contexts:
- context:
    cluster: edge
    user: node
  name: node@edge
current-context: node@edge
kind: Config
preferences: {{}}
users:
- name: node
  user:
    {user}
"
        )
    }

    fn inline(field: &str, pem: &str) -> String {
        format!("{field}-data: {}", BASE64_STANDARD.encode(pem))
    }

    struct Directory(TempDir);

    impl Directory {
        fn new() -> Self {
            let directory = Directory(TempDir::new().unwrap());
            fs::create_dir(directory.0.path().join("pki")).unwrap();
            directory.write("pki/ca.crt", CA);
            directory
        }

        fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
            let path = self.0.path().join(name);
            fs::write(&path, content).unwrap();
            path
        }

        fn load(&self, content: impl AsRef<[u8]>) -> Kubeconfig {
            Kubeconfig::load(&self.write("config", content), None).unwrap()
        }

        /// The message from whichever step refuses `content`.
        fn refusal(&self, content: &str) -> String {
            let (message, debug) = match Kubeconfig::load(&self.write("config", content), None) {
                Err(error) => (error.to_string(), format!("{error:?}")),
                Ok(config) => {
                    let error = config.credentials().unwrap_err();
                    (error.to_string(), format!("{error:?}"))
                }
            };
            assert!(!format!("{message}{debug}").contains("hunter2"), "{debug}");
            message
        }
    }

    fn client(certificate: &str, key: &str) -> Option<Certified> {
        let chain = certs::certificates(certificate).unwrap();
        Some(Certified::new(chain, certs::private_key(key).unwrap()).unwrap())
    }

    #[test]
    fn every_way_of_saving_a_kubeconfig_gives_the_same_credentials() {
        let authority = inline("certificate-authority", CA);
        let certificate = inline("client-certificate", RSA_CERTIFICATE);
        let key = inline("client-key", RSA_KEY);
        let plain = yaml(&[&authority], &[&certificate, &key]);
        let (head, tail) = key.split_at(80);
        let folded = format!("{head}\n      {tail}");
        let blanks = ["token: ''", "exec: null", "as-groups: []", "client-key:"];
        let data = |pem: &str| BASE64_STANDARD.encode(pem);
        let json = json!({
            "clusters": [{"name": "c", "cluster": {
                "server": SERVER, "certificate-authority-data": data(CA)}}],
            "users": [{"name": "u", "user": {
                "client-certificate-data": data(RSA_CERTIFICATE), "client-key-data": data(RSA_KEY)}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        });
        let binary = format!("client-key-data: !!binary {}", data(&data(RSA_KEY)));
        let merged = yaml(&["<<: *shared", &authority], &[&certificate, &key]);
        let shared = "shared: &shared {server: overridden, insecure-skip-tls-verify: no}";
        let marked = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
        let utf16 = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect();
        let forms: [Vec<u8>; _] = [
            plain.clone().into(),
            marked.clone().into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
            format!("# edge\n---\n{plain}").into(),
            format!("{plain}---\n").into(),
            format!("{shared}\n{merged}").into(),
            plain
                .replace("name: edge", "name: &name edge")
                .replace("cluster: edge", "cluster: *name")
                .into(),
            plain.replace(&key, &binary).into(),
            json.to_string().into(),
            format!("{json:#}").replace("  ", "\t").into(),
            plain.replace(&key, &folded).into(),
            plain
                .replace(&key, &folded.replace(": ", ": |\n      "))
                .into(),
            plain.replace("current-context: node@edge", "").into(),
            plain.replace("t: node@edge", "t: \"\"").into(),
            plain.replace(": edge", ": 1.10").into(),
            plain.replace(&authority, CA_FILE).into(),
            format!("{plain}    {}", blanks.join("\n    ")).into(),
        ];
        let expected = Credentials {
            roots: certs::roots(CA).unwrap(),
            client: client(RSA_CERTIFICATE, RSA_KEY),
            token: None,
        };
        let directory = Directory::new();
        for (index, form) in forms.iter().enumerate() {
            let config = directory.load(form);
            assert_eq!(config.server, SERVER, "form {index}");
            assert_eq!(config.credentials().unwrap(), expected, "form {index}");
        }
    }

    #[test]
    fn a_rotated_certificate_is_read_through_its_symlink() {
        let directory = Directory::new();
        let user = ["client-certificate: now.pem", "client-key: now.pem"];
        let config = directory.load(yaml(&[CA_FILE], &user));
        let missing = config.credentials().unwrap_err().to_string();
        assert!(missing.contains("now.pem: No such file"), "{missing}");

        let link = directory.0.path().join("now.pem");
        for (name, certificate, key) in [
            ("old.pem", RSA_CERTIFICATE, RSA_KEY),
            ("new.pem", EC_CERTIFICATE, EC_KEY),
        ] {
            let target = directory.write(name, format!("{certificate}{key}"));
            std::os::unix::fs::symlink(target, &link).unwrap();
            let read = config.credentials().unwrap().client;
            assert_eq!(read, client(certificate, key));
            fs::remove_file(&link).unwrap();
        }
    }

    #[test]
    fn a_token_file_is_reread_and_outranks_an_inline_token() {
        let directory = Directory::new();
        let token = |config: &Kubeconfig| config.credentials().unwrap().token.unwrap();
        let config = directory.load(yaml(&[CA_FILE], &[TOKEN]));
        assert_eq!(token(&config), "Bearer hunter2");
        assert!(token(&config).is_sensitive());
        assert!(!format!("{config:?}").contains("hunter2"));

        let config = directory.load(yaml(&[CA_FILE], &[TOKEN, "tokenFile: token"]));
        for value in ["first", "second"] {
            directory.write("token", format!("{value}\r\n"));
            assert_eq!(token(&config), format!("Bearer {value}"));
        }
    }

    #[test]
    fn only_the_chosen_context_must_be_usable() {
        let config = json!({
            "clusters": [{"name": "c", "cluster": {
                "server": SERVER, "certificate-authority": "ca.crt", "extensions": [{"name": "x"}],
                "tls-server-name": "kubernetes", "proxy-url": "http://proxy.example:3128"}}],
            "users": [{"name": "node", "user": {"token": "t"}},
                      {"name": "person", "user": {"exec": {"command": "login"}}}],
            "contexts": [{"name": "a", "context": {"cluster": "c", "user": "person"}},
                         {"name": "b", "context": {"cluster": "c", "user": "node"}}],
        });
        let directory = Directory::new();
        let path = directory.write("config", config.to_string());
        let chosen = Kubeconfig::load(&path, Some("b")).unwrap();
        assert_eq!(chosen.tls_server_name.unwrap(), "kubernetes");
        assert_eq!(chosen.proxy_url.unwrap(), "http://proxy.example:3128");
        for (context, cause) in [
            (None, r#"choose one of "a", "b" with --context"#),
            (
                Some("a"),
                r#"user "person" has an exec plugin whose apiVersion"#,
            ),
            (Some("z"), r#"no context named "z"; it has "a", "b""#),
        ] {
            let message = Kubeconfig::load(&path, context).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn what_is_wrong_is_refused_by_name_and_without_secrets() {
        let good = yaml(&[CA_FILE], &[TOKEN]);
        let user = |lines: &[&str]| yaml(&[CA_FILE], lines);
        let cluster = |lines: &[&str]| yaml(lines, &[TOKEN]);
        let certificate = inline("client-certificate", EC_CERTIFICATE);
        let with_key = |key: &str| user(&[&certificate, key]);
        let chain = |levels: u32, link: &str| {
            let alias = |n: u32| link.replace('*', &format!("*a{}", n - 1));
            let level = |n| format!("k{n}: &a{n} {}\n", alias(n));
            format!("k0: &a0 x\n{}", (1..levels).map(level).collect::<String>())
        };
        let keys: String = (0..1000).map(|n| format!("k{n},")).collect();
        let merges = format!("{}{{{keys}}}{}", "&a {<<: ".repeat(100), "}".repeat(100));
        let pasted = format!("client-key: {}hunter2", BASE64_STANDARD.encode(EC_KEY));
        let directory = Directory::new();
        for (content, cause) in [
            (user(&["auth-provider: {name: oidc}"]), "an auth-provider"),
            (user(&["username: a", "password: hunter2"]), "username"),
            (user(&[TOKEN, "as: admin"]), "impersonation"),
            (user(&[]), r#"user "node" has no credentials"#),
            (user(&[&certificate]), "no client-key"),
            (user(&["client-key: k"]), "no client-certificate"),
            (user(&[TOKEN, "client-cert: c"]), r#"field "client-cert""#),
            (user(&["token hunter2: x"]), r#"field "token""#),
            (user(&["token: Bearer hunter2"]), "must be one word"),
            (user(&["tokenFile: eyJhunter2"]), "takes a path"),
            (with_key(&pasted), "client-key, which takes a path"),
            (with_key("client-key-data: hunter2!"), "not base64"),
            (with_key(&inline("client-key", RSA_KEY)), "does not match"),
            (cluster(&[]), "no certificate-authority"),
            (cluster(&["insecure-skip-tls-verify: true"]), "insecure"),
            (cluster(&[CA_FILE, "certificate-authority-data: x"]), "both"),
            (good.replace(SERVER, ""), "no server"),
            (good.replace("r: edge", "r: x"), r#""x"; it has "edge""#),
            (good.replace("r: node", "r: x"), r#""x"; it has "node""#),
            (good.replace("    token", "  token"), "indentation"),
            (format!("{good}- name: node"), "more than one user"),
            (String::new(), "no contexts"),
            (
                user(&["token: 'hunter2"]),
                "line 18, column 12: this is not",
            ),
            (user(&["hunter2"]), "line 18"),
            (user(&["token: [hunter2]"]), "another kind of value"),
            (user(&[TOKEN, TOKEN]), "given twice"),
            (user(&["token:\u{a0}hunter2"]), "no-break space"),
            (format!("{good}---\n{good}"), "second YAML document"),
            (user(&["token: *hunter2"]), "line 18, column 12"),
            (
                user(&["<<: {auth-provider: {name: hunter2}}"]),
                "an auth-provider",
            ),
            (cluster(&["insecure-skip-tls-verify: Yes"]), "insecure"),
            (cluster(&["insecure-skip-tls-verify: hunter2"]), "line 5"),
            ("[".repeat(100_000), "not valid YAML"),
            ("- ".repeat(100_000), "not valid YAML"),
            (chain(10, "[*, *]"), "no contexts"),
            (chain(100, "[*, *]"), "repeat too much"),
            (
                chain(1000, "[[[[[[[[[[[[[[[[*]]]]]]]]]]]]]]]]"),
                "nested too deeply",
            ),
            (merges, "repeat too much"),
        ] {
            let message = directory.refusal(&content);
            assert!(message.contains(cause), "{cause:?} is not in: {message}");
        }
    }
}

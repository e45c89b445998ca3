//! One context of a kubeconfig: where the API server is, and where its credentials are kept.

mod exec;
mod source;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

pub use self::exec::Plugin;
pub use self::source::CredentialError;
use self::source::{Location, PathOrData, Source, read_pair, read_token};
use super::decode_text;
use super::yaml::{self, Node};
use crate::certs::{self, Credentials, Roots};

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
    #[error(transparent)]
    Parse(yaml::Error),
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
        let file = |field, path| Source::new(field, Location::File(path));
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
    pub fn published_roots(text: &str) -> Option<Roots> {
        let [cluster] = <[_; 1]>::try_from(File::parse(text).ok()?.clusters).ok()?;
        let pem = certs::decode_base64(&cluster.body.authority.data?)?;
        certs::roots(&decode_text(&pem)).ok()
    }

    /// Those of the client's certificate and its key, unless the kubeconfig holds them itself.
    pub fn client_files(&self) -> Option<[&Path; 2]> {
        let (certificate, key) = self.client.as_ref()?;
        match (&certificate.location, &key.location) {
            (Location::File(certificate), Location::File(key)) => Some([certificate, key]),
            _ => None,
        }
    }

    pub fn has_certificate(&self) -> bool {
        self.client.is_some()
    }

    pub fn roots(&self) -> Result<Roots, CredentialError> {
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

#[derive(Default)]
struct File {
    clusters: Vec<Named<Cluster>>,
    users: Vec<Named<User>>,
    contexts: Vec<Named<Context>>,
    current_context: Option<String>,
}

struct Named<T> {
    name: String,
    body: T,
    others: Fields,
}

struct Context {
    cluster: String,
    user: String,
}

struct Cluster {
    server: Option<String>,
    tls_server_name: Option<String>,
    proxy_url: Option<String>,
    insecure_skip_tls_verify: bool,
    authority: PathOrData,
    others: Fields,
}

struct User {
    certificate: PathOrData,
    key: PathOrData,
    token: Option<String>,
    token_file: Option<String>,
    exec: Option<exec::Entry>,
    others: Fields,
}

/// The fields of a map that have not been read.
struct Fields(HashMap<String, Node>);

impl Fields {
    fn take<T: Default>(
        &mut self,
        name: &str,
        read: impl FnOnce(&Node) -> Result<T, yaml::Error>,
    ) -> Result<T, yaml::Error> {
        let value = self.0.remove(name).as_ref().map(read).transpose()?;
        Ok(value.unwrap_or_default())
    }

    /// Null, empty and absent are the same, as they are to kubectl.
    fn text(&mut self, name: &str) -> Result<Option<String>, yaml::Error> {
        self.take(name, |node| {
            let text = node.text()?.map(str::trim).filter(|text| !text.is_empty());
            Ok(text.map(str::to_owned))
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
                name: fields.text("name")?.unwrap_or_default(),
                body: read(Fields(fields.take(kind, Node::fields)?))?,
                others: fields,
            })
        };
        self.take(list, |node| node.items()?.iter().map(entry).collect())
    }

    /// kubectl ignores unknown fields. Here that would turn a typo into a refused connection later.
    fn check(&self) -> Result<(), EntryError> {
        let is_harmless = |field: &str| ["extensions", "disable-compression"].contains(&field);
        let set = self.0.iter().filter(|(_, value)| !value.is_blank());
        let names = set.map(|(field, _)| field.as_str());
        // The first by name, so that the message is the same at every read.
        match names.filter(|field| !is_harmless(field)).min() {
            None => Ok(()),
            Some("auth-provider") => Err(EntryError::Unsupported("an auth-provider")),
            Some("username" | "password") => {
                Err(EntryError::Unsupported("a username and password"))
            }
            Some("as" | "as-uid" | "as-groups" | "as-user-extra") => Err(EntryError::Impersonation),
            Some(field) => {
                // With a colon or a space missing, a secret becomes part of the field's name.
                let is_word = |c: &char| c.is_ascii_alphabetic() || "-_".contains(*c);
                let shown = field.chars().take_while(is_word).take(32);
                Err(EntryError::UnknownField(shown.collect()))
            }
        }
    }
}

impl File {
    fn parse(text: &str) -> Result<File, FileError> {
        File::read(text).map_err(|mut error| {
            // Text copied from a web page looks right, so no other message would lead to this.
            let line = text.lines().nth(error.line.saturating_sub(1));
            if line.is_some_and(|line| line.contains('\u{a0}')) {
                error.what = "this line has a no-break space; replace it with a plain one";
            }
            FileError::Parse(error)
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
        let name = match (chosen.or(self.current_context.as_deref()), &*contexts) {
            (_, []) => return Err(FileError::NoContexts),
            (Some(name), _) => name.to_owned(),
            (None, [only]) => only.name.clone(),
            (None, several) => return Err(FileError::NoCurrentContext(names(several))),
        };
        let Context { cluster, user } = resolve("context", &name, contexts, Ok)?;
        let mut config = resolve("cluster", &cluster, self.clusters, |c| c.check(directory))?;
        let add_user = |user: User| user.add_to(&mut config, directory);
        resolve("user", &user, self.users, add_user)?;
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
    let mut matches = entries.into_iter().filter(|e| e.name == name);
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
    let quoted = entries.iter().map(|e| format!("{:?}", e.name));
    quoted.collect::<Vec<_>>().join(", ")
}

impl Context {
    fn read(mut fields: Fields) -> Result<Context, yaml::Error> {
        Ok(Context {
            cluster: fields.text("cluster")?.unwrap_or_default(),
            user: fields.text("user")?.unwrap_or_default(),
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
            authority: PathOrData::read(&mut fields, "certificate-authority")?,
            others: fields,
        })
    }

    fn check(self, directory: &Path) -> Result<Kubeconfig, EntryError> {
        self.others.check()?;
        if self.insecure_skip_tls_verify {
            return Err(EntryError::Insecure);
        }
        let no_authority =
            EntryError::Missing("certificate-authority or certificate-authority-data");
        Ok(Kubeconfig {
            server: self.server.ok_or(EntryError::Missing("server"))?,
            tls_server_name: self.tls_server_name,
            proxy_url: self.proxy_url,
            authority: self.authority.check(directory)?.ok_or(no_authority)?,
            plugin: None,
            client: None,
            token: None,
        })
    }
}

impl User {
    fn read(mut fields: Fields) -> Result<User, yaml::Error> {
        Ok(User {
            certificate: PathOrData::read(&mut fields, "client-certificate")?,
            key: PathOrData::read(&mut fields, "client-key")?,
            token: fields.text("token")?,
            token_file: fields.text("tokenFile")?,
            exec: fields.take("exec", exec::Entry::read)?,
            others: fields,
        })
    }

    fn add_to(self, config: &mut Kubeconfig, directory: &Path) -> Result<(), EntryError> {
        self.others.check()?;
        let certificate = self.certificate.check(directory)?;
        let key = self.key.check(directory)?;
        config.client = match (certificate, key) {
            (Some(_), None) => return Err(EntryError::Missing("client-key for its certificate")),
            (None, Some(_)) => return Err(EntryError::Missing("client-certificate for its key")),
            (certificate, key) => certificate.zip(key),
        };
        // As in client-go, the file wins: it is the one that gets renewed.
        let file = |path| Source::new("tokenFile", Location::File(directory.join(path)));
        let literal = |token| Source::new("token", Location::Literal(token));
        config.token = self.token_file.map(file).or(self.token.map(literal));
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
mod tests;

//! The node's place in a cluster, as its kubeconfig has it: none before it joins, and another if it
//! joins anew.

use std::error::Error;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::certs::Credentials;
use crate::config::{CredentialError, Kubeconfig, node_name};
use crate::uplink::{Balancing, Endpoint, Proxies, Uplink};

/// kubelet replaces its certificate long before it expires, so this need not be quick.
const JOINED_INTERVAL: Duration = Duration::from_secs(10);
const WAITING_INTERVAL: Duration = Duration::from_secs(2);

/// All of these are only shown.
type Failure = Box<dyn Error + Send + Sync>;

#[derive(Clone)]
pub struct Settings {
    pub kubeconfig: PathBuf,
    /// Whether a kubeconfig that is not there is one that has not been written yet, and no mistake.
    pub may_wait: bool,
    pub context: Option<String>,
    pub node: Option<String>,
    /// If there are none, the kubeconfig's.
    pub servers: Vec<String>,
    pub balancing: Balancing,
}

/// What a run of the agent is built around, so that a change takes a new one.
#[derive(Clone, Default, PartialEq)]
struct Place {
    servers: Vec<String>,
    tls_server_name: Option<String>,
    proxy_url: Option<String>,
    node: Option<String>,
}

struct Lack {
    cause: Failure,
    /// A file does not exist, as before and during `kubeadm join`.
    absent: bool,
}

impl Settings {
    fn read(&self) -> (Place, Result<Credentials, Lack>) {
        let mut place = Place {
            node: self.node.clone(),
            ..Place::default()
        };
        let absent = matches!(self.kubeconfig.try_exists(), Ok(false));
        let kubeconfig = match Kubeconfig::load(&self.kubeconfig, self.context.as_deref()) {
            Ok(kubeconfig) => kubeconfig,
            Err(cause) => {
                let cause = cause.into();
                return (place, Err(Lack { cause, absent }));
            }
        };
        let credentials = kubeconfig.credentials().map_err(|cause| Lack {
            absent: matches!(&cause, CredentialError::Read { cause, .. } if cause.kind() == ErrorKind::NotFound),
            cause: cause.into(),
        });
        if let (None, Ok(credentials)) = (&place.node, &credentials) {
            let client = credentials.client.as_ref();
            let named =
                client.and_then(|client| client.common_name()?.strip_prefix("system:node:"));
            place.node = named.and_then(|name| node_name(name).ok());
        }
        place.servers = match &self.servers[..] {
            [] => vec![kubeconfig.server],
            servers => servers.to_vec(),
        };
        place.tls_server_name = kubeconfig.tls_server_name;
        place.proxy_url = kubeconfig.proxy_url;
        (place, credentials)
    }
}

pub enum Standing {
    /// Under this name.
    Joined(String),
    /// For this reason.
    Waiting(String),
}

/// Hands the uplink whatever the kubeconfig's files hold now.
pub struct Enrolment {
    settings: Settings,
    place: Place,
    waiting: bool,
    pub uplink: Arc<Uplink>,
    current: Option<Credentials>,
    failing: bool,
}

impl Enrolment {
    /// `stored_node` is the node whose store an earlier run left, if there is one.
    pub fn start(
        settings: Settings,
        stored_node: Option<String>,
    ) -> Result<(Self, Standing), Failure> {
        let (mut place, credentials) = settings.read();
        let proxies = Proxies::new(place.proxy_url.as_deref());
        let endpoints = place
            .servers
            .iter()
            .map(|url| Endpoint::new(url, place.tls_server_name.as_deref(), &proxies));
        let uplink = Uplink::start(endpoints.collect::<Result<_, _>>()?, settings.balancing);
        let credentials = credentials.and_then(|credentials| {
            uplink.set_credentials(&credentials).map_err(|cause| Lack {
                cause: cause.into(),
                absent: false,
            })?;
            Ok(credentials)
        });
        let standing = match (&credentials, stored_node) {
            (Ok(_), _) => Standing::Joined(place.node.clone().map_or_else(host_name, Ok)?),
            // The store is what brings the pods back, so a file that a power cut has torn must not
            // stop it, nor make it seem another node's.
            (Err(lack), Some(stored)) if settings.may_wait || !place.servers.is_empty() => {
                tracing::error!("{}", lack.cause);
                Standing::Joined(place.node.get_or_insert(stored).clone())
            }
            (Err(lack), None) if settings.may_wait && lack.absent => {
                Standing::Waiting(lack.cause.to_string())
            }
            (Err(lack), _) => return Err(lack.cause.to_string().into()),
        };
        let enrolment = Self {
            settings,
            place,
            waiting: matches!(standing, Standing::Waiting(_)),
            uplink,
            failing: credentials.is_err(),
            current: credentials.ok(),
        };
        Ok((enrolment, standing))
    }

    /// Returns once the node has a place other than the one that it started with. The last good
    /// credentials stay in use while the files are unusable.
    pub async fn follow(mut self) {
        loop {
            tokio::time::sleep(match self.waiting {
                true => WAITING_INTERVAL,
                false => JOINED_INTERVAL,
            })
            .await;
            // Off the runtime's thread, since the files may be on the disk that hangs.
            let settings = self.settings.clone();
            let Ok((place, credentials)) =
                tokio::task::spawn_blocking(move || settings.read()).await
            else {
                continue;
            };
            let failure = match credentials {
                Ok(_) if self.waiting || place != self.place => return,
                Ok(credentials) => self.adopt(credentials).err(),
                Err(lack) => Some(lack.cause),
            };
            if let Some(cause) = failure.as_ref().filter(|_| !self.failing) {
                tracing::error!("{cause}");
            }
            self.failing = failure.is_some();
        }
    }

    fn adopt(&mut self, credentials: Credentials) -> Result<(), Failure> {
        if self.current.as_ref() != Some(&credentials) {
            self.uplink.set_credentials(&credentials)?;
            self.current = Some(credentials);
            tracing::info!("using the node's new credentials");
        }
        Ok(())
    }
}

fn host_name() -> Result<String, String> {
    nix::unistd::gethostname()
        .map_err(|cause| cause.to_string())
        .and_then(|name| node_name(&name.to_string_lossy()))
        .map_err(|cause| {
            format!("the host name will not do as the node's name ({cause}); give --node-name")
        })
}

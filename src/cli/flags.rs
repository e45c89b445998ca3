//! The agent's flags.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

use super::commands::Command;
use super::filters::FilterFlags;
use super::host::HostFlags;
use super::joining::JoiningFlags;
use super::pod_listener::PodListenerFlags;
use crate::agent::{EdgeSettings, Settings};
use crate::auth::AllowedPeer;
use crate::autonomy::HostPaths;
use crate::compat::yurthub::flags::YurthubFlags;
use crate::config::flag_values::switches;
use crate::config::{Configuration, node_name, parse_size};
use crate::host::k0s;
use crate::server::AdminSettings;
use crate::upstream::Balancing;
use crate::{enroll, site, store};

/// Below this the two empty files would use it up.
const MIN_CACHE_SIZE: u64 = 1 << 20;

const EXAMPLE: &str = "\
Example:
  holdfast --kubeconfig /etc/kubernetes/kubelet.conf --node-name edge-1

Then run `holdfast kubelet attach`, or give kubelet a kubeconfig whose server is
http://127.0.0.1:10261, with no credentials.
HTTPS_PROXY and NO_PROXY are honoured.";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum WorkingMode {
    /// Keep a replica, and report whether the node could reboot without the cloud
    Edge,
    /// Only forward, with no autonomy
    Cloud,
    #[value(hide = true)]
    Local,
}

/// Keeps a Kubernetes node's pods running, and brings them back after a reboot, without the cloud.
///
/// holdfast stands between the node's clients and the API server. It keeps a crash-safe replica of
/// what they read, and serves them from it when the server cannot be reached.
#[derive(clap::Parser)]
#[command(name = "holdfast", version, after_help = EXAMPLE, args_override_self = true, mut_args = switches)]
pub struct Flags {
    /// Without one, runs the agent
    #[command(subcommand)]
    pub command: Option<Command>,

    /// Any of these flags as `key = value` lines. FILE.d/*.conf is read after it
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/etc/holdfast/holdfast.conf",
        global = true
    )]
    pub config: PathBuf,
    /// Whether `--kubeconfig` was typed. If so, a missing file is an error, and is not waited for.
    #[arg(skip)]
    pub kubeconfig_typed: bool,
    /// Whether the program was started under the name `yurthub`.
    #[arg(skip)]
    pub as_yurthub: bool,
    /// Notes for the log about arguments that have no effect.
    #[arg(skip)]
    pub remarks: Vec<String>,
    #[arg(skip)]
    pub configuration: Arc<Configuration>,

    /// The node's own kubeconfig, which points at the real API server. Where the default is absent, that of k0s is used
    #[arg(long, value_name = "FILE", default_value = k0s::KUBEADM_KUBECONFIG)]
    pub kubeconfig: PathBuf,
    /// Which of the kubeconfig's contexts to use [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// This node's name in the cluster [default: the one in its certificate, else the host name]
    #[arg(long, value_name = "NAME", value_parser = node_name)]
    pub node_name: Option<String>,
    /// Where the replica is kept; it must survive a reboot
    #[arg(
        long,
        value_name = "DIR",
        default_value = "/var/lib/holdfast",
        global = true
    )]
    pub root_dir: PathBuf,
    /// What kind of node this is
    #[arg(long, value_name = "MODE", default_value = "edge", ignore_case = true)]
    working_mode: WorkingMode,

    /// API servers, separated by commas [default: the kubeconfig's]
    #[arg(
        long,
        value_name = "URL",
        value_delimiter = ',',
        help_heading = "Uplink"
    )]
    server_addr: Vec<String>,
    /// How to choose among several servers
    #[arg(
        long,
        value_name = "MODE",
        default_value = "rr",
        ignore_case = true,
        help_heading = "Uplink"
    )]
    lb_mode: Balancing,

    /// Address of the listener for kubelet and other clients
    #[arg(
        long,
        value_name = "IP",
        default_value = "127.0.0.1",
        help_heading = "Listeners"
    )]
    bind_proxy_address: IpAddr,
    /// Port of the listener for kubelet
    #[arg(
        long,
        value_name = "PORT",
        default_value_t = 10261,
        help_heading = "Listeners"
    )]
    proxy_port: u16,
    /// Address of the listener for health, metrics and the other admin routes
    #[arg(
        long,
        value_name = "IP",
        default_value = "127.0.0.1",
        help_heading = "Listeners"
    )]
    bind_address: IpAddr,
    /// Port of that listener
    #[arg(
        long,
        value_name = "PORT",
        default_value_t = 10267,
        help_heading = "Listeners"
    )]
    serve_port: u16,
    /// Address of the listener for the other nodes of the site, if the Node is in one [default: all]
    #[arg(long, value_name = "IP", help_heading = "Listeners")]
    bind_site_address: Option<IpAddr>,
    /// Port of the listener for the site
    #[arg(long, value_name = "PORT", default_value_t = 10269, value_parser = clap::value_parser!(u16).range(1..), help_heading = "Listeners")]
    site_port: u16,
    /// Who else acts as the node by sending no credentials, besides root and holdfast's own user
    /// outside pods: uids, `pods` (those users inside pods too) or `anyone` (on this host)
    #[arg(
        long,
        value_name = "WHO",
        value_delimiter = ',',
        help_heading = "Listeners"
    )]
    pub lend_node_identity: Vec<AllowedPeer>,

    /// Disk space for the replica, such as 200MB or 1GiB. What the node's pods need is kept even beyond it
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = cache_size, help_heading = "Storage")]
    cache_size: u64,
    /// Bytes that may be written to flash in a day. Past it, all but what a boot needs is stored later
    #[arg(long, value_name = "SIZE", default_value = "1GB", value_parser = write_budget, help_heading = "Storage")]
    write_budget: u64,
    /// How long a change that no boot needs may wait to be written with others, such as 30s or 5min
    #[arg(long, value_name = "DURATION", default_value = "50s", value_parser = flush_interval, help_heading = "Storage")]
    flush_interval: Duration,

    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,

    #[command(flatten)]
    pod_listener: PodListenerFlags,
    #[command(flatten)]
    pub filters: FilterFlags,
    #[command(flatten)]
    joining: JoiningFlags,
    #[command(flatten)]
    host: HostFlags,
    #[command(flatten)]
    yurthub: YurthubFlags,

    /// kubelet's directory of static pods, in which an OTA upgrade replaces a manifest
    #[arg(
        long,
        value_name = "DIR",
        default_value = "/etc/kubernetes/manifests",
        help_heading = "Upgrades"
    )]
    pod_manifest_path: PathBuf,
}

impl Flags {
    /// What the agent would run with, as far as the commands need it: its paths, and where pods reach it.
    pub fn host(&self) -> (HostPaths, SocketAddr) {
        let pods = (self.pod_listener).settings(
            self.bind_address,
            self.bind_proxy_address,
            self.root_dir.clone(),
        );
        (self.host.paths(&self.kubeconfig), pods.address)
    }

    pub fn into_settings(mut self) -> Result<Settings, String> {
        if self.working_mode == WorkingMode::Local {
            return Err("--working-mode=local: yurthub's local mode, which balances load with iptables, is not supported; keep yurthub on this node".into());
        }
        let in_cloud = self.working_mode == WorkingMode::Cloud;
        let (mode, bootstrap) = self.joining.settings()?;
        self.server_addr.retain(|server| !server.trim().is_empty());
        let (namespace, paths) = (
            self.yurthub.namespace.clone(),
            self.host.paths(&self.kubeconfig),
        );
        Ok(Settings {
            enroll: enroll::Settings {
                configuration: self.configuration,
                mode,
                bootstrap,
                as_yurthub: self.as_yurthub,
                root_dir: self.root_dir.clone(),
                kubeconfig: self.kubeconfig,
                may_wait: !self.kubeconfig_typed,
                context: self.context,
                node: self.node_name,
                servers: self.server_addr,
                balancing: self.lb_mode,
            },
            edge: EdgeSettings {
                paths: paths.clone(),
                render: self.filters.settings(namespace, in_cloud),
                site: site::Settings {
                    address: self.bind_site_address,
                    port: self.site_port,
                },
                also_shared: self.filters.also_shared(),
                // yurthub keeps no cache in cloud mode, so one that is there is stale.
                import: self
                    .yurthub
                    .import(paths.kubelet_root)
                    .filter(|_| !in_cloud),
            },
            in_cloud,
            proxy_address: SocketAddr::new(self.bind_proxy_address, self.proxy_port),
            admin_address: SocketAddr::new(self.bind_address, self.serve_port),
            admin: AdminSettings {
                manifests: self.pod_manifest_path,
            },
            pods: self.pod_listener.settings(
                self.bind_address,
                self.bind_proxy_address,
                self.root_dir.clone(),
            ),
            allowed_peers: self.lend_node_identity,
            store: store::Settings {
                root_dir: self.root_dir,
                node: String::new(),
                quota: self.cache_size,
                write_budget: self.write_budget,
                flush_interval: self.flush_interval,
            },
        })
    }
}

fn cache_size(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|&size| size >= MIN_CACHE_SIZE)
        .ok_or_else(|| "it must be at least 1MiB; a number without a unit is bytes".into())
}

fn write_budget(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|&size| size > 0)
        .ok_or_else(|| "it must be more than nothing".into())
}

fn flush_interval(text: &str) -> Result<Duration, String> {
    // humantime's own message is dropped, since it quotes a part of the value.
    let interval =
        humantime::parse_duration(text.trim()).map_err(|_| "write it like 30s, 5min or 1h 30m")?;
    Some(interval)
        .filter(|interval| interval.as_secs() <= 86_400)
        .ok_or_else(|| "it must be at most a day (`m` is minutes, `M` is months)".into())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn settings(arguments: &[&str]) -> Result<Settings, String> {
        let flags = Flags::try_parse_from([&["holdfast"], arguments].concat())
            .map_err(|error| error.to_string())?;
        flags.into_settings()
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        let arguments = [
            "--node-name= Edge-1 ",
            "--cache-size",
            "1.5 GB",
            "--flush-interval=1m 30s",
            "--server-addr=a, b,",
            "--lb-mode=round-robin",
        ];
        let Settings { store, enroll, .. } = settings(&arguments).unwrap();
        assert_eq!(enroll.node.unwrap(), "edge-1");
        assert_eq!(store.quota, 1_500_000_000);
        assert_eq!(store.flush_interval.as_secs(), 90);
        assert_eq!(enroll.servers.len(), 2);
        assert_eq!(enroll.balancing, Balancing::RoundRobin);
    }

    #[test]
    fn a_wrong_value_is_refused_with_its_flag() {
        for argument in [
            "--node-name=a,b",
            "--node-name=",
            "--cache-size=512",
            "--write-budget=0",
            "--flush-interval=5",
            "--flush-interval=5M",
            "--lend-node-identity=bob",
        ] {
            let error = settings(&[argument]).err().unwrap();
            let (flag, _) = argument.split_once('=').unwrap();
            assert!(error.contains(flag), "{error}");
        }
    }
}

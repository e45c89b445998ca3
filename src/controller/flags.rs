//! The controller's flags.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::ArgAction;
use hyper::Uri;
use tracing::level_filters::LevelFilter;

use super::lifecycle;
use super::policies::Policy;
use crate::policy::{self, Autonomy};

const OWN_NAMESPACE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

const EXAMPLE: &str = "\
In a cluster, install it with the Helm chart. Outside one:
  holdfast-controller --kubeconfig admin.conf --webhook-url https://192.0.2.7:10273

Then say how long nodes may be silent (0 is for ever), with --policy site=shop:72h or one by one:
  kubectl annotate node edge-1 node.openyurt.io/autonomy-duration=2h";

/// Keeps Kubernetes from evicting a silent node's pods, or taking them out of their Services, until
/// the node's autonomy duration ends.
///
/// It runs once for each cluster, in the cloud, and leaves nodes without a policy or the annotation alone.
#[derive(clap::Parser)]
#[command(name = "holdfast-controller", version, after_help = EXAMPLE)]
#[group(skip)]
pub struct Flags {
    /// How to reach the API server [default: as the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Where its Lease, Secret and Service are [default: the pod's own, else kube-system]
    #[arg(long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
    /// Act only while holding the Lease, so that several replicas can run
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1,
        default_value_t = true, default_missing_value = "true")]
    pub leader_elect: bool,
    /// How long the nodes that a label selector matches may be silent. Repeat it; the first match applies
    #[arg(long = "policy", value_name = "SELECTOR:DURATION")]
    pub policies: Vec<Policy>,
    /// Keep the DaemonSet that the chart's ConfigMap holdfast-dns in this namespace describes
    #[arg(long, value_name = "NAME", value_parser = namespace)]
    pub dns_namespace: Option<String>,
    /// Treat a node as an ordinary one while its agent's last report is `cache failed`
    #[arg(long)]
    pub require_grant: bool,
    /// End a silent node's autonomy once a majority of its site has not heard it for this long, and no peer does [default: never]
    #[arg(long, value_name = "DURATION", value_parser = patience)]
    pub evict_dead_after: Option<Duration>,
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:10272")]
    pub health_addr: SocketAddr,
    /// One of off, error, warn, info and debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,

    /// Address of the webhook that keeps a silent node's pods Ready
    #[arg(
        long,
        value_name = "IP",
        default_value = "0.0.0.0",
        help_heading = "Webhook"
    )]
    pub webhook_bind_address: IpAddr,
    /// Its port
    #[arg(
        long,
        value_name = "PORT",
        default_value_t = 10273,
        help_heading = "Webhook"
    )]
    pub webhook_port: u16,
    /// Where the API server finds it, as https://HOST:PORT [default: through Service holdfast-controller]
    #[arg(long, value_name = "URL", value_parser = webhook_url, help_heading = "Webhook")]
    pub webhook_url: Option<Uri>,

    /// Be the cluster's node lifecycle controller, and use no webhook. Switch off the one in
    /// kube-controller-manager first
    #[arg(long, help_heading = "Node lifecycle")]
    pub node_lifecycle: bool,
    #[command(flatten, next_help_heading = "Node lifecycle")]
    pub lifecycle: lifecycle::Flags,

    #[command(subcommand)]
    pub command: Option<Command>,
}

/// What the chart's hooks run.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Stop the chart's replicas, and restore the pods' tolerations and the Nodes' labels
    Uninstall,
    /// Take the DaemonSet holdfast-dns from a release that owns it, and leave its pods running
    TakeOverDns {
        /// Where it is
        #[arg(value_parser = namespace)]
        namespace: String,
        /// The cluster's DNS Service
        service: String,
        /// The keys of the labels by which that selects
        labels: Vec<String>,
    },
}

impl Flags {
    pub fn namespace(&self) -> String {
        let own = || namespace(std::fs::read_to_string(OWN_NAMESPACE).ok()?.trim()).ok();
        (self.namespace.clone().or_else(own)).unwrap_or_else(|| "kube-system".into())
    }
}

fn namespace(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if (1..=63).contains(&text.len()) && text.chars().all(allowed) {
        Ok(text.into())
    } else {
        Err("a namespace is up to 63 lower-case letters, digits and hyphens")
    }
}

fn patience(text: &str) -> Result<Duration, &'static str> {
    match policy::parse(text) {
        Some(Autonomy::For(duration)) => Ok(duration),
        _ => Err("write a duration above zero, like 10m or 1h30m"),
    }
}

fn webhook_url(text: &str) -> Result<Uri, &'static str> {
    let bare = |url: &Uri| {
        url.scheme_str() == Some("https")
            && url.host().is_some_and(|host| !host.is_empty())
            && url.path() == "/"
            && !text.contains(['@', '?', '#'])
    };
    (text.parse().ok().filter(bare)).ok_or("write it as https://HOST:PORT, with no path")
}

//! The commands, and their flags.

use serde::Serialize;

use super::ask::AskError;
use super::config::Config;
use super::kubelet::Kubelet;
use super::lists::{Events, Pods};
use super::logs::Logs;
use super::report::Report;
use super::restart::Restart;
use super::text::print;
use crate::cache::Query;
use crate::telemetry::text::plain_json;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the link, autonomy, the store and the certificate on one screen
    Status(Output),
    /// Say whether this node could reboot offline now; exit with 1, naming each obstacle, if not
    Check(Output),
    /// List this node's pods as they are now, and say why any is not running
    Pods(Pods),
    /// Print a container's log
    Logs(Logs),
    /// Restart a pod's containers, and wait until they run
    Restart(Restart),
    /// List this node's events
    Events(Events),
    /// Print a kubeconfig with which kubectl and k9s show this node's pods, logs and events
    Kubeconfig,
    /// Write an archive for support, with no Secret, token or key in it
    Report(Report),
    /// List what is stored, or print stored objects. Also works while the agent is stopped
    Cache(CacheArgs),
    /// Test config files before they are rolled out
    #[command(subcommand)]
    Config(Config),
    /// Move kubelet behind the agent, or back
    Kubelet(Kubelet),
    /// Step the clock forward, never back, to when this node was last online. For use at boot
    Clock,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Output {
    /// How to print the answer
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

impl Output {
    pub fn is_json(self) -> bool {
        self.output == Format::Json
    }

    pub fn print<T: Serialize>(
        self,
        answer: &T,
        as_text: impl FnOnce(&T) -> String,
    ) -> Result<(), AskError> {
        let text = if self.is_json() {
            plain_json(&serde_json::to_string_pretty(answer).unwrap_or_default()) + "\n"
        } else {
            as_text(answer)
        };
        print(&text)
    }
}

#[derive(clap::Args)]
pub struct CacheArgs {
    /// Print the stored objects of this resource, such as pods, secrets/db or deployments.apps
    resource: Option<String>,
    /// Only the one with this name
    name: Option<String>,
    /// Only those in this namespace
    #[arg(long, short)]
    namespace: Option<String>,
    /// Print the values and annotations of Secrets too
    #[arg(long)]
    show_secrets: bool,
    #[command(flatten)]
    pub output: Output,
}

impl CacheArgs {
    pub fn query(&self) -> Query {
        let joined = self
            .resource
            .as_ref()
            .and_then(|resource| resource.split_once('/'))
            .filter(|_| self.name.is_none());
        Query {
            resource: joined
                .map(|(resource, _)| resource.into())
                .or(self.resource.clone()),
            name: joined.map(|(_, name)| name.into()).or(self.name.clone()),
            namespace: self.namespace.clone(),
            show_secrets: self.show_secrets,
        }
    }
}

//! The flags that say how the node proves who it is.

use std::path::PathBuf;

use crate::config::flag_values::{entry, optional_path};
use crate::enroll::{Bootstrap, JoinToken, Mode, Pin};

#[derive(clap::Args)]
#[command(next_help_heading = "Joining")]
pub struct JoiningFlags {
    /// Whose certificate to use [default: token with --bootstrap-file or --join-token, else kubeletcertificate]
    #[arg(long, value_name = "MODE", ignore_case = true)]
    bootstrap_mode: Option<Mode>,
    /// A kubeconfig with which to ask for a certificate when the node has none that works
    #[arg(long, value_name = "FILE", value_parser = optional_path)]
    bootstrap_file: Option<PathBuf>,
    /// A bootstrap token for the same. Every user can read a command line, so prefer a file
    #[arg(long, value_name = "TOKEN")]
    join_token: Option<String>,
    /// The cluster's CA for --join-token, as `kubeadm token create --print-join-command` gives it
    #[arg(long, value_name = "sha256:HEX", value_delimiter = ',', value_parser = pin)]
    discovery_token_ca_cert_hash: Vec<Option<Pin>>,
    /// Whether, without that, to trust whichever server knows the token
    #[arg(long, default_value = "false")]
    discovery_token_unsafe_skip_ca_verification: bool,
    /// Further groups to ask for in the agent's own certificate, separated by commas
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = organization)]
    hub_cert_organizations: Vec<String>,
}

impl JoiningFlags {
    pub fn settings(mut self) -> Result<(Mode, Bootstrap), String> {
        // Not parsed by clap, whose message would quote it.
        let token = self.join_token.filter(|token| !token.trim().is_empty());
        let token = token.as_deref().map(JoinToken::parse).transpose();
        self.hub_cert_organizations.retain(|name| !name.is_empty());
        let pins = self.discovery_token_ca_cert_hash.into_iter().flatten();
        let bootstrap = Bootstrap {
            file: self.bootstrap_file.filter(|path| *path != *""),
            token: token.map_err(|cause| format!("--join-token: {cause}"))?,
            pins: pins.collect(),
            unpinned: self.discovery_token_unsafe_skip_ca_verification,
            organizations: self.hub_cert_organizations,
        };
        let given = bootstrap.file.is_some() || bootstrap.token.is_some();
        match (self.bootstrap_mode, given) {
            (Some(Mode::Token), false) => {
                Err("--bootstrap-mode=token needs --bootstrap-file or --join-token".into())
            }
            (Some(mode), _) => Ok((mode, bootstrap)),
            (None, true) => Ok((Mode::Token, bootstrap)),
            (None, false) => Ok((Mode::KubeletCertificate, bootstrap)),
        }
    }
}

fn pin(text: &str) -> Result<Option<Pin>, &'static str> {
    let text = Some(entry(text)).filter(|text| !text.is_empty());
    text.map(Pin::parse).transpose()
}

fn organization(text: &str) -> Result<String, &'static str> {
    match entry(text) {
        tenant if tenant.starts_with("openyurt:tenant:") => Err(
            "tenant organizations are not supported, since a pod's token is never swapped for another; keep yurthub on this node",
        ),
        name => Ok(name.into()),
    }
}

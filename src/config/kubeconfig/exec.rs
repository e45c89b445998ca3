//! A kubeconfig user's `exec` entry.

use std::path::{Path, PathBuf};

use super::yaml::{self, Node};
use super::{EntryError, Fields};

const VERSIONS: [&str; 2] = [
    "client.authentication.k8s.io/v1",
    "client.authentication.k8s.io/v1beta1",
];

/// A program that prints credentials.
#[derive(Clone, Default, PartialEq)]
pub struct Plugin {
    pub api_version: String,
    pub command: PathBuf,
    pub arguments: Vec<String>,
    pub environment: Vec<(String, String)>,
    /// The kubeconfig's `provideClusterInfo`.
    pub wants_cluster: bool,
    pub install_hint: Option<String>,
}

pub(super) struct Entry {
    plugin: Plugin,
    interactive_mode: Option<String>,
    others: Fields,
}

impl Entry {
    pub fn read(node: &Node) -> Result<Option<Entry>, yaml::Error> {
        if node.is_blank() {
            return Ok(None);
        }
        // Arguments and variables are passed on untrimmed.
        let word = |node: &Node| Ok(node.text()?.unwrap_or_default().to_owned());
        let variable = |node: &Node| {
            let mut fields = Fields(node.fields()?);
            Ok((fields.take("name", word)?, fields.take("value", word)?))
        };
        let mut fields = Fields(node.fields()?);
        let plugin = Plugin {
            api_version: fields.text("apiVersion")?.unwrap_or_default(),
            command: fields.text("command")?.unwrap_or_default().into(),
            arguments: fields.take("args", |list| list.items()?.iter().map(word).collect())?,
            environment: fields.take("env", |list| list.items()?.iter().map(variable).collect())?,
            wants_cluster: fields.take("provideClusterInfo", Node::flag)?,
            install_hint: fields.text("installHint")?,
        };
        Ok(Some(Entry {
            plugin,
            interactive_mode: fields.text("interactiveMode")?,
            others: fields,
        }))
    }

    pub fn check(self, directory: &Path) -> Result<Plugin, EntryError> {
        self.others.check()?;
        let mut plugin = self.plugin;
        if plugin.command == *"" {
            return Err(EntryError::Plugin("with no command"));
        }
        if !VERSIONS.contains(&plugin.api_version.as_str()) {
            return Err(EntryError::Plugin(
                "whose apiVersion is not client.authentication.k8s.io/v1 or v1beta1",
            ));
        }
        if self.interactive_mode.as_deref() == Some("Always") {
            return Err(EntryError::Plugin(
                "with interactiveMode: Always, and a service has no terminal",
            ));
        }
        // A bare name is looked up on PATH.
        if plugin.command.to_string_lossy().contains('/') {
            plugin.command = directory.join(plugin.command);
        }
        Ok(plugin)
    }
}

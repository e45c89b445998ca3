//! How a command is told which pod is meant.

use std::path::Path;

use serde_json::Value;

use super::ask::{self, AskError};
use crate::local_api::Kind;
use crate::server::control::Command;

#[derive(clap::Args)]
pub struct PodName {
    /// The pod, as NAME or NAMESPACE/NAME
    pod: String,
    /// Its namespace, which is needed only if several have a pod of that name
    #[arg(long, short)]
    namespace: Option<String>,
}

impl PodName {
    /// The pod as it is now.
    pub fn find(&self, root: &Path) -> Result<Value, AskError> {
        let (prefix, name) = self
            .pod
            .trim()
            .rsplit_once('/')
            .unwrap_or(("pod", self.pod.trim()));
        let in_name = Some(prefix).filter(|it| !["po", "pod", "pods"].contains(it));
        let namespace = in_name.or(self.namespace.as_deref());
        let mut pods = ask::all(root, &Command::List(Kind::Pod))?;
        pods.retain(|pod| {
            pod["metadata"]["name"] == name
                && namespace.is_none_or(|it| pod["metadata"]["namespace"] == it)
        });
        match &pods[..] {
            [pod] => Ok(pod.clone()),
            [] => Err(AskError::Failed(format!(
                "this node has no pod {name}{}; `holdfast pods` lists those that it has",
                namespace.map_or(String::new(), |it| format!(" in {it}"))
            ))),
            several => Err(AskError::Failed(format!(
                "several pods are named {name}; choose one of: {}",
                Vec::from_iter(several.iter().map(key)).join(", ")
            ))),
        }
    }
}

/// As `namespace/name`.
pub fn key(object: &Value) -> String {
    [metadata(object, "namespace"), metadata(object, "name")].join("/")
}

pub fn metadata<'a>(object: &'a Value, field: &str) -> &'a str {
    object["metadata"][field].as_str().unwrap_or_default()
}

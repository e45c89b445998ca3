//! `holdfast kubeconfig`, and the kubeconfigs that name nothing but a server.

use std::path::Path;

use super::{BoxError, ask};
use crate::host::secret::Secret;
use crate::local_api::PREFIX;

/// Where the host cannot tell root from a pod, it holds the secret that does, and lasts until the next boot.
pub fn text(root: &Path) -> Result<String, BoxError> {
    let listener = ask::host(root)?.admin_listener;
    let user = Secret::read()?.map(|secret| format!("{}@", secret.user_info()));
    Ok(of_server(&format!(
        "http://{}{listener}{PREFIX}",
        user.unwrap_or_default()
    )))
}

pub fn of_server(url: &str) -> String {
    format!(
        "apiVersion: v1\n\
         kind: Config\n\
         clusters: [{{name: holdfast, cluster: {{server: \"{url}\"}}}}]\n\
         contexts: [{{name: holdfast, context: {{cluster: holdfast}}}}]\n\
         current-context: holdfast\n"
    )
}

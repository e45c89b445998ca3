//! From Kubernetes 1.35 kubelet records which credentials pulled an image. A pod that has none of
//! them must pull it again, even if the runtime has it. Pure.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::api::object::items;
use crate::certs::sha256;
use crate::config::KubeletConfig;

/// Of an image's record, under kubelet's root. An image that kubelet has not pulled has none.
pub fn path(image_id: &str) -> String {
    format!(
        "image_manager/pulled/sha256-{}",
        sha256(image_id.as_bytes())
    )
}

/// Whether a pod with these pull Secrets may use the image as it is.
pub fn allows(record: &Value, config: &KubeletConfig, image: &str, secrets: &[Value]) -> bool {
    let written = repository(image);
    // The record has the full name, and a pod may leave out `docker.io/library/`.
    let is_named =
        |(full, _): &(&String, &Value)| *full == written || full.ends_with(&format!("/{written}"));
    let mut mapping = record["credentialMapping"]
        .as_object()
        .into_iter()
        .flatten();
    let Some((full, pulled)) = mapping.find(is_named) else {
        return !config.verifies(written);
    };
    let matches = |used: &Value, secret: &Value| {
        used["uid"] == secret["metadata"]["uid"]
            || hashes(secret)
                .iter()
                .any(|hash| used["credentialHash"] == *hash)
    };
    !config.verifies(full)
        || pulled["nodePodsAccessible"] == true
        || items(pulled, "/kubernetesServiceAccounts").next().is_some()
        || items(pulled, "/kubernetesSecrets")
            .any(|used| secrets.iter().any(|it| matches(used, it)))
}

/// Without its tag or digest.
fn repository(image: &str) -> &str {
    let named = image.split('@').next().unwrap_or(image);
    let untagged = named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    untagged.map_or(named, |(repository, _)| repository)
}

/// kubelet's hash of each login in a pull Secret, by which it knows one that was made anew.
fn hashes(secret: &Value) -> Vec<String> {
    let decode = |text: &Value| String::from_utf8(STANDARD.decode(text.as_str()?).ok()?).ok();
    let file = |key: &str| serde_json::from_str::<Value>(&decode(&secret["data"][key])?).ok();
    let logins = file(".dockerconfigjson").map(|file| file["auths"].clone());
    let logins = logins.or_else(|| file(".dockercfg")).unwrap_or_default();
    let hash = |login: &Value| {
        let (text, joined) = (
            |name: &str| login[name].as_str().unwrap_or_default(),
            decode(&login["auth"]),
        );
        let split = joined.as_deref().and_then(|it| it.split_once(':'));
        let (user, password) = split.unwrap_or((text("username"), text("password")));
        let fields = [
            ("username", user),
            ("password", password),
            ("email", text("email")),
        ];
        let present = fields.iter().filter(|(_, value)| !value.is_empty());
        let members =
            Vec::from_iter(present.map(|(name, value)| format!("\"{name}\":{}", json!(value))));
        // As Go writes JSON.
        let escape = |json: String, c: char| json.replace(c, &format!("\\u{:04x}", u32::from(c)));
        sha256(
            "<>&"
                .chars()
                .fold(format!("{{{}}}", members.join(",")), escape)
                .as_bytes(),
        )
    };
    (logins.as_object().into_iter().flatten())
        .map(|(_, login)| hash(login))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_counts_by_its_uid_or_its_login() {
        let hash = sha256(br#"{"username":"a","password":"b\u0026"}"#);
        let private = json!({"kubernetesSecrets": [{"uid": "first", "credentialHash": hash}]});
        let mapping = json!({"a.test:5000/till": private, "docker.io/library/busybox": {"nodePodsAccessible": true}});
        let secret = |uid: &str, login: &str| {
            let file = json!({"auths": {"a.test:5000": {"auth": STANDARD.encode(login)}}});
            vec![
                json!({"metadata": {"uid": uid}, "data": {".dockerconfigjson": STANDARD.encode(file.to_string())}}),
            ]
        };
        for (image, secrets, allowed) in [
            ("a.test:5000/till:2", secret("first", "a:other"), true),
            ("a.test:5000/till@sha256:00", secret("second", "a:b&"), true),
            ("a.test:5000/till", secret("second", "a:other"), false),
            ("a.test:5000/till", vec![], false),
            ("busybox:1", vec![], true),
            ("a.test:5000/other", secret("first", "a:b&"), false),
        ] {
            let record = json!({"credentialMapping": mapping});
            assert_eq!(
                allows(&record, &KubeletConfig::default(), image, &secrets),
                allowed,
                "{image}"
            );
        }
    }
}

//! Asking for pods' tokens as kubelet does.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::harness::http::{Client, JSON, PROTOBUF};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::harness::wire;

/// A length-delimited protobuf field.
fn field(number: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
    let (mut bytes, mut length) = (vec![number << 3 | 2], content.as_ref().len());
    while length > 0x7f {
        bytes.push(length as u8 | 0x80);
        length >>= 7;
    }
    [&bytes, &[length as u8][..], content.as_ref()].concat()
}

/// Asks for a token for a pod, in protobuf as kubelet does.
pub fn request_token(site: &Site, pod: &Value, audience: &str) -> Value {
    request_token_from(&site.local, site, pod, audience)
}

pub fn request_token_from(agent: &Client, site: &Site, pod: &Value, audience: &str) -> Value {
    let [name, uid] = ["name", "uid"].map(|key| pod["metadata"][key].as_str().unwrap());
    let bound = [
        field(1, "Pod"),
        field(2, "v1"),
        field(3, name),
        field(4, uid),
    ]
    .concat();
    let audiences = if audience.is_empty() {
        Vec::new()
    } else {
        field(1, audience)
    };
    let an_hour = vec![4 << 3, 0x90, 0x1c];
    let spec = [audiences, field(3, bound), an_hour].concat();
    let kind = [
        field(1, "authentication.k8s.io/v1"),
        field(2, "TokenRequest"),
    ]
    .concat();
    let body = [b"k8s\0".to_vec(), field(1, kind), field(2, field(2, spec))].concat();
    let kubelet = agent.with("accept", &format!("{PROTOBUF},{JSON}"));
    let path = site.path("serviceaccounts/default/token");
    let reply = kubelet.send("POST", &path, PROTOBUF, &body).expect(201);
    match reply.body.strip_prefix(b"k8s\0") {
        Some(envelope) => json!({"status": status_in(envelope).unwrap()}),
        None => reply.ok(),
    }
}

/// Of the server's reply, which is protobuf.
fn status_in(envelope: &[u8]) -> Option<Value> {
    let status = wire::field(wire::field(envelope, 2)?, 3)?;
    let seconds = wire::varint(&mut wire::field(status, 2)?.get(1..)?)?;
    let expiry = UNIX_EPOCH + Duration::from_secs(seconds as u64);
    Some(json!({
        "token": str::from_utf8(wire::field(status, 1)?).ok()?,
        "expirationTimestamp": humantime::format_rfc3339(expiry).to_string(),
    }))
}

pub fn token_in(reply: &Value) -> &str {
    reply["status"]["token"].as_str().unwrap()
}

/// A pod that mounts a token for the API server and one for the audience `vault`.
pub fn add_pod_with_tokens(site: &Site, name: &str) -> Value {
    let sources = json!([
        {"serviceAccountToken": {"path": "api"}},
        {"configMap": {"name": "kube-root-ca.crt"}},
        {"serviceAccountToken": {"path": "vault", "audience": "vault"}},
    ]);
    let pod = site.add_pod(
        name,
        json!({"volumes": [{"name": "t", "projected": {"sources": sources}}]}),
    );
    let bound =
        json!({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": pod["metadata"]["uid"]});
    let (path, request) = (
        site.path("serviceaccounts/default/token"),
        json!({"spec": {"boundObjectRef": bound}}),
    );
    eventually("the node may ask for its tokens", || {
        site.direct.post(&path, &request).status == 201
    });
    site.local.get(&site.pods()).ok();
    pod
}

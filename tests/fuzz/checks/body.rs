//! Objects, patches and token requests.

use serde_json::{Value, json};

use crate::api::object::{self, Object};
use crate::api::patch::merge;
use crate::api::protobuf::written_object;
use crate::api::selector::Labels;
use crate::api::token::TokenRequest;

pub fn object(input: &[u8]) {
    let _ = (Object::of_row(input), object::cluster_ips(input));
    let _ = object::service_of_slice("default/web", input);
    let (found, node) = (Object::parse(input), object::node_name(input));
    let digest = object::node_digest(input);
    let Ok(mut value @ Value::Object(_)) = serde_json::from_slice(input) else {
        return;
    };
    if !node.is_empty() && value["spec"].is_object() {
        assert_eq!(value["spec"]["nodeName"], node);
    }
    if !value["metadata"].is_object() {
        return;
    }
    if let Some(label) = Labels::of(input).label("app") {
        assert_eq!(value["metadata"]["labels"]["app"], label);
    }
    if let Ok(Object { metadata, .. }) = found {
        let field = |name| value["metadata"][name].as_str().unwrap_or_default();
        let key = object::key(field("namespace"), field("name"));
        let version = field("resourceVersion").parse().unwrap_or(0);
        assert_eq!(
            (metadata.key(), metadata.version(), &*metadata.uid),
            (key, version, field("uid"))
        );
    }
    // A float need not survive being written and read again.
    if serde_json::from_str::<Value>(&value.to_string()).is_ok_and(|again| again == value) {
        value["metadata"]["resourceVersion"] = "another".into();
        assert_eq!(object::node_digest(value.to_string().as_bytes()), digest);
    }
}

/// RFC 7386, section 2.
fn merged(target: &Value, patch: &Value) -> Value {
    let Some(patch) = patch.as_object() else {
        return patch.clone();
    };
    let mut fields = target.as_object().cloned().unwrap_or_default();
    for (name, change) in patch {
        match change {
            Value::Null => fields.remove(name),
            _ => fields.insert(name.clone(), merged(&target[name], change)),
        };
    }
    fields.into()
}

/// The input is an array of a target and a patch.
pub fn patch(input: &[u8]) {
    let Ok((target, patch)) = serde_json::from_slice::<(Value, Value)>(input) else {
        return;
    };
    let [plain, strategic] = [false, true].map(|strategic| {
        let mut result = target.clone();
        merge(&mut result, &patch, strategic);
        result
    });
    if patch.to_string().contains('$') {
        return;
    }
    assert_eq!(plain, merged(&target, &patch));
    // A strategic patch loses no condition.
    if patch["conditions"].is_array() {
        let kinds = |of| object::items(of, "/conditions").filter_map(|item| item["type"].as_str());
        for kind in kinds(&target).chain(kinds(&patch)) {
            assert!(kinds(&strategic).any(|kept| kept == kind));
        }
    }
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn field(number: u64, content: &[u8]) -> Vec<u8> {
    let (tag, length) = (varint(number << 3 | 2), varint(content.len() as u64));
    [&tag, &length, content].concat()
}

fn envelope(spec: &[u8]) -> Vec<u8> {
    [b"k8s\0", &field(2, &field(2, spec))[..]].concat()
}

pub fn written(input: &[u8]) {
    for kind in ["Pod", "ConfigMap", "Secret"] {
        let type_meta = [field(1, b"v1"), field(2, kind.as_bytes())].concat();
        let body = [b"k8s\0", &field(1, &type_meta)[..], &field(2, input)].concat();
        if let Some(object) = written_object(&body) {
            assert_eq!(object["kind"], kind);
        }
    }
    let _ = written_object(input);
}

pub fn token(input: &[u8]) {
    // As a spec too, which spares the fuzzer getting two lengths right.
    for body in [input, &envelope(input)] {
        let Some(request) = TokenRequest::parse(body) else {
            continue;
        };
        let audiences = request.audiences.iter();
        let mut spec: Vec<u8> = audiences.flat_map(|a| field(1, a.as_bytes())).collect();
        let mut json = json!({"spec": {"audiences": request.audiences}});
        if let Some([kind, name, uid]) = &request.bound_to {
            let parts = [(1, kind), (3, name), (4, uid)];
            let parts = parts.map(|(number, text)| field(number, text.as_bytes()));
            spec.extend(field(3, &parts.concat()));
            json["spec"]["boundObjectRef"] = json!({"kind": kind, "name": name, "uid": uid});
        }
        for again in [envelope(&spec), json.to_string().into()] {
            assert_eq!(TokenRequest::parse(&again).as_ref(), Some(&request));
        }
        // Go cuts a field's number to 32 bits, so the server reads one more audience here.
        spec.extend(field(1 << 32 | 1, b"hidden"));
        assert_ne!(TokenRequest::parse(&envelope(&spec)), Some(request));
    }
}

//! Merge patches, and as much of strategic ones as a status needs.
//!
//! json-patch (8 kB) has no strategic merge, and a plain merge patch is the same code without merge keys.

use serde_json::{Map, Value};

/// The lists of a pod's or a Node's status that are merged, and by which key. All others are replaced.
const MERGE_KEYS: [(&str, &str); 5] = [
    ("addresses", "type"),
    ("conditions", "type"),
    ("podIPs", "ip"),
    ("hostIPs", "ip"),
    ("resourceClaimStatuses", "name"),
];

pub fn merge(target: &mut Value, patch: &Value, strategic: bool) {
    let Some(patch) = patch.as_object() else {
        return target.clone_from(patch);
    };
    let mut fields = match target.take() {
        Value::Object(fields) if patch.get("$patch").is_none_or(|way| way != "replace") => fields,
        _ => Map::new(),
    };
    if let Some(Value::Array(kept)) = patch.get("$retainKeys") {
        fields.retain(|name, _| kept.iter().any(|kept| kept == name));
    }
    let merge_key = |name: &str| {
        let found = MERGE_KEYS.iter().find(|(list, _)| *list == name);
        found.filter(|_| strategic).map(|(_, key)| *key)
    };
    for (name, change) in patch.iter().filter(|(name, _)| !name.starts_with('$')) {
        let field = fields.entry(name).or_insert(Value::Null);
        match (change, merge_key(name)) {
            (Value::Null, _) => drop(fields.remove(name)),
            (Value::Array(changes), Some(key)) => merge_list(field, changes, key),
            _ => merge(field, change, strategic),
        }
    }
    for (name, order) in patch {
        if let Some(name) = name.strip_prefix("$setElementOrder/")
            && let (Some(key), Some(order)) = (merge_key(name), order.as_array())
            && let Some(Value::Array(items)) = fields.get_mut(name)
        {
            let place = |item: &Value| order.iter().position(|named| named[key] == item[key]);
            items.sort_by_key(|item| place(item).unwrap_or(usize::MAX));
        }
    }
    *target = fields.into();
}

/// Adds one merge patch to another. Unlike [`merge`] it keeps the nulls.
pub fn combine(patch: &mut Value, other: Value) {
    match (patch, other) {
        (Value::Object(fields), Value::Object(others)) => {
            for (name, other) in others {
                combine(fields.entry(name).or_insert(Value::Null), other);
            }
        }
        (patch, other) => *patch = other,
    }
}

fn merge_list(target: &mut Value, changes: &[Value], key: &str) {
    let replaces = |change: &Value| change["$patch"] == "replace";
    if changes.iter().any(replaces) {
        // Its items may share a key, as the addresses of a dual-stack Node do.
        return *target = changes.iter().filter(|it| !replaces(it)).cloned().collect();
    }
    let mut items = match target.take() {
        Value::Array(items) => items,
        _ => Vec::new(),
    };
    for change in changes {
        let at = items.iter().position(|item| item[key] == change[key]);
        match at {
            _ if change["$patch"] == "delete" => items.retain(|item| item[key] != change[key]),
            Some(at) => merge(&mut items[at], change, true),
            None => {
                let mut item = Value::Null;
                merge(&mut item, change, true);
                items.push(item);
            }
        }
    }
    *target = items.into();
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn kubelets_patch_replaces_an_address_and_leaves_other_conditions() {
        let status = json!({
            "podIP": "10.0.0.5", "podIPs": [{"ip": "10.0.0.5"}, {"ip": "fd00::5"}], "novel": 1,
            "conditions": [{"type": "Ready", "status": "False", "reason": "x"}, {"type": "Gate", "status": "True"}],
            "containerStatuses": [{"name": "a", "ready": false}],
        });
        let patch = json!({
            "podIP": "10.0.0.9", "podIPs": [{"ip": "10.0.0.9"}, {"$patch": "delete", "ip": "10.0.0.5"}],
            "$setElementOrder/podIPs": [{"ip": "10.0.0.9"}, {"ip": "fd00::5"}],
            "conditions": [{"type": "Ready", "status": "True", "reason": null}],
            "containerStatuses": [{"name": "a"}],
        });
        let mut merged = status.clone();
        merge(&mut merged, &patch, true);
        let expected = json!({
            "podIP": "10.0.0.9", "podIPs": [{"ip": "10.0.0.9"}, {"ip": "fd00::5"}], "novel": 1,
            "conditions": [{"type": "Ready", "status": "True"}, {"type": "Gate", "status": "True"}],
            "containerStatuses": [{"name": "a"}],
        });
        assert_eq!(merged, expected);

        let mut merged = status;
        let patch = json!({"conditions": [{"type": "Ready"}]});
        merge(&mut merged, &patch, false);
        assert_eq!(merged["conditions"], json!([{"type": "Ready"}]));
    }
}

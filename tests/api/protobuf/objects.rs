//! Services, EndpointSlices and Nodes with every field that a client can set, and with fewer.

use fastrand::Rng;
use serde_json::{Value, json};

const ODD: &str = "<a href=\"x\">&\\ \u{0}\u{8}\t\n\u{c}\r\u{1f}\u{7f}é\u{2028}\u{2029}\u{fffd}😀";

fn metadata(name: &str, api_version: &str) -> Value {
    let fields = json!({"f:metadata": {"f:labels": {"f:<&> \"\u{2028}": {}}}});
    json!({
        "name": name, "generateName": "made-", "generation": 3,
        "labels": {"b": "2", "a": "1", "Z": "0", "a.b/c": "3", "empty": ""},
        "annotations": {"odd": ODD, "empty": "", "json": r#"{"a": [1, "\n"]}"#},
        "finalizers": ["example.com/b", "example.com/a"],
        "ownerReferences": [
            {"apiVersion": "v1", "kind": "A", "name": ODD, "uid": "1", "controller": true, "blockOwnerDeletion": false},
            {"apiVersion": "x/v1", "kind": "B", "name": "b", "uid": "2", "controller": false},
        ],
        "managedFields": [{
            "manager": "<tool>", "operation": "Apply", "apiVersion": api_version, "time": "1970-01-01T00:00:00Z",
            "fieldsType": "FieldsV1", "fieldsV1": fields, "subresource": "status",
        }],
    })
}

pub fn node(name: &str) -> Value {
    let resources =
        json!({"cpu": "1500m", "memory": "1Gi", "example.com/none": "0", "pods": "1e2"});
    let info = "machineID systemUUID bootID kernelVersion osImage containerRuntimeVersion \
        kubeletVersion kubeProxyVersion operatingSystem architecture";
    let mut info = Value::from_iter(info.split(' ').map(|field| (field, field)));
    info["swap"] = json!({"capacity": 1_u64 << 40});
    let time = "2027-01-01T00:00:00Z";
    json!({
        "metadata": metadata(name, "v1"),
        "spec": {
            "podCIDR": "10.9.0.0/24", "podCIDRs": ["10.9.0.0/24", "fd00::/64"], "providerID": "x://y",
            "unschedulable": true, "externalID": "old",
            "taints": [{"key": "a", "value": "b", "effect": "NoExecute", "timeAdded": time}, {"key": "c", "effect": "NoSchedule"}],
        },
        "status": {
            "capacity": resources, "allocatable": resources, "phase": "Running",
            "conditions": [
                {"type": "Ready", "status": "True", "lastHeartbeatTime": time, "lastTransitionTime": time, "reason": "Why", "message": ODD},
                {"type": "Bare", "status": ""},
            ],
            "addresses": [{"type": "InternalIP", "address": "192.0.2.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
            "nodeInfo": info,
            "images": [{"names": ["a", "b"], "sizeBytes": 1_u64 << 33}, {}],
            "volumesInUse": ["v"], "volumesAttached": [{"name": "v", "devicePath": ""}],
            "runtimeHandlers": [{"name": "", "features": {"recursiveReadOnlyMounts": true, "userNamespaces": false}}, {"name": "runc"}],
            "features": {"supplementalGroupsPolicy": false},
        },
    })
}

/// One of each type, since some fields go only with one.
pub fn services() -> [Value; 3] {
    let ports = json!([
        {"name": "a", "protocol": "UDP", "appProtocol": "x.io/y", "port": 65535, "targetPort": "web"},
        {"name": "b", "port": 1, "targetPort": 8080},
    ]);
    let condition = |kind, time, generation, message| {
        json!({"type": kind, "status": "True", "reason": "Why", "message": message,
            "lastTransitionTime": time, "observedGeneration": generation})
    };
    let balanced = json!({
        "metadata": metadata("balanced", "v1"),
        "spec": {
            "type": "LoadBalancer", "ports": ports, "selector": {"app": "web", "empty": ""},
            "externalIPs": ["192.0.2.2", "192.0.2.1"], "loadBalancerIP": "192.0.2.3",
            "sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 300}},
            "loadBalancerSourceRanges": ["192.0.2.0/24"], "loadBalancerClass": "example.com/lb",
            "externalTrafficPolicy": "Local", "internalTrafficPolicy": "Local",
            "publishNotReadyAddresses": true, "allocateLoadBalancerNodePorts": true,
            "ipFamilyPolicy": "PreferDualStack", "trafficDistribution": "PreferClose",
        },
        "status": {
            "loadBalancer": {"ingress": [
                {"ip": "192.0.2.4", "ipMode": "Proxy", "ports": [
                    {"port": -1, "protocol": "TCP", "error": ODD}, {"port": 0, "protocol": "", "error": ""},
                ]},
                {"hostname": "lb.example.com"},
                {},
            ]},
            "conditions": [
                condition("A", json!("9999-12-31T23:59:59Z"), i64::MAX, ODD),
                condition("B", json!("2024-02-29T01:02:03+05:00"), 0, ""),
                condition("C", Value::Null, 1, ""),
            ],
        },
    });
    [
        balanced,
        json!({"metadata": metadata("headless", "v1"), "spec": {"clusterIP": "None"}}),
        json!({"metadata": {"name": "external"},
            "spec": {"type": "ExternalName", "externalName": "example.com"}}),
    ]
}

pub fn slice(name: &str) -> Value {
    json!({
        "metadata": metadata(name, "discovery.k8s.io/v1"), "addressType": "IPv4",
        "endpoints": [
            {
                "addresses": ["10.0.0.2", "10.0.0.1"], "hostname": "web-0", "nodeName": "node", "zone": ODD,
                "conditions": {"ready": true, "serving": false, "terminating": false},
                "targetRef": {"kind": "Pod", "namespace": "a", "name": "web-0", "uid": "1",
                    "apiVersion": "v1", "resourceVersion": "7", "fieldPath": "spec.containers{a}"},
                "hints": {"forZones": [{"name": "b"}, {"name": "a"}], "forNodes": [{"name": "node"}]},
            },
            {"addresses": ["10.0.0.3"], "zone": "", "targetRef": {}, "hints": {}},
        ],
        "ports": [{"name": "web", "protocol": "SCTP", "port": 80, "appProtocol": "http"}, {"port": 0}],
    })
}

/// As the controller writes one for a Deployment's pods.
pub fn full_slice(name: &str, namespace: &str, generation: usize) -> Value {
    let endpoint = |at: usize| {
        json!({
            "addresses": [format!("10.{generation}.{at}.7")], "nodeName": format!("edge-{at:04}"),
            "conditions": {"ready": true, "serving": true, "terminating": false},
            "targetRef": {"kind": "Pod", "namespace": namespace, "name": format!("web-6d4cf56db6-{at:05}"),
                "uid": format!("{at:08}-7e1c-4b5a-9f0d-3c2b1a098765")},
        })
    };
    json!({
        "metadata": {"name": name}, "addressType": "IPv4", "ports": [{"name": "web", "port": 80}],
        "endpoints": Vec::from_iter((0..100).map(endpoint)),
    })
}

/// Leaves some members and elements out, and makes others empty. The server may refuse the result.
pub fn thin_out(value: &mut Value, rng: &mut Rng) {
    let mut keep = |inner: &mut Value| {
        match (rng.u8(..24), &mut *inner) {
            (0..3, _) => return false,
            (3, Value::String(text)) => text.clear(),
            (3, Value::Array(elements)) => elements.clear(),
            (3, Value::Object(members)) => members.clear(),
            (3, Value::Number(number)) => *number = 0.into(),
            (3..12, Value::Bool(flag)) => *flag = !*flag,
            _ => thin_out(inner, rng),
        }
        true
    };
    match value {
        Value::Object(members) => members.retain(|_, inner| keep(inner)),
        Value::Array(elements) => elements.retain_mut(keep),
        _ => {}
    }
}

//! What a pod needs from the API server in order to start. Pure.
//!
//! The references are those of Kubernetes' `VisitPodSecretNames`, `VisitPodConfigmapNames` and
//! `VisitPVSecretNames`, which also decide what a node is allowed to read.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::api::object::items;
use crate::certs;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Need {
    ConfigMap {
        namespace: String,
        name: String,
    },
    Secret {
        namespace: String,
        name: String,
    },
    Claim {
        namespace: String,
        name: String,
    },
    Volume {
        name: String,
    },
    Attachment {
        name: String,
    },
    CsiDriver {
        name: String,
    },
    RuntimeClass {
        name: String,
    },
    Token {
        namespace: String,
        service_account: String,
        pod_uid: String,
        /// Empty for the API server's own.
        audience: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Needed {
    pub need: Need,
    /// The pod starts even if the object does not exist.
    pub optional: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodNeeds {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// Sorted, and each once.
    pub needs: Vec<Needed>,
}

/// Volume plugins whose `secretRef` names a Secret that kubelet reads.
const PLUGINS_WITH_SECRET_REF: [&str; 7] = [
    "cephfs",
    "cinder",
    "flexVolume",
    "iscsi",
    "rbd",
    "scaleIO",
    "storageos",
];

#[derive(Deserialize)]
struct Pod {
    metadata: Metadata,
    spec: Value,
}

#[derive(Deserialize)]
struct Metadata {
    namespace: String,
    name: String,
    uid: String,
    annotations: Option<Annotations>,
}

#[derive(Deserialize)]
struct Annotations {
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<String>,
}

#[derive(Deserialize)]
struct Object {
    spec: Value,
}

/// What the pod's spec names. Its claims lead further, through [`of_claim`] and [`of_volume`].
pub fn of_pod(json: &[u8]) -> serde_json::Result<PodNeeds> {
    let pod: Pod = serde_json::from_slice(json)?;
    let mut collector = Collector {
        pod: &pod,
        optional: BTreeMap::new(),
    };
    // kubelet runs a static pod from its file, whatever the mirror says.
    let annotations = pod.metadata.annotations.as_ref();
    if annotations.is_none_or(|annotations| annotations.mirror.is_none()) {
        collector.spec();
    }
    let needs = collector.optional.into_iter();
    Ok(PodNeeds {
        namespace: pod.metadata.namespace,
        name: pod.metadata.name,
        uid: pod.metadata.uid,
        needs: needs
            .map(|(need, optional)| Needed { need, optional })
            .collect(),
    })
}

/// The volume that a PersistentVolumeClaim is bound to, if it is.
pub fn of_claim(json: &[u8]) -> serde_json::Result<Vec<Need>> {
    let Object { spec } = serde_json::from_slice(json)?;
    let volume = text(&spec["volumeName"]).map(|name| Need::Volume { name });
    Ok(volume.into_iter().collect())
}

/// What `node` reads to mount a PersistentVolume.
///
/// A CSI driver need not have a CSIDriver object, and one that does not attach has no
/// VolumeAttachments, so those two may rightly be absent.
pub fn of_volume(json: &[u8], node: &str) -> serde_json::Result<Vec<Need>> {
    let Object { spec } = serde_json::from_slice(json)?;
    let secret = |namespace: &Value, name: &Value| {
        Some(Need::Secret {
            namespace: text(namespace).or_else(|| text(&spec["claimRef"]["namespace"]))?,
            name: text(name)?,
        })
    };
    let (csi, azure) = (&spec["csi"], &spec["azureFile"]);
    let mut needs: Vec<Need> = PLUGINS_WITH_SECRET_REF
        .iter()
        .map(|plugin| &spec[plugin]["secretRef"])
        .chain([
            &csi["nodeStageSecretRef"],
            &csi["nodePublishSecretRef"],
            &csi["nodeExpandSecretRef"],
        ])
        .filter_map(|reference| secret(&reference["namespace"], &reference["name"]))
        .chain(secret(&azure["secretNamespace"], &azure["secretName"]))
        .collect();
    if let (Some(driver), Some(handle)) = (text(&csi["driver"]), text(&csi["volumeHandle"])) {
        let name = attachment_name(&handle, &driver, node);
        needs.extend([Need::Attachment { name }, Need::CsiDriver { name: driver }]);
    }
    needs.sort();
    needs.dedup();
    Ok(needs)
}

/// kubelet's `getAttachmentName`.
fn attachment_name(handle: &str, driver: &str, node: &str) -> String {
    let input = [handle, driver, node].concat();
    format!("csi-{}", certs::sha256(input.as_bytes()))
}

struct Collector<'a> {
    pod: &'a Pod,
    /// Each need, and whether every reference to it is optional.
    optional: BTreeMap<Need, bool>,
}

impl Collector<'_> {
    fn spec(&mut self) {
        let spec = &self.pod.spec;
        for kind in ["/initContainers", "/containers", "/ephemeralContainers"] {
            items(spec, kind).for_each(|container| self.environment(container));
        }
        items(spec, "/volumes").for_each(|volume| self.volume(volume));
        // kubelet only warns of a missing pull secret: the image may be public, or already here.
        for reference in items(spec, "/imagePullSecrets") {
            self.secret(&reference["name"], true);
        }
        if let Some(name) = text(&spec["runtimeClassName"]) {
            self.add(Need::RuntimeClass { name }, false);
        }
    }

    fn environment(&mut self, container: &Value) {
        for source in items(container, "/envFrom") {
            self.references(&source["configMapRef"], &source["secretRef"]);
        }
        for source in items(container, "/env").map(|variable| &variable["valueFrom"]) {
            self.references(&source["configMapKeyRef"], &source["secretKeyRef"]);
        }
    }

    fn volume(&mut self, volume: &Value) {
        let secret = &volume["secret"];
        self.config_map(&volume["configMap"]);
        self.secret(&secret["secretName"], secret["optional"] == true);
        self.secret(&volume["azureFile"]["secretName"], false);
        self.secret(&volume["csi"]["nodePublishSecretRef"]["name"], false);
        for plugin in PLUGINS_WITH_SECRET_REF {
            self.secret(&volume[plugin]["secretRef"]["name"], false);
        }
        for source in items(volume, "/projected/sources") {
            self.references(&source["configMap"], &source["secret"]);
            self.token(&source["serviceAccountToken"]);
        }
        if let Some(name) = text(&volume["csi"]["driver"]) {
            self.add(Need::CsiDriver { name }, false);
        }
        let claim = if volume["ephemeral"].is_object() {
            text(&volume["name"]).map(|name| format!("{}-{name}", self.pod.metadata.name))
        } else {
            text(&volume["persistentVolumeClaim"]["claimName"])
        };
        if let Some(name) = claim {
            let namespace = self.namespace();
            self.add(Need::Claim { namespace, name }, false);
        }
    }

    fn references(&mut self, config_map: &Value, secret: &Value) {
        self.config_map(config_map);
        self.secret(&secret["name"], secret["optional"] == true);
    }

    fn config_map(&mut self, reference: &Value) {
        if let Some(name) = text(&reference["name"]) {
            let (namespace, optional) = (self.namespace(), reference["optional"] == true);
            self.add(Need::ConfigMap { namespace, name }, optional);
        }
    }

    fn secret(&mut self, name: &Value, optional: bool) {
        if let Some(name) = text(name) {
            let namespace = self.namespace();
            self.add(Need::Secret { namespace, name }, optional);
        }
    }

    fn token(&mut self, projection: &Value) {
        if projection.is_object() {
            let account = text(&self.pod.spec["serviceAccountName"]);
            let token = Need::Token {
                namespace: self.namespace(),
                service_account: account.unwrap_or_else(|| "default".to_owned()),
                pod_uid: self.pod.metadata.uid.clone(),
                audience: text(&projection["audience"]).unwrap_or_default(),
            };
            self.add(token, false);
        }
    }

    fn add(&mut self, need: Need, optional: bool) {
        *self.optional.entry(need).or_insert(true) &= optional;
    }

    fn namespace(&self) -> String {
        self.pod.metadata.namespace.clone()
    }
}

/// Kubernetes skips a reference with an empty name.
fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|s| !s.is_empty()).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(spec: Value) -> Value {
        json!({"metadata": {"namespace": "ns", "name": "web", "uid": "u1"}, "spec": spec})
    }

    /// The required needs, and the optional ones.
    fn needs(pod: &Value) -> (Vec<Need>, Vec<Need>) {
        let needs = of_pod(pod.to_string().as_bytes()).unwrap().needs;
        let pick = |optional| {
            let picked = needs.iter().filter(|needed| needed.optional == optional);
            picked.map(|needed| needed.need.clone()).collect()
        };
        (pick(false), pick(true))
    }

    fn volume_needs(spec: Value) -> Vec<Need> {
        of_volume(json!({"spec": spec}).to_string().as_bytes(), "edge-1").unwrap()
    }

    fn secret(name: &str) -> Need {
        let (namespace, name) = ("ns".into(), name.into());
        Need::Secret { namespace, name }
    }

    fn config_map(name: &str) -> Need {
        let (namespace, name) = ("ns".into(), name.into());
        Need::ConfigMap { namespace, name }
    }

    #[test]
    fn the_environment_of_every_kind_of_container_counts() {
        for kind in ["initContainers", "containers", "ephemeralContainers"] {
            let pod = pod(json!({kind: [{
                "envFrom": [{"configMapRef": {"name": "a"}},
                            {"secretRef": {"name": "b", "optional": true}}],
                "env": [{"name": "PLAIN", "value": "x"},
                        {"valueFrom": {"configMapKeyRef": {"name": "c", "optional": true}}},
                        {"valueFrom": {"secretKeyRef": {"name": "d", "optional": false}}}],
            }]}));
            let required = vec![config_map("a"), secret("d")];
            assert_eq!(needs(&pod), (required, vec![config_map("c"), secret("b")]));
        }
    }

    #[test]
    fn every_volume_that_names_a_secret_needs_it() {
        let plugins = "cephfs cinder flexVolume iscsi rbd scaleIO storageos".split(' ');
        let by_reference = plugins.map(|plugin| json!({plugin: {"secretRef": {"name": "s"}}}));
        for volume in by_reference.chain([
            json!({"secret": {"secretName": "s"}}),
            json!({"azureFile": {"secretName": "s"}}),
            json!({"projected": {"sources": [{"secret": {"name": "s"}}]}}),
        ]) {
            let pod = pod(json!({"volumes": [volume]}));
            assert_eq!(needs(&pod), (vec![secret("s")], vec![]), "{pod}");
        }
    }

    #[test]
    fn claims_drivers_tokens_and_the_runtime_class_are_needed() {
        let pod = pod(json!({
            "serviceAccountName": "app",
            "runtimeClassName": "kata",
            "volumes": [
                {"name": "a", "persistentVolumeClaim": {"claimName": "data"}},
                {"name": "scratch", "ephemeral": {"volumeClaimTemplate": {}}},
                {"name": "c", "csi": {"driver": "vault", "nodePublishSecretRef": {"name": "s"}}},
                {"name": "d", "projected": {"sources": [
                    {"serviceAccountToken": {"path": "token"}},
                    {"serviceAccountToken": {"path": "other", "audience": "broker"}},
                    {"configMap": {"name": "kube-root-ca.crt"}},
                    {"downwardAPI": {}}]}},
                {"name": "e", "emptyDir": {}}],
        }));
        let claim = |name: &str| Need::Claim {
            namespace: "ns".into(),
            name: name.into(),
        };
        let token = |audience: &str| Need::Token {
            namespace: "ns".into(),
            service_account: "app".into(),
            pod_uid: "u1".into(),
            audience: audience.into(),
        };
        let required = vec![
            config_map("kube-root-ca.crt"),
            secret("s"),
            claim("data"),
            claim("web-scratch"),
            Need::CsiDriver {
                name: "vault".into(),
            },
            Need::RuntimeClass {
                name: "kata".into(),
            },
            token(""),
            token("broker"),
        ];
        assert_eq!(needs(&pod), (required, vec![]));
    }

    #[test]
    fn a_need_is_optional_only_if_every_reference_is() {
        let pod = pod(json!({
            "imagePullSecrets": [{"name": "both"}, {"name": "pull"}, {"name": ""}, {}],
            "initContainers": null,
            "volumes": [{"secret": {"secretName": "both"}},
                        {"secret": {"secretName": "maybe", "optional": true}},
                        {"configMap": {"name": "maybe", "optional": true}}],
        }));
        let optional = vec![config_map("maybe"), secret("maybe"), secret("pull")];
        assert_eq!(needs(&pod), (vec![secret("both")], optional));
    }

    #[test]
    fn a_mirror_pod_needs_nothing() {
        let mut pod = pod(json!({"runtimeClassName": "kata"}));
        pod["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "hash"});
        assert_eq!(needs(&pod), (vec![], vec![]));
    }

    #[test]
    fn what_is_not_a_pod_is_an_error_and_not_a_pod_without_needs() {
        let metadata_only = br#"{"metadata": {"namespace": "ns", "name": "web", "uid": "u1"}}"#;
        assert!(of_pod(metadata_only).is_err());
        assert!(of_pod(br#"{"kind": "Status", "metadata": {}}"#).is_err());
    }

    #[test]
    fn a_claim_needs_its_volume_once_bound() {
        let bound = of_claim(br#"{"spec": {"volumeName": "pv"}}"#).unwrap();
        assert_eq!(bound, [Need::Volume { name: "pv".into() }]);
        assert_eq!(of_claim(br#"{"spec": {}}"#).unwrap(), []);
    }

    #[test]
    fn a_csi_volume_needs_its_attachment_its_driver_and_only_the_nodes_secrets() {
        let reference = |name| json!({"namespace": "ns", "name": name});
        let needs = volume_needs(json!({"csi": {
            "driver": "disk.example", "volumeHandle": "vol-1",
            "controllerPublishSecretRef": reference("controller"),
            "controllerExpandSecretRef": reference("controller"),
            "nodeExpandSecretRef": reference("expand"),
            "nodePublishSecretRef": reference("publish"),
            "nodeStageSecretRef": reference("stage"),
        }}));
        // printf vol-1disk.exampleedge-1 | sha256sum
        let name = "csi-806706d0c51f34d6e47c3dc520238a2a7660a2d18480c2322e7dc37a2ff99806".into();
        let expected = [
            secret("expand"),
            secret("publish"),
            secret("stage"),
            Need::Attachment { name },
            Need::CsiDriver {
                name: "disk.example".into(),
            },
        ];
        assert_eq!(needs, expected);
    }

    #[test]
    fn a_volumes_secret_is_in_the_claims_namespace_unless_it_names_one() {
        let (here, elsewhere) = (json!({"namespace": "ns"}), json!({"namespace": "other"}));
        for spec in [
            json!({"claimRef": here, "iscsi": {"secretRef": {"name": "s"}}}),
            json!({"claimRef": here, "azureFile": {"secretName": "s"}}),
            json!({"claimRef": elsewhere, "rbd": {"secretRef": {"namespace": "ns", "name": "s"}}}),
        ] {
            assert_eq!(volume_needs(spec), [secret("s")]);
        }
        assert_eq!(volume_needs(json!({"local": {"path": "/data"}})), []);
    }
}

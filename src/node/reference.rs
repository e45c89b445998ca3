//! What a pod needs from the API server in order to start.
//!
//! The references are those of Kubernetes' `VisitPodSecretNames`, `VisitPodConfigmapNames` and
//! `VisitPVSecretNames`, which also decide what a node is allowed to read.

use std::fmt;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Pod;
use crate::api::object::{self, items, split_key};
use crate::api::path::{Resource, Target};
use crate::auth::{Auth, Tokens};
use crate::cache::{Cache, persisted};
use crate::certs;

/// Messages show these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    ConfigMap,
    Secret,
    PersistentVolumeClaim,
    PersistentVolume,
    VolumeAttachment,
    CSIDriver,
    RuntimeClass,
    /// Or all those of a signer.
    ClusterTrustBundle,
    ResourceClaim,
}

/// In the order of [`Kind`], with the API version and the resource.
const KINDS: [(Kind, &str, &str); 9] = [
    (Kind::ConfigMap, "v1", "configmaps"),
    (Kind::Secret, "v1", "secrets"),
    (Kind::PersistentVolumeClaim, "v1", "persistentvolumeclaims"),
    (Kind::PersistentVolume, "v1", "persistentvolumes"),
    (Kind::VolumeAttachment, STORAGE, "volumeattachments"),
    (Kind::CSIDriver, STORAGE, "csidrivers"),
    (Kind::RuntimeClass, "node.k8s.io/v1", "runtimeclasses"),
    (
        Kind::ClusterTrustBundle,
        "certificates.k8s.io/v1beta1",
        "clustertrustbundles",
    ),
    (Kind::ResourceClaim, "resource.k8s.io/v1", "resourceclaims"),
];
const STORAGE: &str = "storage.k8s.io/v1";

/// Volume plugins whose `secretRef` names a Secret that kubelet reads.
const PLUGINS_WITH_SECRET_REF: &str = "cephfs cinder flexVolume iscsi rbd scaleIO storageos";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reference {
    /// With the object's key.
    Object(Kind, Arc<str>),
    Token(Arc<Token>),
}

/// A service account token that a pod mounts, or that its CSI driver is given.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token {
    pub namespace: String,
    pub service_account: String,
    pub pod_uid: String,
    /// Empty for the API server's own.
    pub audiences: Vec<String>,
    pub pod_name: String,
}

impl Token {
    /// The key under which kubelet's request for it is kept.
    pub fn key(&self) -> String {
        let (namespace, account) = (&self.namespace, &self.service_account);
        Tokens::key(namespace, account, &self.pod_uid, &self.audiences)
    }

    /// The TokenRequest that asks for it.
    pub fn request(&self, lifetime_seconds: u64) -> Value {
        json!({
            "kind": "TokenRequest", "apiVersion": "authentication.k8s.io/v1",
            "spec": {
                "audiences": self.audiences,
                "expirationSeconds": lifetime_seconds,
                "boundObjectRef": {"kind": "Pod", "apiVersion": "v1", "name": self.pod_name, "uid": self.pod_uid},
            },
        })
    }

    /// Returns once what the API server `issued` is on flash.
    pub async fn record(&self, auth: &Auth, issued: String) {
        let (namespace, account) = (&self.namespace, &self.service_account);
        (auth.record_token(namespace, account, &self.pod_uid, &self.audiences, issued)).await;
    }
}

impl Reference {
    pub fn object(kind: Kind, namespace: &str, name: &str) -> Self {
        Self::Object(kind, object::key(namespace, name).into())
    }

    pub fn token_of(pod: &Pod, audience: &Value) -> Self {
        let (namespace, name) = split_key(&pod.key);
        Self::Token(Arc::new(Token {
            namespace: namespace.into(),
            service_account: pod.user.rsplit(':').next().unwrap_or_default().into(),
            pod_uid: pod.uid.clone(),
            audiences: Tokens::audiences(text(audience).unwrap_or_default()),
            pod_name: name.into(),
        }))
    }

    pub(super) fn to(object: &Target) -> Option<Self> {
        let (kind, ..) = KINDS.iter().find(|it| it.2 == &*object.resource.plural)?;
        Some(Self::object(*kind, &object.namespace, &object.name))
    }

    pub fn is(&self, kind: Kind) -> bool {
        matches!(self, Self::Object(own, _) if *own == kind)
    }

    pub fn token(&self) -> Option<&Arc<Token>> {
        match self {
            Self::Token(token) => Some(token),
            Self::Object(..) => None,
        }
    }

    /// `None` for a token.
    pub fn target(&self) -> Option<(Kind, Target)> {
        let Self::Object(kind, key) = self else {
            return None;
        };
        let (namespace, name) = match kind {
            _ if kind.is_namespaced() => split_key(key),
            _ => ("", &**key),
        };
        Some((*kind, kind.target(namespace, name)))
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Object(kind, key) => write!(f, "{kind:?} {key}"),
            Self::Token(token) => {
                write!(f, "the token of pod {}/{}", token.namespace, token.pod_name)?;
                (token.audiences.iter()).try_for_each(|audience| write!(f, " for {audience:?}"))
            }
        }
    }
}

impl Kind {
    fn is_namespaced(self) -> bool {
        matches!(
            self,
            Self::ConfigMap | Self::Secret | Self::PersistentVolumeClaim | Self::ResourceClaim
        )
    }

    /// Whether kubelet lists all objects of this kind, which are then pinned as one.
    pub(super) fn is_listed_whole(self) -> bool {
        matches!(
            self,
            Self::CSIDriver | Self::RuntimeClass | Self::ClusterTrustBundle
        )
    }

    pub fn target(self, namespace: &str, name: &str) -> Target {
        let (_, api_version, plural) = KINDS[self as usize];
        Target::new(Resource::new(api_version, plural), namespace, name)
    }

    /// What an object of this kind makes `node` read: a bound claim its volume, and that its Secrets,
    /// attachment and driver. The last two may rightly be absent.
    pub fn references(self, json: &[u8], node: &str) -> serde_json::Result<Vec<Reference>> {
        #[derive(Deserialize)]
        struct Object {
            spec: Value,
        }
        let spec = || serde_json::from_slice(json).map(|Object { spec }| spec);
        let volume = |name| Reference::object(Kind::PersistentVolume, "", name);
        Ok(match self {
            Self::PersistentVolumeClaim => Vec::from_iter(text(&spec()?["volumeName"]).map(volume)),
            Self::PersistentVolume => of_volume(&spec()?, node),
            _ => Vec::new(),
        })
    }

    /// The same, less the attachment if the stored CSIDriver says that there is none.
    pub async fn edges(
        self,
        json: &[u8],
        node: &str,
        cache: &Cache,
    ) -> serde_json::Result<Vec<Reference>> {
        let mut edges = self.references(json, node)?;
        let driver = edges.iter().find(|edge| edge.is(Self::CSIDriver));
        if let Some((_, driver)) = driver.and_then(Reference::target)
            && let Ok(Some(driver)) = persisted::object(cache, &driver).await
            && let Ok(driver) = serde_json::from_slice::<Value>(&driver)
            && driver["spec"]["attachRequired"] == false
        {
            edges.retain(|edge| !edge.is(Self::VolumeAttachment));
        }
        Ok(edges)
    }
}

fn of_volume(spec: &Value, node: &str) -> Vec<Reference> {
    let secret = |namespace: &Value, name: &Value| {
        let namespace = text(namespace).or(text(&spec["claimRef"]["namespace"]))?;
        Some(Reference::object(Kind::Secret, namespace, text(name)?))
    };
    let (csi, azure) = (&spec["csi"], &spec["azureFile"]);
    let of_csi = ["Stage", "Publish", "Expand"].map(|step| &csi[format!("node{step}SecretRef")]);
    let mut references: Vec<_> = (PLUGINS_WITH_SECRET_REF.split(' '))
        .map(|plugin| &spec[plugin]["secretRef"])
        .chain(of_csi)
        .filter_map(|reference| secret(&reference["namespace"], &reference["name"]))
        .chain(secret(&azure["secretNamespace"], &azure["secretName"]))
        .collect();
    if let (Some(driver), Some(handle)) = (text(&csi["driver"]), text(&csi["volumeHandle"])) {
        // As in kubelet's `getAttachmentName`.
        let digest = certs::sha256([handle, driver, node].concat().as_bytes());
        references.extend([
            Reference::object(Kind::VolumeAttachment, "", &format!("csi-{digest}")),
            Reference::object(Kind::CSIDriver, "", driver),
        ]);
    }
    references.sort_unstable();
    references.dedup();
    references
}

/// What a pod's spec names, sorted. Each is optional if every mention of it is.
pub(super) fn of_pod(pod: &Pod, spec: &Value, status: &Value) -> Vec<(Reference, bool)> {
    let found = Vec::new();
    let mut visitor = Visitor { pod, spec, found };
    visitor.spec();
    // One that is made from a template is named in the status.
    for claim in items(spec, "/resourceClaims").chain(items(status, "/resourceClaimStatuses")) {
        visitor.add(Kind::ResourceClaim, &claim["resourceClaimName"], false);
    }
    visitor.found.sort_unstable();
    visitor.found.dedup_by(|later, first| later.0 == first.0);
    visitor.found.shrink_to_fit();
    visitor.found
}

struct Visitor<'a> {
    pod: &'a Pod,
    spec: &'a Value,
    found: Vec<(Reference, bool)>,
}

impl Visitor<'_> {
    fn spec(&mut self) {
        let spec = self.spec;
        let kinds = ["/initContainers", "/containers", "/ephemeralContainers"];
        for container in kinds.into_iter().flat_map(|kind| items(spec, kind)) {
            for source in items(container, "/envFrom") {
                self.sources(&source["configMapRef"], &source["secretRef"]);
            }
            for source in items(container, "/env").map(|variable| &variable["valueFrom"]) {
                self.sources(&source["configMapKeyRef"], &source["secretKeyRef"]);
            }
        }
        items(spec, "/volumes").for_each(|volume| self.volume(volume));
        // kubelet only warns of a missing pull secret: the image may be public, or already here.
        for reference in items(spec, "/imagePullSecrets") {
            self.add(Kind::Secret, &reference["name"], true);
        }
        self.add(Kind::RuntimeClass, &spec["runtimeClassName"], false);
    }

    fn volume(&mut self, volume: &Value) {
        let (secret, csi) = (&volume["secret"], &volume["csi"]);
        self.sources(&volume["configMap"], &Value::Null);
        let optional = secret["optional"] == true;
        self.add(Kind::Secret, &secret["secretName"], optional);
        self.add(Kind::Secret, &volume["azureFile"]["secretName"], false);
        self.add(Kind::Secret, &csi["nodePublishSecretRef"]["name"], false);
        self.add(Kind::CSIDriver, &csi["driver"], false);
        for plugin in PLUGINS_WITH_SECRET_REF.split(' ') {
            self.add(Kind::Secret, &volume[plugin]["secretRef"]["name"], false);
        }
        for source in items(volume, "/projected/sources") {
            self.sources(&source["configMap"], &source["secret"]);
            self.token(&source["serviceAccountToken"]);
            let bundle = &source["clusterTrustBundle"];
            self.add(
                Kind::ClusterTrustBundle,
                &bundle["name"],
                bundle["optional"] == true,
            );
            self.add(Kind::ClusterTrustBundle, &bundle["signerName"], true);
        }
        let claim = match text(&volume["name"]).filter(|_| volume["ephemeral"].is_object()) {
            Some(name) => &format!("{}-{name}", split_key(&self.pod.key).1).into(),
            None => &volume["persistentVolumeClaim"]["claimName"],
        };
        self.add(Kind::PersistentVolumeClaim, claim, false);
    }

    fn sources(&mut self, config_map: &Value, secret: &Value) {
        for (kind, source) in [(Kind::ConfigMap, config_map), (Kind::Secret, secret)] {
            self.add(kind, &source["name"], source["optional"] == true);
        }
    }

    fn token(&mut self, projection: &Value) {
        if projection.is_object() {
            self.found.push((
                Reference::token_of(self.pod, &projection["audience"]),
                false,
            ));
        }
    }

    fn add(&mut self, kind: Kind, name: &Value, optional: bool) {
        let namespace = match kind.is_namespaced() {
            true => split_key(&self.pod.key).0,
            false => "",
        };
        let reference = text(name).map(|name| Reference::object(kind, namespace, name));
        self.found.extend(reference.map(|it| (it, optional)));
    }
}

/// Kubernetes skips a reference with an empty name.
fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(spec: Value) -> Value {
        json!({"metadata": {"namespace": "ns", "name": "web", "uid": "u1"}, "spec": spec})
    }

    /// The required references, and the optional ones.
    fn needs(pod: &Value) -> (Vec<Reference>, Vec<Reference>) {
        let all = Pod::parse(pod.to_string().as_bytes()).unwrap().references;
        let pick = |optional| all.iter().filter(move |it| it.1 == optional);
        let pick = |optional| pick(optional).map(|it| it.0.clone()).collect();
        (pick(false), pick(true))
    }

    fn secret(name: &str) -> Reference {
        Reference::object(Kind::Secret, "ns", name)
    }

    fn config_map(name: &str) -> Reference {
        Reference::object(Kind::ConfigMap, "ns", name)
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
        let required = [
            "ConfigMap ns/kube-root-ca.crt",
            "Secret ns/s",
            "PersistentVolumeClaim ns/data",
            "PersistentVolumeClaim ns/web-scratch",
            "CSIDriver vault",
            "RuntimeClass kata",
            "the token of pod ns/web",
            "the token of pod ns/web for \"broker\"",
        ];
        let (found, optional) = needs(&pod);
        let names: Vec<_> = found.iter().map(ToString::to_string).collect();
        assert_eq!(names, required);
        assert_eq!(optional, []);
        let key = found[7].token().unwrap().key();
        assert_eq!(key, r#"["u1","ns","app",["broker"]]"#);
        for object in &found[..6] {
            assert_eq!(Reference::to(&object.target().unwrap().1).unwrap(), *object);
        }
    }

    #[test]
    fn a_reference_is_optional_only_if_every_mention_is() {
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
        assert!(Pod::parse(metadata_only).is_err());
        assert!(Pod::parse(br#"{"kind": "Status", "metadata": {}}"#).is_err());
    }

    #[test]
    fn a_claim_needs_its_volume_once_bound() {
        let of_claim = |json| Kind::PersistentVolumeClaim.references(json, "").unwrap();
        let volume = Reference::object(Kind::PersistentVolume, "", "pv");
        assert_eq!(of_claim(br#"{"spec": {"volumeName": "pv"}}"#), [volume]);
        assert_eq!(of_claim(br#"{"spec": {}}"#), []);
    }

    #[test]
    fn a_csi_volume_needs_its_attachment_its_driver_and_only_the_nodes_secrets() {
        let reference = |name| json!({"namespace": "ns", "name": name});
        let spec = json!({"csi": {
            "driver": "disk.example", "volumeHandle": "vol-1",
            "controllerPublishSecretRef": reference("controller"),
            "controllerExpandSecretRef": reference("controller"),
            "nodeExpandSecretRef": reference("expand"),
            "nodePublishSecretRef": reference("publish"),
            "nodeStageSecretRef": reference("stage"),
        }});
        // printf vol-1disk.exampleedge-1 | sha256sum
        let name = "csi-806706d0c51f34d6e47c3dc520238a2a7660a2d18480c2322e7dc37a2ff99806";
        let expected = [
            secret("expand"),
            secret("publish"),
            secret("stage"),
            Reference::object(Kind::VolumeAttachment, "", name),
            Reference::object(Kind::CSIDriver, "", "disk.example"),
        ];
        assert_eq!(of_volume(&spec, "edge-1"), expected);
    }

    #[test]
    fn a_volumes_secret_is_in_the_claims_namespace_unless_it_names_one() {
        let (here, elsewhere) = (json!({"namespace": "ns"}), json!({"namespace": "other"}));
        for spec in [
            json!({"claimRef": here, "iscsi": {"secretRef": {"name": "s"}}}),
            json!({"claimRef": here, "azureFile": {"secretName": "s"}}),
            json!({"claimRef": elsewhere, "rbd": {"secretRef": {"namespace": "ns", "name": "s"}}}),
        ] {
            assert_eq!(of_volume(&spec, "edge-1"), [secret("s")]);
        }
        let local = json!({"local": {"path": "/data"}});
        assert_eq!(of_volume(&local, "edge-1"), []);
    }
}

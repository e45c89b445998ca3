//! The pods that the suite builds, and what may befall them. Each marks its start in a directory on the node.

use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;
use serde_json::{Value, json};

use super::registry::{HOST, LOGIN};
use crate::harness::lab::Lab;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Feature {
    ConfigMap,
    Secret,
    AbsentOptionalSecret,
    EnvFrom,
    EmptyDir,
    TokenWithAudience,
    InitContainer,
    Sidecar,
    HostNetwork,
    LocalVolume,
    NodeSelector,
    NodeAffinity,
    Requests,
    PrivateImage,
    Device,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    None,
    PullsAlways,
    ImageRemoved,
    ImageNeverPulled,
    SelectorLabelRemoved,
    AffinityLabelRemoved,
    VolumeLabelRemoved,
    PullSecretDeleted,
    PullSecretMadeAnew,
    PullSecretMadeAnewWithAnotherLogin,
    PullSecretChanged,
    ConfigMapDeleted,
    CutInMidRollout,
    NeverRestarts,
}

const FEATURES: [Feature; 15] = {
    use Feature::*;
    [
        ConfigMap,
        Secret,
        AbsentOptionalSecret,
        EnvFrom,
        EmptyDir,
        TokenWithAudience,
        InitContainer,
        Sidecar,
        HostNetwork,
        LocalVolume,
        NodeSelector,
        NodeAffinity,
        Requests,
        PrivateImage,
        Device,
    ]
};

/// Each with the feature that it needs.
const MISHAPS: [(Mishap, Option<Feature>); 13] = {
    use Mishap::*;
    [
        (PullsAlways, Some(Feature::PrivateImage)),
        (ImageRemoved, Some(Feature::PrivateImage)),
        (ImageNeverPulled, Option::None),
        (SelectorLabelRemoved, Some(Feature::NodeSelector)),
        (AffinityLabelRemoved, Some(Feature::NodeAffinity)),
        (VolumeLabelRemoved, Some(Feature::LocalVolume)),
        (PullSecretDeleted, Some(Feature::PrivateImage)),
        (PullSecretMadeAnew, Some(Feature::PrivateImage)),
        (
            PullSecretMadeAnewWithAnotherLogin,
            Some(Feature::PrivateImage),
        ),
        (PullSecretChanged, Some(Feature::PrivateImage)),
        (ConfigMapDeleted, Some(Feature::ConfigMap)),
        (CutInMidRollout, Option::None),
        (NeverRestarts, Option::None),
    ]
};

/// Its objects and the Node's labels for it are all named after it.
#[derive(Debug)]
pub struct Case {
    pub name: String,
    pub kind: &'static str,
    pub features: Vec<Feature>,
    pub mishap: Mishap,
}

impl Case {
    /// The first of a node's cases go through the mishaps, and most others have none.
    pub fn generate(index: usize, rng: &mut Rng) -> Self {
        let chosen = if index < MISHAPS.len() {
            index
        } else {
            rng.usize(..4 * MISHAPS.len())
        };
        let (mishap, needed) = MISHAPS.get(chosen).copied().unwrap_or((Mishap::None, None));
        let kinds: &[_] = match mishap {
            Mishap::NeverRestarts => &["Pod"],
            // These make no successor while the old pod is there.
            Mishap::CutInMidRollout => &["DaemonSet", "StatefulSet"],
            // A DaemonSet would delete its pod.
            Mishap::SelectorLabelRemoved | Mishap::AffinityLabelRemoved => {
                &["Pod", "Deployment", "StatefulSet"]
            }
            _ => &["Pod", "Deployment", "DaemonSet", "StatefulSet"],
        };
        let features = FEATURES
            .into_iter()
            .filter(|it| Some(*it) == needed || rng.u8(..4) == 0)
            .collect();
        Self {
            name: format!("case-{index:03}"),
            kind: rng.choice(kinds).unwrap(),
            features,
            mishap,
        }
    }

    pub fn create(&self, lab: &Lab) {
        let name = &self.name;
        let mut objects = vec![
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"A": "a"}}),
            self.pull_secret(LOGIN),
        ];
        let mut spec = json!({
            "terminationGracePeriodSeconds": 1, "initContainers": [], "containers": [container("main", "sleep 9999999")],
            "volumes": [{"name": "started", "hostPath": {"path": "/var/lib/started", "type": "DirectoryOrCreate"}}],
        });
        spec["containers"][0]["command"][2] =
            format!("touch /started/{name}; exec sleep 9999999").into();
        spec["containers"][0]["volumeMounts"] =
            json!([{"name": "started", "mountPath": "/started"}]);
        for feature in &self.features {
            self.add(*feature, &mut spec, &mut objects);
        }
        match self.mishap {
            Mishap::PullsAlways => spec["containers"][0]["imagePullPolicy"] = "Always".into(),
            Mishap::ImageNeverPulled => {
                spec["containers"][0]["image"] = format!("localhost/{name}:1").into()
            }
            Mishap::CutInMidRollout => spec["terminationGracePeriodSeconds"] = 3600.into(),
            Mishap::NeverRestarts => spec["restartPolicy"] = "Never".into(),
            _ => {}
        }
        let labels = json!({"case": name});
        let (version, mut spec) = match self.kind {
            "Pod" => ("v1", spec),
            _ => (
                "apps/v1",
                json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}),
            ),
        };
        if self.kind == "StatefulSet" {
            spec["serviceName"] = name.as_str().into();
        }
        objects.push(json!({"apiVersion": version, "kind": self.kind, "metadata": {"name": name, "labels": labels}, "spec": spec}));
        lab.write_on_node(&format!("data/{name}/file"), "");
        lab.kubectl(&format!(
            "label node edge-1 {name}-selector= {name}-affinity= {name}-volume="
        ));
        lab.create(&objects);
    }

    /// Once its pod runs.
    pub fn strike(&self, lab: &Lab) {
        let name = &self.name;
        let unlabel = |what: &str| drop(lab.kubectl(&format!("label node edge-1 {name}-{what}-")));
        let delete = |kind: &str| drop(lab.kubectl(&format!("delete {kind} {name}")));
        match self.mishap {
            Mishap::ImageRemoved => drop(lab.run(&[
                "node",
                "ctr",
                "-n",
                "k8s.io",
                "images",
                "rm",
                &self.private_image(),
            ])),
            Mishap::SelectorLabelRemoved => unlabel("selector"),
            Mishap::AffinityLabelRemoved => unlabel("affinity"),
            Mishap::VolumeLabelRemoved => unlabel("volume"),
            Mishap::PullSecretDeleted => delete("secret"),
            Mishap::PullSecretMadeAnew => {
                delete("secret");
                lab.create(&[self.pull_secret(LOGIN)]);
            }
            Mishap::PullSecretMadeAnewWithAnotherLogin => {
                delete("secret");
                lab.create(&[self.pull_secret("another:login")]);
            }
            Mishap::PullSecretChanged => {
                let patch = json!({"data": self.pull_secret("another:login")["data"]});
                lab.kubectl(&format!("patch secret {name} -p {patch}"));
            }
            Mishap::ConfigMapDeleted => delete("configmap"),
            Mishap::CutInMidRollout => {
                drop(lab.kubectl(&format!("rollout restart {}/{name}", self.kind)))
            }
            Mishap::None
            | Mishap::PullsAlways
            | Mishap::ImageNeverPulled
            | Mishap::NeverRestarts => {}
        }
    }

    fn add(&self, feature: Feature, spec: &mut Value, objects: &mut Vec<Value>) {
        let name = &self.name;
        let push = |list: &mut Value, item: Value| list.as_array_mut().unwrap().push(item);
        let mut mount = |mut volume: Value| {
            let id = format!("{feature:?}").to_lowercase();
            push(
                &mut spec["containers"][0]["volumeMounts"],
                json!({"name": id, "mountPath": format!("/{id}")}),
            );
            volume["name"] = id.into();
            push(&mut spec["volumes"], volume);
        };
        let labelled = |what: &str| json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": format!("{name}-{what}"), "operator": "Exists"}]}]});
        match feature {
            Feature::ConfigMap => mount(json!({"configMap": {"name": name}})),
            Feature::Secret => mount(json!({"secret": {"secretName": name}})),
            Feature::AbsentOptionalSecret => {
                mount(json!({"secret": {"secretName": "absent", "optional": true}}))
            }
            Feature::EmptyDir => mount(json!({"emptyDir": {}})),
            Feature::TokenWithAudience => mount(
                json!({"projected": {"sources": [{"serviceAccountToken": {"path": "t", "audience": "vault"}}]}}),
            ),
            Feature::LocalVolume => {
                mount(json!({"persistentVolumeClaim": {"claimName": name}}));
                let (modes, size) = (["ReadWriteOnce"], json!({"storage": "1Mi"}));
                let volume = json!({
                    "accessModes": modes, "capacity": size, "claimRef": {"namespace": "default", "name": name},
                    "local": {"path": format!("/var/lib/data/{name}")}, "nodeAffinity": {"required": labelled("volume")},
                });
                let claim = json!({"accessModes": modes, "resources": {"requests": size}});
                let object = |(kind, spec)| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
                objects.extend(
                    [
                        ("PersistentVolumeClaim", claim),
                        ("PersistentVolume", volume),
                    ]
                    .map(object),
                );
            }
            Feature::EnvFrom => {
                spec["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": name}}])
            }
            Feature::InitContainer => push(&mut spec["initContainers"], container("init", "true")),
            Feature::Sidecar => {
                let mut sidecar = container("sidecar", "trap exit TERM; sleep 9999999 & wait");
                sidecar["restartPolicy"] = "Always".into();
                push(&mut spec["initContainers"], sidecar);
            }
            Feature::HostNetwork => spec["hostNetwork"] = true.into(),
            Feature::NodeSelector => spec["nodeSelector"] = json!({format!("{name}-selector"): ""}),
            Feature::NodeAffinity => {
                spec["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": labelled("affinity")}})
            }
            Feature::Requests => {
                spec["containers"][0]["resources"]["requests"] =
                    json!({"cpu": "10m", "memory": "16Mi"})
            }
            Feature::Device => {
                spec["containers"][0]["resources"]["limits"] = json!({"devices.test/camera": 1})
            }
            Feature::PrivateImage => {
                spec["containers"][0]["image"] = self.private_image().into();
                spec["imagePullSecrets"] = json!([{"name": name}]);
            }
        }
    }

    fn private_image(&self) -> String {
        format!("{HOST}/private/{}:1", self.name)
    }

    fn pull_secret(&self, login: &str) -> Value {
        let file = json!({"auths": {HOST: {"auth": BASE64_STANDARD.encode(login)}}});
        json!({
            "apiVersion": "v1", "kind": "Secret", "metadata": {"name": self.name}, "type": "kubernetes.io/dockerconfigjson",
            "data": {".dockerconfigjson": BASE64_STANDARD.encode(file.to_string())},
        })
    }
}

fn container(name: &str, script: &str) -> Value {
    json!({"name": name, "image": "localhost/busybox:lab", "command": ["sh", "-c", script]})
}

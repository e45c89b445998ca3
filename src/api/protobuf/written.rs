//! Further kinds that clients write as protobuf, and that a rule for offline writes must read.
//! `schema.rs` says where the numbers and names come from.

use super::schema::Type::{
    Boolean, Bytes, Integer, List, Map, MicroTime, Quantity, Struct, Text, Time, Unread,
};
use super::schema::{Kind, OBJECT_META, Schema, always, omitempty, pointer};

pub static KINDS: [Kind; 4] = [
    ("coordination.k8s.io/v1", "Lease", LEASE),
    ("v1", "ConfigMap", CONFIG_MAP),
    ("v1", "Secret", SECRET),
    ("v1", "Pod", POD),
];

const LEASE: Schema = &[
    always(1, "metadata", Struct(OBJECT_META)),
    always(2, "spec", Struct(LEASE_SPEC)),
];

const LEASE_SPEC: Schema = &[
    pointer(1, "holderIdentity", Text),
    pointer(2, "leaseDurationSeconds", Integer),
    pointer(3, "acquireTime", MicroTime),
    pointer(4, "renewTime", MicroTime),
    pointer(5, "leaseTransitions", Integer),
    pointer(6, "strategy", Text),
    pointer(7, "preferredHolder", Text),
];

const CONFIG_MAP: Schema = &[
    always(1, "metadata", Struct(OBJECT_META)),
    pointer(4, "immutable", Boolean),
    omitempty(2, "data", Map(&Text)),
    omitempty(3, "binaryData", Map(&Bytes)),
];

const SECRET: Schema = &[
    always(1, "metadata", Struct(OBJECT_META)),
    pointer(5, "immutable", Boolean),
    omitempty(2, "data", Map(&Bytes)),
    omitempty(4, "stringData", Map(&Text)),
    omitempty(3, "type", Text),
];

/// For an update of its status, in which the server ignores the spec.
const POD: Schema = &[
    always(1, "metadata", Struct(OBJECT_META)),
    always(2, "spec", Unread),
    always(3, "status", Struct(POD_STATUS)),
];

const POD_STATUS: Schema = &[
    omitempty(17, "observedGeneration", Integer),
    omitempty(1, "phase", Text),
    omitempty(2, "conditions", List(&Struct(POD_CONDITION))),
    omitempty(3, "message", Text),
    omitempty(4, "reason", Text),
    omitempty(11, "nominatedNodeName", Text),
    omitempty(5, "hostIP", Text),
    omitempty(16, "hostIPs", List(&Struct(IP))),
    omitempty(6, "podIP", Text),
    omitempty(12, "podIPs", List(&Struct(IP))),
    pointer(7, "startTime", Time),
    omitempty(10, "initContainerStatuses", CONTAINERS),
    omitempty(8, "containerStatuses", CONTAINERS),
    omitempty(9, "qosClass", Text),
    omitempty(13, "ephemeralContainerStatuses", CONTAINERS),
    omitempty(14, "resize", Text),
    omitempty(15, "resourceClaimStatuses", List(&Struct(CLAIM_STATUS))),
    omitempty(19, "allocatedResources", Map(&Quantity)),
    pointer(20, "resources", Struct(RESOURCES)),
];

const POD_CONDITION: Schema = &[
    always(1, "type", Text),
    omitempty(7, "observedGeneration", Integer),
    always(2, "status", Text),
    always(3, "lastProbeTime", Time),
    always(4, "lastTransitionTime", Time),
    omitempty(5, "reason", Text),
    omitempty(6, "message", Text),
];

const IP: Schema = &[always(1, "ip", Text)];

const CLAIM_STATUS: Schema = &[
    always(1, "name", Text),
    pointer(2, "resourceClaimName", Text),
];

const CONTAINERS: super::schema::Type = List(&Struct(CONTAINER_STATUS));

const CONTAINER_STATUS: Schema = &[
    always(1, "name", Text),
    always(2, "state", Struct(STATE)),
    always(3, "lastState", Struct(STATE)),
    always(4, "ready", Boolean),
    always(5, "restartCount", Integer),
    always(6, "image", Text),
    always(7, "imageID", Text),
    omitempty(8, "containerID", Text),
    pointer(9, "started", Boolean),
    omitempty(10, "allocatedResources", Map(&Quantity)),
    pointer(11, "resources", Struct(RESOURCES)),
    omitempty(12, "volumeMounts", List(&Struct(VOLUME_MOUNT))),
    pointer(13, "user", Struct(USER)),
    omitempty(14, "allocatedResourcesStatus", List(&Struct(DEVICES))),
    pointer(15, "stopSignal", Text),
];

const STATE: Schema = &[
    pointer(1, "waiting", Struct(WAITING)),
    pointer(2, "running", Struct(RUNNING)),
    pointer(3, "terminated", Struct(TERMINATED)),
];

const WAITING: Schema = &[omitempty(1, "reason", Text), omitempty(2, "message", Text)];

const RUNNING: Schema = &[always(1, "startedAt", Time)];

const TERMINATED: Schema = &[
    always(1, "exitCode", Integer),
    omitempty(2, "signal", Integer),
    omitempty(3, "reason", Text),
    omitempty(4, "message", Text),
    always(5, "startedAt", Time),
    always(6, "finishedAt", Time),
    omitempty(7, "containerID", Text),
];

const RESOURCES: Schema = &[
    omitempty(1, "limits", Map(&Quantity)),
    omitempty(2, "requests", Map(&Quantity)),
    omitempty(3, "claims", List(&Struct(CLAIM))),
];

const CLAIM: Schema = &[always(1, "name", Text), omitempty(2, "request", Text)];

const VOLUME_MOUNT: Schema = &[
    always(1, "name", Text),
    always(2, "mountPath", Text),
    omitempty(3, "readOnly", Boolean),
    pointer(4, "recursiveReadOnly", Text),
];

const USER: Schema = &[pointer(1, "linux", Struct(LINUX_USER))];

const LINUX_USER: Schema = &[
    always(1, "uid", Integer),
    always(2, "gid", Integer),
    omitempty(3, "supplementalGroups", List(&Integer)),
];

const DEVICES: Schema = &[
    always(1, "name", Text),
    omitempty(2, "resources", List(&Struct(DEVICE_HEALTH))),
];

const DEVICE_HEALTH: Schema = &[always(1, "resourceID", Text), omitempty(2, "health", Text)];

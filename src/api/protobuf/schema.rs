//! The kinds that can be transcoded, with every field that Kubernetes 1.34 gives them, and a few newer.
//!
//! Numbers are those of `generated.proto` in k8s.io/api and k8s.io/apimachinery. Names, their order
//! and what is left out follow the Go structs in `types.go`.

use Type::{Boolean, IntOrString, Integer, Json, List, Map, Quantity, Struct, Text, Time};

pub type Schema = &'static [Field];

pub struct Field {
    pub number: u8,
    pub name: &'static str,
    pub holds: Type,
    pub omitted: Omitted,
}

pub enum Type {
    Text,
    Integer,
    Boolean,
    Time,
    IntOrString,
    Quantity,
    /// `FieldsV1`, which is JSON in either encoding.
    Json,
    MicroTime,
    Bytes,
    /// It is left out.
    Unread,
    Struct(Schema),
    List(&'static Type),
    /// From strings.
    Map(&'static Type),
}

/// When Go leaves a field out of the JSON.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Omitted {
    /// It lacks `omitempty`, or is a struct, on which that has no effect.
    Never,
    /// A value with `omitempty`. It is on the wire even if it is empty.
    IfEmpty,
    /// A pointer with `omitempty`. It is on the wire unless it is nil.
    IfNil,
}

pub const fn always(number: u8, name: &'static str, holds: Type) -> Field {
    field(number, name, holds, Omitted::Never)
}

pub const fn omitempty(number: u8, name: &'static str, holds: Type) -> Field {
    field(number, name, holds, Omitted::IfEmpty)
}

pub const fn pointer(number: u8, name: &'static str, holds: Type) -> Field {
    field(number, name, holds, Omitted::IfNil)
}

const fn field(number: u8, name: &'static str, holds: Type, omitted: Omitted) -> Field {
    Field {
        number,
        name,
        holds,
        omitted,
    }
}

/// An `apiVersion` and a `kind`, with their schema.
pub type Kind = (&'static str, &'static str, Schema);

pub static KINDS: [Kind; 6] = [
    ("v1", "Service", SERVICE),
    ("discovery.k8s.io/v1", "EndpointSlice", ENDPOINT_SLICE),
    ("v1", "Node", NODE),
    ("v1", "Status", STATUS),
    ("storage.k8s.io/v1", "CSINode", CSI_NODE),
    ("v1", "Event", EVENT),
];

const SERVICE: Schema = &[
    always(1, "metadata", Struct(OBJECT_META)),
    always(2, "spec", Struct(SERVICE_SPEC)),
    always(3, "status", Struct(SERVICE_STATUS)),
];

const SERVICE_SPEC: Schema = &[
    omitempty(1, "ports", List(&Struct(SERVICE_PORT))),
    omitempty(2, "selector", Map(&Text)),
    omitempty(3, "clusterIP", Text),
    omitempty(18, "clusterIPs", List(&Text)),
    omitempty(4, "type", Text),
    omitempty(5, "externalIPs", List(&Text)),
    omitempty(7, "sessionAffinity", Text),
    omitempty(8, "loadBalancerIP", Text),
    omitempty(9, "loadBalancerSourceRanges", List(&Text)),
    omitempty(10, "externalName", Text),
    omitempty(11, "externalTrafficPolicy", Text),
    omitempty(12, "healthCheckNodePort", Integer),
    omitempty(13, "publishNotReadyAddresses", Boolean),
    pointer(14, "sessionAffinityConfig", Struct(SESSION_AFFINITY_CONFIG)),
    omitempty(19, "ipFamilies", List(&Text)),
    pointer(17, "ipFamilyPolicy", Text),
    pointer(20, "allocateLoadBalancerNodePorts", Boolean),
    pointer(21, "loadBalancerClass", Text),
    pointer(22, "internalTrafficPolicy", Text),
    pointer(23, "trafficDistribution", Text),
];

const SERVICE_PORT: Schema = &[
    omitempty(1, "name", Text),
    omitempty(2, "protocol", Text),
    pointer(6, "appProtocol", Text),
    always(3, "port", Integer),
    always(4, "targetPort", IntOrString),
    omitempty(5, "nodePort", Integer),
];

const SESSION_AFFINITY_CONFIG: Schema = &[pointer(1, "clientIP", Struct(CLIENT_IP_CONFIG))];

const CLIENT_IP_CONFIG: Schema = &[pointer(1, "timeoutSeconds", Integer)];

const SERVICE_STATUS: Schema = &[
    always(1, "loadBalancer", Struct(LOAD_BALANCER_STATUS)),
    omitempty(2, "conditions", List(&Struct(CONDITION))),
];

const LOAD_BALANCER_STATUS: Schema = &[omitempty(
    1,
    "ingress",
    List(&Struct(LOAD_BALANCER_INGRESS)),
)];

const LOAD_BALANCER_INGRESS: Schema = &[
    omitempty(1, "ip", Text),
    omitempty(2, "hostname", Text),
    pointer(3, "ipMode", Text),
    omitempty(4, "ports", List(&Struct(PORT_STATUS))),
];

const PORT_STATUS: Schema = &[
    always(1, "port", Integer),
    always(2, "protocol", Text),
    pointer(3, "error", Text),
];

const ENDPOINT_SLICE: Schema = &[
    always(1, "metadata", Struct(OBJECT_META)),
    always(4, "addressType", Text),
    always(2, "endpoints", List(&Struct(ENDPOINT))),
    always(3, "ports", List(&Struct(ENDPOINT_PORT))),
];

const ENDPOINT: Schema = &[
    always(1, "addresses", List(&Text)),
    always(2, "conditions", Struct(ENDPOINT_CONDITIONS)),
    pointer(3, "hostname", Text),
    pointer(4, "targetRef", Struct(OBJECT_REFERENCE)),
    omitempty(5, "deprecatedTopology", Map(&Text)),
    pointer(6, "nodeName", Text),
    pointer(7, "zone", Text),
    pointer(8, "hints", Struct(ENDPOINT_HINTS)),
];

const ENDPOINT_CONDITIONS: Schema = &[
    pointer(1, "ready", Boolean),
    pointer(2, "serving", Boolean),
    pointer(3, "terminating", Boolean),
];

const ENDPOINT_HINTS: Schema = &[
    omitempty(1, "forZones", List(&Struct(HINT))),
    omitempty(2, "forNodes", List(&Struct(HINT))),
];

const HINT: Schema = &[always(1, "name", Text)];

const ENDPOINT_PORT: Schema = &[
    pointer(1, "name", Text),
    pointer(2, "protocol", Text),
    pointer(3, "port", Integer),
    pointer(4, "appProtocol", Text),
];

const NODE: Schema = &[
    always(1, "metadata", Struct(OBJECT_META)),
    always(2, "spec", Struct(NODE_SPEC)),
    always(3, "status", Struct(NODE_STATUS)),
];

/// `configSource` and the status's `config` are left out, since the server drops them.
const NODE_SPEC: Schema = &[
    omitempty(1, "podCIDR", Text),
    omitempty(7, "podCIDRs", List(&Text)),
    omitempty(3, "providerID", Text),
    omitempty(4, "unschedulable", Boolean),
    omitempty(5, "taints", List(&Struct(TAINT))),
    omitempty(2, "externalID", Text),
];

const TAINT: Schema = &[
    always(1, "key", Text),
    omitempty(2, "value", Text),
    always(3, "effect", Text),
    pointer(4, "timeAdded", Time),
];

const NODE_STATUS: Schema = &[
    omitempty(1, "capacity", Map(&Quantity)),
    omitempty(2, "allocatable", Map(&Quantity)),
    omitempty(3, "phase", Text),
    omitempty(4, "conditions", List(&Struct(NODE_CONDITION))),
    omitempty(5, "addresses", List(&Struct(NODE_ADDRESS))),
    always(6, "daemonEndpoints", Struct(DAEMON_ENDPOINTS)),
    always(7, "nodeInfo", Struct(NODE_SYSTEM_INFO)),
    omitempty(8, "images", List(&Struct(CONTAINER_IMAGE))),
    omitempty(9, "volumesInUse", List(&Text)),
    omitempty(10, "volumesAttached", List(&Struct(ATTACHED_VOLUME))),
    omitempty(12, "runtimeHandlers", List(&Struct(RUNTIME_HANDLER))),
    pointer(13, "features", Struct(NODE_FEATURES)),
];

const NODE_CONDITION: Schema = &[
    always(1, "type", Text),
    always(2, "status", Text),
    always(3, "lastHeartbeatTime", Time),
    always(4, "lastTransitionTime", Time),
    omitempty(5, "reason", Text),
    omitempty(6, "message", Text),
];

const NODE_ADDRESS: Schema = &[always(1, "type", Text), always(2, "address", Text)];

const DAEMON_ENDPOINTS: Schema = &[always(1, "kubeletEndpoint", Struct(DAEMON_ENDPOINT))];

const DAEMON_ENDPOINT: Schema = &[always(1, "Port", Integer)];

const NODE_SYSTEM_INFO: Schema = &[
    always(1, "machineID", Text),
    always(2, "systemUUID", Text),
    always(3, "bootID", Text),
    always(4, "kernelVersion", Text),
    always(5, "osImage", Text),
    always(6, "containerRuntimeVersion", Text),
    always(7, "kubeletVersion", Text),
    always(8, "kubeProxyVersion", Text),
    always(9, "operatingSystem", Text),
    always(10, "architecture", Text),
    pointer(11, "swap", Struct(SWAP_STATUS)),
];

const SWAP_STATUS: Schema = &[pointer(1, "capacity", Integer)];

const CONTAINER_IMAGE: Schema = &[
    always(1, "names", List(&Text)),
    omitempty(2, "sizeBytes", Integer),
];

const ATTACHED_VOLUME: Schema = &[always(1, "name", Text), always(2, "devicePath", Text)];

const RUNTIME_HANDLER: Schema = &[
    always(1, "name", Text),
    pointer(2, "features", Struct(RUNTIME_HANDLER_FEATURES)),
];

const RUNTIME_HANDLER_FEATURES: Schema = &[
    pointer(1, "recursiveReadOnlyMounts", Boolean),
    pointer(2, "userNamespaces", Boolean),
];

const NODE_FEATURES: Schema = &[pointer(1, "supplementalGroupsPolicy", Boolean)];

const CSI_NODE: Schema = &[
    always(1, "metadata", Struct(OBJECT_META)),
    always(2, "spec", Struct(CSI_NODE_SPEC)),
];

const CSI_NODE_SPEC: Schema = &[always(1, "drivers", List(&Struct(CSI_NODE_DRIVER)))];

const CSI_NODE_DRIVER: Schema = &[
    always(1, "name", Text),
    always(2, "nodeID", Text),
    always(3, "topologyKeys", List(&Text)),
    pointer(4, "allocatable", Struct(VOLUME_NODE_RESOURCES)),
];

const VOLUME_NODE_RESOURCES: Schema = &[pointer(1, "count", Integer)];

/// As kubelet writes one: it has no series, and its `eventTime` is empty.
const EVENT: Schema = &[
    always(1, "metadata", Struct(OBJECT_META)),
    always(2, "involvedObject", Struct(OBJECT_REFERENCE)),
    omitempty(3, "reason", Text),
    omitempty(4, "message", Text),
    always(5, "source", Struct(EVENT_SOURCE)),
    always(6, "firstTimestamp", Time),
    always(7, "lastTimestamp", Time),
    omitempty(8, "count", Integer),
    omitempty(9, "type", Text),
    always(10, "eventTime", Time),
    omitempty(12, "action", Text),
    pointer(13, "related", Struct(OBJECT_REFERENCE)),
    always(14, "reportingComponent", Text),
    always(15, "reportingInstance", Text),
];

const EVENT_SOURCE: Schema = &[omitempty(1, "component", Text), omitempty(2, "host", Text)];

const OBJECT_REFERENCE: Schema = &[
    omitempty(1, "kind", Text),
    omitempty(2, "namespace", Text),
    omitempty(3, "name", Text),
    omitempty(4, "uid", Text),
    omitempty(5, "apiVersion", Text),
    omitempty(6, "resourceVersion", Text),
    omitempty(7, "fieldPath", Text),
];

pub const OBJECT_META: Schema = &[
    omitempty(1, "name", Text),
    omitempty(2, "generateName", Text),
    omitempty(3, "namespace", Text),
    omitempty(4, "selfLink", Text),
    omitempty(5, "uid", Text),
    omitempty(6, "resourceVersion", Text),
    omitempty(7, "generation", Integer),
    omitempty(8, "creationTimestamp", Time),
    pointer(9, "deletionTimestamp", Time),
    pointer(10, "deletionGracePeriodSeconds", Integer),
    omitempty(11, "labels", Map(&Text)),
    omitempty(12, "annotations", Map(&Text)),
    omitempty(13, "ownerReferences", List(&Struct(OWNER_REFERENCE))),
    omitempty(14, "finalizers", List(&Text)),
    omitempty(17, "managedFields", List(&Struct(MANAGED_FIELDS_ENTRY))),
];

const OWNER_REFERENCE: Schema = &[
    always(5, "apiVersion", Text),
    always(1, "kind", Text),
    always(3, "name", Text),
    always(4, "uid", Text),
    pointer(6, "controller", Boolean),
    pointer(7, "blockOwnerDeletion", Boolean),
];

const MANAGED_FIELDS_ENTRY: Schema = &[
    omitempty(1, "manager", Text),
    omitempty(2, "operation", Text),
    omitempty(3, "apiVersion", Text),
    pointer(4, "time", Time),
    omitempty(6, "fieldsType", Text),
    pointer(7, "fieldsV1", Json),
    omitempty(8, "subresource", Text),
];

const CONDITION: Schema = &[
    always(1, "type", Text),
    always(2, "status", Text),
    omitempty(3, "observedGeneration", Integer),
    always(4, "lastTransitionTime", Time),
    always(5, "reason", Text),
    always(6, "message", Text),
];

pub const LIST_META: Schema = &[
    omitempty(1, "selfLink", Text),
    omitempty(2, "resourceVersion", Text),
    omitempty(3, "continue", Text),
    pointer(4, "remainingItemCount", Integer),
    pointer(5, "shardInfo", Struct(SHARD_INFO)),
];

const SHARD_INFO: Schema = &[always(1, "selector", Text)];

const STATUS: Schema = &[
    always(1, "metadata", Struct(LIST_META)),
    omitempty(2, "status", Text),
    omitempty(3, "message", Text),
    omitempty(4, "reason", Text),
    pointer(5, "details", Struct(STATUS_DETAILS)),
    omitempty(6, "code", Integer),
];

const STATUS_DETAILS: Schema = &[
    omitempty(1, "name", Text),
    omitempty(2, "group", Text),
    omitempty(3, "kind", Text),
    omitempty(6, "uid", Text),
    omitempty(4, "causes", List(&Struct(STATUS_CAUSE))),
    omitempty(5, "retryAfterSeconds", Integer),
];

const STATUS_CAUSE: Schema = &[
    omitempty(1, "reason", Text),
    omitempty(2, "message", Text),
    omitempty(3, "field", Text),
];

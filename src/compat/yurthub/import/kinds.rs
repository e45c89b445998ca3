//! The resources that are looked for in the cache.

use super::disk::Kind;

const STORAGE: &str = "storage.k8s.io/v1";

pub const PODS: Kind = namespaced("v1", "pods", "Pod");
pub const NODES: Kind = global("v1", "nodes", "Node");
pub const NAMESPACES: Kind = global("v1", "namespaces", "Namespace");
pub const SERVICES: Kind = namespaced("v1", "services", "Service");
pub const CONFIG_MAPS: Kind = namespaced("v1", "configmaps", "ConfigMap");
pub const SECRETS: Kind = namespaced("v1", "secrets", "Secret");
pub const CLAIMS: Kind = namespaced("v1", "persistentvolumeclaims", "PersistentVolumeClaim");
pub const VOLUMES: Kind = global("v1", "persistentvolumes", "PersistentVolume");
pub const ATTACHMENTS: Kind = global(STORAGE, "volumeattachments", "VolumeAttachment");
pub const CSI_DRIVERS: Kind = global(STORAGE, "csidrivers", "CSIDriver");
pub const CSI_NODES: Kind = global(STORAGE, "csinodes", "CSINode");
pub const RUNTIME_CLASSES: Kind = global("node.k8s.io/v1", "runtimeclasses", "RuntimeClass");
pub const LEASES: Kind = namespaced("coordination.k8s.io/v1", "leases", "Lease");
pub const SLICES: Kind = namespaced("discovery.k8s.io/v1", "endpointslices", "EndpointSlice");
pub const SERVICE_CIDRS: Kind = global("networking.k8s.io/v1", "servicecidrs", "ServiceCIDR");
pub const NODE_POOLS: Kind = global("apps.openyurt.io/v1beta2", "nodepools", "NodePool");

const fn global(api_version: &'static str, plural: &'static str, name: &'static str) -> Kind {
    Kind {
        api_version,
        plural,
        name,
        namespaced: false,
    }
}

const fn namespaced(api_version: &'static str, plural: &'static str, name: &'static str) -> Kind {
    Kind {
        namespaced: true,
        ..global(api_version, plural, name)
    }
}

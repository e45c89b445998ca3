//! Edge autonomy for Kubernetes.

//! `imagepullpolicy`: lets a container start without its registry.

use serde_json::Value;

use crate::api::object::items_mut;

pub fn pull_if_absent(pod: &mut Value) {
    for list in ["/spec/initContainers", "/spec/containers"] {
        for container in items_mut(pod, list) {
            if container["imagePullPolicy"] == "Always" {
                container["imagePullPolicy"] = "IfNotPresent".into();
            }
        }
    }
    for volume in items_mut(pod, "/spec/volumes") {
        if volume["image"]["pullPolicy"] == "Always" {
            volume["image"]["pullPolicy"] = "IfNotPresent".into();
        }
    }
}

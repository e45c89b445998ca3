//! The agent's schemas, beside the server's own.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::harness::cluster::Cluster;

#[expect(dead_code, reason = "only the names are compared")]
#[path = "../../../src/api/protobuf/schema.rs"]
mod schema;

use schema::{KINDS, LIST_META, Type};

/// Each is like `Service.spec.ports.name`.
pub type Paths = BTreeSet<String>;

pub fn known(kind: &str) -> Paths {
    fn walk(path: &str, holds: &Type, paths: &mut Paths) {
        match holds {
            Type::List(holds) => walk(path, holds, paths),
            Type::Struct(fields) => {
                for field in *fields {
                    let path = format!("{path}.{}", field.name);
                    walk(&path, &field.holds, paths);
                    paths.insert(path);
                }
            }
            _ => {}
        }
    }
    let found = KINDS.iter().find(|(_, name, _)| *name == kind);
    let mut paths = Paths::new();
    walk(
        kind,
        &Type::Struct(found.map_or(LIST_META, |found| found.2)),
        &mut paths,
    );
    paths
}

/// Adds those that an object has.
pub fn add_used(path: &str, value: &Value, paths: &mut Paths) {
    for element in value.as_array().into_iter().flatten() {
        add_used(path, element, paths);
    }
    for (name, member) in value.as_object().into_iter().flatten() {
        let path = format!("{path}.{name}");
        add_used(&path, member, paths);
        paths.insert(path);
    }
}

/// Adds those of a schema in an OpenAPI document.
fn add_published(path: &str, schema: &Value, document: &Value, paths: &mut Paths) {
    let referred = schema["$ref"]
        .as_str()
        .and_then(|to| document.pointer(&to[1..]));
    for inner in [referred, schema.get("items"), schema["allOf"].get(0)]
        .into_iter()
        .flatten()
    {
        add_published(path, inner, document, paths);
    }
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}.{name}");
        add_published(&path, property, document, paths);
        paths.insert(path);
    }
}

#[test]
fn the_schemas_have_every_field_that_the_server_publishes() {
    let cluster = Cluster::shared();
    for (group, package, kind) in [
        ("api/v1", "api.core.v1", "Service"),
        (
            "apis/discovery.k8s.io/v1",
            "api.discovery.v1",
            "EndpointSlice",
        ),
        ("api/v1", "api.core.v1", "Node"),
        ("api/v1", "apimachinery.pkg.apis.meta.v1", "Status"),
        ("api/v1", "apimachinery.pkg.apis.meta.v1", "ListMeta"),
    ] {
        let document = cluster.admin.get(&format!("/openapi/v3/{group}")).ok();
        let schema = &document["components"]["schemas"][format!("io.k8s.{package}.{kind}")];
        let mut published = Paths::new();
        add_published(kind, schema, &document, &mut published);
        assert!(published.len() >= 4, "{kind}: {published:?}");
        // These two are in the envelope.
        published.remove(&format!("{kind}.kind"));
        published.remove(&format!("{kind}.apiVersion"));
        // And these the server drops.
        let dropped = ["Node.spec.configSource", "Node.status.config"];
        published.retain(|path| !dropped.iter().any(|it| path.starts_with(it)));
        assert_eq!(&published - &known(kind), Paths::new());
    }
}

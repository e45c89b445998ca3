//! Custom resources, and the forms of an answer: full, metadata-only, Table and protobuf.

use serde_json::{Value, json};

use crate::harness::http::PROTOBUF;
use crate::harness::objects::{after, items, names};
use crate::harness::site::Site;

fn form(kind: &str) -> String {
    format!("application/json;as={kind};g=meta.k8s.io;v=v1,application/json")
}

/// A Table's rows, less the cells that tell an age.
fn rows(table: &Value) -> Vec<[&Value; 3]> {
    let rows = table["rows"].as_array().unwrap().iter();
    rows.map(|row| [&row["cells"][0], &row["cells"][1], &row["object"]])
        .collect()
}

#[test]
fn any_client_keeps_its_custom_resources_with_their_unknown_fields() {
    let mut site = Site::stock();
    let path = site.add_widgets();
    site.grant(&site.add_account("operator"));
    let operator = site.local.bearer(&site.token("operator"));
    let group = format!("{}.test/v1", site.name);
    let widget = |name: &str| {
        let spec = json!({"items": [{"kind": "nested"}], "large": 9_007_199_254_740_993_u64});
        json!({"apiVersion": group, "kind": "Widget", "metadata": {"name": name}, "spec": spec})
    };
    let listed = site.admin.post(&path, &widget("listed")).ok();
    let mut watch = operator.watch(&path, &after(&operator.get(&path).ok()));
    let watched = site.admin.post(&path, &widget("watched")).ok();
    assert_eq!(watch.expect("ADDED", "watched"), watched);

    site.restart_offline();
    let list = operator.with("user-agent", "another/1.0").get(&path).ok();
    assert_eq!(list["kind"], "WidgetList");
    assert_eq!(items(&list), [listed, watched]);
}

#[test]
fn metadata_only_answers_are_kept_apart_from_full_ones() {
    let mut site = Site::privileged();
    let path = site.path("configmaps");
    let lister = site
        .local
        .with("accept", &form("PartialObjectMetadataList"));
    let getter = site.local.with("accept", &form("PartialObjectMetadata"));
    site.set("a", "content");
    let mut watch = getter.watch(&path, &after(&lister.get(&path).ok()));
    site.set("b", "content");
    let added = watch.expect("ADDED", "b");
    assert_eq!(added["kind"], "PartialObjectMetadata");

    site.restart_offline();
    let list = lister.get(&path).ok();
    assert_eq!(list["kind"], "PartialObjectMetadataList");
    assert_eq!(list["apiVersion"], "meta.k8s.io/v1");
    assert_eq!(names(&list), ["a", "b"]);
    assert_eq!(getter.get(&site.path("configmaps/b")).ok(), added);
    site.local.get(&path).refused(503);
    site.local.get(&site.path("configmaps/a")).refused(503);
}

#[test]
fn a_table_keeps_its_columns_and_rows() {
    let mut site = Site::privileged();
    site.set("a", "");
    site.set("b", "");
    let accept = form("Table");
    let paths = [
        "configmaps",
        "configmaps/a",
        "configmaps?includeObject=Object",
        "configmaps?includeObject=None",
    ]
    .map(|rest| site.path(rest));
    let expected = paths
        .each_ref()
        .map(|path| site.direct.with("accept", &accept).get(path).ok());
    let check = |site: &Site| {
        for (path, expected) in paths.iter().zip(&expected) {
            let table = site.local.with("accept", &accept).get(path).ok();
            assert_eq!(table["kind"], "Table", "{path}");
            assert_eq!(
                table["columnDefinitions"], expected["columnDefinitions"],
                "{path}"
            );
            assert_eq!(rows(&table), rows(expected), "{path}");
        }
    };
    check(&site);
    site.reboot_offline();
    check(&site);
    site.local.get(&paths[0]).refused(503);
}

#[test]
fn a_table_can_be_watched() {
    let site = Site::privileged();
    let (path, accept) = (site.path("configmaps"), form("Table"));
    let local = site.local.with("accept", &accept);
    let from = after(&local.get(&path).ok());
    let mut ours = local.watch(&path, &from);
    let mut theirs = site.direct.with("accept", &accept).watch(&path, &from);
    site.set("a", "");
    let (ours, theirs) = (ours.change(), theirs.change());
    assert_eq!(ours["type"], "ADDED");
    assert_eq!(ours["object"]["kind"], "Table");
    assert_eq!(
        ours["object"]["columnDefinitions"],
        theirs["object"]["columnDefinitions"]
    );
    assert_eq!(rows(&ours["object"]), rows(&theirs["object"]));
}

#[test]
fn a_client_that_accepts_no_json_is_never_given_any() {
    let site = Site::privileged();
    site.set("a", "");
    let path = site.path("configmaps/a");
    site.local.get(&path).ok();
    let local = site.local.with("accept", PROTOBUF);
    let reply = local.get(&path).expect(200);
    assert_eq!(reply.headers["content-type"], PROTOBUF);
    assert_eq!(
        reply.body,
        site.direct.with("accept", PROTOBUF).get(&path).body
    );

    site.cut();
    local.get(&path).expect(503);
}

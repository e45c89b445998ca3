//! What a pod read only as it started is fetched again after the bulk file is lost.

use std::fs;

use crate::harness::http::Client;
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};
use crate::operator::named_by;
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};

#[test]
fn what_was_read_once_is_fetched_again_after_damage_online_or_at_rest() {
    let mut site = Site::stock();
    site.agent.flag("--flush-interval", "50ms");
    site.agent.start();
    site.grant(&format!("system:serviceaccount:{}:default", site.name));
    for name in ["settings", "kube-root-ca.crt"] {
        site.set(name, "");
    }
    let issued = request_token(&site, &add_pod_with_tokens(&site, "web"), "");
    let paths = [
        "/version".into(),
        "/apis/apps/v1".into(),
        site.path("configmaps/settings"),
        site.path("serviceaccounts"),
    ];
    let answers = |agent: &Client| {
        paths
            .iter()
            .all(|path| agent.bearer(token_in(&issued)).answers(path))
            && agent.answers("/api")
    };
    assert!(answers(&site.local));
    let bulk = site.agent.root.join("store/bulk.redb");
    site.await_stored(PATIENCE, answers);

    fs::remove_file(&bulk).unwrap();
    site.await_stored(PATIENCE, answers);

    // The inventory is taken as the agent comes online.
    site.cut();
    site.heal();
    site.await_stored(PATIENCE, answers);
    assert!(site.agent.terminate().success());
    fs::remove_file(&bulk).unwrap();
    site.reboot_offline();
    eventually("the pod is named", || {
        named_by(&site, "warnings", "store") == Some(vec!["web".into()])
    });
    site.heal();
    site.await_stored(PATIENCE, answers);
    eventually("nothing is missed", || {
        named_by(&site, "warnings", "store").is_none()
    });
}

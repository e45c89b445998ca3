//! Clients that read only the first certificate of `ca.crt`. `tests/node` has a real kubelet mount it.

use std::fs;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::harness::http::{Client, trusting};
use crate::harness::objects::items;
use crate::harness::site::Site;
use crate::harness::wait::eventually;

const ROOT_CA: &str = "kube-root-ca.crt";

fn site() -> Site {
    let site = Site::privileged();
    let cluster = fs::read_to_string(&site.credential.authority).unwrap();
    let root_ca = json!({"metadata": {"name": ROOT_CA}, "data": {"ca.crt": cluster}});
    site.create("configmaps", &root_ca);
    site.agent.authority();
    site
}

/// The API server gives it the usual volume. `container` has the fields of its container.
fn add_pod(site: &Site, name: &str, mut container: Value) {
    (container["name"], container["image"]) = ("main".into(), "java".into());
    let spec = json!({"automountServiceAccountToken": true, "containers": [container]});
    site.add_pod(name, spec);
}

fn report_running(site: &Site, pod: &str, since: SystemTime) {
    let at = humantime::format_rfc3339_seconds(since).to_string();
    let container = json!({
        "name": "main", "image": "java", "imageID": "", "ready": true, "restartCount": 0,
        "state": {"running": {"startedAt": at}},
    });
    let status = json!({"status": {"containerStatuses": [container]}});
    let path = site.path(&format!("pods/{pod}/status"));
    site.admin.patch(&path, &status).ok();
}

fn kubelet(site: &Site) -> Client {
    site.local.with("user-agent", "kubelet/v1.34.3")
}

/// A pod's `ca.crt`, as kubelet makes it from the ConfigMap that `source` gives it.
fn mounted(site: &Site, pod: &str, source: &Client) -> String {
    let pods = kubelet(site).get(&site.pods()).ok();
    let pod = items(&pods).iter().find(|it| it["metadata"]["name"] == pod);
    let sources = &pod.unwrap()["spec"]["volumes"][0]["projected"]["sources"];
    let maps = source.get(&site.only("configmaps", ROOT_CA)).ok();
    let mut file = None;
    for source in sources.as_array().unwrap() {
        let (source, item) = (&source["configMap"], &source["configMap"]["items"][0]);
        if source["name"] == ROOT_CA && item["path"] == "ca.crt" {
            let content = maps["items"][0]["data"][item["key"].as_str().unwrap()].as_str();
            assert!(content.is_some() || source["optional"] == true, "{source}");
            file = content.or(file);
        }
    }
    file.unwrap().into()
}

/// Whether a client in that pod gets through a handshake with the agent, and with the API server.
fn trusts(site: &Site, pod: &str) -> [bool; 2] {
    let bundle = mounted(site, pod, &kubelet(site));
    assert_eq!(bundle.matches("BEGIN CERTIFICATE").count(), 2, "{bundle}");
    let reaches = |address: SocketAddr| {
        let client = Client::new(address, Some(trusting(&bundle)));
        client.try_send("GET", "/version", &[]).is_ok()
    };
    [site.agent.secure, site.cluster.address].map(reaches)
}

const AGENT: [bool; 2] = [true, false];
const SERVER: [bool; 2] = [false, true];

#[test]
fn the_first_certificate_is_that_of_whichever_a_pod_dials() {
    let mut site = site();
    let own_host = json!([{"name": "KUBERNETES_SERVICE_HOST", "value": "api.test"}]);
    let server = site.link.url();
    add_pod(&site, "usual", json!({}));
    add_pod(&site, "own-host", json!({"env": own_host}));
    add_pod(
        &site,
        "flag",
        json!({"args": [format!("--master={server}")]}),
    );
    add_pod(
        &site,
        "variable",
        json!({"env": [{"name": "URL", "value": server}]}),
    );
    add_pod(&site, "declared", json!({}));
    let declared = json!({"metadata": {"annotations": {"holdfast/dials-api-server": "true"}}});
    site.admin
        .patch(&site.path("pods/declared"), &declared)
        .ok();

    for _ in ["online", "offline"] {
        assert_eq!(trusts(&site, "usual"), AGENT);
        // Its variable is rewritten.
        assert_eq!(trusts(&site, "own-host"), AGENT);
        for pod in ["flag", "variable", "declared"] {
            assert_eq!(trusts(&site, pod), SERVER, "{pod}");
        }
        site.restart_offline();
        site.agent.authority();
    }

    for (filters, usual) in [
        ("serviceenvupdater", AGENT),
        (
            "masterservice,forwardkubesvctraffic,serviceenvupdater",
            SERVER,
        ),
    ] {
        site.agent.flags = vec![format!("--disabled-resource-filters={filters}")];
        site.restart_offline();
        site.agent.authority();
        assert_eq!(trusts(&site, "usual"), usual, "without {filters}");
        assert_eq!(trusts(&site, "own-host"), SERVER, "without {filters}");
    }
}

#[test]
fn a_container_from_before_the_agent_keeps_the_clusters_first_beside_newer_ones() {
    let before_the_agent = SystemTime::now() - Duration::from_secs(5);
    let site = site();
    let by_name = json!({"args": ["--master=https://kubernetes.default.svc"]});
    for pod in ["earlier", "new", "last-boot"] {
        add_pod(&site, pod, json!({}));
    }
    add_pod(&site, "by-name", by_name);
    report_running(&site, "earlier", before_the_agent);
    report_running(&site, "last-boot", SystemTime::UNIX_EPOCH);
    // At kubelet's first call the agent asks its own pod list whether any such container is left.
    site.local.get(&site.pods()).ok();

    assert_eq!(trusts(&site, "new"), AGENT);
    assert_eq!(trusts(&site, "last-boot"), AGENT);
    assert_eq!(trusts(&site, "earlier"), SERVER);
    // The cluster IP leads to the API server for as long as such a container runs.
    assert_eq!(trusts(&site, "by-name"), SERVER);
    // kubelet may keep these pods and yet get the ConfigMap elsewhere, as after a rollback.
    let cluster = fs::read_to_string(&site.credential.authority).unwrap();
    assert_eq!(mounted(&site, "earlier", &site.direct), cluster);

    for pod in ["earlier", "last-boot"] {
        report_running(&site, pod, SystemTime::now() + Duration::from_secs(5));
    }
    assert_eq!(trusts(&site, "earlier"), AGENT);
    eventually("the name leads to the agent", || {
        trusts(&site, "by-name") == AGENT
    });
}

#[test]
fn a_container_from_before_the_agent_counts_though_the_pod_list_shows_it_late() {
    let before_the_agent = SystemTime::now() - Duration::from_secs(5);
    let site = site();
    add_pod(&site, "earlier", json!({}));
    add_pod(
        &site,
        "by-name",
        json!({"args": ["--master=https://kubernetes.default.svc"]}),
    );
    eventually("no such container is known", || {
        trusts(&site, "by-name") == AGENT
    });
    report_running(&site, "earlier", before_the_agent);
    eventually("both keep the cluster's first", || {
        ["earlier", "by-name"].map(|pod| trusts(&site, pod)) == [SERVER; 2]
    });
}

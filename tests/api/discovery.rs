//! Discovery, `/version`, and kubectl, which depends on both.

use crate::harness::objects::named;
use crate::harness::process::{output, tool};
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::eventually;

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

#[test]
fn discovery_of_any_group_survives_an_offline_reboot() {
    let mut site = Site::stock();
    site.add_widgets();
    let custom = format!("/apis/{}.test/v1", site.name);
    let paths = [
        "/version",
        "/api",
        "/api/v1",
        "/apis",
        "/apis/apps",
        "/apis/discovery.k8s.io/v1",
        &custom,
    ];
    let online = paths.map(|path| site.local.get(path).expect(200));
    assert_eq!(online[0].text(), site.direct.get("/version").text());

    site.reboot_offline();
    for (path, online) in paths.iter().zip(online) {
        let offline = site.local.get(path).expect(200);
        assert_eq!(
            offline.headers["content-type"], online.headers["content-type"],
            "{path}"
        );
        assert_eq!(offline.text(), online.text(), "{path}");
    }
    site.local.get("/apis/batch/v1").refused(503);
}

#[test]
fn aggregated_and_plain_discovery_are_kept_apart() {
    let mut site = Site::stock();
    let aggregated = site
        .local
        .with("accept", &format!("{AGGREGATED},application/json"));
    let online = aggregated.get("/apis").ok();
    assert_eq!(online["kind"], "APIGroupDiscoveryList");
    site.local.get("/apis").ok();

    site.reboot_offline();
    let offline = aggregated.get("/apis");
    assert_eq!(offline.headers["content-type"], AGGREGATED);
    assert_eq!(offline.ok(), online);
    assert_eq!(site.local.get("/apis").ok()["kind"], "APIGroupList");
}

#[test]
fn kubectl_shows_offline_what_it_showed_online() {
    let mut site = Site::privileged();
    let mut widget = named("sprocket");
    widget["apiVersion"] = format!("{}.test/v1", site.name).into();
    widget["kind"] = "Widget".into();
    site.admin.post(&site.add_widgets(), &widget).ok();
    let group = format!("{}.test", site.name);
    let aggregated = site.admin.with("accept", AGGREGATED);
    eventually("the group is discovered", || {
        aggregated.get("/apis").text().contains(&group)
    });
    site.add_pod("web", serde_json::json!({}));
    site.set("settings", "forty-two");

    let (server, namespace) = (format!("http://{}", site.agent.proxy), site.name.clone());
    let kubectl = |words: &str| {
        // An empty home each time, or kubectl's own discovery cache would do the agent's work.
        let mut command = tool("kubectl");
        command
            .env("HOME", scratch::directory())
            .env_remove("KUBECONFIG");
        output(
            command
                .args(["--server", &server, "-n", &namespace])
                .args(words.split(' ')),
        )
    };
    let check = || {
        let pods = kubectl("get pods");
        assert!(pods.contains("READY") && pods.contains("web"), "{pods}");
        assert!(kubectl("get pod web").contains("Pending"));
        assert!(kubectl("get configmap settings -o yaml").contains("value: forty-two"));
        assert!(kubectl(&format!("get widgets.{group}")).contains("sprocket"));
    };
    check();
    site.reboot_offline();
    check();
}

//! `holdfast check`, `status` and `cache`.

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::harness::http::PROTOBUF;
use crate::harness::objects::{items, names, noise, secret};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::operator::*;

/// The kind and pods of each finding.
fn findings(list: &Value) -> Vec<String> {
    list.as_array()
        .unwrap()
        .iter()
        // It depends on this machine. `tests/vm` has one with a floor and one without.
        .filter(|finding| finding["kind"] != "clock")
        .map(|finding| format!("{} {}", finding["kind"], finding["pods"]).replace('"', ""))
        .collect()
}

#[test]
fn check_names_each_obstacle_with_its_pod_and_a_fix_and_warnings_do_not_fail_it() {
    let mut site = Site::stock();
    let name = site.name.clone();
    annotate(&site, DURATION, Some("off"));
    eventually("only kubelet is missed", || {
        let verdict = json(&site, "check");
        findings(&verdict["obstacles"]) == ["kubelet []"]
            && findings(&verdict["warnings"]).is_empty()
    });
    let kubelet = watch_pods(&site);
    let (code, said) = text(&site, "check");
    let said = said.split("\n warning: nothing keeps the clock").next();
    assert_eq!(
        (code, said),
        (0, Some("This node could reboot offline now.\n"))
    );

    annotate(&site, DURATION, Some("2000000h"));
    let camera = json!({"limits": {"vendor.example/camera": "1"}});
    site.add_pod(
        "camera",
        json!({"containers": [{"name": "main", "image": "pause:1", "resources": camera}]}),
    );
    site.add_pod(
        "latest",
        json!({"containers": [{"name": "main", "image": "pause:latest"}]}),
    );
    eventually("the warnings are there", || {
        findings(&json(&site, "check")["warnings"])
            == [
                format!("devices [{name}/camera]"),
                format!("controller [{name}/camera,{name}/latest]"),
                "certificate []".into(),
            ]
    });
    site.local.get(&site.pods()).ok();
    assert_eq!(
        findings(&json(&site, "check")["obstacles"]),
        [format!("imagePullPolicy [{name}/latest]")]
    );
    let (code, said) = text(&site, "check");
    assert!(
        code == 1
            && said.contains(&format!("pod {name}/latest: container main"))
            && said.contains("fix: set imagePullPolicy: IfNotPresent"),
        "{said}"
    );

    // A reboot would not start a pod that has ended.
    site.admin
        .patch(
            &site.path("pods/latest/status"),
            &json!({"status": {"phase": "Succeeded"}}),
        )
        .ok();
    await_check_passes(&site);
    drop(kubelet);
    eventually("kubelet is missed", || {
        findings(&json(&site, "check")["obstacles"]) == ["kubelet []"]
    });

    site.agent.kill();
    assert_eq!(findings(&json(&site, "check")["obstacles"]), ["agent []"]);
    let (code, said) = text(&site, "status");
    assert!(code == 1 && said.contains("no agent is running"), "{said}");
}

#[test]
fn status_tells_the_link_the_age_and_what_is_missing_when_warm_short_of_a_secret_and_offline() {
    let mut site = Site::stock();
    let kubelet = watch_pods(&site);
    annotate(&site, DURATION, Some("1h"));
    eventually("all is well", || {
        json(&site, "status")["autonomy"]["condition"]["status"] == "True"
    });
    let warm = json(&site, "status");
    assert_eq!(
        (
            &warm["link"]["up"],
            &warm["store"]["ageSeconds"],
            &warm["check"]["ready"]
        ),
        (&json!(true), &json!(0), &json!(true))
    );
    assert_eq!(warm["autonomy"]["secondsLeft"], 3600);
    assert!(warm["store"]["bytes"].as_u64() > Some(0) && warm["certificateExpiry"].is_string());

    site.add_pod(
        "web",
        json!({"volumes": [{"name": "a", "secret": {"secretName": "password"}}], "tolerations": [{"operator": "Exists"}]}));
    site.local.get(&site.pods()).ok();
    let missing = format!("pod {0}/web: Secret {0}/password", site.name);
    assert!(text(&site, "status").1.contains(&missing));

    site.cut();
    eventually("the outage has lasted", || {
        json(&site, "status")["store"]["ageSeconds"].as_u64() >= Some(3)
    });
    drop(kubelet);
    site.restart_offline();
    let offline = json(&site, "status");
    let age = offline["store"]["ageSeconds"].as_u64().unwrap();
    assert!(
        (3..300).contains(&age)
            && offline["link"]["up"] == false
            && offline["link"]["seconds"] == age,
        "{offline}"
    );
    assert!((3599..=3600).contains(&(offline["autonomy"]["secondsLeft"].as_u64().unwrap() + age)));
    let (code, screen) = text(&site, "status");
    assert!(code == 0 && screen.lines().count() <= 24, "{screen}");
    for words in [
        "down since",
        "1h, at least 59m",
        " old",
        "expires 20",
        "would FAIL",
        &missing,
    ] {
        assert!(screen.contains(words), "{words}: {screen}");
    }
    println!("{screen}");
}

#[test]
fn status_names_a_client_that_would_get_no_answer_offline_while_the_link_is_up() {
    let site = Site::stock();
    site.local
        .with("user-agent", "covered/1")
        .get(&site.pods())
        .ok();
    site.local
        .with("user-agent", "strict/1.2 (linux)")
        .with("accept", PROTOBUF)
        .get(&site.pods())
        .expect(200);
    assert_eq!(
        json(&site, "status")["notCovered"],
        json!([{"client": "strict", "resource": "pods", "reason": "it accepts no JSON"}])
    );
    assert!(
        text(&site, "status")
            .1
            .contains("strict reading pods: it accepts no JSON")
    );
}

#[test]
fn cache_shows_the_same_running_and_stopped_and_hides_secrets_unless_asked() {
    let mut site = Site::privileged();
    let value = noise(24);
    let mut password = secret("password", &value);
    password["metadata"]["annotations"] =
        json!({"kubectl.kubernetes.io/last-applied-configuration": value});
    site.create("secrets", &password);
    site.set("a", "first");
    site.set("b", "second");
    for path in ["secrets", "secrets/password", "configmaps", "configmaps/a"] {
        site.local.get(&site.path(path)).ok();
    }
    site.local
        .with("accept", "application/json;as=Table;g=meta.k8s.io;v=v1")
        .get(&site.path("secrets"))
        .ok();
    site.local.get("/version").ok();

    let look = |site: &Site| {
        let entries = json(site, "cache");
        let list = entries
            .as_array()
            .unwrap()
            .iter()
            .find(|entry| entry["resource"] == "configmaps" && entry["kind"] == "list")
            .unwrap();
        assert_eq!(
            (&list["objects"], &list["identity"], &list["namespace"]),
            (&json!(2), &json!("node"), &json!(site.name))
        );
        assert!(text(site, "cache").1.contains("/version"));
        assert_eq!(names(&json(site, "cache configmaps")), ["a", "b"]);
        assert_eq!(
            items(&json(site, &format!("cache ConfigMap/b -n {}", site.name))),
            [site.admin.get(&site.path("configmaps/b")).ok()]
        );
        let (code, said) = text(site, "cache configmaps b -n elsewhere");
        assert!(code == 1 && said.contains("is stored"), "{said}");

        let shows_value = |arguments: &str| {
            let (code, said) = text(site, arguments);
            assert!(code == 0 && said.contains("password"), "{said}");
            said.contains(&value) || said.contains(&STANDARD.encode(&value))
        };
        assert_eq!(
            [
                "cache secrets",
                "cache secrets -o json",
                "cache secrets --show-secrets"
            ]
            .map(shows_value),
            [false, false, true]
        );
    };
    look(&site);

    site.agent.kill();
    let files = |site: &Site| {
        site.agent
            .files()
            .iter()
            .map(|path| fs::read(path).ok())
            .collect::<Vec<_>>()
    };
    let before = files(&site);
    look(&site);
    assert!(files(&site) == before, "looking changed the store");

    site.agent.root.push("typo");
    let (code, said) = text(&site, "cache");
    assert!(code == 1 && said.contains("holds no store"), "{said}");
}

//! A stored answer says that it is one, and how old it is.

use std::time::Duration;

use crate::harness::agent::BINARY;
use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, query};
use crate::harness::process::tool;
use crate::harness::site::Site;
use crate::harness::wait::throughout;

/// The age that the `Warning` header gives, if there is one.
fn age(client: &Client, path: &str) -> Option<Duration> {
    let response = client.open("GET", path, &[]).unwrap();
    let warning = response.headers.get("warning")?;
    let age = warning.strip_prefix("299 - \"holdfast: this is a stored answer, ");
    let (age, _) = age.and_then(|rest| rest.split_once(" old")).expect(warning);
    Some(humantime::parse_duration(age).unwrap())
}

#[test]
fn every_kind_of_stored_answer_gives_its_age_and_kubelet_is_told_once() {
    const DAY: Duration = Duration::from_secs(86_400);
    let mut site = Site::prepare(Cluster::shared());
    site.agent.program = vec![BINARY.into()];
    let clock = site.agent.fake_clock();
    site.grant(&site.user());
    let mut site = site.started();
    site.set("a", "");
    site.set("b", "");
    let maps = site.path("configmaps");
    let paths = [
        format!("{maps}/a"),
        format!("{maps}/absent"),
        maps.clone(),
        "/version".into(),
        site.pods(),
    ];
    for path in &paths {
        assert_eq!(age(&site.local, path), None, "{path}");
    }
    // The pods are followed meanwhile, and so do not age.
    let rest = Duration::from_secs(4);
    throughout(rest, "it is online", || site.local.answers("/api"));

    site.cut();
    assert!(age(&site.local, &site.pods()).unwrap() + rest / 2 <= age(&site.local, &maps).unwrap());
    assert!(site.agent.terminate().success());
    clock.set("+3d");
    site.reboot_offline();
    assert!(age(&site.local, &site.pods()).unwrap() + rest / 2 <= age(&site.local, &maps).unwrap());
    for path in paths
        .iter()
        .chain([&format!("{maps}/b"), &query(&maps, "watch=1")])
    {
        let age = age(&site.local, path).expect(path);
        assert!(
            (3 * DAY..3 * DAY + DAY / 24).contains(&age),
            "{path}: {age:?}"
        );
    }

    let kubelet = site.local.with("user-agent", "kubelet/v1.34.3");
    let warned = paths.iter().filter(|path| age(&kubelet, path).is_some());
    assert_eq!(warned.count(), 1);

    let mut kubectl = tool("kubectl");
    kubectl.args([
        "--server",
        &format!("http://{}", site.agent.proxy),
        "get",
        "--raw",
        &maps,
    ]);
    let said = String::from_utf8(kubectl.output().unwrap().stderr).unwrap();
    assert!(
        said.starts_with("Warning: holdfast: this is a stored answer, 72h"),
        "{said}"
    );
}

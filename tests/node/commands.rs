//! Who may use `holdfast status`, `check` and `cache`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use crate::harness::agent::BINARY;
use crate::harness::process::command;
use crate::harness::site::Site;

#[test]
fn another_user_is_refused_even_where_the_directory_lets_them_in() {
    let mut site = Site::stock();
    let open = tempfile::tempdir_in("/var/tmp").unwrap();
    let binary = open.path().join("holdfast");
    fs::copy(BINARY, &binary).unwrap();
    site.agent.root = open.path().into();
    site.agent.start();
    site.local.get(&site.pods()).ok();
    fs::set_permissions(open.path(), Permissions::from_mode(0o755)).unwrap();

    let assert_refused = |name: &str| {
        let mut holdfast = std::process::Command::new(&binary);
        let output = holdfast
            .args(name.split(' '))
            .arg("--root-dir")
            .arg(open.path())
            .uid(65534)
            .gid(65534)
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success()
                && output.stdout.is_empty()
                && said.contains("only root and the agent's own user"),
            "{name}: {said}"
        );
    };
    for mode in [0o600, 0o666] {
        fs::set_permissions(
            open.path().join("control.sock"),
            Permissions::from_mode(mode),
        )
        .unwrap();
        let names = [
            "status",
            "check",
            "cache",
            "pods",
            "events",
            "logs a",
            "restart a",
            "kubeconfig",
            "report",
        ];
        names.into_iter().for_each(assert_refused);
    }
    assert!(
        command(BINARY)
            .args(["status", "--root-dir"])
            .arg(open.path())
            .output()
            .unwrap()
            .status
            .success()
    );
    site.agent.kill();
    assert_refused("cache");
}

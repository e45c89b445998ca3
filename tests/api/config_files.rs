//! Config files with mistakes: before a rollout, at a first start, and on a box that has worked.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::agent::Agent;
use crate::harness::cluster::Cluster;
use crate::harness::metrics::Scrape;
use crate::harness::objects::names;
use crate::harness::process::{Daemon, command};
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::eventually;

const TOKEN: &str = "abcdef.0123456789secret";

/// An agent that has all its settings from files, as under its unit.
struct Configured {
    site: Site,
    file: PathBuf,
    state: PathBuf,
    daemon: Option<Daemon>,
}

impl Configured {
    fn new() -> Self {
        let site = Site::prepare(Cluster::shared());
        site.add_pod("web", json!({}));
        let file = scratch::directory().join("holdfast.conf");
        fs::create_dir(file.with_added_extension("d")).unwrap();
        let node = Self {
            site,
            file,
            state: scratch::directory(),
            daemon: None,
        };
        fs::write(&node.file, node.good_lines()).unwrap();
        node
    }

    /// One that has been online, with these further settings.
    fn worked(lines: &str) -> Self {
        let mut node = Self::new();
        fs::write(node.drop_in(), lines).unwrap();
        node.start();
        eventually("it has the pods", || {
            node.site.local.answers(&node.site.pods())
        });
        eventually("it has reported", || {
            node.annotation("holdfast/version").is_string()
        });
        node
    }

    fn good_lines(&self) -> String {
        let agent = &self.site.agent;
        format!(
            "kubeconfig = {}\nroot-dir = {}\nproxy-port = {}\nserve-port = {}\n\
             proxy-secure-port = {}\n",
            agent.kubeconfig.display(),
            agent.root.display(),
            agent.proxy.port(),
            agent.serve.port(),
            agent.secure.port()
        )
    }

    fn drop_in(&self) -> PathBuf {
        self.file.with_added_extension("d").join("50-fleet.conf")
    }

    fn command(&self) -> Command {
        let mut holdfast = command(&self.site.agent.program[0]);
        holdfast.args(&self.site.agent.program[1..]);
        holdfast.arg("--config").arg(&self.file);
        holdfast
    }

    fn spawn(&mut self, flags: &[&str]) -> &mut Daemon {
        self.daemon = None;
        let mut agent = self.command();
        // It shares the machine's network, where no mistake may have it make an interface.
        agent.arg("--enable-dummy-if=false").args(flags);
        agent.env("STATE_DIRECTORY", &self.state);
        let log = scratch::directory().join("holdfast.log");
        self.daemon.insert(Daemon::start(agent, log))
    }

    #[track_caller]
    fn start(&mut self) {
        self.start_with(&[]);
    }

    #[track_caller]
    fn start_with(&mut self, flags: &[&str]) {
        let health = self.site.agent.health();
        let daemon = self.spawn(flags);
        eventually("the agent is ready", || {
            daemon.assert_running();
            health.answers("/v1/readyz")
        });
    }

    #[track_caller]
    fn refusal(&mut self, flags: &[&str]) -> String {
        let daemon = self.spawn(flags);
        assert_eq!(daemon.wait().code(), Some(2), "{}", daemon.log());
        daemon.log()
    }

    /// The exit status of a command, and all that it printed.
    fn run(&self, arguments: &str) -> (i32, String) {
        let output = self.command().args(arguments.split(' ')).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat());
        (output.status.code().unwrap(), said.unwrap())
    }

    /// By its root directory, which the files may not name.
    fn status(&self) -> Value {
        let root = self.site.agent.root.display();
        let (_, said) = self.run(&format!("status -o json --root-dir {root}"));
        serde_json::from_str(&said).expect(&said)
    }

    fn mistakes(&self) -> Vec<String> {
        let status = self.status();
        let warnings = status["check"]["warnings"].as_array().unwrap().iter();
        (warnings.filter(|warning| warning["kind"] == "config"))
            .map(|warning| warning["problem"].as_str().unwrap().to_owned())
            .collect()
    }

    fn annotation(&self, key: &str) -> Value {
        self.site.admin.get(&self.site.node()).ok()["metadata"]["annotations"][key].clone()
    }

    #[track_caller]
    fn await_on_the_node(&self, places: Value) {
        eventually(&format!("the Node names {places}"), || {
            let named = self.annotation("holdfast/config-mistakes");
            serde_json::from_str::<Value>(named.as_str().unwrap_or("null")).unwrap() == places
        });
    }

    #[track_caller]
    fn assert_serves(&self) {
        assert_eq!(names(&self.site.local.get(&self.site.pods()).ok()), ["web"]);
    }
}

#[test]
fn a_box_that_has_worked_starts_with_a_bad_file_and_names_each_mistake_but_no_value() {
    let mut node = Configured::worked("cache-size = 100MiB\n");
    let bad = format!("no-such-key = {TOKEN}\ncache-size = {TOKEN}\n{TOKEN}\nlog-level = debug\n");
    fs::write(node.drop_in(), bad).unwrap();
    let file = node.drop_in().display().to_string();
    let places = [(1, "no-such-key"), (2, "cache-size"), (3, "")];

    // Twice, since a bad start must not become the last good one.
    node.site.link.reset();
    for _ in 0..2 {
        node.start();
        node.assert_serves();
        assert_eq!(node.status()["store"]["quotaBytes"], 100 << 20);
    }
    let log = node.daemon.as_ref().unwrap().log();
    assert!(log.contains("DEBUG"), "a good line does not apply: {log}");
    let said = ["check", "status", "config check"].map(|command| node.run(command).1);
    for text in said.iter().chain([&log]) {
        for (line, key) in places {
            assert!(
                text.contains(&format!("{file}, line {line}: {key}")),
                "{text}"
            );
        }
        assert!(
            !text.contains("abcdef") && !text.contains("secret"),
            "{text}"
        );
    }
    for command in ["status", "cache", "clock"] {
        assert_eq!(node.run(command).0, 0, "{command}");
    }
    assert_eq!(node.run("config check").0, 2);
    assert_eq!(
        Scrape::of(&node.site.agent).sum("holdfast_config_mistakes", ""),
        3
    );
    let kept = fs::metadata(node.site.agent.root.join("last-good.json")).unwrap();
    assert_eq!(kept.permissions().mode() & 0o077, 0);

    node.site.link.heal();
    let places = places.map(|(line, key)| json!({"file": file, "line": line, "key": key}));
    node.await_on_the_node(json!(places));
    fs::write(node.drop_in(), "").unwrap();
    node.start();
    node.await_on_the_node(Value::Null);
    assert_eq!(node.status()["store"]["quotaBytes"], 512 << 20);
}

#[test]
fn a_mistake_reaches_the_node_before_any_restart() {
    let node = Configured::worked("");
    let lines: String = (1..=7).map(|line| format!("key-{line} = 1\n")).collect();
    fs::write(node.drop_in(), lines).unwrap();
    let place = |line| json!({"file": node.drop_in(), "line": line, "key": format!("key-{line}")});
    node.await_on_the_node((1..=5).map(place).collect());
    assert_eq!(node.mistakes().len(), 7);
}

#[test]
fn no_value_that_the_agent_cannot_work_with_stops_a_box_that_has_worked() {
    let mut node = Configured::worked("");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let (taken, own) = (
        taken.local_addr().unwrap().port(),
        node.site.agent.proxy.port(),
    );
    for (key, value) in [
        ("server-addr", "ftp://127.0.0.1".to_owned()),
        ("join-token", "hunter2".into()),
        ("working-mode", "local".into()),
        ("bootstrap-mode", "token".into()),
        ("bind-address", "203.0.113.7".into()),
        ("bind-proxy-address", "203.0.113.7".into()),
        ("proxy-port", taken.to_string()),
        ("serve-port", taken.to_string()),
        ("serve-port", own.to_string()),
        ("kubeconfig", "absent".into()),
        ("context", "absent".into()),
        ("root-dir", node.file.display().to_string()),
    ] {
        fs::write(node.drop_in(), format!("{key} = {value}")).unwrap();
        node.start();
        node.assert_serves();
        let mistakes = node.mistakes();
        let place = format!("50-fleet.conf, line 1: {key}: ");
        assert!(
            mistakes.len() == 1 && mistakes[0].contains(&place),
            "{key}: {mistakes:?}"
        );
        eventually("it is online", || node.status()["link"]["up"] == true);
    }
}

#[test]
fn a_line_or_a_file_that_cannot_be_read_keeps_what_it_used_to_set() {
    let mut node = Configured::worked("cache-size = 100MiB\n");
    node.site.link.reset();
    let good = node.good_lines();
    for torn in [
        good.replace("root-dir =", "root-dir:"),
        good.replace("root-dir", "ROOT_DIR"),
        good.replace("proxy-port", "proxy-prot"),
        good.replace("kubeconfig = ", "kubeconfig = \""),
        "\0".repeat(200),
    ] {
        fs::write(&node.file, &torn).unwrap();
        node.start();
        node.assert_serves();
        assert_eq!(node.mistakes().len(), 1, "{torn}");
    }
    for file in [&node.file, &node.drop_in()] {
        fs::remove_file(file).unwrap();
        fs::create_dir(file).unwrap();
    }
    node.start();
    node.assert_serves();
    assert_eq!(node.status()["store"]["quotaBytes"], 100 << 20);

    // A line that was taken out is not brought back by another's mistake.
    for (file, lines) in [(&node.file, &*good), (&node.drop_in(), "novelty = 1")] {
        fs::remove_dir(file).unwrap();
        fs::write(file, lines).unwrap();
    }
    node.start();
    assert_eq!(node.status()["store"]["quotaBytes"], 512 << 20);
}

#[test]
fn a_first_start_and_a_bad_flag_still_fail() {
    let mut node = Configured::new();
    for (line, words) in [
        ("cache-sise = 1GB", "line 1: cache-sise"),
        ("node-name = typo", "line 1: node-name"),
    ] {
        fs::write(node.drop_in(), line).unwrap();
        let refusal = node.refusal(&[]);
        assert!(refusal.contains(words), "{refusal}");
        assert!(!node.site.agent.root.join("store").exists());
    }
    fs::write(node.drop_in(), "").unwrap();
    node.start();
    assert!(
        node.refusal(&["--cache-size=lots"])
            .contains("--cache-size")
    );
}

#[test]
fn a_name_that_the_certificate_contradicts_gives_way_and_costs_no_store() {
    let mut node = Configured::worked("");
    node.site.link.reset();
    let (name, root) = (node.site.name.clone(), node.site.agent.root.clone());
    let assert_unharmed = |node: &Configured| {
        assert!(!root.join("store.previous").exists());
        node.assert_serves();
        assert_eq!(node.status()["node"], name);
        let mistakes = node.mistakes();
        assert!(
            mistakes[0].contains("typo") && mistakes[0].contains(&name),
            "{mistakes:?}"
        );
    };
    node.start_with(&["--node-name=typo"]);
    assert_unharmed(&node);

    fs::write(node.drop_in(), "node-name = typo").unwrap();
    let kubeconfig = fs::read(&node.site.agent.kubeconfig).unwrap();
    for content in [&kubeconfig[..10], &kubeconfig] {
        fs::write(&node.site.agent.kubeconfig, content).unwrap();
        node.start();
        assert_unharmed(&node);
    }
    assert_eq!(node.run("config check").0, 2);
    node.site.link.heal();
    node.await_on_the_node(json!([{"file": node.drop_in(), "line": 1, "key": "node-name"}]));

    // The same with a certificate of the agent's own.
    node.site.credential.install_as_yurthub(&root, "yurthub");
    let lines = format!(
        "node-name = typo\njoin-token = {TOKEN}\nserver-addr = {}",
        node.site.link.url()
    );
    fs::write(node.drop_in(), lines).unwrap();
    node.start();
    assert_unharmed(&node);
}

#[test]
fn config_check_names_every_mistake_and_quotes_no_value_of_any_key() {
    let program = Agent::new("any", &json!({})).program;
    let check = |file: &str| {
        let mut holdfast = command(&program[0]);
        holdfast.args(&program[1..]);
        let output = holdfast
            .args(["config", "check", "-o", "json", file])
            .output()
            .unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).expect("a report");
        (output.status.code().unwrap(), report["mistakes"].clone())
    };
    let file = scratch::directory().join("a.conf");
    let with = |lines: &str| {
        fs::write(&file, lines).unwrap();
        check(file.to_str().unwrap())
    };
    assert_eq!(check("absent.conf").0, 2);
    let shipped = fs::read_to_string("packaging/holdfast.conf").unwrap();
    let keys = shipped.lines().filter_map(|line| line.strip_prefix('#'));
    let keys: Vec<_> = keys.filter(|line| !line.starts_with(' ')).collect();
    assert_eq!(with(&keys.join("\n")), (0, json!([])));

    assert_eq!(with("lb-mode = Priority\nworking-mode = EDGE").0, 0);
    assert_eq!(with("nodepool-name = São Paulo").0, 2);

    for value in [
        "4242hunter2",
        "4242424242",
        "https://hunter2@4242",
        "\"hunter2",
    ] {
        let line = |line: &&str| format!("{} = {value}\n", line.split(' ').next().unwrap());
        let (code, mistakes) = with(&keys.iter().map(line).collect::<String>());
        assert!(
            code == 2 && mistakes.as_array().unwrap().len() > 10,
            "{mistakes}"
        );
        let said = mistakes.to_string().replace(file.to_str().unwrap(), "");
        assert!(!said.contains("hunter") && !said.contains("4242"), "{said}");
    }
    let pasted = [
        TOKEN.to_owned(),
        format!("{TOKEN} = 1"),
        format!("join-token {TOKEN} # a=b"),
        format!("join-token:{TOKEN}="),
        "secretSECRETsecret==".into(),
        "0123secret4567 = 1".into(),
    ];
    let (code, mistakes) = with(&pasted.join("\n"));
    let named = |it: &Value| json!([it["line"], it["key"]]);
    let named: Value = mistakes.as_array().unwrap().iter().map(named).collect();
    let expected = json!([
        [1, ""],
        [2, ""],
        [3, "join-token"],
        [4, "join-token"],
        [5, ""],
        [6, ""]
    ]);
    assert_eq!((code, named), (2, expected));
    assert!(!mistakes.to_string().contains("secret"), "{mistakes}");
}

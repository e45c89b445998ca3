//! The chart from its upgrade to its removal, with a real node in the cloud, a real one at the edge, and
//! `HOLDFAST_NODES` simulated ones, of which a tenth are offline. `HOLDFAST_TEST_IMAGE` names an archive
//! from `packaging/image` to run in place of the debug build.

use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::cloud::QUICK_CLOUD;
use crate::harness::chart::{CHART, NAMESPACE, Release, released_chart};
use crate::harness::controller::BINARY;
use crate::harness::fleet::{DAEMON_SETS, Fleet, daemon_set, images_by_node, set_image};
use crate::harness::http::Client;
use crate::harness::lab::{AGENT_URL, Lab, SERVE_PORT};
use crate::harness::metrics::Scrape;
use crate::harness::objects::{condition, items, name};
use crate::harness::process::{command, output};
use crate::harness::settings::setting;
use crate::harness::wait::{PATIENCE, eventually, throughout, within};
use crate::verdict::registry::{HOST, Registry};

const DNS_PODS: &str =
    "/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/name%3Dholdfast-dns";
const FROM_THE_CLOUD: &str = "Address: 192.0.2.1";
const FROM_THE_NODE: &str = "Address: 10.96.0.1";
const DNS: &str = "dns.enabled=true,dns.image=localhost/coredns:lab,dns.upstream=10.77.0.1,dns.nodeSelector.tier=edge";

struct Company<'a> {
    lab: &'a Lab,
    release: Release,
    admin: Client,
    image: String,
    fleet: Fleet,
    offline: Vec<String>,
    patience: Duration,
}

#[test]
fn a_fleet_is_upgraded_rolled_out_and_uninstalled_with_some_of_it_offline() {
    let released = released_chart();
    let lab = Lab::start(&[QUICK_CLOUD[0], QUICK_CLOUD[2], ("LAB_GRACE", "30s")]);
    let image = start_nodes(&lab);
    lab.inside("cloud", || {
        let (release, count) = (lab.release(), setting("HOLDFAST_NODES", 10));
        let (admin, labels) = (
            release.admin.clone(),
            json!({"tier": "edge", "kubernetes.io/os": "linux"}),
        );
        let fleet = Fleet::start(&admin, "shop", count, &labels, Duration::from_secs(8));
        let (offline, patience) = (
            fleet.names[..count / 10].to_vec(),
            PATIENCE * (2 + count as u32 / 50),
        );
        let company = Company {
            lab: &lab,
            release,
            admin,
            image,
            fleet,
            offline,
            patience,
        };
        company.upgrade_from(&released);
        company.register_a_deleted_node();
        company.roll_out();
        company.switch_dns_off_and_on();
        company.uninstall();
    });
}

/// Returns the chart's value for the controller's image.
fn start_nodes(lab: &Lab) -> String {
    let in_cloud = |arguments: &[&str]| output(lab.command(arguments).env("LAB_NODE", "cloud"));
    let tools = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools");
    let coredns = Path::new(output(command(tools).arg("coredns")).trim()).join("coredns");
    let coredns = ["image", coredns.to_str().unwrap()];
    for arguments in [&["node-up"][..], &["kube-proxy"], &coredns] {
        in_cloud(arguments);
    }
    lab.run(&coredns);
    lab.kubectl("label node edge-1 tier=edge");
    lab.apply("node/manifests/cloud-dns.yaml");
    let tag = match std::env::var("HOLDFAST_TEST_IMAGE") {
        Ok(archive) => (
            in_cloud(&["node", "ctr", "-n", "k8s.io", "images", "import", &archive]),
            env!("CARGO_PKG_VERSION"),
        ),
        Err(_) => (in_cloud(&["image", BINARY]), "lab"),
    };
    format!(
        "image.repository=localhost/holdfast-controller,image.tag={}",
        tag.1
    )
}

impl Company<'_> {
    /// Whether helm succeeds, and what it says.
    fn helm(&self, arguments: &[&str]) -> (bool, String) {
        let output = self.release.helm().args(arguments).output().unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }

    fn try_upgrade(&self, values: &str) -> (bool, String) {
        // A simulated node runs no program, and on a large fleet the scheduler looks at only some nodes.
        let fixed = r"policies[0].nodeSelector.tier=edge,policies[0].duration=72h,nodeSelector.kubernetes\.io/hostname=cloud-1";
        self.helm(&[
            "upgrade",
            "holdfast",
            CHART,
            "--wait",
            "--timeout=2m",
            "--set",
            &self.image,
            "--set",
            fixed,
            "--set",
            values,
        ])
    }

    #[track_caller]
    fn upgrade(&self, values: &str) {
        let (passed, said) = self.try_upgrade(values);
        assert!(passed, "{said}");
    }

    fn dns_pods(&self) -> Vec<Value> {
        items(&self.admin.get(DNS_PODS).ok()).to_vec()
    }

    /// Those that are Ready and of the controller's DaemonSet.
    fn new_dns_pods(&self) -> usize {
        let is_new = |pod: &&Value| pod["spec"]["volumes"][0]["configMap"]["items"].is_array();
        let serves = |pod: &&Value| {
            condition(pod, "Ready")["status"] == "True"
                && pod["metadata"]["deletionTimestamp"].is_null()
        };
        self.dns_pods().iter().filter(is_new).filter(serves).count()
    }

    /// With the real one.
    fn online(&self) -> usize {
        1 + self.fleet.names.len() - self.offline.len()
    }

    /// And every lookup since the last call must have been answered.
    #[track_caller]
    fn await_answers(&self, expected: &str) {
        let answers = || {
            self.lab
                .exec("client", "cat /tmp/answers")
                .unwrap_or_default()
        };
        within(self.patience, expected, || {
            answers().ends_with(&[expected; 10].join("\n"))
        });
        assert!(!answers().contains("failed"), "{}", answers());
        self.lab.exec("client", ": >/tmp/answers").unwrap();
    }

    fn upgrade_from(&self, released: &Path) {
        let (lab, admin) = (self.lab, &self.admin);
        self.release.install_from(released, &["replicas=0", DNS]);
        lab.run(&["kube-proxy", AGENT_URL]);
        lab.kubectl("-n kube-system annotate service kube-dns openyurt.io/topologyKeys=kubernetes.io/hostname");
        let first = json!({"apps.openyurt.io/update-strategy": "AdvancedRollingUpdate"});
        admin
            .post(
                DAEMON_SETS,
                &daemon_set("till", "localhost/busybox:lab", &first),
            )
            .ok();
        within(self.patience, "every node has both pods", || {
            let ready = self
                .dns_pods()
                .iter()
                .filter(|pod| condition(pod, "Ready")["status"] == "True")
                .count();
            ready == self.fleet.names.len() + 1 && images_by_node(admin, "till").len() == ready
        });
        self.offline
            .iter()
            .for_each(|node| self.fleet.take_offline(node));
        for node in &self.offline {
            lab.await_condition(&format!("node/{node}"), "Ready", "Unknown");
        }
        let of_offline = || {
            let mut pods = self.dns_pods();
            pods.retain(|pod| {
                self.offline
                    .iter()
                    .any(|node| pod["spec"]["nodeName"] == *node)
            });
            Vec::from_iter(
                pods.iter()
                    .map(|pod| json!([name(pod), pod["metadata"]["deletionTimestamp"]])),
            )
        };
        let before = of_offline();

        let (passed, said) = self.try_upgrade(DNS);
        let advice = "-n kube-system annotate service kube-dns openyurt.io/topologyKeys-";
        assert!(!passed && said.contains(advice), "{said}");
        lab.kubectl(advice);
        self.upgrade(DNS);
        within(self.patience, "the others have new DNS pods", || {
            self.new_dns_pods() == self.online()
        });
        assert_eq!(of_offline(), before);
        let endpoints =
            "-n kube-system get endpointslices -o jsonpath={.items[*].endpoints[*].nodeName}";
        assert_eq!(lab.kubectl(endpoints), "cloud-1");
        // Until now the simulated nodes' pods were endpoints.
        eventually("the node's own server answers", || {
            lab.exec("client", "tail -n1 /tmp/answers && : >/tmp/answers")
                .as_deref()
                == Ok(FROM_THE_NODE)
        });
        self.await_answers(FROM_THE_NODE);

        let status = lab.holdfast("status");
        assert_eq!(
            [
                &status["autonomy"]["source"],
                &status["autonomy"]["durationSeconds"]
            ],
            [&json!("policy"), &json!(72 * 3600)]
        );
        assert!(!status["check"].to_string().contains("\"dns\""), "{status}");
    }

    fn register_a_deleted_node(&self) {
        let node = self.fleet.names.last().unwrap();
        let path = format!("/api/v1/nodes/{node}");
        self.admin.delete(&path).ok();
        self.fleet.bring_online(node);
        eventually("it has its duration back", || {
            self.admin.get(&path).ok()["metadata"]["annotations"]["holdfast/policy-duration"]
                == "72h"
        });
    }

    fn running(&self, image: &str) -> usize {
        images_by_node(&self.admin, "till")
            .iter()
            .filter(|(_, own)| own == image)
            .count()
    }

    /// At first the real node cannot pull.
    fn roll_out(&self) {
        let (lab, new, began) = (self.lab, format!("{HOST}/till:2"), Instant::now());
        set_image(&self.admin, "till", &new);
        within(self.patience, "the simulated nodes have it", || {
            self.running(&new) == self.online() - 1
        });
        println!(
            "the rollout reached {} nodes in {:.0?}",
            self.online() - 1,
            began.elapsed()
        );
        let reasons = "get pods -l holdfast/pull-for -o jsonpath={.items[*].status.containerStatuses[*].state.waiting.reason}";
        eventually("the pull fails", || {
            lab.kubectl(reasons).contains("ImagePull")
        });
        let started = || lab.exec("till", "cut -d' ' -f22 /proc/1/stat");
        let old = started().unwrap();

        let _registry = Registry::start(lab);
        let mut last_seen = Instant::now();
        within(self.patience * 2, "the real node has it", || {
            let now = started();
            if now.as_ref() == Ok(&old) {
                last_seen = Instant::now();
            }
            now.is_ok_and(|now| now != old)
        });
        println!(
            "the real node was without a pod for at most {:.1?}",
            last_seen.elapsed()
        );
        eventually("the cloud has heard", || {
            self.running(&new) == self.online()
        });
    }

    fn switch_dns_off_and_on(&self) {
        self.await_answers(FROM_THE_NODE);
        self.upgrade("dns.enabled=false");
        self.await_answers(FROM_THE_CLOUD);
        within(self.patience, "only offline nodes have DNS pods", || {
            self.dns_pods().len() == self.offline.len()
        });
        self.upgrade(DNS);
        self.await_answers(FROM_THE_NODE);
        within(self.patience, "the others have them again", || {
            self.new_dns_pods() == self.online()
        });

        let received = || {
            let page = self
                .lab
                .fetch((std::net::Ipv4Addr::LOCALHOST, SERVE_PORT), "/metrics");
            Scrape(page.unwrap()).sum(
                "holdfast_uplink_body_bytes_total",
                "direction=received resource=endpointslices",
            )
        };
        let (before, began) = (received(), Instant::now());
        self.lab.kubectl("-n kube-system delete pods -l app.kubernetes.io/name=holdfast-dns --field-selector spec.nodeName!=edge-1 --wait=false");
        within(self.patience, "the other nodes' are rolled", || {
            self.new_dns_pods() == self.online()
        });
        // A watch gets a bookmark of under 200 bytes each minute.
        let grown = received() - before;
        println!(
            "rolling the other nodes' DNS pods cost the real one {grown} bytes of EndpointSlices"
        );
        assert!(grown <= 200 * (2 + began.elapsed().as_secs() / 60));
    }

    fn uninstall(&self) {
        let (lab, uninstall) = (self.lab, ["uninstall", "holdfast", "--wait"]);
        let (passed, said) = self.helm(&uninstall);
        assert!(
            !passed && said.contains("offline and held") && said.contains(&self.offline[0]),
            "{said}"
        );
        assert!(lab.kubectl("get pods client -o yaml").contains("259200"));
        // As the manual says, this lets the release be upgraded again.
        let status: Value =
            serde_json::from_str(&self.helm(&["status", "holdfast", "-o=json"]).1).unwrap();
        assert_eq!(status["info"]["status"], "uninstalling");
        assert!(
            self.helm(&["rollback", "holdfast", &status["version"].to_string()])
                .0
        );
        self.upgrade(DNS);

        self.offline
            .iter()
            .for_each(|node| self.fleet.bring_online(node));
        within(self.patience, "the rest catch up", || {
            self.running(&format!("{HOST}/till:2")) == self.fleet.names.len() + 1
        });
        let (passed, said) = self.helm(&uninstall);
        assert!(passed, "{said}");
        self.await_answers(FROM_THE_CLOUD);
        throughout(
            Duration::from_secs(3),
            "nothing of the controller's is left",
            || {
                let all = lab.kubectl("get pods,nodes -A -o json");
                [
                    "259200",
                    "holdfast/original",
                    "holdfast/policy",
                    "holdfast/pull-for",
                    "node.autonomy.openyurt.io/status\":",
                ]
                .iter()
                .all(|mark| !all.contains(mark))
            },
        );
        eventually("its pods have gone", || {
            lab.kubectl(&format!("-n {NAMESPACE} get pods -o name"))
                .is_empty()
        });
    }
}

//! Services, DNS and in-cluster clients, from installing the agent to the end of its first outage.
//! kube-proxy, CoreDNS and kubectl are the real ones, in pods. One lab serves every step.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::harness::cluster::is_probe;
use crate::harness::lab::{AGENT_URL, Lab, turn};
use crate::harness::process::{command, output};
use crate::harness::wait::{PATIENCE, eventually, throughout};

const SERVICES_RETURN: Duration = Duration::from_secs(30);
const POD_LISTENER: &str = "169.254.2.1:10268";
const SERVER_IP: &str = "10.96.0.81";
const FAR_POD: &str = "10.244.9.8";
const KUBE_PROXY: &str = "pod -n kube-system -l k8s-app=kube-proxy";
const ENDPOINT: &str = "echo $KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT";

#[test]
fn services_dns_and_clients_outlast_installing_and_an_offline_reboot() {
    let mut lab = Lab::start_without_agent();
    install_cluster_parts(&lab);
    lab.apply("node/manifests/earlier.yaml");
    let audited = install_beside_a_running_pod(&mut lab);
    lab.apply("node/manifests/once.yaml");
    lab.add_dns(&DNS_VALUES);
    start_shop(&lab);
    lab.await_condition("pod/once", "Ready", "True");
    assert_the_first_certificate_is_enough(&lab);
    assert_one_watch_each(&lab, audited);
    lab.apply("node/manifests/beyond-the-cut.yaml");
    eventually("the client may scrape kubelet", || reviews_pass(&lab));
    eventually("kube-proxy uses the far pod", || {
        rules(&lab).contains(FAR_POD)
    });
    let before = addresses(&lab);

    lab.run(&["cut"]);
    lab.await_link("down", PATIENCE);
    finish_the_one_off_pod(&lab);
    lab.power_off();
    power_on(&mut lab);
    let after = addresses(&lab);
    assert!(before.iter().all(|old| !after.contains(old)), "{after:?}");
    assert_clients_keep_to_their_own(&lab);
    assert_the_cluster_ip_leads_to_the_agent(&lab);
    eventually("reviews are answered", || reviews_pass(&lab));
    eventually("kube-proxy uses only the local pod", || {
        let rules = rules(&lab);
        rules.contains(&format!("default/spread -> {}", after[0])) && !rules.contains(FAR_POD)
    });
    let never_read = read(&lab, "client", "kube-root-ca.crt").unwrap_err();
    assert!(never_read.contains("(ServiceUnavailable)"), "{never_read}");
    assert_eq!(cloud_endpoints(&lab), before[..1]);

    let audited = lab.log("audit").len();
    lab.run(&["heal"]);
    eventually("the cloud has the server's new address", || {
        cloud_endpoints(&lab) == after[..1]
    });
    eventually("the far pod is back", || rules(&lab).contains(FAR_POD));
    eventually("the cloud has the one-off pod finished", || {
        lab.kubectl("get pod once -o jsonpath={.status.phase}") == "Succeeded"
    });
    assert_one_watch_each(&lab, audited);
    throughout(Duration::from_secs(3), "the Service answers", || {
        service_answers(&lab)
    });
    assert_clients_keep_to_their_own(&lab);
    assert_eq!(lab.exec("earlier", ENDPOINT).unwrap(), POD_LISTENER);
    assert_the_first_certificate_is_enough(&lab);
    let starts = fs::read_to_string(lab.dir.join("node/lib/once/starts")).unwrap();
    assert_eq!(starts, "started\n", "a finished pod ran again");
}

/// kube-proxy, the images of kubectl and CoreDNS, and the chart.
pub fn install_cluster_parts(lab: &Lab) {
    let tools = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools");
    let coredns = Path::new(output(command(tools).arg("coredns")).trim()).join("coredns");
    let _turn = turn();
    lab.run(&["kube-proxy-pod"]);
    lab.run(&["image", "kubectl", "busybox"]);
    lab.run(&["image", coredns.to_str().unwrap()]);
    lab.inside("cloud", || lab.release().install(&["replicas=0"]));
}

/// Returns the length that the audit log had when the agent last started.
fn install_beside_a_running_pod(lab: &mut Lab) -> usize {
    let earlier_reaches = |lab: &Lab| by_cluster_ip(lab, "earlier", "/tmp/ca.crt", "--raw /api");
    let earlier = |lab: &Lab| {
        lab.kubectl("get pod earlier -o jsonpath={.status.containerStatuses[0].containerID}")
    };
    lab.await_condition("pod/earlier", "Ready", "True");
    eventually("the pod reaches the API", || earlier_reaches(lab).is_ok());
    let container = earlier(lab);

    lab.start_agent("service", &[]);
    lab.run(&["kubelet", AGENT_URL]);
    // Only the new kubelet can finish this deletion, and start the successor.
    lab.kubectl(&format!("delete {KUBE_PROXY} --timeout=90s"));
    eventually("kube-proxy has written its rules anew", || {
        let log = format!("logs -n kube-system ds/kube-proxy --pod-running-timeout={PATIENCE:?}");
        let mut logs = lab.command(&["kubectl"]);
        let log = logs.args(log.split(' ')).output().unwrap().stdout;
        String::from_utf8_lossy(&log)
            .lines()
            .any(|line| line.contains("synced") && line.contains("endpoint slice config"))
    });
    throughout(Duration::from_secs(2), "it still does", || {
        earlier_reaches(lab).is_ok()
    });

    lab.kill_agent();
    earlier_reaches(lab).unwrap();
    let audited = lab.log("audit").len();
    lab.start_agent("service", &[]);
    // kube-proxy cannot know of this Service before it is back with the new agent.
    lab.apply("node/manifests/cluster-dns.yaml");
    eventually("kube-proxy follows the new agent", || {
        rules(lab).contains("kube-system/kube-dns")
    });
    earlier_reaches(lab).unwrap();
    assert_eq!(earlier(lab), container);
    assert_eq!(lab.exec("earlier", ENDPOINT).unwrap(), "10.96.0.1:443");
    audited
}

pub const DNS_VALUES: [&str; 4] = [
    "replicas=0",
    "dns.enabled=true",
    "dns.image=localhost/coredns:lab",
    "dns.upstream=10.77.0.1",
];

/// A client and a server that have both used the API and the node's own DNS.
pub fn start_shop(lab: &Lab) {
    lab.apply("node/manifests/shop.yaml");
    eventually("the Service answers", || service_answers(lab));
    assert_eq!(lab.exec("client", ENDPOINT).unwrap(), POD_LISTENER);
    assert_clients_keep_to_their_own(lab);
    assert!(!rules(lab).contains("10.244.9.9"), "DNS leaves the node");
}

fn finish_the_one_off_pod(lab: &Lab) {
    lab.write_on_node("once/finish", "");
    eventually("kubelet has told the agent that it finished", || {
        let pods = lab.ask_agent("/api/v1/pods?fieldSelector=spec.nodeName%3Dedge-1");
        let mut pods = pods["items"].as_array().unwrap().iter();
        pods.any(|pod| pod["metadata"]["name"] == "once" && pod["status"]["phase"] == "Succeeded")
    });
    assert_eq!(lab.condition("pod/once", "Ready"), "True");
}

fn power_on(lab: &mut Lab) {
    let _turn = turn();
    let start = Instant::now();
    lab.start_agent("service", &[]);
    lab.run(&["node-up", AGENT_URL]);
    eventually("the Service's name resolves", || resolves(lab));
    let resolved = start.elapsed();
    eventually("the Service answers", || service_answers(lab));
    assert_eq!(read(lab, "client", "client").unwrap(), "client");
    let all = start.elapsed();
    let load = fs::read_to_string("/proc/loadavg").unwrap();
    println!(
        "after power-on DNS answered in {resolved:.1?}, the Service and the API in {all:.1?}; load {}",
        load.trim()
    );
    assert!(all < SERVICES_RETURN, "they took {all:?}");
}

#[track_caller]
pub fn await_services(lab: &Lab) {
    eventually("the Service's name resolves", || resolves(lab));
    eventually("the Service answers", || service_answers(lab));
}

fn resolves(lab: &Lab) -> bool {
    let query = "timeout 1 nslookup -type=a server.default.svc.cluster.local";
    lab.exec("client", query)
        .is_ok_and(|answer| answer.contains(SERVER_IP))
}

fn service_answers(lab: &Lab) -> bool {
    lab.exec("client", "timeout 2 wget -qO- http://server")
        .is_ok_and(|page| page == "served")
}

/// A ConfigMap's owner, through kubectl with nothing but the pod's own settings.
fn read(lab: &Lab, pod: &str, name: &str) -> Result<String, String> {
    let get = format!("kubectl get configmap {name} -o jsonpath={{.data.owner}}");
    lab.exec(pod, &get)
}

/// kubelet reviews the client's token and rights, and the client its own.
fn reviews_pass(lab: &Lab) -> bool {
    let script = "kubectl auth can-i get configmap/client && kubectl --server=https://10.77.0.2:10250 \
         --insecure-skip-tls-verify --token=$(cat /var/run/secrets/kubernetes.io/serviceaccount/token) get --raw /metrics";
    lab.exec("client", script)
        .is_ok_and(|out| out.starts_with("yes") && out.contains("kubelet_running_pods"))
}

fn by_cluster_ip(lab: &Lab, pod: &str, authority: &str, what: &str) -> Result<String, String> {
    let get = format!(
        "cd /var/run/secrets/kubernetes.io/serviceaccount && kubectl --request-timeout=5s \
         --server=https://10.96.0.1 --certificate-authority={authority} --token=$(cat token) get {what}"
    );
    lab.exec(pod, &get)
}

#[track_caller]
pub fn assert_clients_keep_to_their_own(lab: &Lab) {
    for (pod, other) in [("client", "server"), ("server", "client")] {
        assert_eq!(read(lab, pod, pod).unwrap(), pod);
        let refusal = read(lab, pod, other).unwrap_err();
        assert!(refusal.contains("(Forbidden)"), "{refusal}");
    }
}

/// Each pod has both CAs, and dials what its environment names: the API server, or the agent.
#[track_caller]
fn assert_the_first_certificate_is_enough(lab: &Lab) {
    let get = "cd /var/run/secrets/kubernetes.io/serviceaccount && sed /END/q ca.crt >/tmp/first.crt \
         && kubectl --server=https://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT \
         --certificate-authority=/tmp/first.crt --token=$(cat token) get --raw /api >/dev/null \
         && grep -c BEGIN ca.crt";
    for pod in ["earlier", "client"] {
        assert_eq!(lab.exec(pod, get), Ok("2".into()), "{pod}");
    }
}

/// The reboot has ended the last container that did not trust the agent.
fn assert_the_cluster_ip_leads_to_the_agent(lab: &Lab) {
    let own = "configmap client -o jsonpath={.data.owner}";
    assert_eq!(
        by_cluster_ip(lab, "client", "ca.crt", own).unwrap(),
        "client"
    );
}

/// What kube-proxy has written.
fn rules(lab: &Lab) -> String {
    lab.run(&["edge", "iptables-save"])
}

/// The server's, the client's and CoreDNS's, as the node has them.
fn addresses(lab: &Lab) -> Vec<String> {
    let own = |pod| lab.exec(pod, "hostname -i").unwrap();
    let rules = rules(lab);
    let dns = rules.split_once("kube-system/kube-dns:dns -> ").unwrap().1;
    let dns = dns.split(':').next().unwrap().to_owned();
    vec![own("server"), own("client"), dns]
}

fn cloud_endpoints(lab: &Lab) -> Vec<String> {
    let slices = lab.kubectl("get endpointslices -l kubernetes.io/service-name=server -o json");
    let slices: Value = serde_json::from_str(&slices).unwrap();
    let endpoints = slices["items"].as_array().unwrap().iter();
    endpoints
        .flat_map(|slice| slice["endpoints"].as_array().into_iter().flatten())
        .filter(|endpoint| endpoint["conditions"]["ready"] == true)
        .map(|endpoint| endpoint["addresses"][0].as_str().unwrap().to_owned())
        .collect()
}

/// Of all that the node and its pods have asked since the audit log was `start` bytes long.
#[track_caller]
fn assert_one_watch_each(lab: &Lab, start: usize) {
    for resource in ["services", "endpointslices"] {
        eventually(&format!("one watch of {resource} is open"), || {
            let log = lab.log("audit");
            let events = log[start..]
                .lines()
                .filter(|line| line.contains(resource))
                .filter_map(|line| serde_json::from_str::<Value>(line).ok())
                .filter(|event| event["objectRef"]["resource"] == resource)
                .filter(|event| event["sourceIPs"][0] != "10.77.0.1")
                .filter(|event| !is_probe(event["requestURI"].as_str().unwrap()));
            let mut open = BTreeSet::new();
            for event in events {
                let id = event["auditID"].to_string();
                if event["stage"] == "ResponseComplete" {
                    open.remove(&id);
                } else if event["verb"] == "watch" && event["stage"] == "ResponseStarted" {
                    assert_eq!(event["user"]["username"], "system:node:edge-1", "{event}");
                    open.insert(id);
                }
            }
            open.len() == 1
        });
    }
}

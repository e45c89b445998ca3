//! Taking yurthub's place in the middle of an outage: its name, its arguments and its files.

use std::collections::BTreeSet;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;

use serde_json::Value;

use crate::harness::agent::BINARY;
use crate::harness::lab::{AGENT_URL, Lab, turn};
use crate::harness::process::{Daemon, command, output};
use crate::harness::wait::eventually;
use crate::harness::yurthub::Cache;

/// Those of the unit that `yurtadm join` installs.
const ARGUMENTS: &str = "--v=2 --bind-address=127.0.0.1 --serve-port=10267 --node-name=edge-1 \
    --nodepool-name=lab --server-addr=https://10.77.0.1:6443 --working-mode=edge \
    --bootstrap-mode=kubeletcertificate --namespace=kube-system";
const TOKEN: &str = "cat /var/run/secrets/kubernetes.io/serviceaccount/token";
const READ_A_SERVICE: &str = "kubectl get --raw /api/v1/namespaces/default/services/web";

#[test]
fn pods_come_back_after_a_swap_and_a_reboot_without_the_cloud() {
    let mut lab = Lab::start_without_agent();
    lab.run(&["image", "kubectl", "busybox"]);
    lab.apply("node/manifests/earlier.yaml");
    lab.apply("node/manifests/web.yaml");
    lab.kubectl("wait --for=condition=Available deployment/web --timeout=90s");
    lab.await_condition("pod/earlier", "Ready", "True");
    let pages = web_pods(&lab);
    let token = lab.exec("earlier", TOKEN).unwrap();
    let cache = leave_yurthubs_files(&lab);
    let untouched = cache.contents();

    lab.run(&["cut"]);
    let swapped = start_as_yurthub(&lab);
    eventually("it has the token", || {
        swapped.log().contains("and 3 tokens")
    });
    lab.power_off();
    let turn = turn();
    lab.run(&["node-up", AGENT_URL]);
    let _agent = start_as_yurthub(&lab);
    lab.await_pages(&pages);
    drop(turn);
    eventually("the pod reads a Service", || {
        lab.exec("earlier", READ_A_SERVICE).is_ok()
    });
    assert_eq!(lab.exec("earlier", TOKEN).unwrap(), token);

    lab.kubectl("delete pod earlier --force");
    lab.kubectl("scale deployment/web --replicas=3");
    lab.run(&["heal"]);
    eventually("the node runs what the cloud wants", || {
        let wanted = web_pods(&lab);
        wanted.len() == 3 && lab.pages() == wanted && lab.exec("earlier", "true").is_err()
    });
    eventually("nothing imported is left", || {
        let entries = lab.run(&[
            "node",
            BINARY,
            "cache",
            "--root-dir=/var/lib/yurthub",
            "--output=json",
        ]);
        let entries: Vec<Value> = serde_json::from_str(&entries).unwrap();
        entries.iter().all(|entry| entry["resourceVersion"] != "1")
    });
    assert!(cache.contents() == untouched);
}

fn web_pods(lab: &Lab) -> BTreeSet<String> {
    let names = lab.kubectl("get pods -l app=web -o jsonpath={.items[*].metadata.name}");
    names.split_whitespace().map(String::from).collect()
}

/// Its cache, and the serving certificate that the cluster signed for it.
fn leave_yurthubs_files(lab: &Lab) -> Cache {
    let cache = Cache {
        root: lab.dir.join("node/etc/kubernetes/cache"),
        legacy: false,
    };
    for (component, path) in [
        ("kubelet", "/api/v1/nodes"),
        ("kubelet", "/api/v1/pods"),
        ("kubelet", "/api/v1/namespaces/default/configmaps"),
        ("kubelet", "/apis/storage.k8s.io/v1/csinodes"),
        ("kubelet", "/apis/storage.k8s.io/v1/csidrivers"),
        ("kubelet", "/apis/node.k8s.io/v1/runtimeclasses"),
        ("multiplexer-proxy-edge-1", "/api/v1/services"),
        (
            "multiplexer-proxy-edge-1",
            "/apis/discovery.k8s.io/v1/endpointslices",
        ),
    ] {
        let list = lab.kubectl(&format!("get --raw {path}"));
        cache.put_list(component, &serde_json::from_str(&list).unwrap());
    }
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -days 30 \
        -CA pki/ca.crt -CAkey pki/ca.key -subj /O=system:nodes/CN=system:node:edge-1 \
        -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth \
        -addext subjectAltName=DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc,\
        DNS:kubernetes.default.svc.cluster.local,IP:10.96.0.1,IP:169.254.2.1,IP:127.0.0.1";
    let pem = output(
        command("openssl")
            .current_dir(&lab.dir)
            .args(request.split(' ')),
    );
    lab.write_on_node("yurthub/pki/yurthub-server-current.pem", &pem);
    cache
}

fn start_as_yurthub(lab: &Lab) -> Daemon {
    let program = lab.dir.join("yurthub");
    let _ = fs::remove_file(&program);
    symlink(BINARY, &program).unwrap();
    let line = ["hub", program.to_str().unwrap()].into_iter();
    let mut agent = lab.spawn(&line.chain(ARGUMENTS.split(' ')).collect::<Vec<_>>());
    eventually("the agent is ready", || {
        agent.assert_running();
        lab.fetch((Ipv4Addr::LOCALHOST, 10267), "/v1/readyz")
            .is_some()
    });
    agent
}

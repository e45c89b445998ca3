use serde_json::{Value, json};

use super::*;

fn facts() -> Facts {
    Facts {
        node: "a".into(),
        enabled: Filter::value_variants().into(),
        listener: "169.254.2.1:10268".parse().ok(),
        authority: Some("OURS\n".into()),
        all_trust: true,
        pool: Some("p".into()),
        pool_nodes: Some(["a", "b"].map(String::from).into()),
        ..Facts::default()
    }
}

fn run(filter: Filter, facts: &Facts, key: &str, mut object: Value) -> Option<Value> {
    let json = object.to_string().into_bytes();
    (!filter.concerns(facts, key, &json) || filter.apply(facts, key, &json, &mut object))
        .then_some(object)
}

#[test]
fn nobody_is_sent_to_a_listener_that_they_would_not_trust() {
    let slice =
        json!({"addressType": "IPv4", "endpoints": [], "ports": [{"name": "https", "port": 1}]});
    let forwarded = |facts: Facts| {
        let key = "default/kubernetes";
        run(Filter::ForwardKubeSvcTraffic, &facts, key, slice.clone()).unwrap()
    };
    assert_eq!(forwarded(facts())["ports"][0]["port"], 10268);
    let spoilers: [fn(&mut Facts); 5] = [
        |facts| facts.all_trust = false,
        |facts| facts.authority = None,
        |facts| facts.listener = None,
        |facts| facts.listener = "[fd00::2:1]:10268".parse().ok(),
        |facts| facts.enabled.retain(|filter| *filter != Filter::RootCa),
    ];
    for spoil in spoilers {
        let mut facts = facts();
        spoil(&mut facts);
        assert_eq!(forwarded(facts), slice);
    }
}

#[test]
fn a_pools_first_mention_decides_whether_it_listens() {
    for (pools, kept) in [
        ("p", true),
        (" q , p ", true),
        ("*", true),
        ("p,-p", true),
        ("*,-p", false),
        ("-p,p", false),
        ("q", false),
        ("", false),
    ] {
        for (kind, kept) in [("NodePort", kept), ("ClusterIP", true)] {
            let service = json!({"metadata": {"annotations": {services::LISTEN: pools}}, "spec": {"type": kind}});
            let shown = run(Filter::NodePortIsolation, &facts(), "n/s", service);
            assert_eq!(shown.is_some(), kept, "{pools} {kind}");
        }
    }
}

#[test]
fn topology_keeps_what_is_near_and_everything_if_the_pool_is_unknown() {
    let slice = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": "s"}},
        "endpoints": [{"nodeName": "a"}, {"nodeName": "b"}, {"nodeName": "c"}, {}],
    });
    for (topology, pool_is_known, left) in [
        (Topology::Node, true, 1),
        (Topology::Pool, true, 2),
        (Topology::Pool, false, 4),
    ] {
        let mut facts = facts();
        facts.topologies.set("n/s", Some(topology));
        facts.pool_nodes.take_if(|_| !pool_is_known);
        let shown = run(Filter::ServiceTopology, &facts, "n/s-1", slice.clone()).unwrap();
        assert_eq!(shown["endpoints"].as_array().unwrap().len(), left);
    }
}

#[test]
fn an_object_of_any_other_shape_is_left_as_it_is() {
    let marks = format!(
        "KUBERNETES_SERVICE_ {} {}",
        services::LISTEN,
        services::DISCARD
    );
    let odd = json!([1, "a", null, []]);
    let object = json!({
        "metadata": marks, "data": odd, "ports": odd, "endpoints": 1, "restartPolicy": "Always",
        "status": {"containers": odd},
    });
    for &filter in Filter::value_variants() {
        for key in [
            "default/kubernetes",
            "kube-system/kube-proxy",
            "n/kube-root-ca.crt",
        ] {
            assert_eq!(run(filter, &facts(), key, object.clone()).unwrap(), object);
        }
    }
}

#[test]
fn fields_of_a_later_kubernetes_survive() {
    let port = json!({"name": "https", "port": 1, "novel": 1});
    let variable = json!({"name": "KUBERNETES_SERVICE_HOST", "novel": 2});
    let container = json!({"env": [variable], "imagePullPolicy": "Always", "novel": 3});
    let object = json!({
        "spec": {"ports": [port], "containers": [container], "novel": 4},
        "addressType": "IPv4", "ports": [port], "novel": u64::MAX,
    });
    let novelties = |object: &Value| object.to_string().matches("novel").count();
    for filter in [
        Filter::MasterService,
        Filter::ServiceEnvUpdater,
        Filter::ForwardKubeSvcTraffic,
        Filter::ImagePullPolicy,
    ] {
        let shown = run(filter, &facts(), "default/kubernetes", object.clone()).unwrap();
        assert_ne!(shown, object);
        assert_eq!((novelties(&shown), &shown["novel"]), (6, &json!(u64::MAX)));
    }
}

//! The only writer of the objects that the clients follow. It keeps the ledger.

use serde_json::{Value, json};

use super::ledger::{Kind, Ledger, Object, SLOTS};
use super::questions::OWN_PODS;
use crate::harness::http::Client;
use crate::harness::objects::{items, name, version};
use crate::harness::wait::eventually;
use crate::harness::watch::Watch;

pub fn collection(namespace: &str, kind: Kind) -> String {
    let (group, plural) = match kind {
        Kind::ConfigMap => ("api/v1", "configmaps"),
        Kind::Pod => ("api/v1", "pods"),
        Kind::Service => ("api/v1", "services"),
        Kind::Slice => ("apis/discovery.k8s.io/v1", "endpointslices"),
    };
    format!("/{group}/namespaces/{namespace}/{plural}")
}

pub struct Churn {
    /// Of the server that is written to.
    pub admin: Client,
    pub ledger: Ledger,
    pub writes: u32,
    /// Of the namespace and the node.
    site: String,
    rng: fastrand::Rng,
}

impl Churn {
    pub fn new(admin: Client, site: &str, rng: fastrand::Rng) -> Self {
        Self {
            admin,
            ledger: Ledger::default(),
            writes: 0,
            site: site.into(),
            rng,
        }
    }

    pub fn step(&mut self) {
        let kind = self.rng.choice(Kind::ALL).unwrap();
        let slot = self.rng.usize(..SLOTS);
        match (self.ledger.present.latest(kind)[slot], self.rng.u8(..10)) {
            (Some(object), 0) => self.delete(kind, slot, object),
            (Some(object), 1..7) => self.write(kind, slot, object.red),
            (Some(object), _) => self.write(kind, slot, !object.red),
            (None, chance) => self.write(kind, slot, chance < 5),
        }
    }

    /// Changes something in the answer to every question.
    pub fn touch_every_answer(&mut self) {
        for kind in Kind::ALL {
            self.write(kind, 0, true);
            self.write(kind, 1, false);
        }
    }

    /// The ledger itself must be right.
    pub fn assert_agrees_with_server(&self) {
        for kind in Kind::ALL {
            let list = self.get(&collection(&self.site, kind));
            let listed = items(&list)
                .iter()
                .map(|item| (name(item).to_owned(), version(item)));
            let recorded = self.ledger.present.latest(kind).into_iter().enumerate();
            let recorded =
                recorded.filter_map(|(slot, it)| Some((format!("o{slot}"), it?.version)));
            assert_eq!(Vec::from_iter(listed), Vec::from_iter(recorded), "{kind:?}");
        }
    }

    fn get(&self, path: &str) -> Value {
        eventually("the server's cache is filled", || self.admin.answers(path));
        self.admin.get(path).ok()
    }

    fn write(&mut self, kind: Kind, slot: usize, red: bool) {
        self.writes += 1;
        let stamp = self.writes;
        // Now and then one that spans many frames, and helps to push others out of a view's buffer.
        let padding = (self.rng.u8(..60) == 0).then(|| "x".repeat(self.rng.usize(..60_000)));
        let metadata = json!({
            "name": format!("o{slot}"),
            "labels": {"colour": if red { "red" } else { "blue" }},
            "annotations": {"stamp": stamp.to_string(), "padding": padding},
            "managedFields": [{}],
        });
        let path = collection(&self.site, kind);
        let reply = if self.ledger.present.latest(kind)[slot].is_some() {
            self.admin
                .patch(&format!("{path}/o{slot}"), &json!({"metadata": metadata}))
        } else {
            let mut object = self.blank(kind, slot);
            object["metadata"] = metadata;
            self.admin.post(&path, &object)
        };
        let version = version(&reply.ok());
        self.ledger.record(
            kind,
            slot,
            version,
            Some(Object {
                version,
                stamp,
                red,
            }),
        );
    }

    fn blank(&self, kind: Kind, slot: usize) -> Value {
        match kind {
            Kind::ConfigMap => json!({}),
            Kind::Pod => json!({"spec": {
                "nodeName": if slot < OWN_PODS { &self.site } else { "elsewhere" },
                "automountServiceAccountToken": false,
                "containers": [{"name": "main", "image": "pause"}],
            }}),
            Kind::Service if slot % 2 == 1 => {
                json!({"spec": {"type": "ExternalName", "externalName": "example.test"}})
            }
            Kind::Service => json!({"spec": {"clusterIP": "None"}}),
            Kind::Slice => json!({"addressType": "IPv4", "endpoints": []}),
        }
    }

    /// The reply does not always name a version, and a pod is marked first, so a watch has to tell.
    fn delete(&mut self, kind: Kind, slot: usize, object: Object) {
        self.writes += 1;
        let path = collection(&self.site, kind);
        let one =
            format!("{path}?watch=true&resourceVersion=0&fieldSelector=metadata.name%3Do{slot}");
        let mut opened = None;
        eventually("the server's cache is filled", || {
            opened
                .insert(self.admin.open("GET", &one, &[]).unwrap())
                .status
                == 200
        });
        let mut watch = Watch::new(&one, opened.unwrap());
        self.admin
            .delete(&format!("{path}/o{slot}?gracePeriodSeconds=0"))
            .ok();
        loop {
            let event = watch.change();
            let version = version(&event["object"]);
            if version <= object.version {
                continue;
            }
            if event["type"] == "DELETED" {
                return self.ledger.record(kind, slot, version, None);
            }
            self.ledger
                .record(kind, slot, version, Some(Object { version, ..object }));
        }
    }
}

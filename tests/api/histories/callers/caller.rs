//! One service account, its namespace, and the steps that its history is made of.

use std::sync::Mutex;
use std::thread;

use serde_json::{Value, json};

use super::Outage;
use super::model::{Answer, Freshness, Model, Object, Question, SLOTS, State};
use crate::front::{Front, HOLD};
use crate::harness::http::{Client, query};
use crate::harness::objects::{after, items, name, named};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::harness::watch::Watch;

#[derive(Clone, Copy, Debug)]
enum Step {
    Get,
    List,
    Watch,
    /// A get whose reply is overtaken by a change, and by a second get.
    OverlappingGets,
    CloudWrites,
    /// A create, update, patch or delete.
    Writes,
    DeletesAll,
    /// Its rights are withdrawn and it is refused, or they are given back.
    Rights,
}

/// What callers do, in turn. `None` is a kind that is drawn at random.
const HABITS: [[Option<Step>; 3]; 5] = {
    use Step::*;
    [
        [Some(List), Some(Writes), None],
        [Some(Get), Some(Watch), Some(CloudWrites)],
        [Some(OverlappingGets), Some(CloudWrites), None],
        [Some(List), Some(Rights), None],
        [None, None, None],
    ]
};
const STEPS: [Step; 8] = {
    use Step::*;
    [
        Get,
        List,
        Watch,
        OverlappingGets,
        CloudWrites,
        Writes,
        DeletesAll,
        Rights,
    ]
};

pub struct Caller {
    model: Model,
    client: Client,
    namespace: String,
    /// The path of its ConfigMaps, or of its Secrets.
    collection: String,
    kind: &'static str,
    steps: [Step; 3],
    /// The one list that it reads and watches, or `None` for any.
    list: Option<Question>,
    watches: Vec<Watch>,
    rng: fastrand::Rng,
}

impl Caller {
    pub fn new(site: &Site, index: usize, mut rng: fastrand::Rng) -> Self {
        let namespace = format!("{}-{index}", site.name);
        let account = site.add_account(&namespace);
        let metadata = named(&namespace);
        site.admin.post("/api/v1/namespaces", &metadata).ok();
        let (plural, kind) = rng
            .choice([("configmaps", "ConfigMap"), ("secrets", "Secret")])
            .unwrap();
        let lists = [
            Some(Question::Red),
            Some(Question::Red),
            Some(Question::All),
            None,
        ];
        let mut caller = Self {
            model: Model::new(),
            client: site.local.bearer(&site.token(&namespace)),
            collection: format!("/api/v1/namespaces/{namespace}/{plural}"),
            steps: HABITS[index % HABITS.len()].map(|it| it.or(rng.choice(STEPS)).unwrap()),
            list: rng.choice(lists).unwrap(),
            watches: Vec::new(),
            namespace,
            kind,
            rng,
        };
        caller.model.tell(format!("{account}, with {plural}"));
        caller.set_rights(site, true);
        (0..SLOTS).for_each(|slot| caller.write(&site.admin, slot, false));
        caller
    }

    /// The front holds back one caller's reply at a time.
    pub fn step(&mut self, site: &Site, front: &Mutex<Front>) {
        let (slot, own) = (self.rng.usize(..SLOTS), self.client.clone());
        let lists = [Question::All, Question::Red, Question::Named(slot)];
        let list = self.list.or(self.rng.choice(lists)).unwrap();
        match self.rng.choice(self.steps).unwrap() {
            Step::CloudWrites => self.write(&site.admin, slot, false),
            Step::Rights if self.model.refused => self.set_rights(site, true),
            _ if self.model.refused => {}
            Step::Rights => {
                self.set_rights(site, false);
                // The server sees each get. A list may be answered by a watch that it has allowed.
                self.ask(Question::Get(slot), Freshness::Latest);
            }
            Step::Get => self.ask(Question::Get(slot), Freshness::Latest),
            Step::List => {
                let freshness = self.rng.choice([Freshness::Latest, Freshness::Any]);
                self.ask(list, freshness.unwrap());
            }
            Step::Watch => self.watch(list),
            Step::OverlappingGets => self.overlap(site, &front.lock().unwrap(), slot),
            Step::Writes => self.write(&own, slot, true),
            Step::DeletesAll => {
                self.model.tell("it deletes the collection".into());
                own.delete(&self.collection).ok();
                for slot in 0..SLOTS {
                    if self.model.now()[slot].is_some() {
                        self.model.change(slot, None, true);
                    }
                }
                self.model.owe_nothing();
            }
        }
    }

    pub fn sit_out(&mut self, outage: Outage) {
        self.model.tell(format!("-- {outage:?}"));
        self.watches.clear();
        if outage == Outage::Kill {
            self.model.kill();
        }
        Question::all().for_each(|question| self.ask(question, Freshness::Offline));
        self.model.tell("-- online".into());
    }

    pub fn finish(self) -> Model {
        self.model
    }

    fn path(&self, question: Question) -> String {
        let all = &self.collection;
        match question {
            Question::Get(slot) => format!("{all}/{slot}"),
            Question::All => all.clone(),
            Question::Red => query(all, "labelSelector=colour%3Dred"),
            Question::Named(slot) => query(all, &format!("fieldSelector=metadata.name%3D{slot}")),
        }
    }

    fn ask(&mut self, question: Question, freshness: Freshness) {
        let version = match freshness {
            Freshness::Any => "resourceVersion=0",
            _ => "",
        };
        let answer = read(&self.client, &query(&self.path(question), version)).0;
        self.model.judge(question, freshness, answer);
    }

    fn watch(&mut self, question: Question) {
        let path = self.path(question);
        let (answer, list) = read(&self.client, &path);
        self.model.judge(question, Freshness::Latest, answer);
        if matches!(answer, Answer::State(_)) {
            self.model.tell("it watches that".into());
            self.watches.push(self.client.watch(&path, &after(&list)));
        }
    }

    fn overlap(&mut self, site: &Site, front: &Front, slot: usize) {
        let (question, own) = (Question::Get(slot), self.rng.u8(..4) == 0);
        let (slow, path) = (self.client.with(HOLD, "1"), self.path(question));
        let writer = if own { &self.client } else { &site.admin }.clone();
        let before = self.model.now();
        let first = thread::scope(|scope| {
            let first = scope.spawn(|| read(&slow, &path).0);
            front.await_held();
            self.model.tell(format!("{question:?} is on its way back"));
            self.write(&writer, slot, own);
            if !own || self.rng.bool() {
                self.ask(question, Freshness::Latest);
            }
            front.release();
            first.join().unwrap()
        });
        // It was asked before the change, so either state is right.
        self.model.tell(format!("it arrives: {first:?}"));
        let is_right = |state: State| {
            [before, self.model.now()]
                .iter()
                .any(|it| it[slot] == state[slot])
        };
        assert!(
            matches!(first, Answer::State(state) if is_right(state)),
            "{path}: {first:?}"
        );
    }

    /// Creates the object if it is absent, and otherwise changes or deletes it.
    fn write(&mut self, writer: &Client, slot: usize, own: bool) {
        let (path, old) = (self.path(Question::Get(slot)), self.model.now()[slot]);
        let new = Object {
            stamp: self.model.next_stamp(),
            red: old.map_or(self.rng.u8(..4) > 0, |old| old.red ^ self.rng.bool()),
        };
        let labels =
            json!({"colour": if new.red { "red" } else { "blue" }, "stamp": new.stamp.to_string()});
        let metadata = json!({"name": slot.to_string(), "labels": labels});
        let object = json!({"apiVersion": "v1", "kind": self.kind, "metadata": metadata});
        let patch = |path: &str, format: &str, patch: &Value| {
            let format = format!("application/{format}");
            writer.send("PATCH", path, &format, patch.to_string().as_bytes())
        };
        let replace = json!([{"op": "replace", "path": "/metadata/labels", "value": labels}]);
        let apply = query(&path, "fieldManager=test&force=true");
        let (verb, reply) = match (old, self.rng.u8(..6)) {
            (_, 0) => ("applies", patch(&apply, "apply-patch+yaml", &object)),
            (None, _) => ("creates", writer.post(&self.collection, &object)),
            (_, 1) => ("updates", writer.put(&path, &object)),
            (_, 2) => ("patches", writer.patch(&path, &object)),
            (_, 3) => ("merges", patch(&path, "merge-patch+json", &object)),
            (_, 4) => ("edits", patch(&path, "json-patch+json", &replace)),
            _ => ("deletes", writer.delete(&path)),
        };
        reply.ok();
        let (who, new) = (
            if own { "it" } else { "the cloud" },
            (verb != "deletes").then_some(new),
        );
        self.model.tell(format!("{who} {verb} {slot}: {new:?}"));
        self.model.change(slot, new, own);
    }

    fn set_rights(&mut self, site: &Site, granted: bool) {
        let namespace = &self.namespace;
        let bindings =
            format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/rolebindings");
        let user = format!("system:serviceaccount:{}:{namespace}", site.name);
        let mut binding = named("all");
        binding["roleRef"] = json!({"kind": "ClusterRole", "name": "cluster-admin"});
        binding["subjects"] = json!([{"kind": "User", "name": user}]);
        match granted {
            true => site.admin.post(&bindings, &binding).ok(),
            false => site.admin.delete(&format!("{bindings}/all")).ok(),
        };
        let direct = site.admin.with("impersonate-user", &user);
        eventually("the server has taken that in", || {
            direct.answers(&self.collection) == granted
        });
        self.model.tell(format!("it has rights: {granted}"));
        self.model.refused = !granted;
        self.model.owe_nothing();
    }
}

fn read(client: &Client, path: &str) -> (Answer, Value) {
    let reply = client.get(path);
    let mut state = State::default();
    let body = match reply.status {
        200 => reply.ok(),
        404 => return (Answer::State(state), Value::Null),
        code => return (Answer::Refused(code), Value::Null),
    };
    let objects = match body.get("items") {
        Some(_) => items(&body),
        None => std::slice::from_ref(&body),
    };
    for object in objects {
        let labels = &object["metadata"]["labels"];
        state[name(object).parse::<usize>().unwrap()] = Some(Object {
            stamp: labels["stamp"].as_str().unwrap().parse().unwrap(),
            red: labels["colour"] == "red",
        });
    }
    (Answer::State(state), body)
}

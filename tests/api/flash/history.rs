//! Every state that a list has had on the server.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::harness::http::Client;
use crate::harness::objects::{items, name, version};

type State = BTreeMap<String, Value>;

pub struct History {
    pub path: String,
    /// Each with the version that began it.
    states: Vec<(u64, State)>,
    cursor: u64,
}

/// List items come without these from the server, and with them from the agent.
fn bare(object: &Value) -> (String, Value) {
    let mut object = object.clone();
    let fields = object.as_object_mut().unwrap();
    fields.retain(|field, _| !["kind", "apiVersion"].contains(&field.as_str()));
    (name(&object).into(), object)
}

fn state(list: &Value) -> State {
    items(list).iter().map(bare).collect()
}

impl History {
    pub fn begin(admin: &Client, path: String) -> Self {
        let list = admin.get(&path).ok();
        Self {
            path,
            states: vec![(0, state(&list))],
            cursor: version(&list),
        }
    }

    pub fn catch_up(&mut self, admin: &Client) {
        let list = admin.get(&self.path).ok();
        let (goal, mut now) = (state(&list), self.states.last().unwrap().1.clone());
        let mut watch = None;
        while now != goal {
            let from = format!("resourceVersion={}", self.cursor);
            let watch = watch.get_or_insert_with(|| admin.watch(&self.path, &from));
            let event = watch.change();
            let (name, object) = bare(&event["object"]);
            match event["type"] == "DELETED" {
                true => now.remove(&name),
                false => now.insert(name, object),
            };
            self.states.push((version(&event["object"]), now.clone()));
        }
        self.cursor = version(&list);
    }

    /// Whether the server ever had this list, at `version` or later.
    pub fn had(&self, list: &Value, version: u64) -> bool {
        let first = self.states.partition_point(|(began, _)| *began <= version) - 1;
        let found = state(list);
        self.states[first..].iter().any(|(_, had)| *had == found)
    }
}

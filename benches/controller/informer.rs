//! Follows a collection, and keeps a summary of each object.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use serde_json::Value;

use crate::harness::http::Client;
use crate::harness::objects::{after, items, name};

type Summaries<T> = Mutex<HashMap<String, T>>;

pub struct Informer<T> {
    summaries: Arc<Summaries<T>>,
    watching: JoinHandle<()>,
}

impl<T: Default + Send + 'static> Informer<T> {
    /// `update` is called with every state of each object.
    pub fn start(admin: &Client, path: &'static str, update: fn(&mut T, &Value)) -> Self {
        let summaries: Arc<Summaries<T>> = Arc::default();
        let take = move |summaries: &Summaries<T>, object: &Value| {
            let mut summaries = summaries.lock().unwrap();
            update(summaries.entry(name(object).into()).or_default(), object);
        };
        let list = admin.get(path).ok();
        items(&list).iter().for_each(|it| take(&summaries, it));
        let (admin, weak, mut position) = (admin.clone(), Arc::downgrade(&summaries), after(&list));
        let watching = thread::spawn(move || {
            while let Some(summaries) = weak.upgrade() {
                let parameters = format!("{position}&timeoutSeconds=10&allowWatchBookmarks=true");
                let mut watch = admin.watch(path, &parameters);
                while let Some(event) = watch.event() {
                    assert_ne!(event["type"], "ERROR", "{event}");
                    position = after(&event["object"]);
                    if event["type"] != "BOOKMARK" {
                        take(&summaries, &event["object"]);
                    }
                }
            }
        });
        Self {
            summaries,
            watching,
        }
    }

    pub fn count(&self, wanted: impl Fn(&T) -> bool) -> usize {
        assert!(!self.watching.is_finished(), "the watch has failed");
        let summaries = self.summaries.lock().unwrap();
        summaries.values().filter(|it| wanted(it)).count()
    }

    pub fn all(&self, wanted: impl Fn(&T) -> bool) -> bool {
        self.count(|it| !wanted(it)) == 0
    }

    pub fn stop(self) {
        drop(self.summaries);
        self.watching.join().unwrap();
    }
}

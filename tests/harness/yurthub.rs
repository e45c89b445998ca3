//! A disk cache as yurthub writes it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::objects::{items, name};

pub struct Cache {
    pub root: PathBuf,
    /// Directories are named by the plural alone.
    pub legacy: bool,
}

impl Cache {
    fn directory(&self, component: &str, kind: &str, api_version: &str) -> PathBuf {
        let plural = kind.to_lowercase() + if kind.ends_with('s') { "es" } else { "s" };
        let (group, version) = api_version.split_once('/').unwrap_or(("core", api_version));
        self.root.join(component).join(match self.legacy {
            true => plural,
            false => format!("{plural}.{version}.{group}"),
        })
    }

    /// Returns its file.
    pub fn put(&self, component: &str, object: &Value) -> PathBuf {
        let [kind, api_version] = ["kind", "apiVersion"].map(|key| object[key].as_str().unwrap());
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
        let directory = self.directory(component, kind, api_version).join(namespace);
        fs::create_dir_all(&directory).unwrap();
        let file = directory.join(name(object));
        fs::write(&file, format!("{object}\n")).unwrap();
        file
    }

    /// Takes a list as the server sends it, and returns its directory.
    pub fn put_list(&self, component: &str, list: &Value) -> PathBuf {
        let kind = list["kind"].as_str().unwrap().strip_suffix("List").unwrap();
        let directory = self.directory(component, kind, list["apiVersion"].as_str().unwrap());
        let _ = fs::remove_dir_all(&directory);
        fs::create_dir_all(&directory).unwrap();
        for item in items(list) {
            let mut item = item.clone();
            (item["kind"], item["apiVersion"]) = (json!(kind), list["apiVersion"].clone());
            self.put(component, &item);
        }
        directory
    }

    /// Every path in it, and what each file holds.
    pub fn contents(&self) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
        let (mut found, mut queue) = (BTreeMap::new(), vec![self.root.clone()]);
        while let Some(path) = queue.pop() {
            let entries = fs::read_dir(&path).into_iter().flatten();
            queue.extend(entries.map(|entry| entry.unwrap().path()));
            found.insert(path.clone(), fs::read(path).ok());
        }
        found
    }
}

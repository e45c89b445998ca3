//! Kubeconfigs, and the YAML under them.

use serde_json::Value;

use super::{File, Kubeconfig, Location, Node, Path, decode_text, yaml};
use crate::fuzz::Check;

fn same(node: &Node, value: &Value) -> bool {
    let is_text = |expected: Option<&str>| node.text().is_ok_and(|text| text == expected);
    match value {
        Value::Null => is_text(None),
        Value::String(text) => is_text(Some(text)),
        Value::Bool(_) | Value::Number(_) => is_text(Some(&value.to_string())),
        Value::Array(values) => node.items().is_ok_and(|items| {
            items.len() == values.len() && items.iter().zip(values).all(|(a, b)| same(a, b))
        }),
        Value::Object(values) => node.fields().is_ok_and(|fields| {
            fields.len() == values.len()
                && (values.iter()).all(|(name, b)| fields.get(name).is_some_and(|a| same(a, b)))
        }),
    }
}

impl Check {
    pub fn kubeconfig(input: &[u8]) {
        let text = decode_text(input);
        let _ = Kubeconfig::published_roots(&text);
        match File::parse(&text).and_then(|file| file.select(None, Path::new("/"))) {
            Ok(config) => {
                assert!(!config.server.is_empty());
                let has_own = config.client.is_some() || config.token.is_some();
                assert_ne!(has_own, config.plugin.is_some());
                // No file that an input names is opened.
                if matches!(config.authority.location, Location::Base64(_)) {
                    let _ = config.roots();
                }
            }
            Err(fault) => assert!(!fault.to_string().contains(char::is_control)),
        }
        if let Ok(value) = serde_json::from_str::<Value>(&text)
            && let json = value.to_string()
            && !json.contains("\"<<\":")
            && let Ok(Some(node)) = yaml::parse(&json)
        {
            assert!(same(&node, &value));
        }
    }
}

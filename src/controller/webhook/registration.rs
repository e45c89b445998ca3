//! Keeps the MutatingWebhookConfiguration pointing at us, or empty if there is no webhook.

use std::convert::Infallible;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::watch;
use tracing::{info, warn};

use super::{PATH, Webhook};
use crate::controller::NAME;
use crate::controller::api::{Api, Patch};
use crate::controller::reflector::{WatchEvent, list_and_watch};

const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
/// The second is for a kube-controller-manager without `--use-service-account-credentials`.
const FROM_NODE_CONTROLLER: &str = "request.userInfo.username in \
    ['system:serviceaccount:kube-system:node-controller', 'system:kube-controller-manager']";
const MARKS_NOT_READY: &str = "has(oldObject.status.conditions) && has(object.status.conditions) \
    && oldObject.status.conditions.exists(c, c.type == 'Ready' && c.status == 'True') \
    && object.status.conditions.exists(c, c.type == 'Ready' && c.status == 'False')";
/// Also spaces our writes, should something else keep undoing them.
const PAUSE: Duration = Duration::from_secs(1);

pub async fn keep(api: &Api, webhook: Option<&Webhook>) -> Infallible {
    let (seen, mut present) = watch::channel(None::<Value>);
    let by_name = format!("metadata.name={NAME}");
    let following = list_and_watch(api, CONFIGURATIONS, &by_name, |event| match event {
        WatchEvent::Applied(configuration) => drop(seen.send_replace(Some(configuration))),
        WatchEvent::Listing => drop(seen.send_replace(None)),
        WatchEvent::Deleted(_) | WatchEvent::Listed => {
            if matches!(event, WatchEvent::Deleted(_)) {
                seen.send_replace(None);
            }
            if webhook.is_some() && seen.borrow().is_none() {
                warn!(
                    "MutatingWebhookConfiguration {NAME}, which the chart creates, is missing: a silent node's pods will leave their Services for a moment"
                );
            }
        }
    });
    let correcting = async {
        let unused = watch::Sender::default();
        let mut identity = webhook
            .map_or(&unused, |webhook| &webhook.identity)
            .subscribe();
        loop {
            let wanted = match (webhook, &*identity.borrow_and_update()) {
                (None, _) => Some(vec![]),
                (Some(webhook), Some(identity)) => Some(vec![entry(webhook, &identity.ca_bundle)]),
                (Some(_), None) => None,
            };
            let configuration = present.borrow_and_update().clone();
            if let (Some(wanted), Some(configuration)) = (wanted, configuration)
                && !agrees(&configuration, &wanted)
            {
                write(api, wanted).await;
                tokio::time::sleep(PAUSE).await;
                continue;
            }
            tokio::select! {
                _ = present.changed() => {}
                _ = identity.changed() => {}
            }
        }
    };
    tokio::select! {
        never = following => never,
        never = correcting => never,
    }
}

async fn write(api: &Api, webhooks: Vec<Value>) {
    let (path, patch) = (
        format!("{CONFIGURATIONS}/{NAME}"),
        json!({"webhooks": webhooks}),
    );
    match api.patch::<Value>(&path, Patch::Merge, &patch).await {
        Ok(_) => info!("brought MutatingWebhookConfiguration {NAME} up to date"),
        Err(cause) => warn!("cannot write MutatingWebhookConfiguration {NAME}: {cause}"),
    }
}

/// Only in the fields that we set: some managed clusters insist on selectors of their own.
fn agrees(configuration: &Value, wanted: &[Value]) -> bool {
    let present = configuration["webhooks"]
        .as_array()
        .map_or(&[][..], Vec::as_slice);
    present.len() == wanted.len()
        && present.iter().zip(wanted).all(|(present, wanted)| {
            let mut fields = wanted.as_object().into_iter().flatten();
            fields.all(|(field, value)| present[field] == *value)
        })
}

fn entry(webhook: &Webhook, ca_bundle: &str) -> Value {
    let client = match webhook.url.as_ref().and_then(|url| url.authority()) {
        Some(authority) => {
            json!({"caBundle": ca_bundle, "url": format!("https://{authority}{PATH}")})
        }
        None => json!({
            "caBundle": ca_bundle,
            "service": {"namespace": webhook.namespace, "name": NAME, "port": 443, "path": PATH},
        }),
    };
    json!({
        "name": "readiness.controller.holdfast",
        "clientConfig": client,
        "rules": [{
            "operations": ["UPDATE"],
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "resources": ["pods/status"],
            "scope": "Namespaced",
        }],
        "matchConditions": [
            {"name": "from-the-node-controller", "expression": FROM_NODE_CONTROLLER},
            {"name": "marks-not-ready", "expression": MARKS_NOT_READY},
        ],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        // The node controller marks pods one by one, and waits this long for each if we hang.
        "timeoutSeconds": 3,
        "failurePolicy": "Ignore",
    })
}

//! Tells the API servers which pods to send to the injector.

use anyhow::{Context, bail};
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, WebhookClientConfig};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::registration::NAME;
use crate::k8s::objects;
use crate::policy::injection::LABEL;

/// The most that a hung coordinator adds to the creation of a labelled pod.
const TIMEOUT_SECONDS: i32 = 2;

/// `client_config` is asked for after the configuration has been read, so that it is never the older of the two.
pub async fn refresh(
    client: &Client,
    client_config: impl AsyncFn() -> anyhow::Result<WebhookClientConfig>,
) -> anyhow::Result<()> {
    let api = Api::<MutatingWebhookConfiguration>::all(client.clone());
    for _ in 0..10 {
        let registered = objects::read(&api, NAME).await.map(|(registered, _)| registered);
        // The cordons' webhook must be kept even if this one cannot be.
        let wanted = json!({"webhooks": webhooks(&client_config().await?)});
        let registered = registered.context("cannot register the injector")?;
        if includes(&serde_json::to_value(&registered)?, &wanted) {
            return Ok(());
        }
        if objects::swap(&api, NAME, registered.as_ref(), serde_json::from_value(wanted)?).await? {
            tracing::info!("registered the injector");
            return Ok(());
        }
    }
    bail!("something else keeps changing the MutatingWebhookConfiguration {NAME}")
}

/// Whatever else is there is a default, or a platform's addition, such as one more selector.
fn includes(present: &Value, wanted: &Value) -> bool {
    match (present, wanted) {
        (_, Value::Object(fields)) => fields.iter().all(|(key, value)| includes(&present[key], value)),
        (Value::Array(present), Value::Array(wanted)) => {
            wanted.iter().all(|one| present.iter().any(|candidate| includes(candidate, one)))
        }
        _ => present == wanted,
    }
}

/// Two, since selectors cannot ask for either label. `deploy/coordinator/injection.yaml` lets the coordinator write no
/// others.
fn webhooks(client_config: &WebhookClientConfig) -> [Value; 2] {
    let label = |operator, value| json!({"key": LABEL, "operator": operator, "values": [value]});
    let not_our_own = json!({"key": "app.kubernetes.io/name", "operator": "NotIn",
        "values": ["leasegate", "leasegate-coordinator", "leasegate-drill", "leasegate-installer"]});
    let webhook = |name: &str, namespaces: Value, pods: Value| {
        json!({
            "name": format!("{name}.inject.coordinator.leasegate"),
            "admissionReviewVersions": ["v1"],
            "clientConfig": client_config,
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
            "namespaceSelector": {"matchExpressions": [namespaces]},
            "objectSelector": {"matchExpressions": [pods, not_our_own]},
            "failurePolicy": "Ignore",
            "sideEffects": "None",
            "timeoutSeconds": TIMEOUT_SECONDS,
        })
    };
    [
        webhook("namespace", label("In", "true"), label("NotIn", "false")),
        webhook("pod", label("NotIn", "true"), label("In", "true")),
    ]
}

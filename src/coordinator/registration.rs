//! Keeps the Secret current, and tells the API servers where the webhook is and how to trust it.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MatchCondition, RuleWithOperations, ServiceReference, ValidatingWebhook, ValidatingWebhookConfiguration,
    WebhookClientConfig,
};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use rustls::ServerConfig;
use rustls::pki_types::ServerName;
use tokio::sync::watch;

use super::identity::WebhookIdentity;
use crate::k8s::objects;
use crate::policy::drain::{CONTROL_PLANE_LABELS, NAMESPACE};

/// Begins the path of the webhook for pods.
pub const PODS_PATH: &str = "/pods";
/// The name of the Secret, the Service and both webhook configurations.
pub const NAME: &str = "leasegate-coordinator";
const KEY: &str = "identity.json";
/// The most that a hung coordinator adds to a cordon.
const TIMEOUT_SECONDS: i32 = 5;

/// What the webhook needs in order to answer.
#[derive(Clone)]
pub struct WebhookCredentials {
    pub tls: Arc<ServerConfig>,
    pub token: String,
    pub bundle: String,
}

impl WebhookCredentials {
    /// How an API server reaches the webhook whose path begins with `prefix`.
    pub fn client_config(&self, url: Option<&WebhookUrl>, prefix: &str) -> WebhookClientConfig {
        let path = format!("{prefix}/{}", self.token);
        WebhookClientConfig {
            ca_bundle: Some(ByteString(self.bundle.clone().into_bytes())),
            url: url.map(|url| format!("{}{path}", url.base)),
            service: url.is_none().then(|| ServiceReference {
                namespace: NAMESPACE.into(),
                name: NAME.into(),
                path: Some(path),
                port: Some(443),
            }),
        }
    }
}

/// Where the API servers reach a coordinator that runs outside the cluster.
#[derive(Clone, Debug)]
pub struct WebhookUrl {
    base: String,
    host: String,
}

impl FromStr for WebhookUrl {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        const FORM: &str = "expected https://HOST[:PORT][/PATH]";
        let uri: http::Uri = text.parse().context(FORM)?;
        ensure!(uri.scheme_str() == Some("https") && !text.contains(['?', '#', '@']), FORM);
        let host = uri.host().context(FORM)?;
        ensure!(uri.port_u16().is_some() || uri.authority().is_some_and(|all| all == host), FORM);
        let host = host.trim_matches(['[', ']']).to_ascii_lowercase();
        ServerName::try_from(host.as_str()).context(FORM)?;
        Ok(Self { base: text.trim_end_matches('/').into(), host })
    }
}

/// Renews the Secret and the registration as needed. `credentials` is set before the webhook is registered, so that
/// no API server calls too early.
pub async fn refresh(
    client: &Client,
    url: Option<&WebhookUrl>,
    lifetime: Duration,
    credentials: &watch::Sender<Option<WebhookCredentials>>,
) -> anyhow::Result<()> {
    let host = url.map_or(format!("{NAME}.{NAMESPACE}.svc"), |url| url.host.clone());
    let secrets = Api::<Secret>::namespaced(client.clone(), NAMESPACE);
    let configurations = Api::<ValidatingWebhookConfiguration>::all(client.clone());
    for _ in 0..10 {
        // Read first, so that a slow replica cannot put an older bundle over a newer one.
        let (registered, _) = objects::read(&configurations, NAME).await?;
        let (secret, now) = objects::read(&secrets, NAME).await?;
        let stored = secret.as_ref().and_then(|secret| secret.data.as_ref()?.get(KEY)).map_or(&[][..], |data| &data.0);
        let stored =
            WebhookIdentity::load(stored).with_context(|| format!("cannot use the Secret {NAMESPACE}/{NAME}"))?;
        let mut identity = stored.clone();
        identity.renew(&host, lifetime, now)?;
        if identity != stored {
            let data = [(KEY.to_owned(), ByteString(serde_json::to_vec(&identity)?))];
            let new = Secret { data: Some(data.into()), ..Secret::default() };
            if !objects::swap(&secrets, NAME, secret.as_ref(), new).await? {
                continue;
            }
            tracing::info!("stored a new serving certificate for {host}");
        }
        let current = WebhookCredentials {
            tls: identity.server_config(&host, now)?,
            token: identity.token.clone(),
            bundle: identity.bundle(),
        };
        let wanted = webhook(current.client_config(url, ""));
        credentials.send_replace(Some(current));
        if registered
            .iter()
            .flat_map(|all| all.webhooks.iter().flatten())
            .any(|present| is_up_to_date(present, &wanted))
        {
            return Ok(());
        }
        let new = ValidatingWebhookConfiguration { webhooks: Some(vec![wanted]), ..Default::default() };
        if objects::swap(&configurations, NAME, registered.as_ref(), new).await? {
            tracing::info!("registered the webhook at {host}");
            return Ok(());
        }
    }
    bail!("something else keeps changing the Secret or the ValidatingWebhookConfiguration {NAME}")
}

/// Selectors and policies that we do not set are the API server's defaults, or a platform's additions.
fn is_up_to_date(present: &ValidatingWebhook, wanted: &ValidatingWebhook) -> bool {
    let ours =
        ValidatingWebhook { namespace_selector: None, object_selector: None, match_policy: None, ..present.clone() };
    ours == *wanted
}

/// `deploy/coordinator/policy.yaml` repeats these values, and lets the coordinator write no others.
fn webhook(client_config: WebhookClientConfig) -> ValidatingWebhook {
    let cordoned = |node| format!("(has({node}.spec) && has({node}.spec.unschedulable) && {node}.spec.unschedulable)");
    let has_role = CONTROL_PLANE_LABELS.map(|label| format!("'{label}' in object.metadata.labels")).join(" || ");
    let conditions = [
        ("control-plane", format!("has(object.metadata.labels) && ({has_role})")),
        ("cordon-changes", format!("{} != {}", cordoned("object"), cordoned("oldObject"))),
    ];
    ValidatingWebhook {
        name: "cordon.coordinator.leasegate".into(),
        admission_review_versions: vec!["v1".into()],
        client_config,
        rules: Some(vec![RuleWithOperations {
            api_groups: Some(vec![String::new()]),
            api_versions: Some(vec!["v1".into()]),
            operations: Some(vec!["UPDATE".into()]),
            resources: Some(vec!["nodes".into()]),
            scope: Some("Cluster".into()),
        }]),
        match_conditions: Some(
            conditions.map(|(name, expression)| MatchCondition { name: name.into(), expression }).into(),
        ),
        failure_policy: Some("Ignore".into()),
        side_effects: "NoneOnDryRun".into(),
        timeout_seconds: Some(TIMEOUT_SECONDS),
        ..ValidatingWebhook::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_one_that_an_api_server_would_accept() {
        for (text, base, host) in [
            ("https://Hook.example/", "https://Hook.example", "hook.example"),
            ("https://[fd00::1]:9443/a/", "https://[fd00::1]:9443/a", "fd00::1"),
        ] {
            let url: WebhookUrl = text.parse().unwrap();
            assert_eq!((url.base.as_str(), url.host.as_str()), (base, host));
        }
        for bad in ["", "a:1", "http://a", "https://", "https://a?b", "https://a#b", "https://u@a", "https://a:99999"] {
            assert!(bad.parse::<WebhookUrl>().is_err(), "{bad}");
        }
    }
}

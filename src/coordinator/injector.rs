//! Answers the review of a new pod. It allows every pod, with the sidecar or with a warning.

use std::time::Duration;

use anyhow::{Context, ensure};
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse};
use prometheus::IntCounterVec;

use crate::base::terminal::plain;
use crate::k8s::client::{ApiClient, within};
use crate::k8s::objects::is_name;
use crate::policy::injection::{self, NamespaceRules, PodForm, SidecarImage};

/// Within the webhook's timeout, with time for a read to fail over.
const READ_TIMEOUT: Duration = Duration::from_millis(1600);

pub struct Injector {
    pub client: ApiClient,
    pub image: SidecarImage,
    pub results: IntCounterVec,
}

impl Injector {
    pub async fn review(&self, review: &AdmissionRequest<DynamicObject>) -> AdmissionResponse {
        let mut unchanged = AdmissionResponse::from(review);
        let (response, result) = match self.patch(review).await {
            Ok(patch) if patch.is_empty() => return unchanged,
            Ok(patch) => (unchanged.clone().with_patch(patch).unwrap_or(unchanged), "injected"),
            Err(why) => {
                let why = plain(&format!("{why:#}"));
                // A controller makes most pods, and nobody reads the warnings that it gets.
                let metadata = review.object.as_ref().map(|pod| &pod.metadata);
                let pod = metadata.and_then(|it| it.name.as_deref().or(it.generate_name.as_deref()));
                tracing::warn!(namespace = review.namespace, pod, "a pod gets no sidecar: {why}");
                unchanged.warnings = Some(vec![format!("leasegate adds no sidecar to this pod: {why}")]);
                (unchanged, "left_alone")
            }
        };
        self.results.with_label_values(&[result]).inc_by(u64::from(!review.dry_run));
        response
    }

    async fn patch(&self, review: &AdmissionRequest<DynamicObject>) -> anyhow::Result<json_patch::Patch> {
        let pod = serde_json::to_value(review.object.as_ref().context("the review holds no pod")?)?;
        let mut injected = injection::inject(&pod, PodForm::Admitted, &self.image, &NamespaceRules::default())?;
        let resources = injected["spec"]["initContainers"][0]["resources"].as_object();
        if injected != pod && resources.is_some_and(|resources| !resources.is_empty()) {
            let rules = self.rules_of(review.namespace.as_deref().unwrap_or_default()).await;
            let rules = rules.context("its namespace's LimitRanges and ResourceQuotas cannot be read")?;
            injected = injection::inject(&pod, PodForm::Admitted, &self.image, &rules)?;
        }
        Ok(json_patch::diff(&pod, &injected))
    }

    /// From the server's cache, which is where admission reads them too.
    async fn rules_of(&self, namespace: &str) -> anyhow::Result<NamespaceRules> {
        ensure!(is_name(namespace), "that is no namespace");
        let list = async |kind| {
            self.client.get_json(&format!("/api/v1/namespaces/{namespace}/{kind}?resourceVersion=0")).await
        };
        let both = async { tokio::try_join!(list("limitranges"), list("resourcequotas")) };
        let (limit_ranges, quotas) = within(READ_TIMEOUT, both).await?;
        Ok(NamespaceRules { limit_ranges, quotas })
    }
}

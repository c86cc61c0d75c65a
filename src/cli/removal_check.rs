use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::Api;

use crate::k8s::client::within;
use crate::k8s::credentials::Source;
use crate::k8s::objects;
use crate::policy::drain::NAMESPACE;
use crate::upstream::client;

const REMOVER: &str = "leasegate-remover";
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Fail unless the chart's removal has finished on every node. `helm uninstall` runs this in a pod
#[derive(clap::Args)]
pub struct RemovalCheckArgs {}

pub async fn run(_: RemovalCheckArgs) -> anyhow::Result<ExitCode> {
    let api = Api::<DaemonSet>::namespaced(client::connect(Source::in_cluster()).await?, NAMESPACE);
    let set = within(READ_TIMEOUT, objects::read(&api, REMOVER)).await?.0.unwrap_or_default();
    let status = set.status.unwrap_or_default();
    let done = status.number_ready.min(status.updated_number_scheduled.unwrap_or(0));
    ensure!(
        status.observed_generation == set.metadata.generation && done == status.desired_number_scheduled,
        "the removal has finished on {done} of {} nodes, so the others still run leasegate; `leasegate status --fleet` \
         says why. To go on with it, run `helm rollback` to the current revision, which Helm needs after this refusal. \
         To uninstall the chart and leave leasegate there, add --no-hooks.",
        status.desired_number_scheduled
    );
    Ok(ExitCode::SUCCESS)
}

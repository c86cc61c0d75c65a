//! The lookout's Lease. Nobody holds it: it is written so that there is always a change for the caches to follow.

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::{Api, Client, Resource};

use super::detector::{LookoutCheck, LookoutOutcome, RESOURCES};
use crate::k8s::client::{ApiClient, ApiError};
use crate::k8s::objects;
use crate::policy::drain::NAMESPACE;
use crate::policy::probe::{ProbeOutcome, ServerProbe, at_version};
use crate::policy::suspicion::LEASE;

/// Returns its new resourceVersion.
pub async fn write(client: &Client) -> anyhow::Result<String> {
    let api = Api::<Lease>::namespaced(client.clone(), NAMESPACE);
    let spec = LeaseSpec { renew_time: Some(MicroTime(Timestamp::now())), ..LeaseSpec::default() };
    let lease = Lease { spec: Some(spec), ..Lease::default() };
    let written = objects::apply(&api, LEASE, objects::LOOKOUT, lease).await?;
    written.and_then(|lease| lease.metadata.resource_version).context("the Lease came back with no resourceVersion")
}

/// An error means that the connection broke.
pub async fn read(client: &ApiClient, check: &LookoutCheck) -> Result<LookoutOutcome, ApiError> {
    let lease = format!("{}/{LEASE}", Lease::url_path(&(), Some(NAMESPACE)));
    let (reading, _) = match check {
        LookoutCheck::Storage => client.probe(ServerProbe::Storage(&lease)).await?,
        LookoutCheck::Cache(version) => client.probe(ServerProbe::Cache(&at_version(&lease, version))).await?,
        LookoutCheck::Resource(index) => {
            // With no resourceVersion, a server has etcd bring its cache up to date, and reads etcd itself if that is
            // too old to do so. No object has this name, and the coordinator's rights cover no other.
            let list = format!("{}?fieldSelector=metadata.name%3D{LEASE}", RESOURCES[*index].1);
            client.probe(ServerProbe::Cache(&list)).await?
        }
    };
    Ok(match reading.outcome {
        ProbeOutcome::Passed => LookoutOutcome::Passed,
        ProbeOutcome::Failed | ProbeOutcome::Stalled => LookoutOutcome::Failed,
        // A throttled server is neither a suspect nor a witness.
        ProbeOutcome::Throttled => LookoutOutcome::Inconclusive,
        ProbeOutcome::Denied | ProbeOutcome::NotOffered | ProbeOutcome::Unexpected => LookoutOutcome::Inconclusive,
    })
}

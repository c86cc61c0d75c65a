//! The lookout's Lease. Nobody holds it: it is written so that there is always a change for the caches to follow.

use anyhow::Context;
use http::{Request, StatusCode};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::client::Body;
use kube::{Api, Client, Resource};

use super::detector::{Check, Outcome};
use crate::k8s::objects;
use crate::policy::drain::NAMESPACE;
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
pub async fn read(client: &Client, check: &Check) -> anyhow::Result<Outcome> {
    let mut path = format!("{}/{LEASE}", Lease::url_path(&(), Some(NAMESPACE)));
    if let Check::Cache(version) = check {
        path += "?resourceVersion=";
        path.extend(form_urlencoded::byte_serialize(version.as_bytes()));
    }
    let (head, body) = client.send(Request::get(path).body(Body::empty())?).await?.into_parts();
    body.collect_bytes().await?;
    Ok(match head.status {
        // Only storage, or a cache that has caught up, can tell that the Lease was deleted.
        StatusCode::OK | StatusCode::NOT_FOUND => Outcome::Passed,
        status if status.is_server_error() => Outcome::Failed,
        _ => Outcome::Moot,
    })
}

//! Examining one API server, on a connection of its own.

use std::time::Duration;

use futures_util::future::join_all;
use http::StatusCode;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Resource;
use kube::core::ObjectList;
use serde::de::IgnoredAny;
use tokio::time::Instant;

use super::api::{self, Failed};
use super::facts::Server;
use super::leases;
use crate::k8s::direct::Direct;
use crate::policy::reply;

/// `/readyz` takes up to 4 s to give up on etcd.
const PATIENCE: Duration = Duration::from_secs(5);
/// A server waits 3 s for its cache, then answers 504.
const CACHE_PATIENCE: Duration = Duration::from_millis(3800);
/// A GET of one object, with no resourceVersion, always goes to etcd.
pub const STORED: &str = "/api/v1/namespaces/kube-system";
const SYSTEM_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases?resourceVersion=0";

/// A read that a watch cache can answer only once it has heard of a resource's newest write.
pub struct Canary {
    resource: &'static str,
    path: String,
}

impl Canary {
    pub fn newest<K: Resource<DynamicType = ()>>(resource: &'static str, objects: &[K]) -> Option<Self> {
        let versioned =
            objects.iter().filter_map(|it| Some((it.meta().resource_version.as_ref()?.parse::<u64>().ok()?, it)));
        let (version, meta) =
            versioned.max_by_key(|(version, _)| *version).map(|(version, it)| (version, it.meta()))?;
        let path = format!(
            "{}/{}?resourceVersion={version}",
            K::url_path(&(), meta.namespace.as_deref()),
            meta.name.as_ref()?
        );
        Some(Self { resource, path })
    }
}

/// Fills in version, readiness and storage latency. Returns the server's time, and when it told it.
pub async fn examine(server: &mut Server, direct: &Direct, deadline: Instant) -> Option<(Timestamp, Instant)> {
    let version = async { (api::get(direct, "/version", PATIENCE).await, Instant::now()) };
    let ((version, told), readyz, storage) =
        tokio::join!(version, api::get(direct, "/readyz", PATIENCE), time_storage(direct, deadline));
    if let Ok(response) = readyz.as_ref() {
        server.ready = (!response.status().is_client_error()).then(|| response.status().is_success());
        server.failing_checks = reply::failing_checks(response.body());
    }
    match storage {
        Ok(latency) => server.storage_ms = Some(latency.as_secs_f64() * 1e3),
        Err(failed) if failed.is_denial() => server.denied = Some(failed.why),
        Err(failed) if version.is_err() && readyz.is_err() => server.unreachable = Some(failed.why),
        Err(failed) => server.storage_error = Some(failed.why),
    }
    let version = version.ok()?;
    let info: serde_json::Value = serde_json::from_slice(version.body()).unwrap_or_default();
    server.version = info["gitVersion"].as_str().map(str::to_owned);
    Some((reply::date(version.headers())?, told))
}

/// `newest` is the time of the last write to a Lease in kube-system, which a stalled cache is measured against.
pub async fn examine_cache(server: &mut Server, direct: &Direct, canaries: &[Canary], newest: Option<Timestamp>) {
    let began = Instant::now();
    let waits = canaries.iter().map(async |canary| {
        api::json::<IgnoredAny>(direct, &canary.path, CACHE_PATIENCE).await.map(|_| began.elapsed())
    });
    let (waits, cached) =
        tokio::join!(join_all(waits), api::json::<ObjectList<Lease>>(direct, SYSTEM_LEASES, CACHE_PATIENCE));
    let mut lag = None;
    for (canary, wait) in canaries.iter().zip(waits) {
        match wait {
            Ok(waited) => lag = lag.max(Some(waited)),
            Err(failed) if failed.status == Some(StatusCode::GATEWAY_TIMEOUT) => server.stalled.push(canary.resource),
            // Deleted since: the cache knows more than was asked.
            Err(failed) if failed.status == Some(StatusCode::NOT_FOUND) => {}
            Err(failed) => server.cache_error = Some(failed.why),
        }
    }
    if !server.stalled.is_empty() {
        let heard = cached.ok().and_then(|list| list.items.iter().filter_map(leases::written).max());
        let behind = newest.zip(heard).and_then(|(newest, heard)| newest.duration_since(heard).try_into().ok());
        lag = behind.max(Some(began.elapsed()));
    }
    server.cache_lag_ms = lag.map(|lag| lag.as_secs_f64() * 1e3);
}

/// The fastest read counts, so that one hiccup makes no finding.
async fn time_storage(direct: &Direct, deadline: Instant) -> Result<Duration, Failed> {
    let read = async |limit| {
        let began = Instant::now();
        match api::json::<IgnoredAny>(direct, STORED, limit).await {
            Err(failed) if failed.status != Some(StatusCode::NOT_FOUND) => Err(failed),
            _ => Ok(began.elapsed()),
        }
    };
    let left = || deadline.saturating_duration_since(Instant::now());
    let mut fastest = read(left().max(PATIENCE)).await?;
    for _ in 0..2 {
        fastest = read(left()).await.unwrap_or(fastest).min(fastest);
    }
    Ok(fastest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_canary_is_the_newest_write_by_number() {
        let lease = |name, version| serde_json::json!({"metadata": {"namespace": "n", "name": name, "resourceVersion": version}});
        let leases: Vec<Lease> =
            serde_json::from_value(serde_json::json!([lease("a", "10"), lease("b", "9")])).unwrap();
        let path = Canary::newest("leases", &leases).unwrap().path;
        assert_eq!(path, "/apis/coordination.k8s.io/v1/namespaces/n/leases/a?resourceVersion=10");
    }
}

//! Examining one API server, on a connection of its own.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Response, StatusCode};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Resource;
use kube::core::ObjectList;
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep};

use super::facts::ServerFacts;
use super::leases;
use crate::k8s::client::{ApiClient, ApiError, parse_json, within};
use crate::policy::probe::{ProbeOutcome, SYSTEM_NAMESPACE, ServerProbe, at_version};
use crate::policy::reply;

/// `/readyz` takes up to 4 s to give up on etcd.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// A server waits 3 s for its cache, then answers 504.
const CANARY_TIMEOUT: Duration = Duration::from_millis(3800);
const SYSTEM_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases?resourceVersion=0";

/// A read that a watch cache can answer only once it has received a resource's newest write.
pub struct CacheCanary {
    resource: &'static str,
    path: String,
}

impl CacheCanary {
    pub fn newest<K: Resource<DynamicType = ()>>(resource: &'static str, objects: &[K]) -> Option<Self> {
        let metas = objects.iter().map(Resource::meta);
        let versioned = metas.filter_map(|meta| Some((meta.resource_version.as_ref()?.parse::<u64>().ok()?, meta)));
        let (version, meta) = versioned.max_by_key(|(version, _)| *version)?;
        let object = format!("{}/{}", K::url_path(&(), meta.namespace.as_deref()), meta.name.as_ref()?);
        Some(Self { resource, path: at_version(&object, &version.to_string()) })
    }
}

/// Fills in version, readiness and storage latency. Returns the server's time, and when that answer arrived.
pub async fn examine(server: &mut ServerFacts, client: &ApiClient, deadline: Instant) -> Option<(Timestamp, Instant)> {
    let send = |probe| within(PROBE_TIMEOUT, client.probe(probe));
    let version = async { (send(ServerProbe::Version).await, Instant::now()) };
    let ((version, received_at), readyz, storage) =
        tokio::join!(version, send(ServerProbe::Ready), time_storage(client, deadline));
    if let Ok((reading, response)) = &readyz {
        server.ready = match reading.outcome {
            ProbeOutcome::Passed => Some(true),
            // A throttled `/readyz` gives no verdict.
            ProbeOutcome::Throttled | ProbeOutcome::Denied | ProbeOutcome::NotOffered => None,
            ProbeOutcome::Unexpected if response.status().is_client_error() => None,
            ProbeOutcome::Unexpected | ProbeOutcome::Failed | ProbeOutcome::Stalled => Some(false),
        };
        server.failing_checks.clone_from(&reading.failing_checks);
    }
    match storage {
        Ok(latency) => server.storage_ms = Some(latency.as_secs_f64() * 1e3),
        Err(error) if error.throttled_for().is_some() => server.throttled = true,
        Err(error) if error.is_denial() => server.denied = Some(error.to_string()),
        Err(error) if version.is_err() && readyz.is_err() => server.unreachable = Some(error.to_string()),
        Err(error) => server.storage_error = Some(error.to_string()),
    }
    let (_, version) = version.ok()?;
    let info: serde_json::Value = serde_json::from_slice(version.body()).unwrap_or_default();
    server.version = info["gitVersion"].as_str().map(str::to_owned);
    Some((reply::date(version.headers())?, received_at))
}

/// `newest` is the time of the last write to a Lease in kube-system, which a stalled cache is measured against.
pub async fn examine_cache(
    server: &mut ServerFacts,
    client: &ApiClient,
    canaries: &[CacheCanary],
    newest: Option<Timestamp>,
) {
    let began = Instant::now();
    let probes = canaries.iter().map(async |canary| {
        (within(CANARY_TIMEOUT, client.probe(ServerProbe::Cache(&canary.path))).await, began.elapsed())
    });
    let (answers, cached) =
        tokio::join!(join_all(probes), within(CANARY_TIMEOUT, client.get_json::<ObjectList<Lease>>(SYSTEM_LEASES)));
    let mut lag = None;
    for (canary, (answer, waited)) in canaries.iter().zip(answers) {
        match answer {
            Ok((reading, _)) if reading.outcome == ProbeOutcome::Stalled => server.stalled.push(canary.resource),
            // The object has been deleted since, so the cache is ahead of the canary and there is no lag to measure.
            Ok((_, response)) if response.status() == StatusCode::NOT_FOUND => {}
            answer => match answer.and_then(|(reading, response)| require_pass(reading.outcome, &response)) {
                Ok(()) => lag = lag.max(Some(waited)),
                Err(error) => server.cache_error = Some(error.to_string()),
            },
        }
    }
    if !server.stalled.is_empty() {
        let newest_cached = cached.ok().and_then(|list| list.items.iter().filter_map(leases::written).max());
        let behind = newest
            .zip(newest_cached)
            .and_then(|(newest, newest_cached)| newest.duration_since(newest_cached).try_into().ok());
        lag = behind.max(Some(began.elapsed()));
    }
    server.cache_lag_ms = lag.map(|lag| lag.as_secs_f64() * 1e3);
}

/// The fastest read counts, so that one slow read makes no finding.
async fn time_storage(client: &ApiClient, deadline: Instant) -> Result<Duration, ApiError> {
    let read = async |limit| {
        let began = Instant::now();
        read_storage(client, limit).await.map(|()| began.elapsed())
    };
    let left = || deadline.saturating_duration_since(Instant::now());
    let mut fastest = loop {
        match read(left().max(PROBE_TIMEOUT)).await {
            Err(error) if let Some(pause) = error.throttled_for().filter(|pause| *pause < left()) => sleep(pause).await,
            result => break result?,
        }
    };
    for _ in 0..2 {
        fastest = read(left()).await.unwrap_or(fastest).min(fastest);
    }
    Ok(fastest)
}

/// One quorum read.
pub async fn read_storage(client: &ApiClient, limit: Duration) -> Result<(), ApiError> {
    let (reading, response) = within(limit, client.probe(ServerProbe::Storage(SYSTEM_NAMESPACE))).await?;
    require_pass(reading.outcome, &response)
}

fn require_pass(outcome: ProbeOutcome, response: &Response<Bytes>) -> Result<(), ApiError> {
    match outcome {
        // Something that is no API server may answer 200 to any path.
        ProbeOutcome::Passed if response.status().is_success() => parse_json::<IgnoredAny>(response.body()).map(drop),
        ProbeOutcome::Passed => Ok(()),
        _ => Err(ApiError::refused(response)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_canary_is_the_newest_write_by_number() {
        let lease = |name, version| json!({"metadata": {"namespace": "n", "name": name, "resourceVersion": version}});
        let leases: Vec<Lease> = serde_json::from_value(json!([lease("a", "10"), lease("b", "9")])).unwrap();
        let path = CacheCanary::newest("leases", &leases).unwrap().path;
        assert_eq!(path, "/apis/coordination.k8s.io/v1/namespaces/n/leases/a?resourceVersion=10");
    }
}

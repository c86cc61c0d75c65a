//! Answers the probes of the host's watchdog.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::{HeaderMap, Response};
use tokio::time::Instant;

use super::caller::{Caller, identify};
use super::state::ProxyState;
use crate::base::probe_socket;
use crate::health::state::{BackendState, Cause};

pub async fn answer_watchdog(state: &ProxyState, caller: &Caller, headers: &HeaderMap) -> Response<Bytes> {
    let is_client = || identify(state, caller, headers).is_ok_and(|identity| !identity.stranger);
    // The watchdog may have seen a new token before we have.
    if !is_client() && headers.contains_key(http::header::AUTHORIZATION) {
        state.backends.reloader.reload().await;
    }
    // Root in a host-network pod can connect here too, so only the client's counters are believed. With a credential
    // plugin that cannot be checked, since the watchdog's token differs from ours.
    if let Some(counters) = headers.get(probe_socket::TALLY)
        && (is_client() || state.backends.reloader.current().runs_plugin)
    {
        let counters = serde_json::from_slice(counters.as_bytes()).ok();
        *state.watchdog_counters.lock() = counters.map(|counters| (Instant::now(), counters));
    }
    let ranking: Vec<_> =
        state.backends.monitor.snapshot.ranking().iter().map(|backend| backend.assessment()).collect();
    let active = ranking.first().filter(|active| active.works);
    let entry_failed =
        ranking.iter().filter(|backend| backend.member.entry).all(|entry| entry.state == BackendState::Failed);
    let answer = probe_socket::ProbeAnswer {
        knows_client: is_client(),
        has_port: state.has_port.load(Relaxed),
        troubled: active.is_none() || state.leases.stats.lock().last_failed,
        hears_nobody: ranking.iter().all(|backend| !backend.works && backend.cause == Some(Cause::Silent)),
        detour: active.filter(|_| entry_failed).map(|active| active.address),
    };
    Response::new(serde_json::to_vec(&answer).unwrap_or_default().into())
}

//! Reads the client's Lease while the proxy does not see its renewals, once for each of them.
//!
//! That puts a kubelet's gaps on record, and shows when the relay has stopped working.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use tokio::time::{Instant, sleep, timeout};

use super::machine::{ObservedProxy, ProxyHealth};
use super::route_log::HostJournal;
use super::state::WatchdogState;
use super::test_requests::{lease_path, read_through_proxy};
use crate::base::backoff::{backoff, jittered};
use crate::k8s::credentials::Credentials;
use crate::k8s::direct::Direct;
use crate::node::client::Client;
use crate::telemetry::record::Event;
use crate::telemetry::route::Route;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Between reads of a Lease that is overdue.
const OVERDUE_INTERVAL: Duration = Duration::from_secs(5);
/// Most spells on the relay have a proxy again by then, and so cost no handshake. No renewal can be missed in it.
const FIRST_DIRECT_READ: Duration = Duration::from_secs(5);
const READ_TIMEOUT: Duration = Duration::from_secs(3);
/// A whole fleet may be relayed while its servers are in trouble, so reads that fail soon become rare.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// A kubelet renews after a quarter of its Lease's duration, and a leader sooner.
const OVERDUE_SHARE: f64 = 0.3;

struct LeaseObserver {
    shared: Arc<WatchdogState>,
    journal: HostJournal,
    connection: Option<Direct>,
    /// Each failure moves on to the next server.
    turn: usize,
    failures: u32,
}

pub async fn observe_lease(shared: Arc<WatchdogState>, journal: HostJournal) {
    let mut observer = LeaseObserver { shared: shared.clone(), journal, connection: None, turn: 0, failures: 0 };
    let is_kubelet = shared.setup.load().client == Client::Kubelet;
    // When the next read is due. `None` while the client is protected.
    let mut due = None;
    let mut waited = false;
    loop {
        sleep(POLL_INTERVAL).await;
        let route = shared.view.lock().tally.route;
        let Some((route, credentials)) = route.zip(shared.credentials()) else { continue };
        let proxy = shared.probes.lock().proxy();
        let has_proxy = matches!(proxy, ObservedProxy::Running(proxy) if proxy.health == ProxyHealth::Healthy);
        let waits = has_proxy && route == Route::Relayed;
        let began_to_wait = waits && !std::mem::replace(&mut waited, waits);
        if !waits {
            waited = false;
            shared.relay_fails.send_replace(false);
        }
        if route == Route::Protected {
            observer.connection = None;
            // The last read tells what happened since the one before.
            if due.take().is_some() && is_kubelet {
                observer.read(&credentials, true).await;
            }
            continue;
        }
        let is_due = *due.get_or_insert_with(|| Instant::now() + jittered(FIRST_DIRECT_READ)) <= Instant::now();
        if began_to_wait || (is_due && (waits || is_kubelet)) {
            let left = observer.read(&credentials, has_proxy).await;
            shared.relay_fails.send_replace(waits && left == Some(Duration::ZERO));
            let pause = match left {
                Some(left) if !left.is_zero() => left,
                None if !has_proxy => backoff(Duration::from_millis(500), observer.failures, LONGEST_PAUSE),
                _ => OVERDUE_INTERVAL,
            };
            due = Some(Instant::now() + pause);
        }
    }
}

impl LeaseObserver {
    /// Returns the time until the Lease is overdue.
    async fn read(&mut self, credentials: &Arc<Credentials>, through_proxy: bool) -> Option<Duration> {
        let began = Instant::now();
        let asked_at = Timestamp::now();
        let answer = match through_proxy {
            true => read_through_proxy(&self.shared, credentials).await.ok(),
            false => timeout(READ_TIMEOUT, self.read_directly(credentials)).await.ok().flatten(),
        };
        let Some((age, allowed)) = answer.and_then(|answer| age_and_limit(answer.body(), asked_at)) else {
            self.connection = None;
            self.turn += 1;
            self.failures += 1;
            return None;
        };
        self.failures = 0;
        // Another holder may have renewed a controller's Lease.
        if self.shared.setup.load().client == Client::Kubelet {
            self.journal.write(Event::LeaseSeen { age_ms: age.as_millis() as u64 }, began.elapsed());
        }
        Some(allowed.saturating_sub(age))
    }

    async fn read_directly(&mut self, credentials: &Arc<Credentials>) -> Option<Response<Bytes>> {
        let setup = self.shared.setup.load_full();
        if self.connection.is_none() {
            let servers = self.shared.servers.lock().for_relay(&setup, true);
            let server = *servers.get(self.turn.checked_rem(servers.len())?)?;
            self.connection = Direct::open(credentials.clone(), server).await.ok();
        }
        self.connection.as_ref()?.get(&lease_path(setup.client, credentials)).await.ok()
    }
}

/// The age of the Lease's last renewal, which this host's own clock stamped, and the age at which it is overdue.
fn age_and_limit(lease: &[u8], now: Timestamp) -> Option<(Duration, Duration)> {
    let spec = serde_json::from_slice::<Lease>(lease).ok()?.spec?;
    let allowed = Duration::from_secs(spec.lease_duration_seconds?.try_into().ok()?).mul_f64(OVERDUE_SHARE);
    Some((now.duration_since(spec.renew_time?.0).try_into().unwrap_or_default(), allowed))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_kubelets_lease_is_overdue_two_seconds_after_its_renewal_was_due() {
        let lease = json!({"spec": {"leaseDurationSeconds": 40, "renewTime": "1970-01-01T00:01:40.000000Z"}});
        let at = |second| age_and_limit(lease.to_string().as_bytes(), Timestamp::from_second(second).unwrap()).unwrap();
        assert_eq!([0, 103, 999].map(|second| at(second).0.as_secs()), [0, 3, 899]);
        assert_eq!(at(0).1, Duration::from_secs(12));
    }
}

//! Probes the proxy twice a second. No probe reaches an API server.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};

use super::machine::{ObservedProxy, ProxyFault, ProxyHealth, ProxyProcess};
use super::state::WatchdogState;
use crate::base::probe_socket;
use crate::node::probe_client::ProbeSocketClient;

const INTERVAL: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// A connection is replaced after this many probes, since only a new one tests the handshake.
const PROBES_PER_CONNECTION: usize = 20;

/// Probes the proxy for ever. The state machine detects a hang when the count of answers stops growing.
pub async fn probe_proxy(shared: Arc<WatchdogState>) {
    let mut last_fault = None;
    loop {
        let Some((stream, pid)) = probe_socket::connect(shared.setup.load().listen).await else {
            shared.probes.lock().proxy = ObservedProxy::Absent;
            sleep(INTERVAL).await;
            continue;
        };
        let pid = pid.as_raw_pid();
        update_process(&shared, pid, |_| {});
        let fault = probe_connection(&shared, stream, pid).await.err().flatten();
        // A crash in mid-handshake looks like a refusal, so a fault counts only when it is seen twice in a row.
        match (std::mem::replace(&mut last_fault, fault.clone()), fault) {
            (Some(_), Some(fault)) => {
                update_process(&shared, pid, |running| {
                    running.answers += 1;
                    running.health = ProxyHealth::Faulty(fault);
                });
                sleep(INTERVAL).await;
            }
            _ => sleep(RETRY_DELAY).await,
        }
    }
}

fn update_process(shared: &WatchdogState, pid: i32, change: impl FnOnce(&mut ProxyProcess)) {
    let proxy = &mut shared.probes.lock().proxy;
    let mut running = match std::mem::take(proxy) {
        ObservedProxy::Running(running) if running.pid == pid => running,
        _ => ProxyProcess { pid, answers: 0, has_port: None, health: ProxyHealth::Untested },
    };
    change(&mut running);
    *proxy = ObservedProxy::Running(running);
}

/// An error with no fault is a connection that broke or went silent.
async fn probe_connection(shared: &WatchdogState, stream: UnixStream, pid: i32) -> Result<(), Option<ProxyFault>> {
    let setup = shared.setup.load_full();
    let credentials = shared.credentials();
    // A plugin gives each of its callers another token, so the proxy could not know ours.
    let identity = credentials.as_deref().filter(|credentials| !credentials.runs_plugin);
    let mut connection = ProbeSocketClient::open(stream, &setup, identity).await.map_err(|error| {
        error
            .downcast_ref::<io::Error>()
            .filter(|error| error.kind() == io::ErrorKind::InvalidData)
            .map(|_| ProxyFault::Untrusted)
    })?;
    for round_trip in 0..PROBES_PER_CONNECTION {
        let counters = shared.view.lock().tally.clone();
        let answer = match connection.probe(Some(&counters)).await {
            Ok(answer) => answer,
            // The proxy closes the connection of a key that it does not know, but answers a caller with no key.
            Err(_) if round_trip == 0 && identity.is_some() => {
                let mut anonymous = ProbeSocketClient::connect(&setup, None).await.map_err(|_| None)?;
                anonymous.probe(Some(&counters)).await.map_err(|_| None)?
            }
            Err(_) => return Err(None),
        };
        update_process(shared, pid, |running| running.has_port = Some(answer.has_port));
        if identity.is_some() && !answer.knows_client {
            return Err(Some(ProxyFault::RefusesClient));
        }
        update_process(shared, pid, |running| {
            running.answers += 1;
            running.health = ProxyHealth::Healthy;
        });
        shared.probes.lock().troubled = answer.troubled;
        shared.probes.lock().hears_nobody = answer.hears_nobody;
        if answer.has_port {
            shared.servers.lock().detour = answer.detour.map(|address| (address, Instant::now()));
        }
        sleep(INTERVAL).await;
        if shared.credentials().as_ref().map(Arc::as_ptr) != credentials.as_ref().map(Arc::as_ptr) {
            break;
        }
    }
    Ok(())
}

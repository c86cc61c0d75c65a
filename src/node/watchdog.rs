//! Watches the proxy from the host, and sends its client direct if it stays away.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep, timeout};

use super::client::{Client, KUBELET_UNIT};
use super::host::Host;
use super::setup::Setup;
use super::{containerd, image, route, state};
use crate::proxy::ping;

/// The watchdog's exit status after a fall-back.
pub const FELL_BACK: u8 = 3;

/// With up to 10 s since the last renewal, and a kubelet restart, this is inside even a 40 s grace period.
const PATIENCE: Duration = Duration::from_secs(20);
/// Until the proxy first answers in a boot, the runtime and the kubelet may still be starting.
const BOOT_PATIENCE: Duration = Duration::from_secs(90);
const TICK: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(10);
/// `kubeadm upgrade` watches a manifest that it wrote for up to this long, and must not be disturbed.
const SETTLED: Duration = Duration::from_secs(300);

/// Returns once the client is direct.
pub async fn run(host: &Host, client: Client) {
    let reason = match Setup::load(host, client) {
        Ok(Some(setup)) => watch(host, &setup).await,
        Ok(None) => format!("{} is gone", client.setup_file().display()),
        Err(error) => format!("{error:#}"),
    };
    tracing::error!(
        "FALLING BACK to the direct connection, because {}. The {client} is unprotected until this host reboots or \
         `leasegate install --for {client}` runs again.",
        crate::terminal::plain(&reason)
    );
    while let Err(error) = route::fall_back(host, client, &reason).await {
        tracing::error!("cannot fall back yet: {error:#}");
        sleep(TICK).await;
    }
}

/// Returns why the client must leave the proxy.
async fn watch(host: &Host, setup: &Setup) -> String {
    let client = setup.client;
    let mut silence = Silence { since: Instant::now(), seen: host.has(client.seen_file()) };
    let mut upkeep: Option<(Instant, tokio::task::JoinHandle<()>)> = None;
    loop {
        // An earlier watchdog decided this, or an install that failed.
        if let Some(reason) = route::fallback_reason(host, client) {
            return reason;
        }
        let probed = probe(host, setup).await;
        // In a task of its own, so that a hung runtime cannot delay the fall-back.
        if upkeep.as_ref().is_none_or(|(began, task)| task.is_finished() && began.elapsed() >= UPKEEP_INTERVAL) {
            upkeep = Some((Instant::now(), tokio::spawn(keep_up(host.clone(), setup.clone(), probed.is_ok()))));
        }
        match probed {
            Ok(()) => {
                if !silence.seen {
                    let _ = host.write(&client.seen_file(), b"", 0o644);
                }
                silence = Silence { since: Instant::now(), seen: true };
            }
            // Nobody is waiting for the proxy, and without a kubelet nobody would start its pod.
            Err(_) if !route::is_proxied(host, client) || host.is_stopped(KUBELET_UNIT).await => {
                silence.since = Instant::now();
            }
            Err(error) => {
                if let Some(long) = silence.too_long(Instant::now()) {
                    upkeep.inspect(|(_, task)| task.abort());
                    let (seconds, logs) = (long.as_secs(), setup.log_hint());
                    return format!("the proxy was away for {seconds} s ({error:#}); see {logs}");
                }
            }
        }
        sleep(TICK).await;
    }
}

struct Silence {
    since: Instant,
    /// The proxy has answered in this boot.
    seen: bool,
}

impl Silence {
    fn too_long(&self, now: Instant) -> Option<Duration> {
        Some(now - self.since).filter(|&long| long >= if self.seen { PATIENCE } else { BOOT_PATIENCE })
    }
}

/// Whether the client could use the proxy. The state of the backends plays no part: going direct would not help.
pub(super) async fn probe(host: &Host, setup: &Setup) -> Result<()> {
    state::require(host, setup)?;
    let greeted =
        timeout(HANDSHAKE_TIMEOUT, ping(setup.listen, &setup.serving_ca)).await.context("timed out").flatten();
    greeted.with_context(|| format!("no TLS handshake on {}", setup.listen))
}

/// Mends what others undo: an image that was pruned, or a controller's files after kubeadm has rewritten them.
async fn keep_up(host: Host, setup: Setup, answers: bool) {
    let result = match &setup.containerd_socket {
        Some(socket) if !answers && host.has(route::proxy_file(&setup)) => {
            async { containerd::load(socket, setup.client, &image::own_binary()?).await }.await
        }
        _ if answers && setup.client != Client::Kubelet => follow_kubeadm(&host, &setup).await,
        _ => Ok(()),
    };
    if let Err(error) = result {
        tracing::warn!("{}", crate::terminal::plain(&format!("{error:#}")));
    }
}

async fn follow_kubeadm(host: &Host, setup: &Setup) -> Result<()> {
    route::refresh(host, setup).await?;
    let Some(manifest) = route::manifest(host, setup.client)? else { return Ok(()) };
    if setup.kubeconfig.as_os_str() == manifest.mounted.as_str() && manifest.age(host)? >= SETTLED {
        tracing::info!(
            "{} was rewritten: putting the {} behind the proxy again",
            manifest.file.display(),
            setup.client
        );
        route::through_proxy(host, setup).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_gets_20_seconds_to_return_and_90_to_start_after_a_boot() {
        let since = Instant::now();
        for (seen, limit) in [(true, 20), (false, 90)] {
            let (silence, limit) = (Silence { since, seen }, Duration::from_secs(limit));
            assert_eq!(silence.too_long(since + limit - TICK), None);
            assert_eq!(silence.too_long(since + limit), Some(limit));
        }
    }
}

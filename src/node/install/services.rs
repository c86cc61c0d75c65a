//! Starts the watchdog, the proxy and the client from the files that are in place, and waits until each works.
//!
//! On a host that is not live, only a controller's manifest changes.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use tokio::time::Instant;

use super::proof;
use crate::base::backoff::until;
use crate::node::client::Client;
use crate::node::host::{Host, print_step};
use crate::node::route;
use crate::node::setup::Setup;
use crate::node::status::ask_watchdog;
use crate::telemetry::control;
use crate::telemetry::route::{Route, WatchdogView};
use crate::telemetry::status::Status;

/// A kubelet that cannot renew through the proxy must be off it again before its node turns NotReady.
const KUBELET_RENEWAL_TIMEOUT: Duration = Duration::from_secs(20);
/// For a watchdog to hand over the port at an idle moment. One whose proxy has often died would take minutes.
const HANDOVER_WAIT: Duration = Duration::from_secs(25);
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Services<'a> {
    pub host: &'a Host,
    pub setup: &'a Setup,
    pub timeout: Duration,
    /// This install writes a unit or a drop-in.
    pub changes_units: bool,
}

impl Services<'_> {
    /// A watchdog whose files have not changed is restarted only if the proxy is not serving, to reset its hold-down.
    pub async fn start_watchdog(&self, changed: bool) -> Result<()> {
        let Self { host, setup, .. } = self;
        let client = setup.client;
        let unit = setup.client.watchdog_unit();
        if !host.is_live() {
            return Ok(());
        }
        let was_sent_direct = host.remove(&client.fallback_file())?;
        if !changed && !was_sent_direct && self.view().await.is_ok_and(|view| view.proxy_serves) {
            return Ok(());
        }
        self.reload_if_needed(&unit).await?;
        host.systemctl(&["restart", &unit]).await?;
        let started = until(self.timeout, async || self.view().await).await;
        started.with_context(|| format!("the watchdog did not start (see `journalctl -u {unit}`)"))?;
        Ok(())
    }

    /// Waits for a proxy that has the port, and if it was `replaced`, for one that has started since.
    pub async fn start_proxy(&self, replaced: bool) -> Result<()> {
        let Self { host, setup, timeout, .. } = *self;
        if !host.is_live() {
            return Ok(());
        }
        let began = self.launch_proxy(replaced).await?;
        let started = async {
            if host.has(setup.client.stale_file()) {
                // The client trusts the earlier proxy but not the new one, so it is restarted as soon as the earlier
                // one has gone.
                until(timeout, async || self.is_vacated(began).await).await?;
                self.restart_client().await?;
            }
            until(timeout, async || self.proxy_serves(replaced.then_some(began)).await).await
        };
        started.await.with_context(|| self.did_not_start())
    }

    /// Waits for a proxy that has the port, or that will take it the moment that the watchdog is restarted.
    pub async fn relieve_relay(&self, replaced: bool) -> Result<()> {
        let began = self.launch_proxy(replaced).await?;
        let works = async || {
            let status = self.proxy_status(replaced.then_some(began)).await?;
            ensure!(status.active.is_some(), "it has found no API server");
            Ok(())
        };
        until(self.timeout, works).await.with_context(|| self.did_not_start())?;
        _ = until(HANDOVER_WAIT, async || self.proxy_serves(None).await).await;
        works().await.with_context(|| self.did_not_start())
    }

    /// Returns when that was begun. The kubelet starts a pod by itself.
    async fn launch_proxy(&self, replaced: bool) -> Result<Instant> {
        let Self { host, setup, .. } = *self;
        let began = Instant::now();
        if !setup.is_pod() && (replaced || control::status(&setup.state_dir).await.is_err()) {
            self.reload_if_needed(&setup.client.proxy_unit()).await?;
            host.systemctl(&["restart", &setup.client.proxy_unit()]).await?;
        }
        print_step(format!("waiting for the proxy on {}", setup.listen));
        Ok(began)
    }

    fn did_not_start(&self) -> String {
        format!("the proxy did not start in {} s (see {})", self.timeout.as_secs(), self.setup.log_hint())
    }

    /// Puts the client on the proxy unless it is there, and waits for proof that this works.
    pub async fn move_client(&self) -> Result<()> {
        let Self { host, setup, timeout, .. } = *self;
        let client = setup.client;
        if !host.is_live() {
            return route::through_proxy(host, setup).await;
        }
        self.reload_if_needed(host.kubelet_unit()).await?;
        let since = Timestamp::now();
        if !route::is_proxied(host, client) {
            host.remove(&client.fallback_file())?;
            self.restart_client().await?;
        }
        // MicroK8s restarts its API server with its kubelet, which takes longer.
        let timeout = if client == Client::Kubelet && !host.is_microk8s() {
            timeout.min(KUBELET_RENEWAL_TIMEOUT)
        } else {
            timeout
        };
        print_step(format!("waiting for the {client} to reach its Lease"));
        let passed = async || {
            proof::lease_request_passed(setup, since)?;
            ensure!(route::is_proxied(host, client), "the {client} has gone direct meanwhile");
            ensure!(self.view().await?.tally.route == Some(Route::Protected), "the watchdog has yet to see it there");
            self.proxy_serves(None).await
        };
        let passed = until(timeout, passed).await;
        passed.with_context(|| format!("no renewal passed through the proxy in {} s", timeout.as_secs()))
    }

    pub async fn is_relayed(&self) -> bool {
        self.host.is_live() && self.view().await.is_ok_and(|view| view.tally.route == Some(Route::Relayed))
    }

    /// On a busy host a reload takes enough CPU from the kubelet to fail a renewal, so none is made needlessly.
    /// systemd knows of what a killed install wrote, but goes by the files' times, which a stepped clock defeats.
    async fn reload_if_needed(&self, unit: &str) -> Result<()> {
        if self.changes_units || !self.host.is_loaded(unit).await {
            self.host.systemctl(&["daemon-reload"]).await?;
        }
        Ok(())
    }

    async fn restart_client(&self) -> Result<()> {
        let host = self.host;
        let client = self.setup.client;
        print_step(format!("restarting the {client} on the proxy"));
        route::through_proxy(host, self.setup).await?;
        host.remove(&client.stale_file())?;
        ensure!(
            route::is_proxied(host, client),
            "the {client} started direct: `journalctl -u {}` says why",
            host.kubelet_unit()
        );
        Ok(())
    }

    /// Succeeds once the proxy that had the port at `began` has given it up.
    async fn is_vacated(&self, began: Instant) -> Result<()> {
        if self.view().await.is_ok_and(|view| view.relay_serves) {
            return Ok(());
        }
        self.proxy_serves(Some(began)).await
    }

    async fn proxy_status(&self, started_after: Option<Instant>) -> Result<Status> {
        let status = tokio::time::timeout(STATUS_TIMEOUT, control::status(&self.setup.state_dir)).await??;
        let is_new = started_after.is_none_or(|at| status.uptime_seconds <= at.elapsed().as_secs_f64());
        ensure!(is_new, "the earlier proxy is still running");
        Ok(status)
    }

    async fn proxy_serves(&self, started_after: Option<Instant>) -> Result<()> {
        let status = self.proxy_status(started_after).await?;
        let view = self.view().await?;
        let reason = if view.tally.route == Some(Route::Direct) { "it has not proved itself" } else { &view.reason };
        ensure!(view.proxy_serves && !status.waiting_for_port, "{reason}");
        Ok(())
    }

    async fn view(&self) -> Result<WatchdogView> {
        ask_watchdog(self.setup.client).await.context("the watchdog does not answer")
    }
}

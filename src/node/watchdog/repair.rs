//! The watchdog's changes to the host. They wait for disks and programs, so each runs on a thread of its own.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::{Instant, sleep};

use super::machine::RouteChange;
use super::state::WatchdogState;
use crate::base::disk::offload;
use crate::base::terminal::plain;
use crate::k8s::credentials::Credentials;
use crate::node::client::Client;
use crate::node::files::plan::Plan;
use crate::node::files::{containerd, image, state};
use crate::node::host::Host;
use crate::node::setup::Setup;
use crate::node::status::Bypass;
use crate::node::{check, route};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Between repairs that call the runtime or an API server.
const REPAIR_INTERVAL: Duration = Duration::from_secs(10);
/// `kubeadm upgrade` watches a manifest that it wrote for up to this long, and must not be disturbed.
const MANIFEST_SETTLE_TIME: Duration = Duration::from_secs(300);

async fn on_own_thread<T: Send + 'static>(work: impl AsyncFnOnce() -> T + Send + 'static) -> T {
    offload(move || tokio::runtime::Handle::current().block_on(work())).await
}

pub async fn change_route(shared: Arc<WatchdogState>, route_change: RouteChange) {
    let host = shared.host.clone();
    let setup = shared.setup.load_full();
    let done = on_own_thread(async move || {
        // A stopped kubelet needs no route. A kubelet that is restarted during a shutdown stops delaying that shutdown.
        if host.is_stopped(host.kubelet_unit()).await || host.is_shutting_down().await {
            return Ok(());
        }
        match route_change {
            RouteChange::SendDirect(reason) => send_direct(&host, setup.client, &reason).await,
            RouteChange::ReturnToProxy => return_to_proxy(&host, &setup).await,
        }
    });
    if let Err(error) = done.await {
        tracing::warn!("{}", plain(&format!("{error:#}")));
    }
}

pub async fn send_direct(host: &Host, client: Client, reason: &str) -> Result<()> {
    tracing::error!(
        "SENDING THE {} DIRECT, because {}. It is unprotected until this host reboots or `leasegate install --for \
         {client}` runs again.",
        client.to_string().to_uppercase(),
        plain(reason)
    );
    route::send_direct(host, client, reason).await.context("cannot send it direct yet")
}

async fn return_to_proxy(host: &Host, setup: &Setup) -> Result<()> {
    let client = setup.client;
    let Some(_lock) = host.try_lock()? else { return Ok(()) };
    let is_settled = match client {
        _ if host.starts_by_unit(client) => true,
        _ => route::manifest(host, client)?.is_some_and(|manifest| {
            setup.named_by_client().as_os_str() == manifest.mounted.as_str()
                && manifest.age(host).is_ok_and(|age| age >= MANIFEST_SETTLE_TIME)
        }),
    };
    if !is_settled || Bypass::find(host, setup) != Some(Bypass::StartedDirect) {
        return Ok(());
    }
    // The check fails in an outage, which a restart of the client would make worse.
    check::run(host, setup, Some(setup)).await.approve(&mut setup.clone())?;
    ensure!(route::refresh(host, setup).await?, "the serving certificate has yet to be renewed");
    tracing::info!("putting the {client} behind the proxy again");
    route::through_proxy(host, setup).await?;
    // Without this, a client that keeps starting direct would be restarted again and again.
    if !route::is_proxied(host, client) {
        send_direct(host, client, "it started direct again; `journalctl -u kubelet` says why").await?;
    }
    Ok(())
}

/// A pod has copies of /etc/hosts and its like that no later edit reaches, so it is given newer ones.
pub async fn copy_host_files(shared: Arc<WatchdogState>) {
    loop {
        let host = shared.host.clone();
        let setup = shared.setup.load_full();
        if setup.is_pod() {
            let name = shared.credentials().map(|credentials| credentials.server.host.clone()).unwrap_or_default();
            let entries = shared.servers.lock().entries.clone();
            let resolved: String = entries.iter().map(|address| format!("{} {name}\n", address.ip())).collect();
            offload(move || state::copy_host_files(&host, &setup, &resolved)).await;
        }
        sleep(2 * POLL_INTERVAL).await;
    }
}

/// Restores the files and the image that others remove or change. Returns if only a new watchdog can do that: a
/// directory that has been made anew is read-only in this one's sandbox.
pub async fn reconcile(shared: Arc<WatchdogState>) {
    let mut reconciler = FileReconciler::default();
    let mut last_error = String::new();
    loop {
        let for_thread = shared.clone();
        let outcome;
        (outcome, reconciler) = on_own_thread(async move || (reconciler.step(&for_thread).await, reconciler)).await;
        if let Err(error) = outcome {
            let text = format!("{error:#}");
            if text != last_error {
                tracing::warn!("{}", plain(&text));
            }
            last_error = text;
            let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
            if kind == Some(ErrorKind::ReadOnlyFilesystem) && reconciler.saw_reset {
                return;
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

#[derive(Default)]
struct FileReconciler {
    /// What the proxy's kubeconfig was last made from.
    copied_credentials: Option<Arc<Credentials>>,
    repaired_at: Option<Instant>,
    saw_reset: bool,
    wrote_seen_file: bool,
}

impl FileReconciler {
    async fn step(&mut self, shared: &WatchdogState) -> Result<()> {
        let host = &shared.host;
        let setup = shared.setup.load_full();
        let view = shared.view.lock().clone();
        if view.proxy_serves && !std::mem::replace(&mut self.wrote_seen_file, true) {
            host.write(&setup.client.seen_file(), b"", 0o644)?;
        }
        let bypass = Bypass::find(host, &setup);
        if bypass == Some(Bypass::Reset) {
            self.copied_credentials = None;
            self.repaired_at = None;
            self.saw_reset = true;
            if state::forget_key(host, &setup)? {
                tracing::info!("{} is gone, so the proxy's copy of it has been emptied", setup.kubeconfig.display());
            }
            return Ok(());
        }
        let credentials = shared.credentials();
        let has_changed = credentials.as_ref().map(Arc::as_ptr) != self.copied_credentials.as_ref().map(Arc::as_ptr);
        let needs_repair = bypass == Some(Bypass::StartedDirect) || !view.proxy_runs;
        let is_due = needs_repair && self.repaired_at.is_none_or(|at| at.elapsed() >= REPAIR_INTERVAL);
        if !(has_changed || is_due) || bypass == Some(Bypass::DropInRemoved) {
            return Ok(());
        }
        let Some(_lock) = host.try_lock()? else { return Ok(()) };
        // An install or an uninstall may have ended just now.
        let Some(setup) = Setup::load(host, setup.client)?.filter(|stored| *stored == *setup) else { return Ok(()) };
        self.repaired_at = Some(Instant::now());
        self.copied_credentials = credentials;
        let fits = route::refresh(host, &setup).await;
        match (Bypass::find(host, &setup), &fits) {
            (Some(Bypass::StartedDirect), Ok(false)) => return restore(host, setup).await,
            (Some(Bypass::StartedDirect), Ok(true)) if !host.has(setup.proxy_file()) => {
                return restore(host, setup).await;
            }
            // Its kubeconfig names another server now. A kubelet finds that out when it next starts.
            (None, Ok(false)) if !host.starts_by_unit(setup.client) => route::direct(host, setup.client).await?,
            (_, Err(_)) => self.copied_credentials = self.copied_credentials.take().filter(|_| !self.saw_reset),
            _ => {}
        }
        if !view.proxy_runs && host.has(setup.proxy_file()) {
            load_image(&setup).await?;
        }
        fits.map(drop)
    }
}

/// Writes the files of a client that is direct, as `install` would after a join.
async fn restore(host: &Host, mut setup: Setup) -> Result<()> {
    let report = check::run(host, &setup, Some(&setup)).await;
    let credentials = report.approve(&mut setup).context("cannot put the proxy back")?;
    let plan = Plan::new(host, setup, &credentials)?;
    plan.state.write(host, &plan.setup)?;
    plan.setup_file.put(host)?;
    load_image(&plan.setup).await?;
    if plan.setup.is_pod() {
        report.put_proxy(host, &plan).await?;
    }
    Ok(())
}

/// The image may have been pruned, or never loaded if only the files were installed.
async fn load_image(setup: &Setup) -> Result<()> {
    let Some(socket) = &setup.containerd_socket else { return Ok(()) };
    containerd::load(socket, setup.client, &image::own_binary()?).await
}

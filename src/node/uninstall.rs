//! Sends a client direct, and removes what `install` left. It needs no API server, no proxy and no intact setup.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::timeout;

use super::client::{COMMAND_LINKS, Client, PROGRAM_DIRS, unit_file};
use super::condition::{EXPIRY, NodeObject};
use super::detect::kubelet::Kubelet;
use super::files::containerd;
use super::files::state::{self, KUBECONFIG, SERVING};
use super::host::{Host, print_step};
use super::route;
use super::setup::Setup;
use super::status::ask_watchdog;
use crate::base::terminal::count;
use crate::telemetry::control;

/// For removing the Node's condition, which is the last step. It is long enough to pass over a server that is silent.
const CONDITION_TIMEOUT: Duration = Duration::from_secs(7);

/// Whether any part of an install for `client` is on the host.
pub fn has_installed_files(host: &Host, client: Client) -> bool {
    let mounts_ours = || route::manifest(host, client).ok().flatten().is_some_and(|manifest| manifest.is_proxied);
    !installed_files(host, client).is_empty() || (client != Client::Kubelet && mounts_ours())
}

pub fn describe(host: &Host, client: Client) {
    if route::is_proxied(host, client) {
        print_step(format!("would restart the {client} on the direct connection"));
    }
    for file in installed_files(host, client) {
        print_step(format!("would remove {}", file.display()));
    }
}

/// Says so if other clients use the relay's port. Their own settings point them there, which no uninstall can change.
pub async fn other_clients(host: &Host, client: Client) -> Option<String> {
    let setup = Setup::load(host, client).ok().flatten().filter(|_| host.is_live())?;
    let address = setup.relay_listen?;
    let relay = control::status(&setup.state_dir).await.ok().and_then(|status| status.relay);
    let by_proxy: usize = relay.iter().flat_map(|relay| relay.connections.values()).sum();
    let open = by_proxy + ask_watchdog(client).await.map_or(0, |view| view.others);
    (open > 0).then(|| {
        format!(
            "{address} has {}, such as kube-proxy's or the network agent's. With no leasegate their clients \
             cannot reach the API: point them back at the control plane.",
            count(open as u64, "open connection")
        )
    })
}

/// The setup goes last, so this can be repeated if it fails.
pub async fn remove(host: &Host, client: Client) -> Result<()> {
    let setup = Setup::load(host, client).ok().flatten();
    let state_dir = setup.as_ref().map_or(client.default_state_dir(), |setup| setup.state_dir.clone());
    let manifest = route::manifest_dir(host, client).join(client.manifest_name());
    let had_pod = host.has(&manifest);

    // The watchdog stays until the client is direct. With no drop-in it restores nothing, even if this command is
    // killed.
    let was_proxied = route::is_proxied(host, client);
    let had_drop_in = delete(host, &host.drop_in(client))?;
    if had_drop_in || was_proxied {
        host.systemctl(&["daemon-reload"]).await?;
    }
    if client == Client::Kubelet {
        // Before the restart: a kubelet keeps a pod for two minutes if the manifest goes in its first second.
        delete(host, &manifest)?;
    }
    // A controller's manifest that cannot be read may still name the proxy: `direct` then stops the removal.
    if was_proxied || !host.starts_by_unit(client) {
        route::direct(host, client).await.context("cannot go direct, so the rest was left running")?;
    }
    if was_proxied {
        print_step(format!("restarted the {client} on the direct connection"));
    }

    route::restore_host_files(host, client)?;
    stop(host, &client.watchdog_unit()).await;
    stop(host, &client.proxy_unit()).await;
    delete(host, &manifest)?;
    if host.is_live() {
        let stored = setup.as_ref().map(|setup| setup.containerd_socket.clone());
        let socket = stored.unwrap_or_else(|| Some(Kubelet::find(host).ok().filter(|_| had_pod)?.runtime_socket));
        if let Some(socket) = socket
            && let Err(error) = containerd::release(&socket, client, |_| false).await
        {
            print_step(format!("warning: the image is still pinned: {error:#}"));
        }
        if had_pod && !host.is_stopped(host.kubelet_unit()).await {
            wait_for_exit(&state_dir).await;
        }
    }
    for name in [KUBECONFIG, SERVING] {
        delete(host, &state_dir.join(name))?;
    }
    for name in state::NAME_FILES {
        // The pod may have put anything in their place.
        _ = host.remove(&state_dir.join(name));
    }
    let _ = std::fs::remove_dir_all(host.path(client.watchdog_dir()));
    for file in installed_files(host, client) {
        delete(host, &file)?;
    }
    let binaries = binaries(client);
    let own_dirs: Vec<_> = binaries.iter().flat_map(|binary| binary.ancestors().skip(1).take(2)).collect();
    for dir in own_dirs.into_iter().chain(client.setup_file().parent()).chain(host.drop_in(client).parent()) {
        // Fails, as it should, while anything else is in there.
        let _ = std::fs::remove_dir(host.path(dir));
    }
    let _ = std::fs::remove_dir(host.path(&state_dir));
    host.systemctl(&["daemon-reload"]).await?;
    // A watchdog that exited for lack of a setup is listed as failed even after its unit is gone.
    let _ = host.systemctl(&["reset-failed", &client.watchdog_unit()]).await;
    if let Some(setup) =
        setup.filter(|setup| host.is_live() && client == Client::Kubelet && host.has(&setup.kubeconfig))
        && let Err(error) =
            timeout(CONDITION_TIMEOUT, remove_condition(host, &setup)).await.context("no answer").flatten()
    {
        let minutes = EXPIRY.as_secs() / 60;
        print_step(format!(
            "warning: cannot tell the cluster ({error:#}); the Node's condition expires in {minutes} minutes"
        ));
    }
    Ok(())
}

async fn remove_condition(host: &Host, setup: &Setup) -> Result<()> {
    let credentials = setup.credentials(host).await?;
    NodeObject::of(host, credentials).await.post(None).await
}

fn installed_files(host: &Host, client: Client) -> Vec<PathBuf> {
    let all = [
        host.drop_in(client),
        route::manifest_dir(host, client).join(client.manifest_name()),
        unit_file(&client.proxy_unit()),
        unit_file(&client.watchdog_unit()),
        client.environment_file(),
        client.fallback_file(),
        client.seen_file(),
        client.stale_file(),
        client.setup_file(),
    ];
    let binaries = binaries(client);
    let is_ours = |link: &PathBuf| host.link_target(link).is_some_and(|target| binaries.contains(&target));
    let links = COMMAND_LINKS.map(PathBuf::from).into_iter().filter(is_ours);
    links.chain(binaries.clone().into_iter().chain(all).filter(|file| host.has(file))).collect()
}

fn binaries(client: Client) -> [PathBuf; 3] {
    PROGRAM_DIRS.map(|dir| client.binary_in(Path::new(dir)))
}

/// A unit that was never installed cannot be stopped, which is no failure.
async fn stop(host: &Host, unit: &str) {
    if let Err(error) = host.systemctl(&["stop", unit]).await
        && host.has(unit_file(unit))
    {
        print_step(format!("warning: {error:#}"));
    }
}

fn delete(host: &Host, file: &Path) -> Result<bool> {
    let existed = host.remove(file)?;
    if existed {
        print_step(format!("removed {}", file.display()));
    }
    Ok(existed)
}

/// The proxy holds a lock on its directory. Waiting for it frees the ports for an install that follows at once.
async fn wait_for_exit(state_dir: &Path) {
    for _ in 0..100 {
        if !File::open(state_dir).is_ok_and(|dir| dir.try_lock().is_err()) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    print_step(
        "warning: the proxy's pod is still running; the kubelet will stop it, at the latest once it reaches the API",
    );
}

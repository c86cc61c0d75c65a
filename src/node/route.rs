//! Sends a client through the proxy, or direct.

mod kubelite;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::client::{Client, RUN_DIR};
use super::detect::controller::Manifest;
use super::detect::kubelet::{self, Kubelet};
use super::detect::microk8s;
use super::detect::service::last_flag;
use super::files::render;
use super::files::state::{self, KUBECONFIG, StateFiles};
use super::host::Host;
use super::probe_client::ProbeSocketClient;
use super::setup::Setup;
use crate::base::backoff::until;
use crate::base::probe_socket;
use crate::k8s::credentials::Credentials;
use crate::telemetry::control::{self, ControlCommand};
use crate::telemetry::route::WatchdogView;

/// How long the start of a client waits for something to serve it on the proxy's port. It then starts direct.
const SERVED_TIMEOUT: Duration = Duration::from_secs(15);

/// Chooses the client's kubeconfig. It runs before each start of the kubelet's unit, in that unit's environment. An
/// error leaves the client direct.
pub async fn choose(host: &Host, client: Client) -> Result<()> {
    host.remove(&client.stale_file())?;
    if let Some(reason) = why_sent_direct(host, client) {
        bail!("it was sent direct, because {reason}");
    }
    let setup = Setup::load(host, client)?.context("leasegate is not installed")?;
    let proxy = setup.proxy_file();
    ensure!(host.has(&proxy), "{} is gone", proxy.display());
    let (named, variable) = match host.is_microk8s() {
        true => (kubelite::kubeconfig(host, client), None),
        // If systemd cannot be asked, the watchdog still sees what the kubelet is started with.
        false => kubelet::about_to_start(host).map_or((None, None), |service| {
            (last_flag(&service.arguments(), "--kubeconfig").map(String::from), service.variable_for_kubeconfig())
        }),
    };
    if let Some(named) = named.filter(|named| Path::new("/").join(named) != setup.named_by_client()) {
        let reason = format!("its --kubeconfig is now {named}, and the proxy is for {}", setup.kubeconfig.display());
        record_reason(host, client, &reason)?;
        bail!(reason);
    }
    ensure!(
        refresh(host, &setup).await?,
        "the serving certificate is not the one that was installed, or the kubeconfig names another server"
    );
    if host.is_live() {
        let credentials = setup.credentials(host).await?;
        until(SERVED_TIMEOUT, async || is_served(&setup, &credentials).await).await?;
    }

    let variable = variable.or(setup.variable.clone()).context("the setup names no variable of the kubelet's unit")?;
    let value = if host.is_microk8s() {
        kubelite::attach(host, &setup)?;
        microk8s::SUFFIX.into()
    } else {
        let before = std::env::var_os(&variable).unwrap_or_default();
        let before = before.to_str().with_context(|| format!("${variable} is not UTF-8 text"))?;
        format!("{before} --kubeconfig={}", setup.state_dir.join(KUBECONFIG).display())
    };
    host.write(&client.environment_file(), render::environment(&variable, value.trim()).as_bytes(), 0o600)
}

/// Whether a client that starts now would be let in. A proxy may not know a key that has only just been replaced, and
/// the watchdog takes a moment to put the relay in its place.
async fn is_served(setup: &Setup, credentials: &Credentials) -> Result<()> {
    let view = control::ask::<WatchdogView>(&setup.client.watchdog_dir(), &ControlCommand::Status).await;
    if view.is_ok_and(|view| view.relay_serves) {
        return Ok(());
    }
    let Some((stream, _)) = probe_socket::connect(setup.listen).await else {
        // Only the kubelet can start a pod, so with no relay there is nothing to wait for.
        ensure!(setup.relay_to.is_none(), "neither the proxy nor the relay runs");
        return Ok(());
    };
    let identity = Some(credentials).filter(|credentials| !credentials.runs_plugin);
    let answer = async { ProbeSocketClient::open(stream, setup, identity).await?.probe(None).await };
    let answer = answer.await.context("the proxy does not let it in")?;
    ensure!(answer.has_port && (answer.knows_client || identity.is_none()), "the proxy does not serve it");
    Ok(())
}

/// Makes the proxy's kubeconfig agree with the client's own again. An error says why the client should not use it.
///
/// Returns false, and changes nothing, if that would take a new serving certificate.
pub(super) async fn refresh(host: &Host, setup: &Setup) -> Result<bool> {
    state::require(host, setup)?;
    let credentials = setup.credentials(host).await?;
    // A kubelet that bootstraps overwrites the kubeconfig that it was given, which must then be its own.
    if let Some(problem) = credentials.unusable() {
        bail!("{problem}");
    }
    host.make_dir(Path::new(RUN_DIR))?;
    let contents = StateFiles::keeping_certificate(host, setup, &credentials, &host.path(RUN_DIR))?;
    let fits = contents.ca_pem == setup.serving_ca && (contents.can_be_relayed || setup.relay_to.is_none());
    if fits {
        contents.write(host, setup)?;
    }
    Ok(fits)
}

pub(super) fn is_proxied(host: &Host, client: Client) -> bool {
    match client {
        _ if host.starts_by_unit(client) => host.has(client.environment_file()),
        _ => manifest(host, client).is_ok_and(|manifest| manifest.is_some_and(|manifest| manifest.is_proxied)),
    }
}

/// Restarts the client on the proxy.
pub(super) async fn through_proxy(host: &Host, setup: &Setup) -> Result<()> {
    if host.is_microk8s() {
        kubelite::attach(host, setup)?;
    }
    if host.starts_by_unit(setup.client) {
        return host.systemctl(&["restart", host.kubelet_unit()]).await;
    }
    let manifest = manifest(host, setup.client)?.with_context(|| format!("the {}'s manifest is gone", setup.client))?;
    mount(host, &manifest, &setup.state_dir.join(KUBECONFIG).to_string_lossy())
}

/// Sends the client direct until the host reboots or `install` runs again. Safe to repeat.
pub(super) async fn send_direct(host: &Host, client: Client, reason: &str) -> Result<()> {
    record_reason(host, client, reason)?;
    if is_proxied(host, client) { direct(host, client).await } else { Ok(()) }
}

/// For a kubelet that runs direct although it was started on the proxy. Another restart would not change that.
pub(super) fn record_direct_start(host: &Host, reason: &str) -> Result<()> {
    if host.has(host.drop_in(Client::Kubelet)) {
        record_reason(host, Client::Kubelet, reason)?;
    }
    host.remove(&Client::Kubelet.environment_file()).map(drop)
}

fn record_reason(host: &Host, client: Client, reason: &str) -> Result<()> {
    if why_sent_direct(host, client).is_none() {
        // On a full /run the reason does not fit, but an empty file does, and has the same effect.
        let file = client.fallback_file();
        host.write(&file, reason.as_bytes(), 0o644).or_else(|_| std::fs::write(host.path(&file), ""))?;
    }
    Ok(())
}

/// Restarts the client direct, unless it is stopped. Its drop-in must be gone, or it must have been sent direct.
pub(super) async fn direct(host: &Host, client: Client) -> Result<()> {
    if host.starts_by_unit(client) {
        // A unit that is gone, as with a snap that has been removed, cannot be restarted and need not be.
        if !host.is_stopped(host.kubelet_unit()).await {
            host.systemctl(&["try-restart", host.kubelet_unit()]).await?;
        }
        return host.remove(&client.environment_file()).map(drop);
    }
    match manifest(host, client)? {
        Some(manifest) if manifest.is_proxied => mount(host, &manifest, &manifest.original(host)?.to_string_lossy()),
        _ => Ok(()),
    }
}

/// Takes back what was changed in the host's own files, once the client is direct.
pub(super) fn restore_host_files(host: &Host, client: Client) -> Result<()> {
    if host.is_microk8s() { kubelite::detach(host, client) } else { Ok(()) }
}

pub(super) fn why_sent_direct(host: &Host, client: Client) -> Option<String> {
    host.read_text(&client.fallback_file()).ok().flatten()
}

pub(super) fn manifest(host: &Host, client: Client) -> Result<Option<Manifest>> {
    Manifest::read(host, &manifest_dir(host, client), client)
}

/// The directory of static pods. It is found even if the setup is lost, since going direct must always work.
pub(super) fn manifest_dir(host: &Host, client: Client) -> PathBuf {
    let stored = Setup::load(host, client).ok().flatten().and_then(|setup| setup.manifest_dir);
    stored.or_else(|| Kubelet::find(host).ok()?.manifest_dir).unwrap_or_else(|| "/etc/kubernetes/manifests".into())
}

/// Mounts `path` as the controller's kubeconfig. The kubelet restarts the pod when it sees the change.
fn mount(host: &Host, manifest: &Manifest, path: &str) -> Result<()> {
    if manifest.mounted == path {
        return Ok(());
    }
    let mode = host.path(&manifest.file).metadata()?.permissions().mode() & 0o777;
    host.write(&manifest.file, manifest.edited(path)?.as_bytes(), mode)
}

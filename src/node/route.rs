//! Sends a client through the proxy, or direct.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::client::{Client, KUBELET_UNIT, RUN_DIR, unit_file};
use super::controller::Manifest;
use super::host::Host;
use super::kubelet::Kubelet;
use super::render;
use super::setup::Setup;
use super::state::{self, Contents, KUBECONFIG};

/// Runs before each start of the kubelet, in its environment. An error leaves the kubelet direct.
pub async fn choose(host: &Host) -> Result<()> {
    let client = Client::Kubelet;
    if let Some(reason) = fallback_reason(host, client) {
        bail!("the host has fallen back, because {reason}");
    }
    let setup = Setup::load(host, client)?.context("leasegate is not installed")?;
    let proxy = proxy_file(&setup);
    ensure!(host.has(&proxy), "{} is gone", proxy.display());
    refresh(host, &setup).await?;

    let variable = setup.variable.as_deref().context("the setup names no variable of the kubelet's unit")?;
    let before = std::env::var_os(variable).unwrap_or_default();
    let before = before.to_str().with_context(|| format!("${variable} is not UTF-8 text"))?;
    let value = format!("{before} --kubeconfig={}", setup.state_dir.join(KUBECONFIG).display());
    host.write(&client.environment_file(), render::environment(variable, value.trim()).as_bytes(), 0o600)
}

/// Makes the proxy's kubeconfig agree with the client's own again, or says why the client should not use it.
pub(super) async fn refresh(host: &Host, setup: &Setup) -> Result<()> {
    state::require(host, setup)?;
    let credentials = setup.credentials(host).await?;
    // A kubelet that bootstraps overwrites the kubeconfig that it was given, which must then be its own.
    if let Some(problem) = super::check::unusable(&credentials) {
        bail!("{problem}");
    }
    host.make_dir(Path::new(RUN_DIR))?;
    let contents = Contents::work_out(host, setup, &credentials, &host.path(RUN_DIR))?;
    ensure!(contents.ca_pem == setup.serving_ca, "the serving certificate is not the one that was installed");
    contents.write(host, setup)
}

pub(super) fn is_proxied(host: &Host, client: Client) -> bool {
    match client {
        Client::Kubelet => host.has(client.environment_file()),
        _ => manifest(host, client).is_ok_and(|manifest| manifest.is_some_and(|manifest| manifest.is_proxied())),
    }
}

/// Restarts the client on the proxy.
pub(super) async fn through_proxy(host: &Host, setup: &Setup) -> Result<()> {
    if setup.client == Client::Kubelet {
        return host.systemctl(&["restart", KUBELET_UNIT]).await;
    }
    let manifest = manifest(host, setup.client)?.with_context(|| format!("the {}'s manifest is gone", setup.client))?;
    manifest.mount(host, &setup.state_dir.join(KUBECONFIG).to_string_lossy())
}

/// Goes direct, and stays so until the host reboots or `install` runs again. Safe to repeat.
pub(super) async fn fall_back(host: &Host, client: Client, reason: &str) -> Result<()> {
    if fallback_reason(host, client).is_none() {
        // On a full /run the reason does not fit, but an empty file does, and has the same effect.
        let file = client.fallback_file();
        host.write(&file, reason.as_bytes(), 0o644).or_else(|_| std::fs::write(host.path(&file), ""))?;
    }
    if is_proxied(host, client) { direct(host, client).await } else { Ok(()) }
}

/// Restarts the client direct, unless it is stopped. The kubelet's drop-in must be gone, or the host have fallen back.
pub(super) async fn direct(host: &Host, client: Client) -> Result<()> {
    if client == Client::Kubelet {
        host.systemctl(&["try-restart", KUBELET_UNIT]).await?;
        return host.remove(&client.environment_file()).map(drop);
    }
    match manifest(host, client)? {
        Some(manifest) if manifest.is_proxied() => manifest.mount(host, &manifest.kubeconfig),
        _ => Ok(()),
    }
}

pub(super) fn fallback_reason(host: &Host, client: Client) -> Option<String> {
    host.read_text(&client.fallback_file()).ok().flatten()
}

/// What to tell an operator, if the client has fallen back.
pub fn fallback_notice(host: &Host, client: Client) -> Option<String> {
    let reason = fallback_reason(host, client)?;
    Some(format!(
        "the host FELL BACK to the direct connection, because {reason}: run `leasegate install --for {client}`"
    ))
}

/// The installed one, or the default if the setup is lost.
pub fn state_dir(host: &Host, client: Client) -> PathBuf {
    Setup::load(host, client).ok().flatten().map_or(client.default_state_dir(), |setup| setup.state_dir)
}

pub(super) fn manifest(host: &Host, client: Client) -> Result<Option<Manifest>> {
    Manifest::read(host, &manifest_dir(host, client), client)
}

/// Found even if the setup is lost, since going direct must always work.
pub(super) fn manifest_dir(host: &Host, client: Client) -> PathBuf {
    let stored = Setup::load(host, client).ok().flatten().and_then(|setup| setup.manifest_dir);
    stored.or_else(|| Kubelet::find(host).ok()?.manifest_dir).unwrap_or_else(|| "/etc/kubernetes/manifests".into())
}

/// The manifest or unit that runs the proxy.
pub(super) fn proxy_file(setup: &Setup) -> PathBuf {
    match &setup.manifest_dir {
        Some(dir) if setup.is_pod() => dir.join(setup.client.manifest_name()),
        _ => unit_file(&setup.client.proxy_unit()),
    }
}

//! The files that `install` writes for a setup.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::state::StateFiles;
use super::{containerd, image, mounts, render};
use crate::k8s::credentials::Credentials;
use crate::k8s::resolve::HostPort;
use crate::node::client::unit_file;
use crate::node::host::{Host, absolute, print_step};
use crate::node::setup::Setup;

pub struct PlannedFile {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    pub mode: u32,
}

impl PlannedFile {
    pub fn of_setup(setup: &Setup) -> Result<Self> {
        let bytes = (serde_json::to_string_pretty(setup)? + "\n").into();
        Ok(Self { path: setup.client.setup_file(), bytes, mode: 0o644 })
    }

    pub fn is_stale(&self, host: &Host) -> Result<bool> {
        Ok(host.read(&self.path)?.as_ref() != Some(&self.bytes))
    }

    /// Writes the file unless it is up to date, and returns whether it did.
    pub fn put(&self, host: &Host) -> Result<bool> {
        let stale = self.is_stale(host)?;
        if stale {
            host.write(&self.path, &self.bytes, self.mode)?;
            print_step(format!("wrote {}", self.path.display()));
        }
        Ok(stale)
    }
}

pub struct Plan {
    pub setup: Setup,
    pub state: StateFiles,
    pub setup_file: PlannedFile,
    pub binary: PlannedFile,
    /// The pod's manifest, or the unit.
    pub proxy: PlannedFile,
    pub watchdog: PlannedFile,
    pub drop_in: PlannedFile,
}

impl Plan {
    pub fn new(host: &Host, mut setup: Setup, credentials: &Credentials) -> Result<Self> {
        let client = setup.client;
        let binary = image::own_binary()?;
        let state = StateFiles::preferring_relay(host, &setup, credentials, &std::env::temp_dir())?;
        setup.serving_ca.clone_from(&state.ca_pem);
        setup.relay_to = state.can_be_relayed.then(|| HostPort::from(&credentials.server).to_string());
        let proxy = match setup.is_pod() {
            true => pod(host, &setup, credentials, &binary)?,
            false => render::proxy_unit(&setup, credentials.runs_plugin),
        };
        let text = |path, text: String| PlannedFile { path, bytes: text.into(), mode: 0o644 };
        Ok(Self {
            setup_file: PlannedFile::of_setup(&setup)?,
            binary: PlannedFile { path: setup.binary(), bytes: binary, mode: 0o755 },
            proxy: PlannedFile { mode: if setup.is_pod() { 0o600 } else { 0o644 }, ..text(setup.proxy_file(), proxy) },
            watchdog: text(unit_file(&client.watchdog_unit()), render::watchdog_unit(&setup, credentials.runs_plugin)),
            drop_in: text(host.drop_in(client), render::drop_in(&setup, host.starts_by_unit(client))),
            state,
            setup,
        })
    }

    pub fn files(&self) -> [&PlannedFile; 5] {
        [&self.setup_file, &self.binary, &self.proxy, &self.watchdog, &self.drop_in]
    }
}

fn pod(host: &Host, setup: &Setup, credentials: &Credentials, binary: &[u8]) -> Result<String> {
    image::require_static(binary)?;
    ensure!(!credentials.runs_plugin, "the kubeconfig's exec plugin cannot run inside the image: pass --systemd");
    let files = credentials.files.iter().cloned();
    let files = files.chain([setup.kubeconfig.clone()]).chain(setup.config.clone()).map(|file| absolute(&file));
    let mounts = mounts::covering(host, &files.collect::<Result<Vec<_>>>()?);
    // A file that is mounted alone and has been replaced takes a new pod, so it must make a new manifest.
    let mut inputs = setup.serving_ca.clone().into_bytes();
    for mount in mounts.iter().filter(|mount| !mount.is_dir) {
        inputs.extend(host.read(&mount.path)?.unwrap_or_default());
    }
    let inputs = image::fingerprint(&inputs);
    Ok(render::pod(setup, &containerd::image_name(setup.client, binary), &inputs, &mounts))
}

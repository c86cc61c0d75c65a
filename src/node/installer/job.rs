//! Installs or removes proxies as a task says. It runs as a unit on the host, and needs neither the pod nor the API.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::{Parser, ValueEnum};
use tokio::process::Command;

use super::control_plane::LocalControlPlane;
use super::job_runner::{EARLIER_PROGRAM, JobRunner};
use super::record::ChartRecord;
use super::spec::{InstallerTask, OPTIONS_FLAG, SETTINGS_DIR, SETTINGS_PREFIX};
use crate::node::client::{COMMAND_LINKS, Client};
use crate::node::detect::flags::{HostFlags, ProxyFlags};
use crate::node::files::image;
use crate::node::host::{self, Host, print_step};
use crate::node::install::{self, InstallOutcome, InstallProgress, InstallRequest};
use crate::node::setup::{ProxyOptions, RelayFlag, Setup};
use crate::node::uninstall;

/// A check that fails has changed nothing, and one bad moment of the API should not stop a fleet.
const CHECK_ATTEMPTS: u32 = 3;
const CHECK_RETRY_DELAY: Duration = Duration::from_secs(5);

#[derive(Parser)]
#[command(no_binary_name = true)]
struct InstallFlags {
    #[command(flatten)]
    proxy: ProxyFlags,
    #[command(flatten)]
    host_flags: HostFlags,
}

pub async fn run(host: &Host) -> Result<()> {
    let runner = JobRunner(host);
    let task = runner.take()?;
    let control_plane = LocalControlPlane::find(host, task.host_ip).await;
    let done = apply(host, &task).await;
    let done = done.and(control_plane.wait_until_back(task.timeout).await);
    remove_unused_settings(host);
    runner.finish(&task.outcome(done.as_ref().err().map(|error| format!("{error:#}")))).await?;
    done
}

async fn apply(host: &Host, task: &InstallerTask) -> Result<()> {
    let spec = &task.spec;
    let mut record = ChartRecord::load(host);
    // The kubelet goes last: just after its restart it is slow to act on a changed manifest.
    let clients = Client::value_variants().iter().rev().copied();
    for client in clients.clone().filter(|client| !spec.clients.contains(client)) {
        if spec.remove_all || record.installs.contains_key(&client) {
            if let Some(callers) = uninstall::other_clients(host, client).await.filter(|_| !spec.strand_callers) {
                bail!("{callers} Nothing was changed; removal.strandCallers overrides this.");
            }
            remove(host, client).await?;
            record.installs.remove(&client);
            record.store(host)?;
        }
    }

    let program = image::fingerprint(&image::own_binary()?);
    for client in clients.filter(|client| spec.clients.contains(client)) {
        let (file, settings) = task.settings_file();
        host.write(&file, settings.as_bytes(), 0o644)?;
        let before = record.installs.insert(client, String::new());
        record.store(host)?;
        let (outcome, installed) = match Setup::load(host, client)? {
            Some(earlier) if earlier.is_pod() == spec.systemd && !host.is_microk8s() => {
                change_kind(host, &earlier, task.flags(client), task.timeout).await
            }
            _ => install(host, &task.flags(client), task.timeout).await,
        };
        match (outcome, before) {
            (InstallOutcome::Installed, _) => {
                record.installs.insert(client, task.install_fingerprint(client, &program));
            }
            (InstallOutcome::Stuck, _) => {}
            (_, Some(before)) => {
                record.installs.insert(client, before);
            }
            (_, None) => {
                record.installs.remove(&client);
            }
        }
        record.store(host)?;
        installed?;
    }
    link_command(host);
    ChartRecord { revision: task.revision.clone(), ..record }.store(host)
}

/// Puts `leasegate` on the search path, unless the host has one there. `uninstall` removes the link with its target.
fn link_command(host: &Host) {
    let links = COMMAND_LINKS.map(Path::new);
    let setup = Client::value_variants().iter().find_map(|&client| Setup::load(host, client).ok().flatten());
    let has_command = links.iter().chain([&Path::new("/usr/bin/leasegate")]).any(|file| host.has(file));
    if let Some(setup) = setup.filter(|_| !has_command) {
        _ = links.iter().any(|link| host.link(link, &setup.binary()).is_ok());
    }
}

async fn remove(host: &Host, client: Client) -> Result<()> {
    let _lock = host.lock().await?;
    if uninstall::has_installed_files(host, client) { uninstall::remove(host, client).await } else { Ok(()) }
}

async fn install(host: &Host, flags: &[String], timeout: Duration) -> (InstallOutcome, Result<()>) {
    let InstallFlags { proxy, host_flags } = match InstallFlags::try_parse_from(flags) {
        Ok(flags) => flags,
        Err(error) => {
            return (InstallOutcome::Refused, Err(anyhow!("{}", error.to_string().lines().next().unwrap_or_default())));
        }
    };
    let mut checks = 1;
    loop {
        let mut progress = InstallProgress::default();
        let request = InstallRequest { host, proxy: &proxy, host_flags: &host_flags, dry_run: false, timeout };
        let result = install::run(request, &mut progress).await;
        if progress.outcome != InstallOutcome::Refused || checks == CHECK_ATTEMPTS {
            return (progress.outcome, result);
        }
        checks += 1;
        tokio::time::sleep(CHECK_RETRY_DELAY).await;
    }
}

/// Changes the proxy from a pod to a unit, or back, by an uninstall and an install. If that fails, the earlier binary
/// is installed again.
async fn change_kind(
    host: &Host,
    earlier: &Setup,
    flags: Vec<String>,
    timeout: Duration,
) -> (InstallOutcome, Result<()>) {
    let earlier_program = host.program_dir().join(EARLIER_PROGRAM);
    let removed = async {
        let program = host.read(&earlier.binary())?.context("the installed program is gone")?;
        host.write(&earlier_program, &program, 0o755)?;
        remove(host, earlier.client).await
    };
    if let Err(error) = removed.await {
        return (InstallOutcome::Stuck, Err(error));
    }
    let (outcome, installed) = install(host, &[flags, operators_flags(earlier)].concat(), timeout).await;
    let Err(error) = installed else { return (outcome, Ok(())) };
    print_step(format!("putting the earlier install back: {error:#}"));
    let mut command = Command::new(earlier_program);
    command.arg("install").args(operators_flags(earlier)).args(charts_flags(earlier));
    match host::run(&mut command, Stdio::null()).await {
        Ok(_) => (InstallOutcome::Undone, Err(anyhow!("{error:#}\nThe earlier install was then put back."))),
        Err(stuck) => {
            (InstallOutcome::Stuck, Err(anyhow!("{error:#}\nThe earlier install cannot be put back: {stuck:#}")))
        }
    }
}

/// The flags that only an install by hand can have set, and that an uninstall would forget.
fn operators_flags(setup: &Setup) -> Vec<String> {
    let paths = [
        ("kubeconfig", Some(&setup.kubeconfig)),
        ("state-dir", Some(&setup.state_dir)),
        ("cert-dir", setup.cert_dir.as_ref()),
        ("manifest-dir", setup.manifest_dir.as_ref()),
    ];
    let paths = paths.into_iter().filter_map(|(flag, path)| Some(format!("--{flag}={}", path?.display())));
    let version = setup.client_version.iter().map(|version| format!("--client-version={version}"));
    paths.chain(version).chain([format!("--listen={}", setup.listen)]).collect()
}

fn charts_flags(setup: &Setup) -> Vec<String> {
    let mut flags = vec![format!("--for={}", setup.client), format!("--metrics-listen={}", setup.metrics_listen)];
    let socket = setup.containerd_socket.as_ref();
    flags.push(socket.map_or("--systemd".into(), |socket| format!("--containerd-socket={}", socket.display())));
    flags.extend(setup.config.iter().map(|file| format!("--config={}", file.display())));
    flags.extend(setup.backends.iter().map(|backend| format!("--backend={backend}")));
    let options = Some(&setup.options).filter(|options| **options != ProxyOptions::default());
    flags.extend(options.map(|options| format!("{OPTIONS_FLAG}={}", serde_json::json!(options))));
    flags.extend(setup.relay_flag.map(|flag| match flag {
        RelayFlag::Off => "--relay-listen=off".into(),
        RelayFlag::At(address) => format!("--relay-listen={address}"),
    }));
    flags
}

fn remove_unused_settings(host: &Host) {
    let setups = Client::value_variants().iter().map(|&client| Setup::load(host, client));
    let Ok(setups) = setups.collect::<Result<Vec<_>>>() else { return };
    for entry in host.path(SETTINGS_DIR).read_dir().into_iter().flatten().flatten() {
        let file = Path::new(SETTINGS_DIR).join(entry.file_name());
        let is_used = setups.iter().flatten().any(|setup| setup.config.as_ref() == Some(&file));
        if !is_used && entry.file_name().to_string_lossy().starts_with(SETTINGS_PREFIX) {
            _ = host.remove(&file);
        }
    }
    _ = std::fs::remove_dir(host.path(SETTINGS_DIR));
}

//! Puts a client behind the proxy, one step at a time, and takes the steps back if it does not work there.
//!
//! The order makes every prefix of the steps safe, in case the command is killed: the setup comes first, for
//! `uninstall`; a watchdog runs before the proxy is touched; and a client that is direct moves last.

mod proof;
mod services;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;

use self::services::Services;
use super::check::{self, CheckReport, Rows};
use super::detect::flags::{self, HostFlags, ProxyFlags};
use super::files::containerd;
use super::files::plan::{Plan, PlannedFile};
use super::files::state::StateFiles;
use super::host::{Host, print_step};
use super::setup::{REINSTALL, Setup};
use super::{route, uninstall};
use crate::base::signals::StopSignal;

pub struct InstallRequest<'a> {
    pub host: &'a Host,
    pub proxy: &'a ProxyFlags,
    pub host_flags: &'a HostFlags,
    pub dry_run: bool,
    pub timeout: Duration,
}

/// How far an install came.
#[derive(Default)]
pub struct InstallProgress {
    pub outcome: InstallOutcome,
    pub checks: Rows,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum InstallOutcome {
    Installed,
    /// With `--root`: the files were written, and nothing was started.
    Written,
    DryRun,
    /// Nothing was changed.
    #[default]
    Refused,
    /// The install failed, and was undone.
    Undone,
    /// The install failed, and so did undoing it.
    Stuck,
}

pub async fn run(request: InstallRequest<'_>, progress: &mut InstallProgress) -> Result<()> {
    let InstallRequest { host, timeout, .. } = request;
    let _lock = if request.dry_run { None } else { host.lock().await? };
    let earlier = Setup::load(host, request.proxy.client)?;
    ensure!(
        earlier.as_ref().is_none_or(|earlier| earlier.guarded),
        "the installed release has no relay and cannot be upgraded in place, so nothing was changed: {REINSTALL}"
    );
    let mut setup = flags::build_setup(host, request.proxy, request.host_flags, earlier.as_ref())?;
    let client = setup.client;

    let mut report = check::run(host, &setup, earlier.as_ref()).await;
    report.check_places(host, &setup);
    print_step(format!("{}\n ", report.rows.table()));
    progress.checks = report.rows.clone();
    let credentials = report.approve(&mut setup).context("the check failed, so nothing was changed")?;
    if host.is_live() {
        ensure!(!host.is_stopped(host.kubelet_unit()).await, "the kubelet is stopped: start it first");
        if let Some(socket) = &setup.containerd_socket {
            containerd::images(socket, client)
                .await
                .context("cannot load images here: mend that, or pass --systemd")?;
        }
    }
    let plan = Plan::new(host, setup, &credentials)?;
    let rollback = InstallRollback::capture(host, &plan, earlier)?;
    if request.dry_run {
        progress.outcome = InstallOutcome::DryRun;
        return describe(host, &plan, &rollback);
    }

    let mut stop = StopSignal::listen()?.or_hangup()?;
    let outcome = tokio::select! {
        outcome = apply(host, &plan, &report, &rollback, timeout) => outcome,
        () = stop.requested() => Err(anyhow!("interrupted")),
    };
    if let Err(error) = outcome {
        print_step(format!("undoing the install: {error:#}"));
        let undone = undo(host, &plan, rollback, timeout).await;
        progress.outcome = if undone.is_ok() { InstallOutcome::Undone } else { InstallOutcome::Stuck };
        return Err(match undone {
            Ok(state) => anyhow!("{error:#}\n{state}"),
            Err(stuck) => {
                anyhow!("{error:#}\nUndoing it failed too: {stuck:#}\nRun `leasegate uninstall --for {client}`.")
            }
        });
    }
    release_other_images(host, &plan.setup).await;
    progress.outcome = if host.is_live() { InstallOutcome::Installed } else { InstallOutcome::Written };
    print_step(match host.is_live() {
        true => format!(
            "The {client} is behind leasegate. See `leasegate status --state-dir {}`.",
            plan.setup.state_dir.display()
        ),
        false => format!("The {client} will be behind leasegate once that host's kubelet starts. Nothing was run."),
    });
    Ok(())
}

fn describe(host: &Host, plan: &Plan, rollback: &InstallRollback) -> Result<()> {
    let setup = &plan.setup;
    for name in plan.state.stale(host, setup) {
        print_step(format!("would write {}", setup.state_dir.join(name).display()));
    }
    for file in plan.files() {
        if file.is_stale(host)? {
            print_step(format!("would write {}", file.path.display()));
            if file.path != plan.binary.path && file.path != plan.setup_file.path {
                for line in String::from_utf8_lossy(&file.bytes).lines() {
                    print_step(format!("    {line}"));
                }
            }
        }
    }
    if setup.is_pod() {
        print_step(format!("would load and pin {}", containerd::image_name(setup.client, &plan.binary.bytes)));
    }
    if rollback.client_must_restart || !route::is_proxied(host, setup.client) {
        print_step(format!("would restart the {} on the proxy", setup.client));
    }
    print_step("Nothing was changed.");
    Ok(())
}

/// What is needed to undo an install.
struct InstallRollback {
    /// The earlier setup and the old contents of the files that will change. `None` unless every file is there to
    /// return to.
    install: Option<(Setup, Vec<PlannedFile>)>,
    state: Option<StateFiles>,
    had_state_dir: bool,
    changes_units: bool,
    /// The client is behind a proxy now, and would trust neither the new one nor the relay.
    client_must_restart: bool,
}

impl InstallRollback {
    fn capture(host: &Host, plan: &Plan, earlier: Option<Setup>) -> Result<Self> {
        let setup = &plan.setup;
        let mut files = Vec::new();
        for file in plan.files() {
            if let Some(bytes) = host.read(&file.path)?.filter(|bytes| *bytes != file.bytes) {
                files.push(PlannedFile { path: file.path.clone(), bytes, mode: file.mode });
            }
        }
        let is_whole = plan.files().iter().all(|file| host.has(&file.path));
        let changes_trust = earlier.as_ref().is_none_or(|earlier| setup.changes_trust_of(earlier));
        let mut changes_units = false;
        for unit in [&plan.watchdog, &plan.drop_in].into_iter().chain((!setup.is_pod()).then_some(&plan.proxy)) {
            changes_units |= unit.is_stale(host)?;
        }
        Ok(Self {
            changes_units,
            state: earlier.as_ref().and_then(|earlier| StateFiles::current(host, earlier)),
            install: earlier.filter(|_| is_whole).map(|earlier| (earlier, files)),
            had_state_dir: host.has(&setup.state_dir),
            client_must_restart: changes_trust && route::is_proxied(host, setup.client),
        })
    }
}

async fn apply(
    host: &Host,
    plan: &Plan,
    report: &CheckReport,
    rollback: &InstallRollback,
    timeout: Duration,
) -> Result<()> {
    let setup = &plan.setup;
    let client = plan.setup.client;
    let services = Services { host, setup, timeout, changes_units: rollback.changes_units };
    let new_setup = plan.setup_file.put(host)?;
    let new_binary = plan.binary.put(host)?;
    if let Some(socket) = setup.containerd_socket.as_ref().filter(|_| host.is_live()) {
        containerd::load(socket, client, &plan.binary.bytes).await?;
        print_step(format!("loaded and pinned {}", containerd::image_name(client, &plan.binary.bytes)));
    }
    match client {
        _ if !rollback.client_must_restart || !host.is_live() => {}
        _ if host.starts_by_unit(client) => host.write(&client.stale_file(), b"", 0o644)?,
        // A static pod restarts only when its manifest changes, so it goes direct now and back to the proxy later.
        _ => route::direct(host, client).await?,
    }
    host.make_dir(&setup.state_dir)?;
    fs::set_permissions(host.path(&setup.state_dir), Permissions::from_mode(0o700))?;
    plan.state.write(host, setup)?;
    let new_watchdog = plan.watchdog.put(host)? || new_binary || new_setup;
    // A kubelet that is behind the proxy may have to restart before the new proxy runs.
    if rollback.client_must_restart {
        plan.drop_in.put(host)?;
    }
    // A watchdog that relays the client is its only route, so it stays until there is a proxy to take over.
    let is_relayed = !rollback.client_must_restart && services.is_relayed().await;
    if !is_relayed {
        services.start_watchdog(new_watchdog).await?;
    }
    let unit_is_outdated = new_binary || rollback.install.is_none() || rollback.client_must_restart;
    let replaced = report.put_proxy(host, plan).await? || (!setup.is_pod() && unit_is_outdated);
    if is_relayed {
        services.relieve_relay(replaced).await?;
        services.start_watchdog(new_watchdog).await?;
    }
    services.start_proxy(replaced && !is_relayed).await?;
    plan.drop_in.put(host)?;
    services.move_client().await
}

/// Undoes a failed install, and returns a sentence on where that leaves the client.
async fn undo(host: &Host, plan: &Plan, rollback: InstallRollback, timeout: Duration) -> Result<String> {
    let client = plan.setup.client;
    let Some((mut earlier, mut files)) = rollback.install else {
        uninstall::remove(host, client).await?;
        if !rollback.had_state_dir && host.has(&plan.setup.state_dir) {
            fs::remove_dir_all(host.path(&plan.setup.state_dir))?;
        }
        return Ok(format!("Everything was undone: the {client} connects directly."));
    };
    let has_restarted = route::is_proxied(host, client) && !host.remove(&client.stale_file())?;
    let is_renewed = plan.setup.changes_trust_of(&earlier);
    if let Some(state) = rollback.state.filter(|_| is_renewed && !has_restarted) {
        state.write(host, &earlier)?;
    } else if is_renewed && plan.state.stale(host, &plan.setup).is_empty() {
        // The client trusts only the new certificate by now, so the earlier install must serve with that one.
        earlier.serving_ca.clone_from(&plan.setup.serving_ca);
        earlier.relay_to.clone_from(&plan.setup.relay_to);
        files.retain(|file| file.path != plan.setup_file.path);
        files.insert(0, PlannedFile::of_setup(&earlier)?);
    }
    let mut replaced = is_renewed && !earlier.is_pod();
    for file in &files {
        let runs_proxy = file.path == plan.proxy.path || (!earlier.is_pod() && file.path == plan.binary.path);
        replaced |= file.put(host)? && runs_proxy;
    }
    let services = Services { host, setup: &earlier, timeout, changes_units: rollback.changes_units };
    let returned = async {
        if !is_renewed && services.is_relayed().await {
            services.relieve_relay(std::mem::take(&mut replaced)).await?;
        }
        services.start_watchdog(true).await?;
        services.start_proxy(replaced).await?;
        services.move_client().await
    };
    let returned = returned.await;
    release_other_images(host, &earlier).await;
    match returned {
        Ok(()) => Ok(format!("The earlier install is back, and the {client} is behind it.")),
        Err(_) if services.is_relayed().await => {
            Ok(format!("The earlier install is back but does not work either, so the {client} is relayed."))
        }
        Err(error) => {
            route::send_direct(host, client, &format!("an install failed: {error:#}")).await?;
            Ok(format!("The earlier install is back but does not work either, so the {client} connects directly."))
        }
    }
}

async fn release_other_images(host: &Host, setup: &Setup) {
    let Some(socket) = setup.containerd_socket.as_ref().filter(|_| host.is_live()) else { return };
    let Ok(Some(manifest)) = host.read_text(&setup.proxy_file()) else { return };
    if let Err(error) = containerd::release(socket, setup.client, |name| manifest.contains(name)).await {
        print_step(format!("warning: an unused image is still pinned: {error:#}"));
    }
}

//! Puts a client behind the proxy, one step at a time, and takes the steps back if it does not work there.
//!
//! The order makes every prefix of the steps safe, in case the command is killed: the setup comes first, for
//! `uninstall`; the client moves last, once the proxy answers and the watchdog runs.

use std::fs::{self, Permissions};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};

use super::client::{Client, KUBELET_UNIT};
use super::flags::{self, HostFlags, ProxyFlags};
use super::host::{Host, say};
use super::plan::{File, Plan};
use super::setup::Setup;
use super::{check, containerd, route, uninstall, watchdog};
use crate::evidence::record::{Event, Record};
use crate::evidence::{control, journal};
use crate::signals::Stop;

/// A kubelet that cannot renew through the proxy must be direct again before its node turns NotReady.
const KUBELET_PATIENCE: Duration = Duration::from_secs(20);

pub struct Request<'a> {
    pub host: &'a Host,
    pub proxy: &'a ProxyFlags,
    pub place: &'a HostFlags,
    pub dry_run: bool,
    pub timeout: Duration,
}

pub async fn run(request: Request<'_>) -> Result<()> {
    let Request { host, timeout: patience, .. } = request;
    let _lock = if request.dry_run { None } else { host.lock()? };
    let earlier = Setup::load(host, request.proxy.client)?;
    let setup = flags::decide(host, request.proxy, request.place, earlier.as_ref())?;
    let client = setup.client;

    let report = check::run(host, &setup, earlier.as_ref()).await;
    say(format!("{}\n ", report.table()));
    let credentials = report.passed().context("the check failed, so nothing was changed")?;
    if host.is_live() {
        ensure!(!host.is_stopped(KUBELET_UNIT).await, "the kubelet is stopped: start it first");
        if let Some(socket) = &setup.containerd_socket {
            containerd::images(socket, client)
                .await
                .context("cannot load images here: mend that, or pass --systemd")?;
        }
    }
    let plan = Plan::new(host, setup, &credentials)?;
    if request.dry_run {
        return describe(host, &plan);
    }

    let before = Before::note(host, &plan, earlier)?;
    let mut stop = Stop::listen()?.or_hangup()?;
    let outcome = tokio::select! {
        outcome = apply(host, &plan, &before, patience) => outcome,
        () = stop.requested() => Err(anyhow!("interrupted")),
    };
    if let Err(error) = outcome {
        say(format!("undoing the install: {error:#}"));
        return Err(match undo(host, &plan, before, patience).await {
            Ok(state) => anyhow!("{error:#}\n{state}"),
            Err(stuck) => {
                anyhow!("{error:#}\nUndoing it failed too: {stuck:#}\nRun `leasegate uninstall --for {client}`.")
            }
        });
    }
    release_other_images(host, &plan.setup).await;
    say(match host.is_live() {
        true => format!(
            "The {client} is behind leasegate. See `leasegate status --state-dir {}`.",
            plan.setup.state_dir.display()
        ),
        false => format!("The {client} will be behind leasegate once that host's kubelet starts. Nothing was run."),
    });
    Ok(())
}

fn describe(host: &Host, plan: &Plan) -> Result<()> {
    let setup = &plan.setup;
    for name in plan.state.stale(host, setup) {
        say(format!("would write {}", setup.state_dir.join(name).display()));
    }
    for file in plan.files() {
        if is_stale(host, file)? {
            say(format!("would write {}", file.path.display()));
            if file.path != plan.binary.path && file.path != plan.setup_file.path {
                String::from_utf8_lossy(&file.bytes).lines().for_each(|line| say(format!("    {line}")));
            }
        }
    }
    if setup.is_pod() {
        say(format!("would load and pin {}", containerd::image_name(setup.client, &plan.binary.bytes)));
    }
    if !route::is_proxied(host, setup.client) {
        say(format!("would restart the {} on the proxy", setup.client));
    }
    say("Nothing was changed.");
    Ok(())
}

/// What is needed to take an install back.
struct Before {
    /// The earlier install and those of its files that will change, if it is whole enough to return to.
    install: Option<(Setup, Vec<File>)>,
    had_state_dir: bool,
}

impl Before {
    fn note(host: &Host, plan: &Plan, earlier: Option<Setup>) -> Result<Self> {
        let mut files = Vec::new();
        for file in plan.files() {
            if let Some(bytes) = host.read(&file.path)?.filter(|bytes| *bytes != file.bytes) {
                files.push(File { path: file.path.clone(), bytes, mode: file.mode });
            }
        }
        let is_whole = plan.files().iter().all(|file| host.has(&file.path));
        let earlier = earlier.filter(|earlier| is_whole && earlier.serving_ca == plan.setup.serving_ca);
        Ok(Self { install: earlier.map(|earlier| (earlier, files)), had_state_dir: host.has(&plan.setup.state_dir) })
    }
}

async fn apply(host: &Host, plan: &Plan, before: &Before, patience: Duration) -> Result<()> {
    let (setup, client) = (&plan.setup, plan.setup.client);
    put(host, &plan.setup_file)?;
    host.make_dir(&setup.state_dir)?;
    fs::set_permissions(host.path(&setup.state_dir), Permissions::from_mode(0o700))?;
    plan.state.write(host, setup)?;
    let new_binary = put(host, &plan.binary)?;
    if let Some(socket) = setup.containerd_socket.as_ref().filter(|_| host.is_live()) {
        containerd::load(socket, client, &plan.binary.bytes).await?;
        say(format!("loaded and pinned {}", containerd::image_name(client, &plan.binary.bytes)));
    }
    let began = Instant::now();
    let replaced = put(host, &plan.proxy)? || (!setup.is_pod() && (new_binary || before.install.is_none()));
    if before.install.is_none() && host.is_live() && route::is_proxied(host, client) {
        say(format!("the earlier install is incomplete: restarting the {client} direct for now"));
        route::fall_back(host, client, "an install had to start afresh").await?;
    }
    start_proxy(host, setup, replaced.then_some(began), Some(env!("CARGO_PKG_VERSION")), patience).await?;
    put(host, &plan.watchdog)?;
    put(host, &plan.drop_in)?;
    switch_client(host, setup, patience).await
}

/// Whether the file had to be written.
fn put(host: &Host, file: &File) -> Result<bool> {
    let stale = is_stale(host, file)?;
    if stale {
        host.write(&file.path, &file.bytes, file.mode)?;
        say(format!("wrote {}", file.path.display()));
    }
    Ok(stale)
}

fn is_stale(host: &Host, file: &File) -> Result<bool> {
    Ok(host.read(&file.path)?.as_ref() != Some(&file.bytes))
}

/// Waits for a proxy of `version`, and if the proxy was `replaced`, for one that has started since.
async fn start_proxy(
    host: &Host,
    setup: &Setup,
    replaced: Option<Instant>,
    version: Option<&str>,
    patience: Duration,
) -> Result<()> {
    if !host.is_live() {
        return Ok(());
    }
    let ready = async || {
        watchdog::probe(host, setup).await?;
        let status = timeout(Duration::from_secs(2), control::status(&setup.state_dir)).await??;
        let is_new = replaced.is_none_or(|at| status.uptime_seconds <= at.elapsed().as_secs_f64());
        ensure!(
            is_new && version.is_none_or(|version| version == status.version),
            "the earlier proxy is still running"
        );
        Ok(())
    };
    if !setup.is_pod() && (replaced.is_some() || ready().await.is_err()) {
        host.systemctl(&["daemon-reload"]).await?;
        host.systemctl(&["restart", &setup.client.proxy_unit()]).await?;
    }
    say(format!("waiting for the proxy on {}", setup.listen));
    let started = until(patience, ready).await;
    started.with_context(|| format!("the proxy did not start in {} s (see {})", patience.as_secs(), setup.log_hint()))
}

async fn switch_client(host: &Host, setup: &Setup, patience: Duration) -> Result<()> {
    let client = setup.client;
    if !host.is_live() {
        return route::through_proxy(host, setup).await;
    }
    host.systemctl(&["daemon-reload"]).await?;
    host.systemctl(&["stop", &client.watchdog_unit()]).await?;
    host.remove(&client.fallback_file())?;
    host.write(&client.seen_file(), b"", 0o644)?;
    host.systemctl(&["start", &client.watchdog_unit()]).await?;
    let since = Timestamp::now();
    if !route::is_proxied(host, client) {
        say(format!("restarting the {client} on the proxy"));
        route::through_proxy(host, setup).await?;
        ensure!(route::is_proxied(host, client), "the kubelet started direct: `journalctl -u kubelet` says why");
    }
    let patience = if client == Client::Kubelet { patience.min(KUBELET_PATIENCE) } else { patience };
    say(format!("waiting for the {client} to reach its Lease"));
    let passed = until(patience, async || lease_request_passed(setup, since)).await;
    passed.with_context(|| format!("no renewal passed through the proxy in {} s", patience.as_secs()))
}

fn lease_request_passed(setup: &Setup, since: Timestamp) -> Result<()> {
    let mut tail = Vec::new();
    if let Some(newest) = journal::files(&setup.state_dir, journal::Series::Client)?.last() {
        let mut file = fs::File::open(newest)?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(1 << 16)))?;
        file.take(1 << 17).read_to_end(&mut tail)?;
    }
    let mut problem = format!("the {} sent it no lease request", setup.client);
    let records = tail.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice::<Record>(line).ok());
    for record in records.filter(|record| record.time >= since) {
        let Event::Lease(request) = record.event else { continue };
        // A controller that is not the leader only ever reads its Lease.
        if request.is_renewal() || (setup.client != Client::Kubelet && request.status == Some(200)) {
            return Ok(());
        }
        let answer = request.error.or(request.status.map(|status| format!("status {status}")));
        problem = format!("the last {} got {}", request.method, answer.as_deref().unwrap_or("no answer"));
    }
    Err(anyhow!(problem))
}

/// Repeats `attempt` until it succeeds, or gives its last error.
async fn until(patience: Duration, attempt: impl AsyncFn() -> Result<()>) -> Result<()> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(_) if began.elapsed() < patience => sleep(Duration::from_millis(200)).await,
            outcome => return outcome,
        }
    }
}

/// Says how that leaves the host.
async fn undo(host: &Host, plan: &Plan, before: Before, patience: Duration) -> Result<String> {
    let client = plan.setup.client;
    let Some((earlier, files)) = before.install else {
        uninstall::remove(host, client).await?;
        if !before.had_state_dir && host.has(&plan.setup.state_dir) {
            fs::remove_dir_all(host.path(&plan.setup.state_dir))?;
        }
        return Ok(format!("Everything was undone: the {client} connects directly."));
    };
    let began = Instant::now();
    let restarts_proxy =
        |file: &File| file.path == plan.proxy.path || (!earlier.is_pod() && file.path == plan.binary.path);
    let replaced =
        files.iter().try_fold(false, |so_far, file| anyhow::Ok(so_far | (put(host, file)? && restarts_proxy(file))));
    // The earlier proxy may be slow to return, and the watchdog takes one that answers for one that works. This comes
    // after the files, because a kubelet is slow to act on a manifest that changes just after its restart.
    if host.is_live() && route::is_proxied(host, client) {
        route::fall_back(host, client, "an upgrade failed").await?;
    }
    let replaced = replaced?;
    let returned = async {
        start_proxy(host, &earlier, replaced.then_some(began), None, patience).await?;
        switch_client(host, &earlier, patience).await
    };
    let returned = returned.await;
    release_other_images(host, &earlier).await;
    if let Err(error) = returned {
        route::fall_back(host, client, &format!("an install failed: {error:#}")).await?;
        return Ok(format!("The earlier install is back but does not work either, so the {client} connects directly."));
    }
    Ok(format!("The earlier install is back, and the {client} is behind it."))
}

async fn release_other_images(host: &Host, setup: &Setup) {
    let Some(socket) = setup.containerd_socket.as_ref().filter(|_| host.is_live()) else { return };
    let Ok(Some(manifest)) = host.read_text(&route::proxy_file(setup)) else { return };
    if let Err(error) = containerd::release(socket, setup.client, |name| manifest.contains(name)).await {
        say(format!("warning: an unused image is still pinned: {error:#}"));
    }
}

//! The watchdog on the host: relays the client while its proxy is away, and hands the port back once the proxy is
//! healthy.
//!
//! The [`machine`] decides, and this file applies its actions. The [`probe`] and the [`pollers`] supply its input
//! through the shared [`state`]. Whatever may wait for a disk does so on another thread, so the relay never does.

mod condition_reporter;
mod cpu_weight;
mod kubelet_flags;
mod lease_observer;
mod listeners;
mod machine;
mod pollers;
mod probe;
mod relay_dial;
mod repair;
mod route_log;
mod state;
mod test_requests;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Pid, Signal};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use self::listeners::RelayListeners;
use self::machine::{ObservedProxy, PortState, ProxyTermination, WatchdogActions, WatchdogInput, WatchdogMachine};
use self::route_log::RouteLog;
use self::state::{HostFindings, WatchdogState};
use super::client::{Client, EXIT_NO_SETUP};
use super::host::Host;
use super::setup::Setup;
use super::status;
use crate::base::disk::offload;
use crate::base::signals::StopSignal;
use crate::base::tasks::Tasks;
use crate::base::terminal::plain;
use crate::telemetry::control;
use crate::telemetry::route::Route;

/// Callers are refused for at most this long after the proxy has died.
const TICK: Duration = Duration::from_millis(100);
/// A tick that took longer means that the host was paused or the watchdog had no CPU, so the excess does not count
/// against the proxy.
const LONGEST_TICK: Duration = Duration::from_millis(300);

/// Runs until it is stopped, or until a task ends, after which systemd starts a new watchdog.
pub async fn run(host: &Host, client: Client) -> Result<ExitCode> {
    let setup = match Setup::load(host, client) {
        Ok(Some(setup)) => setup,
        Ok(None) => {
            return exit_without_setup(host, client, &format!("{} is gone", client.setup_file().display())).await;
        }
        Err(error) => return exit_without_setup(host, client, &format!("{error:#}")).await,
    };
    let (route_log, writer) = RouteLog::new(setup.state_dir.clone());
    let machine = WatchdogMachine::new(host.has(client.seen_file()));
    let shared = Arc::new(WatchdogState::new(host.clone(), setup));
    let tasks = Tasks::default();
    tasks.spawn("the setup", pollers::poll_client(shared.clone()));
    tasks.spawn("the credentials", pollers::poll_credentials(shared.clone()));
    tasks.spawn("name lookups", pollers::poll_names(shared.clone()));
    tasks.spawn("the remembered servers", pollers::poll_remembered(shared.clone()));
    tasks.spawn("probing the proxy", probe::probe_proxy(shared.clone()));
    tasks.spawn("test requests", test_requests::send_test_requests(shared.clone()));
    tasks.spawn("observing the Lease", lease_observer::observe_lease(shared.clone(), route_log.journal.clone()));
    tasks.spawn("the CPU weight", cpu_weight::keep_raised(shared.clone()));
    tasks.spawn("repairs", repair::reconcile(shared.clone()));
    tasks.spawn("copying /etc/hosts", repair::copy_host_files(shared.clone()));
    tasks.spawn("the journal", writer);
    tasks.spawn("the control socket", serve_control_socket(shared.clone()));
    tasks.spawn("keeping the binary cached", crate::base::disk::keep_binary_cached());
    if client == Client::Kubelet {
        tasks.spawn("the Node's condition", condition_reporter::report_condition(shared.clone()));
    }
    if client == Client::Kubelet && !host.is_microk8s() {
        tasks.spawn("the kubelet's flags", kubelet_flags::verify(shared.clone()));
    }
    let driver = WatchdogDriver {
        listeners: RelayListeners::new(shared.clone()),
        shared: shared.clone(),
        machine,
        route_log,
        route_change: None,
    };
    tasks.spawn("route decisions", driver.run());
    let mut stop = StopSignal::listen()?;
    tokio::select! {
        lost = tasks.lost() => {
            tracing::warn!("the task for {lost} has ended, so a new watchdog takes over");
            Ok(ExitCode::FAILURE)
        }
        () = stop.requested() => {
            condition_reporter::report_stop(&shared).await;
            Ok(ExitCode::SUCCESS)
        }
    }
}

async fn exit_without_setup(host: &Host, client: Client, reason: &str) -> Result<ExitCode> {
    repair::send_direct(host, client, reason).await.map(|()| EXIT_NO_SETUP.into())
}

struct WatchdogDriver {
    shared: Arc<WatchdogState>,
    machine: WatchdogMachine,
    listeners: RelayListeners,
    route_log: RouteLog,
    route_change: Option<JoinHandle<()>>,
}

impl WatchdogDriver {
    async fn run(mut self) {
        let mut now = Duration::ZERO;
        let mut woke = Instant::now();
        let mut wants_ports = true;
        loop {
            let passed = std::mem::replace(&mut woke, Instant::now()).elapsed();
            now += passed.min(LONGEST_TICK);
            let input = WatchdogInput {
                // Binding the port while it is left free for the proxy would take it back.
                port: if wants_ports { self.listeners.hold() } else { PortState::Taken },
                proxy: self.shared.probes.lock().proxy(),
                relayed: self.listeners.connections(),
                relay_fails: *self.shared.relay_fails.borrow(),
                client: self.shared.client.lock().clone(),
            };
            let actions = self.machine.step(now, &input);
            wants_ports = actions.wants_ports;
            self.publish(&input, &actions, passed);
            self.apply(actions);
            sleep(TICK).await;
        }
    }

    fn apply(&mut self, actions: WatchdogActions) {
        if !actions.wants_ports {
            self.listeners.release();
        }
        self.listeners.close_relayed(actions.close_relayed);
        if let Some(ProxyTermination { pid, force, fault }) = actions.terminate {
            tracing::error!("stopping the proxy, because it {}", plain(&fault.to_string()));
            let signal = if force { Signal::KILL } else { Signal::TERM };
            if let Some(Err(error)) = Pid::from_raw(pid).map(|pid| rustix::process::kill_process(pid, signal)) {
                tracing::error!("cannot stop the proxy's process {pid}: {error}");
            }
        }
        if let Some(route_change) =
            actions.route_change.filter(|_| self.route_change.as_ref().is_none_or(JoinHandle::is_finished))
        {
            self.route_change = Some(tokio::spawn(repair::change_route(self.shared.clone(), route_change)));
        }
    }

    fn publish(&mut self, input: &WatchdogInput, actions: &WatchdogActions, passed: Duration) {
        let mut view = self.shared.view.lock();
        if let Some(route) = view.tally.route {
            *view.tally.seconds.entry(route).or_default() += passed.as_secs_f64();
        }
        view.proxy_runs = matches!(input.proxy, ObservedProxy::Running(_));
        view.proxy_serves = actions.close_relayed && input.relayed == 0;
        view.relay_serves = input.port == PortState::Ours;
        view.reason.clone_from(&actions.reason);
        view.others = self.listeners.other_connections();
        let Some(route) = actions.route else { return };
        view.tally.route = Some(route);
        let HostFindings { bypass, wiped } = self.shared.findings.lock().clone();
        let setup = self.shared.setup.load();
        view.tally.standing = Some(match bypass {
            Some(bypass) => status::bypassed(&setup, &bypass),
            None => status::from_watchdog(&setup, Some(view.clone()), true, wiped),
        });
        if self.route_log.record(route, &actions.reason) {
            let client = self.shared.setup.load().client;
            let reason = plain(&actions.reason);
            match route {
                Route::Protected => tracing::info!("the {client} is protected"),
                _ => tracing::warn!("the {client} is {}: {reason}", route.name()),
            }
        }
    }
}

/// Answers `status` and `install`. The relay does not depend on it.
async fn serve_control_socket(shared: Arc<WatchdogState>) {
    let dir = shared.setup.load().client.watchdog_dir();
    let listener = loop {
        let host = shared.host.clone();
        let made = dir.clone();
        _ = offload(move || host.make_dir(&made)).await;
        match control::bind(dir.clone()).await {
            Ok(listener) => break listener,
            Err(_) => sleep(10 * TICK).await,
        }
    };
    loop {
        let shared = shared.clone();
        match listener.accept().await {
            Ok((stream, _)) => {
                tokio::spawn(control::answer(stream, async move |_| Ok(serde_json::to_value(&*shared.view.lock())?)));
            }
            Err(_) => sleep(TICK).await,
        }
    }
}

//! Stands guard on the host: relays the client while its proxy is away, and hands the port back when that is sound.
//!
//! The [`judge`] decides, and this file carries out its orders. The [`probe`] and the [`senses`] tell it how things
//! stand, by way of the [`board`]. Whatever may wait for a disk does so on another thread, so the relay never does.

mod condition_reporter;
mod listeners;
mod machine;
mod pollers;
mod probe;
mod repair;
mod route_log;
mod state;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Pid, Signal};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use self::listeners::Post;
use self::machine::{Eviction, Judge, Orders, Port, Proxy, Seen};
use self::route_log::Diary;
use self::state::Board;
use super::client::{Client, GAVE_UP};
use super::host::Host;
use super::setup::Setup;
use crate::base::disk::offload;
use crate::base::signals::StopSignal;
use crate::base::tasks::Tasks;
use crate::base::terminal::plain;
use crate::telemetry::control;
use crate::telemetry::route::Route;

/// Callers are refused for at most this long after the proxy has died.
const TICK: Duration = Duration::from_millis(100);
/// A tick that took longer was the host's pause, or the guard's own starvation, and the proxy is not charged for it.
const LONGEST_TICK: Duration = Duration::from_millis(300);

/// Runs until it is stopped, or until a new guard must take over, which systemd then starts.
pub async fn run(host: &Host, client: Client) -> Result<ExitCode> {
    let setup = match Setup::load(host, client) {
        Ok(Some(setup)) => setup,
        Ok(None) => return give_up(host, client, &format!("{} is gone", client.setup_file().display())).await,
        Err(error) => return give_up(host, client, &format!("{error:#}")).await,
    };
    let (diary, writer) = Diary::new(setup.state_dir.clone());
    let judge = Judge::new(host.has(client.seen_file()));
    let board = Arc::new(Board::new(host.clone(), setup));
    let tasks = Tasks::default();
    tasks.spawn("the setup", pollers::follow_client(board.clone()));
    tasks.spawn("the credentials", pollers::follow_credentials(board.clone()));
    tasks.spawn("name lookups", pollers::follow_names(board.clone()));
    tasks.spawn("the remembered servers", pollers::follow_remembered(board.clone()));
    tasks.spawn("the side door", probe::follow_proxy(board.clone()));
    tasks.spawn("trials", probe::try_requests(board.clone()));
    tasks.spawn("upkeep", repair::keep_up(board.clone()));
    tasks.spawn("copying /etc/hosts", repair::copy_host_files(board.clone()));
    tasks.spawn("the journal", writer);
    tasks.spawn("the control socket", answer_status(board.clone()));
    tasks.spawn("keeping the binary cached", crate::base::disk::keep_binary_cached());
    if client == Client::Kubelet {
        tasks.spawn("the Node's notice", condition_reporter::keep_posting(board.clone()));
    }
    let driver = Driver { post: Post::new(board.clone()), board: board.clone(), judge, diary, chore: None };
    tasks.spawn("judging", driver.run());
    let mut stop = StopSignal::listen()?;
    tokio::select! {
        lost = tasks.lost() => {
            tracing::warn!("the task for {lost} has ended, so a new watchdog takes over");
            Ok(ExitCode::FAILURE)
        }
        () = stop.requested() => {
            condition_reporter::say_farewell(&board).await;
            Ok(ExitCode::SUCCESS)
        }
    }
}

async fn give_up(host: &Host, client: Client, reason: &str) -> Result<ExitCode> {
    repair::send_direct(host, client, reason).await.map(|()| GAVE_UP.into())
}

struct Driver {
    board: Arc<Board>,
    judge: Judge,
    post: Post,
    diary: Diary,
    chore: Option<JoinHandle<()>>,
}

impl Driver {
    async fn run(mut self) {
        let mut now = Duration::ZERO;
        let mut woke = Instant::now();
        let mut wants_ports = true;
        loop {
            let passed = std::mem::replace(&mut woke, Instant::now()).elapsed();
            now += passed.min(LONGEST_TICK);
            let seen = Seen {
                // Trying the port while it is on offer would take it back.
                port: if wants_ports { self.post.hold() } else { Port::Taken },
                proxy: self.board.sighting.lock().proxy(),
                relayed: self.post.connections(),
                client: self.board.client.lock().clone(),
            };
            let orders = self.judge.step(now, &seen);
            wants_ports = orders.wants_ports;
            self.publish(&seen, &orders, passed);
            self.obey(orders);
            sleep(TICK).await;
        }
    }

    fn obey(&mut self, orders: Orders) {
        if !orders.wants_ports {
            self.post.release();
        }
        self.post.dismiss(orders.dismiss);
        if let Some(Eviction { pid, at_once, fault }) = orders.evict {
            tracing::error!("stopping the proxy, because it {}", plain(&fault.to_string()));
            let signal = if at_once { Signal::KILL } else { Signal::TERM };
            if let Some(Err(error)) = Pid::from_raw(pid).map(|pid| rustix::process::kill_process(pid, signal)) {
                tracing::error!("cannot stop the proxy's process {pid}: {error}");
            }
        }
        if let Some(chore) = orders.chore.filter(|_| self.chore.as_ref().is_none_or(JoinHandle::is_finished)) {
            self.chore = Some(tokio::spawn(repair::carry_out(self.board.clone(), chore)));
        }
    }

    fn publish(&mut self, seen: &Seen, orders: &Orders, passed: Duration) {
        let mut view = self.board.view.lock();
        if let Some(route) = view.tally.route {
            *view.tally.seconds.entry(route).or_default() += passed.as_secs_f64();
        }
        view.proxy_runs = matches!(seen.proxy, Proxy::Running(_));
        view.proxy_serves = orders.dismiss && seen.relayed == 0;
        view.relay_serves = seen.port == Port::Ours;
        view.reason.clone_from(&orders.reason);
        view.others = self.post.other_connections();
        let Some(route) = orders.route else { return };
        view.tally.route = Some(route);
        if self.diary.note(route, &orders.reason) {
            let client = self.board.setup.load().client;
            let reason = plain(&orders.reason);
            match route {
                Route::Protected => tracing::info!("the {client} is protected"),
                _ => tracing::warn!("the {client} is {}: {reason}", route.name()),
            }
        }
    }
}

/// For `status` and `install`. The relay does not depend on it.
async fn answer_status(board: Arc<Board>) {
    let dir = board.setup.load().client.guard_dir();
    let listener = loop {
        let host = board.host.clone();
        let made = dir.clone();
        _ = offload(move || host.make_dir(&made)).await;
        match control::bind(dir.clone()).await {
            Ok(listener) => break listener,
            Err(_) => sleep(10 * TICK).await,
        }
    };
    loop {
        let board = board.clone();
        match listener.accept().await {
            Ok((stream, _)) => {
                _ = tokio::spawn(control::answer(stream, move |_| Ok(serde_json::to_value(&*board.view.lock())?)))
            }
            Err(_) => sleep(TICK).await,
        }
    }
}

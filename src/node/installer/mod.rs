//! The chart's pod on one node. It compares the node with its [`spec`], waits for one of the [`turns`], and has the
//! host's systemd run the [`job`]. So a pod that is deleted, evicted or stuck leaves nothing half done.

pub mod job;
mod job_runner;
mod record;
pub mod spec;
pub mod turns;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep};

use self::job_runner::{JobProgress, JobRunner};
use self::record::ChartRecord;
use self::spec::InstallerTask;
use self::turns::{TurnWait, Turns};
use super::client::Client;
use super::host::Host;
use super::status::ask_watchdog;
use crate::base::backoff::jittered;
use crate::base::terminal::plain;
use crate::telemetry::admin::{self, AdminPages};
use crate::telemetry::route::Route;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Between checks of a node that matches its spec. They ask nothing of the API.
const IDLE_INTERVAL: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub struct Installer {
    pub host: Host,
    pub task: InstallerTask,
    pub turns: Turns,
    /// A hash of this binary.
    pub fingerprint: String,
}

/// What the installer waits for, or `None` once the node matches its spec.
#[derive(Clone)]
struct Readiness {
    awaited: Arc<Mutex<Option<String>>>,
    clients: Arc<[Client]>,
}

impl Installer {
    /// Serves the pod's readiness on `probe`. The pod is ready while the node is protected.
    pub async fn run(&self, probe: SocketAddr) -> Infallible {
        let awaited = Arc::new(Mutex::new(Some(String::new())));
        let readiness = Readiness { awaited, clients: self.task.spec.clients.clone().into() };
        tokio::spawn(readiness.clone().serve(probe));
        let mut waiting_since = Instant::now();
        loop {
            let awaited = self.step(&readiness).await.unwrap_or_else(|error| Some(format!("{error:#}")));
            if awaited.is_none() {
                waiting_since = Instant::now();
            }
            // Thousands of nodes may wait, so each asks less often as time passes. That adds about a tenth to a
            // rollout.
            let pause = awaited
                .as_ref()
                .map_or(IDLE_INTERVAL, |_| (waiting_since.elapsed() / 10).clamp(POLL_INTERVAL, LONGEST_PAUSE));
            readiness.set(awaited);
            sleep(jittered(pause)).await;
        }
    }

    /// Runs jobs until the node matches its spec. Returns what it must wait for, if anything.
    async fn step(&self, readiness: &Readiness) -> Result<Option<String>> {
        let runner = JobRunner(&self.host);
        if runner.progress().await? != JobProgress::Idle {
            // An earlier pod began a job, whose outcome must be reported first.
            self.await_job(&runner, self.turns.find_own().await?).await?;
        }
        while !ChartRecord::is_up_to_date(&self.host, &self.task, &self.fingerprint)? {
            let turn = match self.turns.take().await? {
                Ok(turn) => turn,
                Err(TurnWait::Busy) => return Ok(Some("waiting for a turn".into())),
                Err(TurnWait::Stopped(stop)) => return Ok(Some(stop.lines().join(" "))),
            };
            readiness.set(Some("it is this node's turn; `journalctl -u leasegate-installer` has the steps".into()));
            if let Err(error) = runner.start(&self.task).await {
                let reason = format!("cannot start the job: {error:#}");
                self.turns.finish(Some(turn), &self.task.revision, Some(&reason)).await?;
                return Ok(Some(reason));
            }
            self.await_job(&runner, Some(turn)).await?;
        }
        Ok(None)
    }

    /// Renews the turn until the job ends. The outcome stays on the host until it has been written to the cluster.
    async fn await_job(&self, runner: &JobRunner<'_>, turn: Option<usize>) -> Result<()> {
        let job_end = async {
            loop {
                match runner.progress().await? {
                    JobProgress::Running => sleep(POLL_INTERVAL).await,
                    JobProgress::Ended(outcome) => return anyhow::Ok(Some(outcome)),
                    JobProgress::Idle => return Ok(None),
                }
            }
        };
        let outcome =
            tokio::select! { outcome = job_end => outcome?, never = self.turns.keep_renewing(turn) => match never {} };
        let outcome = outcome.unwrap_or_else(|| self.task.outcome(Some("the job did not start".into())));
        if outcome.rollout == self.task.rollout {
            self.turns.finish(turn, &outcome.revision, outcome.failure.as_deref()).await?;
        }
        runner.clear().await
    }
}

impl Readiness {
    fn set(&self, awaited: Option<String>) {
        if std::mem::replace(&mut *self.awaited.lock(), awaited.clone()) != awaited {
            tracing::info!("{}", plain(awaited.as_deref().unwrap_or("this node is as the chart says")));
        }
    }

    async fn serve(self, address: SocketAddr) {
        // The pod that this one replaces may have the port for a moment.
        for tries in 1u64.. {
            match TcpListener::bind(address).await {
                Ok(listener) => return admin::serve(listener, self).await,
                Err(error) if tries == 10 => tracing::warn!("cannot listen on {address}: {error}; set probePort"),
                Err(_) => {}
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

impl AdminPages for Readiness {
    fn metrics(&self) -> Result<String> {
        Ok(String::new())
    }

    async fn livez(&self) -> Result<()> {
        let awaited = self.awaited.lock().clone();
        ensure!(awaited.is_none(), "{}", awaited.unwrap_or_default());
        for &client in self.clients.iter() {
            let view =
                ask_watchdog(client).await.with_context(|| format!("the {client}'s watchdog does not answer"))?;
            ensure!(view.tally.route == Some(Route::Protected), "the {client} is not protected: {}", view.reason);
        }
        Ok(())
    }
}

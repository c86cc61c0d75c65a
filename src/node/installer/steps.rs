//! The steps that come before the pod is ready. `inspect` and `change` are root on the host, and `wait` is nobody.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use tokio::time::{Instant, sleep};

use super::control_plane;
use super::job_runner::{JobProgress, JobRunner};
use super::progress::{NodeProgress, TurnFacts};
use super::record::ChartRecord;
use super::spec::InstallerTask;
use super::turns::{TurnWait, Turns};
use crate::base::backoff::{jittered, until};
use crate::base::terminal::plain;
use crate::k8s::resolve::HostPort;
use crate::node::client::{Client, RUN_DIR};
use crate::node::condition::NodeObject;
use crate::node::detect::kubelet::Kubelet;
use crate::node::files::{image, state};
use crate::node::host::Host;
use crate::node::setup;
use crate::policy::drain::is_control_plane;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// On a Node where the chart has installed anything. The chart's DaemonSets select by it.
const LABEL: &str = "leasegate/installed";
const LABEL_TIMEOUT: Duration = Duration::from_secs(30);
/// In [`RUN_DIR`]: begins the name of the link by which the pod mounts each client's journal, wherever that is.
const JOURNAL_LINK: &str = "chart-journal";

pub struct Installer<Connect> {
    pub task: InstallerTask,
    /// The rollout and the release that this one stands in for, on nodes that have nothing yet.
    pub fallback_for: Option<(String, String)>,
    pub connect: Connect,
}

impl<Connect: AsyncFn(&TurnFacts) -> Result<Turns>> Installer<Connect> {
    pub async fn inspect(&self, host: &Host) -> Result<NodeProgress> {
        let _lock = lock(host).await?;
        let runner = JobRunner(host);
        if runner.progress().await? != JobProgress::Idle {
            // An earlier pod began a job, whose outcome must be reported first.
            let turns = (self.connect)(&facts(host).await).await?;
            persist(async || self.await_job(&runner, &turns, turns.find_own().await?).await.map(Ok)).await;
        }
        // The fallback may install the node while this pod waits, and a mount does not follow a link that changes.
        for state_dir in self.task.spec.clients.iter().map(|&client| setup::state_dir(host, client)) {
            if !host.has(&state_dir) {
                // If the place cannot be written, the install's check says so.
                _ = host.make_dir(&state_dir.join("journal"));
            }
        }
        link_journal(host)?;
        Ok(if self.is_up_to_date(host)? {
            NodeProgress::UpToDate
        } else {
            NodeProgress::NeedsChange(facts(host).await)
        })
    }

    /// Returns once this node has a turn, which `change` then finds.
    pub async fn wait(&self, facts: &TurnFacts) -> Result<()> {
        let turns = (self.connect)(facts).await?;
        persist(async || {
            if let Some((rollout, release)) = &self.fallback_for
                && turns.is_good(rollout, release).await?
            {
                return Ok(Err(format!("{rollout} works, so this node is left to it")));
            }
            Ok(turns.take().await?.map(drop).map_err(|wait| wait.to_string()))
        })
        .await;
        Ok(())
    }

    pub async fn change(&self, host: &Host, progress: NodeProgress) -> Result<NodeProgress> {
        let _lock = lock(host).await?;
        let progress = match progress {
            NodeProgress::NeedsChange(facts) => {
                let turns = (self.connect)(&facts).await?;
                persist(async || self.take_turn(host, &turns).await).await
            }
            other => other,
        };
        link_journal(host)?;
        if let Err(error) = until(LABEL_TIMEOUT, async || label(host).await).await {
            tracing::warn!("cannot set the label {LABEL}: {}", plain(&format!("{error:#}")));
        }
        Ok(progress)
    }

    async fn take_turn(&self, host: &Host, turns: &Turns) -> Result<Result<NodeProgress, String>> {
        let runner = JobRunner(host);
        let own = turns.find_own().await?;
        if runner.progress().await? == JobProgress::Idle {
            if self.is_up_to_date(host)? {
                turns.give_back(own).await?;
                return Ok(Ok(NodeProgress::UpToDate));
            }
            // The turn may have passed on while this container was starting.
            let turn = match if let Some(turn) = own { Ok(turn) } else { turns.take().await? } {
                Ok(turn) => turn,
                Err(wait @ TurnWait::Busy) => return Ok(Err(wait.to_string())),
                Err(stop) => return Ok(Ok(NodeProgress::Failed(stop.to_string()))),
            };
            tracing::info!("it is this node's turn; `journalctl -u leasegate-installer` has the steps");
            if let Err(error) = runner.start(&self.task).await {
                let reason = format!("cannot start the job: {error:#}");
                turns.finish(Some(turn), &self.task.revision, Some(&reason)).await?;
                return Ok(Ok(NodeProgress::Failed(reason)));
            }
        }
        let failure = self.await_job(&runner, turns, turns.find_own().await?).await?;
        Ok(Ok(failure.map_or(NodeProgress::UpToDate, NodeProgress::Failed)))
    }

    fn is_up_to_date(&self, host: &Host) -> Result<bool> {
        match self.fallback_for {
            Some(_) => Ok(!ChartRecord::is_untouched(host)),
            None => ChartRecord::is_up_to_date(host, &self.task, &image::fingerprint(&image::own_binary()?)),
        }
    }

    /// Renews the turn until the job ends, and returns its failure. That stays on the host until the cluster has it.
    async fn await_job(&self, runner: &JobRunner<'_>, turns: &Turns, turn: Option<usize>) -> Result<Option<String>> {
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
            tokio::select! { outcome = job_end => outcome?, never = turns.keep_renewing(turn) => match never {} };
        let outcome = outcome.unwrap_or_else(|| self.task.outcome(Some("the job did not start".into())));
        match outcome.rollout == self.task.rollout {
            true => turns.finish(turn, &outcome.revision, outcome.failure.as_deref()).await?,
            false => turns.give_back(turn).await?,
        }
        runner.clear().await?;
        Ok(outcome.failure)
    }
}

/// Repeats `attempt` until it has a result, and logs what it waits for.
async fn persist<T>(attempt: impl AsyncFn() -> Result<Result<T, String>>) -> T {
    let began = Instant::now();
    let mut last = String::new();
    loop {
        let awaited = match attempt().await {
            Ok(Ok(result)) => return result,
            Ok(Err(awaited)) => awaited,
            Err(error) => format!("{error:#}"),
        };
        if awaited != last {
            tracing::info!("{}", plain(&awaited));
        }
        last = awaited;
        // Thousands of nodes may wait, so each asks less often as time passes. That adds about a tenth to a rollout.
        sleep(jittered((began.elapsed() / 10).clamp(POLL_INTERVAL, LONGEST_PAUSE))).await;
    }
}

/// A node can have the pods of two DaemonSets.
async fn lock(host: &Host) -> Result<File> {
    let lock = host.open_lock("installer")?;
    while lock.try_lock().is_err() {
        sleep(POLL_INTERVAL).await;
    }
    Ok(lock)
}

async fn facts(host: &Host) -> TurnFacts {
    let credentials = Kubelet::credentials(host).await.ok();
    let server = credentials.as_ref().map(|credentials| HostPort::from(&credentials.server).to_string());
    let labels = async || NodeObject::of(host, credentials.clone().context("no credentials")?).await.labels().await;
    let has_label = async || until(LABEL_TIMEOUT, &labels).await.is_ok_and(|labels| is_control_plane(&labels));
    TurnFacts { server, is_control_plane: control_plane::runs_here(host) || has_label().await }
}

async fn label(host: &Host) -> Result<()> {
    let wanted = (!ChartRecord::load(host).installs.is_empty()).then_some("true");
    let node = NodeObject::of(host, Kubelet::credentials(host).await?).await;
    if node.labels().await?.get(LABEL).map(String::as_str) != wanted {
        node.set_label(LABEL, wanted).await?;
    }
    Ok(())
}

/// The runtime would fail on a link that leads nowhere, so with no journal it leads to an empty directory.
fn link_journal(host: &Host) -> Result<()> {
    let empty = Path::new(RUN_DIR).join("no-journal");
    host.make_dir(&empty)?;
    for &client in Client::value_variants() {
        let journal = state::share_journal(host, &setup::state_dir(host, client));
        host.link(&Path::new(RUN_DIR).join(format!("{JOURNAL_LINK}-{client}")), journal.as_ref().unwrap_or(&empty))?;
    }
    Ok(())
}

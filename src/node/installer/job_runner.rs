//! The unit and the files by which the pod hands a task to the host, and gets the outcome back.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::spec::{InstallerTask, JobOutcome};
use crate::node::client::{PROGRAM_DIRS, RUN_DIR, unit_file};
use crate::node::files::image;
use crate::node::host::Host;

const UNIT: &str = "leasegate-installer.service";
/// Below one of [`PROGRAM_DIRS`].
const PROGRAM: &str = "installer/leasegate";
/// Likewise, a copy of the program that is being replaced.
pub const EARLIER_PROGRAM: &str = "installer/earlier";
/// A job for three clients can wait so often, if each is undone.
const MOST_WAITS: u32 = 20;
const PENDING_TASK: &str = "task.json";
const STARTED_TASK: &str = "task-taken.json";
const OUTCOME: &str = "task-outcome.json";

pub struct JobRunner<'a>(pub &'a Host);

#[derive(Debug, PartialEq)]
pub enum JobProgress {
    Idle,
    Running,
    Ended(JobOutcome),
}

fn file(name: &str) -> PathBuf {
    Path::new(RUN_DIR).join(name)
}

impl JobRunner<'_> {
    pub async fn start(&self, task: &InstallerTask) -> Result<()> {
        let Self(host) = self;
        let program = host.program_dir().join(PROGRAM);
        let limit = (task.timeout * MOST_WAITS).as_secs().max(900);
        // SIGTERM makes an install undo itself, which takes time. Nothing enables the unit, so no boot starts it.
        let unit = format!(
            "# Written by leasegate's installer pod for one job, and removed after it.
[Unit]
Description=leasegate install or removal, for the Helm chart

[Service]
ExecStart={} installer-job
KillMode=mixed
RuntimeMaxSec={limit}
TimeoutStopSec=300
",
            program.display()
        );
        host.write(&program, &image::own_binary()?, 0o755)?;
        host.write(&unit_file(UNIT), unit.as_bytes(), 0o644)?;
        host.write(&file(PENDING_TASK), &serde_json::to_vec(task)?, 0o600)?;
        host.systemctl(&["daemon-reload"]).await?;
        host.systemctl(&["start", UNIT]).await
    }

    /// A pending task that no job has started counts as idle: its pod ended before it could start the unit.
    pub async fn progress(&self) -> Result<JobProgress> {
        let Self(host) = self;
        if !host.has(file(PENDING_TASK)) && !host.has(file(STARTED_TASK)) {
            return Ok(JobProgress::Idle);
        }
        if host.is_running(UNIT).await {
            return Ok(JobProgress::Running);
        }
        let Some(task) = host.read(&file(STARTED_TASK))? else { return Ok(JobProgress::Idle) };
        Ok(JobProgress::Ended(match host.read(&file(OUTCOME))? {
            Some(outcome) => serde_json::from_slice(&outcome)?,
            None => {
                let failure = format!("the job ended with no outcome: read `journalctl -u {UNIT}`");
                serde_json::from_slice::<InstallerTask>(&task)?.outcome(Some(failure))
            }
        }))
    }

    pub async fn clear(&self) -> Result<()> {
        for name in [PENDING_TASK, STARTED_TASK, OUTCOME] {
            self.0.remove(&file(name))?;
        }
        self.remove_unit().await?;
        _ = self.0.systemctl(&["reset-failed", UNIT]).await;
        Ok(())
    }

    pub fn take(&self) -> Result<InstallerTask> {
        let Self(host) = self;
        host.remove(&file(OUTCOME))?;
        std::fs::rename(host.path(file(PENDING_TASK)), host.path(file(STARTED_TASK)))
            .context("no installer has left a task")?;
        Ok(serde_json::from_slice(&host.read(&file(STARTED_TASK))?.unwrap_or_default())?)
    }

    /// Stores the outcome for the pod. The job removes its own unit, since the pod may be gone for good.
    pub async fn finish(&self, outcome: &JobOutcome) -> Result<()> {
        self.0.write(&file(OUTCOME), &serde_json::to_vec(outcome)?, 0o600)?;
        self.remove_unit().await
    }

    async fn remove_unit(&self) -> Result<()> {
        let Self(host) = self;
        let programs =
            PROGRAM_DIRS.iter().flat_map(|dir| [PROGRAM, EARLIER_PROGRAM].map(|file| Path::new(dir).join(file)));
        for program in programs.filter(|program| host.has(program)) {
            host.remove(&program)?;
            for dir in program.ancestors().skip(1).take(2) {
                // Fails, as it should, while anything else is in there.
                _ = std::fs::remove_dir(host.path(dir));
            }
        }
        if host.remove(&unit_file(UNIT))? {
            host.systemctl(&["daemon-reload"]).await?;
        }
        Ok(())
    }
}

//! The first process. It holds the lock and the sockets, and replaces the serving process at once when that crashes
//! or hangs: a kubelet's own backoff would soon outlast the node's grace period.

pub mod claim;
pub mod lifeline;

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Pid, Signal};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use self::lifeline::{BEAT, READY};
use crate::proxy::Sockets;
use crate::signals::Stop;

/// After a crash, and after a start that failed by itself and is likely to fail again.
const PAUSE_AFTER_CRASH: Duration = Duration::from_millis(20);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);
/// By default glibc returns a list's buffers to the kernel as they drain, and faults them in again: a quarter of the
/// CPU for each MiB. This lets it keep up to 4 MiB.
const TUNABLES: (&str, &str) =
    ("GLIBC_TUNABLES", "glibc.malloc.trim_threshold=4194304:glibc.malloc.mmap_threshold=1048576");

pub async fn supervise(sockets: Sockets, hang_limit: Duration) -> anyhow::Result<ExitCode> {
    let (mut stop, mut has_served) = (Stop::listen()?.ignoring_hangup()?, false);
    for restarts in 0u64.. {
        let pause = match Serving::spawn(&sockets, restarts) {
            Err(error) if !has_served => return Err(error),
            Err(error) => {
                tracing::error!("{error:#}");
                PAUSE_AFTER_ERROR
            }
            Ok(mut serving) => {
                let ended = tokio::select! {
                    biased;
                    () = stop.requested() => None,
                    ended = serving.watch(hang_limit) => Some(ended?),
                };
                has_served |= serving.ready;
                let Some(ended) = ended else {
                    // A caller that is refused resumes its watches; one left in the backlog would only wait.
                    drop(sockets);
                    return serving.stop(hang_limit).await;
                };
                let gave_up = !serving.ready && ended.signal().is_none();
                if gave_up && !has_served {
                    return Ok(ExitCode::FAILURE);
                }
                tracing::error!("the serving process ended ({ended}); starting another");
                if gave_up { PAUSE_AFTER_ERROR } else { PAUSE_AFTER_CRASH }
            }
        };
        tokio::select! { () = stop.requested() => break, () = sleep(pause) => {} }
    }
    Ok(ExitCode::SUCCESS)
}

struct Serving {
    process: Child,
    lifeline: UnixStream,
    ready: bool,
}

impl Serving {
    fn spawn(sockets: &Sockets, restarts: u64) -> anyhow::Result<Self> {
        let (ours, theirs) = lifeline::pair(sockets)?;
        let mut arguments = std::env::args_os();
        // Still this very binary after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(arguments.next().unwrap_or_default()).args(arguments).arg(format!("--serving={restarts}"));
        if std::env::var_os(TUNABLES.0).is_none() {
            command.envs([TUNABLES]);
        }
        let process = command.stdin(Stdio::from(theirs)).kill_on_drop(true).spawn();
        Ok(Self { process: process.context("cannot start the serving process")?, lifeline: ours, ready: false })
    }

    /// Returns when the process has ended, by itself or because it hung.
    async fn watch(&mut self, hang_limit: Duration) -> std::io::Result<ExitStatus> {
        // Waits are counted, not time: after a pause of the whole host, both processes wake up late.
        let (mut missed, mut beats) = (0, [0; 64]);
        while BEAT * missed < hang_limit {
            match timeout(BEAT + BEAT / 10, self.lifeline.read(&mut beats)).await {
                Ok(Ok(count @ 1..)) => (missed, self.ready) = (0, self.ready || beats[..count].contains(&READY)),
                Ok(_) => break,
                Err(_) => missed += 1,
            }
        }
        if BEAT * missed >= hang_limit {
            tracing::error!("the serving process has hung for {hang_limit:?}");
        } else if let Ok(ended) = timeout(BEAT, self.process.wait()).await {
            return ended;
        }
        self.process.start_kill()?;
        // One that is stuck on a dead disk cannot be reaped, and must not hold up its successor.
        timeout(BEAT / 2, self.process.wait()).await.unwrap_or(Ok(ExitStatus::from_raw(Signal::KILL.as_raw())))
    }

    async fn stop(mut self, hang_limit: Duration) -> anyhow::Result<ExitCode> {
        if let Some(pid) = self.process.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            rustix::process::kill_process(pid, Signal::TERM)?;
        }
        self.watch(hang_limit).await?;
        Ok(ExitCode::SUCCESS)
    }
}

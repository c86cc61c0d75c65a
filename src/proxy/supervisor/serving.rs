//! One serving process, as the supervisor sees it.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Pid, Signal};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use super::hang::{HangTimer, ProcessStat};
use super::wire::{self, HEARTBEAT, HeartbeatMessage, StartupState};
use crate::base::handover::{self, Notes};
use crate::proxy::Sockets;
use crate::telemetry::log;

/// By default glibc returns a list's buffers to the kernel as they drain, and faults them in again: a quarter of the
/// CPU for each MiB. This lets it keep up to 4 MiB.
const TUNABLES: (&str, &str) =
    ("GLIBC_TUNABLES", "glibc.malloc.trim_threshold=4194304:glibc.malloc.mmap_threshold=1048576");

pub struct ServingProcess {
    process: Child,
    channel: UnixStream,
    /// What is left to send of its [`StartupState`].
    unsent: io::Cursor<Vec<u8>>,
    reported: ReportedState,
}

/// What a serving process has reported in its heartbeats.
#[derive(Default)]
struct ReportedState {
    ready: bool,
    notes: Notes,
    connections: HashMap<u64, OwnedFd>,
    /// The start of its next heartbeat.
    partial: Vec<u8>,
}

impl ServingProcess {
    pub async fn spawn(sockets: &Sockets, restarts: u64, notes: &Notes) -> anyhow::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let Sockets { callers, metrics, relay, door } = sockets;
        let mut listeners: Vec<_> = std::iter::once(callers).chain(metrics).chain(relay).map(AsFd::as_fd).collect();
        listeners.extend(door.as_ref().map(AsFd::as_fd));
        wire::send(&ours, &listeners)?;
        ours.set_nonblocking(true)?;

        let mut arguments = std::env::args_os();
        // Still this very binary after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(arguments.next().unwrap_or_default()).args(arguments).arg(format!("--serving={restarts}"));
        if std::env::var_os(TUNABLES.0).is_none() {
            command.envs([TUNABLES]);
        }
        command.stdin(Stdio::from(OwnedFd::from(theirs))).kill_on_drop(true);
        let process = start(command).await.context("cannot start the serving process")?;
        let startup = wire::line(&StartupState { notes: notes.clone(), dropped_lines: log::dropped() })?;
        let channel = UnixStream::from_std(ours)?;
        Ok(Self { process, channel, unsent: io::Cursor::new(startup), reported: ReportedState::default() })
    }

    pub fn was_ready(&self) -> bool {
        self.reported.ready
    }

    /// Returns when the process has ended, by itself or because it hung. `start_limit` holds until it is ready.
    pub async fn watch(&mut self, hang_limit: Duration, start_limit: Duration) -> io::Result<ExitStatus> {
        let mut hang_timer = HangTimer::default();
        loop {
            match timeout(HEARTBEAT + HEARTBEAT / 10, self.read_heartbeats()).await {
                Ok(Ok(1..)) => hang_timer = HangTimer::default(),
                Ok(_) => match timeout(HEARTBEAT, self.process.wait()).await {
                    Ok(ended) => return ended,
                    Err(_) => break,
                },
                Err(_) => {
                    let stat = self.process.id().and_then(ProcessStat::of);
                    let limit = if self.reported.ready { hang_limit } else { start_limit };
                    if stat.is_some_and(|stat| stat.is_dying) {
                        break;
                    }
                    if hang_timer.miss(stat) >= limit {
                        tracing::error!("the serving process has hung for {limit:?}");
                        break;
                    }
                }
            }
        }
        if let Some(ended) = self.process.try_wait()? {
            return Ok(ended);
        }
        self.process.start_kill()?;
        // One that is stuck on a dead disk cannot be reaped, and must not hold up its successor.
        timeout(HEARTBEAT / 10, self.process.wait()).await.unwrap_or(Ok(ExitStatus::from_raw(Signal::KILL.as_raw())))
    }

    pub async fn stop(mut self, hang_limit: Duration) -> io::Result<()> {
        if let Some(pid) = self.process.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            rustix::process::kill_process(pid, Signal::TERM)?;
        }
        self.watch(hang_limit, hang_limit).await?;
        self.reap();
        Ok(())
    }

    /// Ends its client's connections, and returns the notes that it changed.
    pub fn reap(self) -> Notes {
        for connection in self.reported.connections.values() {
            _ = rustix::net::shutdown(connection, rustix::net::Shutdown::Both);
        }
        self.reported.notes
    }

    /// Returns how many bytes were read.
    async fn read_heartbeats(&mut self) -> io::Result<usize> {
        let Self { channel, unsent, reported, .. } = self;
        channel.write_all_buf(unsent).await?;
        let mut buffer = [0; 4096];
        let (count, connections) =
            channel.async_io(Interest::READABLE, || wire::receive(&*channel, &mut buffer)).await?;
        reported.update(&buffer[..count], connections);
        Ok(count)
    }
}

impl ReportedState {
    fn update(&mut self, bytes: &[u8], connections: Vec<OwnedFd>) {
        self.connections.extend(connections.into_iter().filter_map(|fd| Some((handover::socket_id(&fd)?, fd))));
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.partial.extend(piece);
            if piece.ends_with(b"\n")
                && let Ok(heartbeat) = serde_json::from_slice::<HeartbeatMessage>(&std::mem::take(&mut self.partial))
            {
                self.ready |= heartbeat.ready;
                self.notes.extend(heartbeat.notes);
                for id in &heartbeat.released {
                    self.connections.remove(id);
                }
                log::add_dropped(heartbeat.dropped_lines);
            }
        }
    }
}

/// Starting a program reads its file, so a thread does it. That thread has ended when this returns, and the process
/// is then a child of the main one, whose end it can ask to be told of.
#[expect(clippy::disallowed_methods, reason = "the spawn is on a thread of its own, and /proc is on no disk")]
async fn start(mut command: Command) -> anyhow::Result<Child> {
    let (done, started) = tokio::sync::oneshot::channel();
    let runtime = tokio::runtime::Handle::current();
    std::thread::Builder::new().spawn(move || {
        let _runtime = runtime.enter();
        _ = done.send((rustix::thread::gettid(), command.spawn()));
    })?;
    let (thread, process) = started.await?;
    while std::path::Path::new(&format!("/proc/self/task/{thread}")).exists() {
        sleep(Duration::from_millis(1)).await;
    }
    Ok(process?)
}

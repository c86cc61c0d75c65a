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

use super::hang::{Silence, Vitals};
use super::wire::{self, BEAT, Inheritance, Report};
use crate::base::handover::{self, Notes};
use crate::proxy::Sockets;
use crate::telemetry::log;

/// By default glibc returns a list's buffers to the kernel as they drain, and faults them in again: a quarter of the
/// CPU for each MiB. This lets it keep up to 4 MiB.
const TUNABLES: (&str, &str) =
    ("GLIBC_TUNABLES", "glibc.malloc.trim_threshold=4194304:glibc.malloc.mmap_threshold=1048576");

pub struct Serving {
    process: Child,
    lifeline: UnixStream,
    /// What is left to send of its inheritance.
    unsent: io::Cursor<Vec<u8>>,
    heard: Heard,
}

/// What it has told us.
#[derive(Default)]
struct Heard {
    ready: bool,
    notes: Notes,
    connections: HashMap<u64, OwnedFd>,
    /// The start of its next report.
    partial: Vec<u8>,
}

impl Serving {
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
        let inheritance = wire::line(&Inheritance { notes: notes.clone(), dropped_lines: log::dropped() })?;
        let lifeline = UnixStream::from_std(ours)?;
        Ok(Self { process, lifeline, unsent: io::Cursor::new(inheritance), heard: Heard::default() })
    }

    pub fn was_ready(&self) -> bool {
        self.heard.ready
    }

    /// Returns when the process has ended, by itself or because it hung. `start_limit` holds until it is ready.
    pub async fn watch(&mut self, hang_limit: Duration, start_limit: Duration) -> io::Result<ExitStatus> {
        let mut silence = Silence::default();
        loop {
            match timeout(BEAT + BEAT / 10, self.listen()).await {
                Ok(Ok(1..)) => silence = Silence::default(),
                Ok(_) => match timeout(BEAT, self.process.wait()).await {
                    Ok(ended) => return ended,
                    Err(_) => break,
                },
                Err(_) => {
                    let vitals = self.process.id().and_then(Vitals::of);
                    let limit = if self.heard.ready { hang_limit } else { start_limit };
                    if vitals.is_some_and(|it| it.is_dying) {
                        break;
                    }
                    if silence.miss(vitals) >= limit {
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
        timeout(BEAT / 10, self.process.wait()).await.unwrap_or(Ok(ExitStatus::from_raw(Signal::KILL.as_raw())))
    }

    pub async fn stop(mut self, hang_limit: Duration) -> io::Result<()> {
        if let Some(pid) = self.process.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            rustix::process::kill_process(pid, Signal::TERM)?;
        }
        self.watch(hang_limit, hang_limit).await?;
        self.bury();
        Ok(())
    }

    /// Ends its client's connections, and returns the notes that it changed.
    pub fn bury(self) -> Notes {
        for connection in self.heard.connections.values() {
            _ = rustix::net::shutdown(connection, rustix::net::Shutdown::Both);
        }
        self.heard.notes
    }

    /// Returns how many bytes it sent.
    async fn listen(&mut self) -> io::Result<usize> {
        let Self { lifeline, unsent, heard, .. } = self;
        lifeline.write_all_buf(unsent).await?;
        let mut buffer = [0; 4096];
        let (count, connections) =
            lifeline.async_io(Interest::READABLE, || wire::receive(&*lifeline, &mut buffer)).await?;
        heard.take(&buffer[..count], connections);
        Ok(count)
    }
}

impl Heard {
    fn take(&mut self, bytes: &[u8], connections: Vec<OwnedFd>) {
        self.connections.extend(connections.into_iter().filter_map(|it| Some((handover::identity(&it)?, it))));
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.partial.extend(piece);
            if piece.ends_with(b"\n")
                && let Ok(report) = serde_json::from_slice::<Report>(&std::mem::take(&mut self.partial))
            {
                self.ready |= report.ready;
                self.notes.extend(report.notes);
                report.released.iter().for_each(|identity| _ = self.connections.remove(identity));
                log::add_dropped(report.dropped_lines);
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

//! The serving process's end of the socket to the supervisor.

use std::convert::Infallible;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;

use anyhow::Context;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::sleep;

use super::wire::{self, HEARTBEAT, HeartbeatMessage, StartupState};
use crate::base::handover::{Changes, Handover};
use crate::proxy::Sockets;
use crate::telemetry::log;

pub struct Lifeline {
    pub handover: Handover,
    ready: watch::Sender<bool>,
}

impl Lifeline {
    /// Takes over the listeners, and sends heartbeats from the runtime that serves the requests, so that they stop
    /// when that runtime hangs.
    pub fn attach(has_metrics: bool, has_relay: bool) -> anyhow::Result<(Self, Sockets)> {
        const MISUSE: &str = "`--serving` is for leasegate's own use; leave it out";
        rustix::thread::set_name(c"leasegate")?;
        let stream = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut listeners = wire::receive(&stream, &mut [0]).context(MISUSE)?.1.into_iter();
        let sockets = Sockets {
            callers: listeners.next().context(MISUSE)?.into(),
            metrics: has_metrics.then(|| listeners.next()).flatten().map(Into::into),
            relay: has_relay.then(|| listeners.next()).flatten().map(Into::into),
            door: listeners.next().map(Into::into),
        };
        let mut line = Vec::new();
        BufReader::new(&stream).read_until(b'\n', &mut line)?;
        let startup = serde_json::from_slice(&line).ok().context("the first process has gone")?;
        let StartupState { notes, dropped_lines } = startup;
        // An orphan would keep the ports from the next proxy. This cannot be asked for sooner: the signal also comes
        // when the thread that started us ends, and only the startup state shows that it has.
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        log::add_dropped(dropped_lines);

        stream.set_nonblocking(true)?;
        let this = Self { handover: Handover::inherit(notes), ready: watch::Sender::new(false) };
        let heartbeats = send_heartbeats(
            UnixStream::from_std(stream)?,
            this.handover.clone(),
            this.ready.subscribe(),
            dropped_lines,
        );
        tokio::spawn(async move {
            // The supervisor may have died before the signal above was asked for.
            _ = heartbeats.await;
            std::process::exit(1);
        });
        Ok((this, sockets))
    }

    pub fn ready(&self) {
        self.ready.send_replace(true);
    }
}

async fn send_heartbeats(
    mut stream: UnixStream,
    handover: Handover,
    mut ready: watch::Receiver<bool>,
    mut reported_lines: u64,
) -> io::Result<Infallible> {
    loop {
        // Read first, so that a process that is known to be ready has handed over all that it started with.
        let is_ready = *ready.borrow_and_update();
        let Changes { notes, connections, released } = handover.take_changes();
        for connection in connections {
            // The kernel limits descriptors in flight, and a connection works without the supervisor's copy.
            _ = stream.async_io(Interest::WRITABLE, || wire::send(&stream, &[connection.as_fd()])).await;
        }
        let dropped_lines = log::dropped() - reported_lines;
        reported_lines += dropped_lines;
        stream.write_all(&wire::line(&HeartbeatMessage { ready: is_ready, notes, released, dropped_lines })?).await?;
        tokio::select! {
            () = sleep(HEARTBEAT) => {}
            () = handover.changed() => {}
            Ok(()) = ready.changed() => {}
        }
    }
}

//! The socket between the two processes: listeners go down it, and heartbeats come up.

use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};

use crate::proxy::Sockets;

pub(super) const BEAT: Duration = Duration::from_secs(1);
pub(super) const READY: u8 = b'R';

/// The first process's end, and the end that becomes the serving process's standard input.
pub(super) fn pair(sockets: &Sockets) -> io::Result<(tokio::net::UnixStream, OwnedFd)> {
    let (ours, theirs) = UnixStream::pair()?;
    let listeners: Vec<_> = std::iter::once(&sockets.callers).chain(&sockets.metrics).map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&listeners));
    rustix::net::sendmsg(&ours, &[IoSlice::new(b".")], &mut control, SendFlags::empty())?;
    ours.set_nonblocking(true)?;
    Ok((tokio::net::UnixStream::from_std(ours)?, theirs.into()))
}

/// The serving process's end.
pub struct Lifeline(Arc<UnixStream>);

impl Lifeline {
    /// Takes over the listeners, and beats from the runtime that serves the requests, so a wedged one stops beating.
    pub fn attach() -> anyhow::Result<(Self, Sockets)> {
        // An orphan would keep the ports from the next proxy.
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        rustix::thread::set_name(c"leasegate")?;
        let stream = Arc::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(&stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let received = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        let mut listeners = received.flatten().map(TcpListener::from);
        let callers = listeners.next().context("`--serving` is for leasegate's own use; leave it out")?;
        let sockets = Sockets { callers, metrics: listeners.next() };

        stream.set_nonblocking(true)?;
        let heart = stream.clone();
        tokio::spawn(async move {
            // The first process may have died before the signal above was asked for.
            while !(&*heart).write(b".").is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
                tokio::time::sleep(BEAT).await;
            }
            std::process::exit(1);
        });
        Ok((Self(stream), sockets))
    }

    pub fn ready(&self) {
        _ = (&*self.0).write(&[READY]);
    }
}

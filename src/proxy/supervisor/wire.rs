//! What passes between the two processes: lines of JSON, and descriptors. Both ends are the same binary.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::{Deserialize, Serialize};

use crate::base::handover::Notes;

pub const HEARTBEAT: std::time::Duration = std::time::Duration::from_secs(1);

/// The supervisor sends this to a serving process once, after the listeners.
#[derive(Serialize, Deserialize)]
pub struct StartupState {
    pub notes: Notes,
    pub dropped_lines: u64,
}

/// A serving process sends this every [`HEARTBEAT`], and at once when something changes.
#[derive(Serialize, Deserialize)]
pub struct HeartbeatMessage {
    pub ready: bool,
    pub notes: Notes,
    pub released: Vec<u64>,
    /// Log lines dropped since the last heartbeat.
    pub dropped_lines: u64,
}

pub fn line(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

/// Sends up to four descriptors, with a space that a reader of JSON passes over.
pub fn send(socket: impl AsFd, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptors));
    rustix::net::sendmsg(socket, &[IoSlice::new(b" ")], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Returns how many bytes were read, and the descriptors that came with them.
pub fn receive(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let read = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let descriptors = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
        _ => None,
    });
    Ok((read.bytes, descriptors.flatten().collect()))
}

//! What a serving process leaves with the supervisor, so that its successor can take over with no disk.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Notify;

/// The state that is handed over, by name. Notes hold keys and tokens, and so are never logged or written to a file.
pub type Notes = BTreeMap<String, Value>;

/// The serving process's side of the handover. The default has no supervisor, and only keeps its notes.
#[derive(Clone, Default)]
pub struct Handover(Arc<HandoverInner>);

#[derive(Default)]
struct HandoverInner {
    supervised: bool,
    state: Mutex<HandoverState>,
    changed: Notify,
}

#[derive(Default)]
struct HandoverState {
    notes: Notes,
    unsent: BTreeSet<String>,
    connections: BTreeMap<u64, OwnedFd>,
    released: Vec<u64>,
}

/// What the supervisor has not been told yet.
pub struct Changes {
    pub notes: Notes,
    pub connections: Vec<OwnedFd>,
    /// The [`socket_id`] of each connection that the supervisor may now close.
    pub released: Vec<u64>,
}

impl Handover {
    pub fn inherit(notes: Notes) -> Self {
        let state = Mutex::new(HandoverState { notes, ..HandoverState::default() });
        Self(Arc::new(HandoverInner { supervised: true, state, changed: Notify::new() }))
    }

    pub fn recall<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        T::deserialize(self.0.state.lock().notes.get(name)?).ok()
    }

    /// Costs the supervisor nothing unless the note has changed.
    pub fn keep(&self, name: &str, note: impl Serialize) {
        let note = serde_json::to_value(note).unwrap_or_default();
        let mut state = self.0.state.lock();
        if state.notes.get(name) != Some(&note) {
            state.notes.insert(name.into(), note);
            state.unsent.insert(name.into());
            self.0.changed.notify_one();
        }
    }

    /// Lets the supervisor end `connection` if this process dies. The kernel closes no socket of a process that has a
    /// thread stuck on a disk, and its caller would wait for an answer that never comes.
    pub fn tether(&self, connection: impl AsFd) -> Option<FdGuard> {
        let socket_id = socket_id(&connection).filter(|_| self.0.supervised)?;
        let copy = connection.as_fd().try_clone_to_owned().ok()?;
        self.0.state.lock().connections.insert(socket_id, copy);
        self.0.changed.notify_one();
        Some(FdGuard { handover: self.clone(), socket_id })
    }

    pub async fn changed(&self) {
        self.0.changed.notified().await;
    }

    pub fn take_changes(&self) -> Changes {
        let HandoverState { notes, unsent, connections, released } = &mut *self.0.state.lock();
        let unsent = std::mem::take(unsent).into_iter();
        Changes {
            notes: unsent.filter_map(|name| notes.get(&name).cloned().map(|note| (name, note))).collect(),
            connections: std::mem::take(connections).into_values().collect(),
            released: std::mem::take(released),
        }
    }
}

/// The supervisor holds the connection open until this is dropped.
pub struct FdGuard {
    handover: Handover,
    socket_id: u64,
}

impl Drop for FdGuard {
    fn drop(&mut self) {
        let HandoverInner { state, changed, .. } = &*self.handover.0;
        let mut state = state.lock();
        if state.connections.remove(&self.socket_id).is_none() {
            state.released.push(self.socket_id);
            changed.notify_one();
        }
    }
}

/// A socket's inode, which is the same in both processes although its descriptors differ.
pub fn socket_id(socket: impl AsFd) -> Option<u64> {
    rustix::fs::fstat(socket).ok().map(|socket| socket.st_ino)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_of_what_changed_is_sent() {
        let handover = Handover::inherit([("same".to_owned(), 1.into())].into());
        handover.keep("same", 1);
        for count in 0..3 {
            handover.keep("count", count);
        }
        assert_eq!(handover.take_changes().notes, [("count".to_owned(), 2.into())].into());
        assert!(handover.take_changes().notes.is_empty());
    }

    #[test]
    fn a_connection_is_released_only_if_the_supervisor_has_it() {
        let handover = Handover::inherit(Notes::new());
        let (brief, lasting) = std::os::unix::net::UnixStream::pair().unwrap();
        drop(handover.tether(&brief));
        let guard = handover.tether(&lasting);
        let changes = handover.take_changes();
        assert_eq!((changes.connections.len(), changes.released.len()), (1, 0));
        drop(guard);
        assert_eq!(handover.take_changes().released, [socket_id(&changes.connections[0]).unwrap()]);
    }
}

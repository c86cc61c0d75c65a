//! Who holds how much, and for what.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokio_util::sync::CancellationToken;

/// A shorter chunk is copied before it is kept, since it would pin the whole buffer that it was read into.
pub const BLOCK: usize = 16 << 10;
/// What keeping a chunk costs besides its bytes.
pub const CHUNK_OVERHEAD: u64 = 64;

/// What a connection has shown so far. Each level has limits of its own, so a flood on one cannot touch another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    Unknown,
    /// An API server accepted its token.
    Authenticated,
    Client,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Requests, from their arrival to the end of their response.
    Requests,
    /// The proxy's own answers, until they are read.
    Refusals,
    /// Connections to API servers.
    Connections,
    /// Request bodies that are kept to be sent again.
    Replay,
    /// Parts of responses that have been handed to a caller's connection, and not yet written.
    Unsent,
}

/// Bytes, by their use.
#[derive(Default)]
pub(super) struct BytesByUse([AtomicU64; 5]);

/// What one caller holds.
#[derive(Default)]
pub(super) struct CallerUsage {
    pub held: BytesByUse,
    /// Closes its connection.
    pub closed: CancellationToken,
}

/// Memory that counts against a caller and a share until this is dropped.
pub struct Charge {
    caller: Arc<CallerUsage>,
    share: Arc<BytesByUse>,
    purpose: Use,
    bytes: u64,
}

impl Trust {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Authenticated => "authenticated",
            Self::Client => "client",
        }
    }
}

impl BytesByUse {
    pub fn of(&self, purpose: Use) -> u64 {
        self.0[purpose as usize].load(Relaxed)
    }

    pub fn total(&self) -> u64 {
        self.0.iter().map(|bytes| bytes.load(Relaxed)).sum()
    }
}

impl Charge {
    pub(super) fn new(caller: Arc<CallerUsage>, share: Arc<BytesByUse>, purpose: Use, bytes: u64) -> Self {
        for counters in [&caller.held, &share] {
            counters.0[purpose as usize].fetch_add(bytes, Relaxed);
        }
        Self { caller, share, purpose, bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        for counters in [&self.caller.held, &self.share] {
            counters.0[self.purpose as usize].fetch_sub(self.bytes, Relaxed);
        }
    }
}

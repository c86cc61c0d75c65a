//! A client's doubling pause after a failure.
//!
//! While no server is ready, both clients' pauses drift out of step, and which of them is first to try again is luck.
//! So both get the same: such a pause ends when a server is ready, and the next begins at the shortest.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::simulation::state::State;
use crate::simulation::world::World;

pub struct ClientBackoff {
    first: Duration,
    last: Duration,
    next: Duration,
    /// The last try began while no server was ready.
    is_in_outage: bool,
}

impl ClientBackoff {
    pub fn new(first: Duration, last: Duration) -> Self {
        Self { first, last, next: first, is_in_outage: false }
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }

    pub async fn pause(&mut self, world: &World) {
        let one_is_ready = |state: &State| (0..state.servers.len()).any(|server| state.is_ready(server));
        let pause = self.next;
        self.next = self.last.min(pause * 2);
        if !self.is_in_outage && world.with(|state| one_is_ready(state)) {
            return sleep(pause).await;
        }
        self.is_in_outage = timeout(pause, world.until(one_is_ready)).await.is_err();
        if !self.is_in_outage {
            self.reset();
        }
    }

    /// A try has reached a server.
    pub fn reached(&mut self) {
        if std::mem::take(&mut self.is_in_outage) {
            self.reset();
        }
    }
}

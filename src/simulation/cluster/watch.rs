//! Watches, served from a server's cache.

use std::future::poll_fn;
use std::time::Duration;

use bytes::Bytes;
use h2::SendStream;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::policy::{drain, lookout_report, suspicion};
use crate::simulation::state::{State, Stored};
use crate::simulation::world::World;

/// The ERROR event with which a server says 410.
pub const EXPIRED: &str = "expired";

pub enum Watch {
    /// The clients' own. Each event is a line with its number, too long to pass for a control frame.
    Pods { after: u64 },
    /// The drains ConfigMap.
    Drains { after: u64, lasts: Duration },
}

impl Watch {
    pub async fn stream(self, world: &World, server: usize, mut stream: SendStream<Bytes>) -> Option<()> {
        let (mut after, lasts) = match self {
            Self::Pods { after } => (after, Duration::MAX),
            Self::Drains { after, lasts } => (after, lasts),
        };
        if matches!(self, Self::Pods { .. }) && after < world.with(|state| state.servers[server].oldest_event) {
            return stream.send_data(EXPIRED.into(), true).ok();
        }
        let _open = matches!(self, Self::Pods { .. }).then(|| world.watches[server].clone());
        let sending = async {
            loop {
                tokio::select! {
                    biased;
                    _ = poll_fn(|cx| stream.poll_reset(cx)) => return,
                    () = world.until(|state| self.latest(state, server) > after) => {}
                }
                world.with(|state| {
                    _ = stream.send_data(self.events(state, server, after).into(), false);
                    after = self.latest(state, server);
                });
            }
        };
        _ = timeout(lasts, sending).await;
        stream.send_data(Bytes::new(), true).ok()
    }

    fn latest(&self, state: &State, server: usize) -> u64 {
        match self {
            Self::Pods { .. } => state.events(server),
            Self::Drains { .. } => state.cache(server).config_map_revision,
        }
    }

    fn events(&self, state: &State, server: usize, after: u64) -> String {
        match self {
            Self::Pods { .. } => (after + 1..=state.events(server)).map(|event| format!("{event:0100}\n")).collect(),
            Self::Drains { .. } => {
                format!("{}\n", json!({"type": "MODIFIED", "object": drains_config_map(state.cache(server))}))
            }
        }
    }
}

pub fn drains_config_map(stored: &Stored) -> Value {
    let drains = json!({"version": 1, "drains": stored.drains.values().collect::<Vec<_>>()});
    let suspicions: Vec<_> = stored.suspicions.values().cloned().collect();
    json!({
        "metadata": {"name": drain::CONFIG_MAP, "resourceVersion": stored.config_map_revision.to_string()},
        "data": {drain::KEY: drains.to_string(), suspicion::KEY: suspicion::to_json(&suspicions), lookout_report::KEY: stored.lookout_report},
    })
}

//! What a drill reports as it goes. Times are seconds from its start, by the node's clock.

use serde::{Deserialize, Serialize};

use crate::tools::compare::heartbeat::HeartbeatCall;

#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum DrillEvent {
    Began {
        client: String,
    },
    Call(HeartbeatCall),
    Staged {
        server: String,
        at: f64,
    },
    /// `trouble` is the real trouble that ended it early.
    Ended {
        at: f64,
        trouble: Option<String>,
    },
}

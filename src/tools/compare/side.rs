//! The two sides of a comparison, and what is sampled on each.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// A sample is the latency of one call.
    Node,
    /// A sample is the time between two renewals of one node.
    Fleet,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ComparedSide {
    Direct,
    Proxied,
}

impl ComparedSide {
    pub const BOTH: [Self; 2] = [Self::Direct, Self::Proxied];
}

//! The injected sidecar, with real pods, a real kube-proxy and the chart's own coordinator.

mod admission;
mod clients;
mod leaders;

use serde_json::{Value, json};

fn labelled() -> Value {
    json!({"leasegate/inject": "true"})
}

fn has_sidecar(pod: &Value) -> bool {
    pod["spec"]["initContainers"][0]["name"] == "leasegate"
}

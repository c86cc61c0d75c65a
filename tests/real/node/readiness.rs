//! Records each time that a Node is seen not to be Ready.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::lab::{Api, Background, Release, secs};

/// Before 1.31, a kubelet that restarts may post its status before it has looked at its runtime, whatever its route.
/// The fix is kubernetes/kubernetes#124430.
const UNCHECKED_RUNTIME: [&str; 2] =
    ["container runtime status check may not have completed yet", "PLEG is not healthy: pleg has yet to be successful"];

pub struct ReadinessLog {
    lapses: Arc<Mutex<Vec<Value>>>,
    _polling: Background,
}

impl ReadinessLog {
    /// Polls the Nodes from now on. One that is missing, or has no Ready condition, is not Ready.
    pub fn observe(api: Api, names: &[&str]) -> ReadinessLog {
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        let lapses = Arc::new(Mutex::new(Vec::new()));
        let shared = lapses.clone();
        let _polling = Background::every(secs(1), move || {
            for name in &names {
                // From the cache, which answers even while the server has lost its storage.
                let node = api.get(&format!("/api/v1/nodes/{name}?resourceVersion=0")).json();
                let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
                let missing = json!({"message": format!("{name} has no Ready condition")});
                let ready = conditions.find(|condition| condition["type"] == "Ready").unwrap_or(&missing);
                if ready["status"] != "True" {
                    shared.lock().unwrap().push(ready.clone());
                }
            }
        });
        ReadinessLog { lapses, _polling }
    }

    #[track_caller]
    pub fn assert_always_ready(&self) {
        let lapses = self.lapses();
        assert!(lapses.is_empty(), "a node was not Ready: {lapses:#?}");
    }

    /// The Ready conditions so far that were not true, without those that an old kubelet's own start explains.
    pub fn lapses(&self) -> Vec<Value> {
        let mut lapses = self.lapses.lock().unwrap().clone();
        lapses.dedup();
        if Release::under_test().minor() < 31 {
            lapses.retain(|lapse| {
                let mut causes = lapse["message"].as_str().unwrap().trim_matches(['[', ']']).split(", ");
                !causes.all(|cause| UNCHECKED_RUNTIME.contains(&cause))
            });
        }
        lapses
    }
}

//! Notes each time that a Node is seen not to be Ready.

use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::lab::{Api, Background, Release, secs};

/// Before 1.31, a kubelet that restarts may post its status before it has looked at its runtime, whatever its route.
/// The fix is kubernetes/kubernetes#124430.
const UNCHECKED_RUNTIME: [&str; 2] =
    ["container runtime status check may not have completed yet", "PLEG is not healthy: pleg has yet to be successful"];

pub struct ReadinessLog {
    noted: Arc<Mutex<Vec<Value>>>,
    _polling: Background,
}

impl ReadinessLog {
    pub fn observe(api: Api, names: &[&str]) -> ReadinessLog {
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        let noted = Arc::new(Mutex::new(Vec::new()));
        let lapses = noted.clone();
        let _polling = Background::every(secs(1), move || {
            let nodes = api.get("/api/v1/nodes?resourceVersion=0").json();
            let nodes = nodes["items"].as_array().into_iter().flatten();
            let conditions = nodes
                .filter(|node| names.iter().any(|name| node["metadata"]["name"] == *name))
                .flat_map(|node| node["status"]["conditions"].as_array().unwrap());
            let unready = conditions.filter(|it| it["type"] == "Ready" && it["status"] != "True");
            lapses.lock().unwrap().extend(unready.cloned());
        });
        ReadinessLog { noted, _polling }
    }

    /// The Ready conditions so far, without those that an old kubelet's own start explains.
    pub fn unexplained(&self) -> Vec<Value> {
        let mut lapses = self.noted.lock().unwrap().clone();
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

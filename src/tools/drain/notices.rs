//! The drains and suspicions that the cluster has published, for an operator to read.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use crate::base::terminal::table;
use crate::policy::drain::{self, Drain, Drains};
use crate::policy::suspicion::{self, Suspicion};
use crate::tools::report::date;

/// As a list, which is merely empty if nothing has ever been published.
pub const PATH: &str = "/api/v1/namespaces/kube-system/configmaps?fieldSelector=metadata.name%3Dleasegate-drains";

#[derive(Debug, Default, Serialize)]
pub struct Notices {
    pub drains: Vec<Drain>,
    pub suspicions: Vec<Suspicion>,
}

impl Notices {
    /// `list` is the answer to [`PATH`]. As on the nodes, a damaged document counts for nothing.
    pub fn of(list: &Value, now: Timestamp) -> Self {
        let text = |key| list["items"][0]["data"][key].as_str().unwrap_or_default();
        let mut drains = Drains::parse(text(drain::KEY)).unwrap_or_default().drains;
        drains.retain(|drain| drain.until > now);
        Self { drains, suspicions: suspicion::parse(text(suspicion::KEY)).unwrap_or_default() }
    }

    /// `None` if there are none.
    pub fn table(&self) -> Option<String> {
        let drains = self.drains.iter().map(|drain| [drain.address.clone(), date(drain.since), drain.reason()]);
        let suspicions = self.suspicions.iter().map(|suspicion| {
            let trouble = match (&suspicion.resource, &suspicion.lease_version) {
                (Some(resource), _) => format!("its cache of {resource} stands still"),
                (None, Some(_)) => "its watch cache stands still".into(),
                (None, None) => "it does not answer from etcd".into(),
            };
            [suspicion.address.to_string(), date(suspicion.since), format!("suspected by the lookout: {trouble}")]
        });
        let rows: Vec<_> = drains.chain(suspicions).collect();
        (!rows.is_empty()).then(|| table(&["DRAINED OR SUSPECTED", "SINCE", "WHY"], rows))
    }
}

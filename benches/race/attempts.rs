//! What proxies sent to the servers beyond what their clients sent to them.

use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::lab::{Lab, Proxy, secs};
use crate::results::worst;

/// How long quorum stays lost.
pub const OUTAGE: Duration = secs(15);
/// A request that began this long before an outage has passed its deadline.
const LONGEST_REQUEST: Duration = secs(10);

/// The mean over all the proxies' writes since then, less each one's first `skipped`. `None` if there were no more.
pub fn per_write(proxies: &[Proxy], since: Timestamp, skipped: usize) -> Option<f64> {
    let writes_of = |proxy: &Proxy| {
        proxy.journal("lease", since).into_iter().filter(|request| request["method"] == "PUT").skip(skipped)
    };
    let counts: Vec<_> = proxies.iter().flat_map(writes_of).map(|write| attempts(&write).len()).collect();
    (!counts.is_empty()).then(|| counts.iter().sum::<usize>() as f64 / counts.len() as f64)
}

/// Rates are for each second of an outage.
#[derive(Debug, Serialize, Deserialize)]
pub struct ExtraLoad {
    /// Attempts other than each request's first, on the node that made the most.
    pub attempts: f64,
    /// Checks and other reads, on the average node.
    pub own_requests: f64,
}

/// Call it once the requests of the outage have ended, since only then are they in the journal.
pub fn surplus(lab: &Lab, proxies: &[Proxy], outage: Range<Timestamp>) -> ExtraLoad {
    let seconds = outage.end.duration_since(outage.start).as_secs_f64();
    let further_attempts = |request: &Value| {
        let began: Timestamp = request["time"].as_str().unwrap().parse().unwrap();
        let sent = |attempt: &Value| began + Duration::from_secs_f64(attempt["start_ms"].as_f64().unwrap() / 1e3);
        attempts(request).iter().skip(1).filter(|attempt| outage.contains(&sent(attempt))).count()
    };
    let of_node = |proxy: &Proxy| {
        proxy.journal("lease", outage.start - LONGEST_REQUEST).iter().map(further_attempts).sum::<usize>() as f64
    };
    ExtraLoad {
        attempts: worst(proxies.iter().map(of_node)) / seconds,
        own_requests: own_requests(lab, proxies, outage.clone()),
    }
}

/// The proxies' own requests in each second, on the average node. All the proxies must be on one host, with no other.
pub fn own_requests(lab: &Lab, proxies: &[Proxy], during: Range<Timestamp>) -> f64 {
    let host = proxies[0].host.ip.to_string();
    let mut requests = lab.requests(during.start);
    requests.retain(|request| request.time < during.end && request.source == host && request.is_own());
    requests.len() as f64 / proxies.len() as f64 / during.end.duration_since(during.start).as_secs_f64()
}

fn attempts(request: &Value) -> &[Value] {
    request["attempts"].as_array().unwrap()
}

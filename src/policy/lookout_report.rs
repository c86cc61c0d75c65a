//! The lookout's sign of life: the servers that pass its checks now. While these reports keep coming, a proxy leaves
//! the canary to the lookout.

use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use super::listing;
use super::server_list::MAX_ADDRESSES;

/// The key of the drains ConfigMap that holds the report as JSON.
pub const KEY: &str = "lookout.json";
/// How long a report counts after it arrives. It is a kubelet's period, which is how long a stall can go unseen with
/// no lookout at all.
pub const VALID_FOR: Duration = Duration::from_secs(10);

pub fn parse(text: &str) -> anyhow::Result<Vec<SocketAddr>> {
    let entries = listing::entries(text, "passing")?;
    Ok(entries.iter().filter_map(|entry| entry.as_str()?.parse().ok()).take(MAX_ADDRESSES).collect())
}

/// When the report was written. Only the lookout's replicas look at that, so no node's clock matters.
pub fn written_at(text: &str) -> Option<Timestamp> {
    serde_json::from_str::<serde_json::Value>(text).ok()?["time"].as_str()?.parse().ok()
}

pub fn to_json(passing: &[SocketAddr], now: Timestamp) -> String {
    json!({ "version": listing::VERSION, "time": now, "passing": passing }).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_reads_back_and_a_bad_entry_costs_no_other() {
        let passing = vec!["192.0.2.1:6443".parse().unwrap()];
        let text = to_json(&passing, Timestamp::UNIX_EPOCH);
        assert_eq!((parse(&text).unwrap(), written_at(&text)), (passing.clone(), Some(Timestamp::UNIX_EPOCH)));
        assert_eq!(parse(r#"{"passing":[7,"nonsense","192.0.2.1:6443"]}"#).unwrap(), passing);
        assert!(parse(r#"{"version":2}"#).is_err() && parse("").unwrap().is_empty());
    }
}

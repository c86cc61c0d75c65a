//! The cluster's own list of its API servers.

use std::net::{IpAddr, SocketAddr};

use serde_json::Value;

/// More than any control plane has. It bounds what a wrong answer can make the proxy dial.
pub const MAX_ADDRESSES: usize = 64;

/// Reads an EndpointSliceList or an Endpoints.
pub fn parse(body: &[u8]) -> Option<Vec<SocketAddr>> {
    fn each(value: &Value) -> impl Iterator<Item = &Value> {
        value.as_array().into_iter().flatten()
    }
    let document = serde_json::from_slice::<Value>(body).ok().filter(Value::is_object)?;
    let mut found = Vec::new();
    for group in each(&document["items"]).chain(each(&document["subsets"])) {
        let port = each(&group["ports"]).find(|port| port["name"] == "https").unwrap_or(&group["ports"][0]);
        let Some(port @ 1..) = port["port"].as_u64().and_then(|port| u16::try_from(port).ok()) else { continue };
        let ready = each(&group["endpoints"]).filter(|endpoint| endpoint["conditions"]["ready"] != false);
        let ips =
            ready.flat_map(|endpoint| each(&endpoint["addresses"])).chain(each(&group["addresses"]).map(|a| &a["ip"]));
        found.extend(
            ips.filter_map(|ip| ip.as_str()?.parse().ok()).filter(is_server).map(|ip| SocketAddr::new(ip, port)),
        );
    }
    found.sort_unstable();
    found.dedup();
    found.truncate(MAX_ADDRESSES);
    Some(found)
}

fn is_server(ip: &IpAddr) -> bool {
    let link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(link_local || ip.is_unspecified() || ip.is_multicast())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICES: &[u8] = br#"{"items":[
        {"endpoints":[{"addresses":["192.0.2.1"]},{"addresses":["192.0.2.2"],"conditions":{"ready":false}}],
         "ports":[{"name":"other","port":1},{"name":"https","port":6443}]},
        {"endpoints":[{"addresses":["2001:db8::1","fe80::1","nonsense"]}],"ports":[{"port":443}]},
        {"endpoints":null,"ports":null}]}"#;
    const ENDPOINTS: &[u8] =
        br#"{"subsets":[{"addresses":[{"ip":"192.0.2.1"},{"ip":"0.0.0.0"}],"ports":[{"port":6443}]}]}"#;

    #[test]
    fn both_kinds_of_list_give_their_ready_addresses() {
        let text = |body| parse(body).unwrap().iter().map(ToString::to_string).collect::<Vec<_>>();
        assert_eq!(text(SLICES), ["192.0.2.1:6443", "[2001:db8::1]:443"]);
        assert_eq!(text(ENDPOINTS), ["192.0.2.1:6443"]);
        assert_eq!(parse(b"<html>"), None);
    }

    #[test]
    fn no_damaged_list_panics_or_yields_an_unusable_address() {
        for body in crate::base::fuzz::mutations([SLICES, ENDPOINTS], 10_000) {
            assert!(parse(&body).into_iter().flatten().all(|at| at.port() != 0 && !at.ip().is_unspecified()));
        }
    }
}

//! Which addresses the doctor examines.

use std::time::Duration;

use futures_util::future::select_ok;
use tokio::time::sleep;

use super::api;
use super::facts::ServerFacts;
use crate::k8s::client::{ApiError, within};
use crate::k8s::resolve::HostPort;
use crate::tools::cluster::servers::ServerInventory;
use crate::tools::cluster::{ClusterAccess, ServerRole};

/// Asks whichever address answers, with fresh tries each second for a floating address on the move.
pub async fn find(
    access: &ClusterAccess,
    entries: &[HostPort],
    given: &[HostPort],
    limit: Duration,
) -> Result<ServerInventory, ApiError> {
    let attempt = async |address, role, delay| {
        sleep(delay).await;
        within(limit - delay, ServerInventory::read(&api::client(access, address, role)?)).await
    };
    let entries = entries.iter().map(|address| (address, ServerRole::Entry));
    let ways_in = entries.chain(given.iter().map(|address| (address, ServerRole::ApiServer)));
    let delays = (0..limit.as_secs()).map(Duration::from_secs);
    let attempts = delays.flat_map(|delay| ways_in.clone().map(move |(to, role)| Box::pin(attempt(to, role, delay))));
    let attempts: Vec<_> = attempts.collect();
    if attempts.is_empty() {
        return Ok(ServerInventory::default());
    }
    Ok(select_ok(attempts).await?.0)
}

/// `entries` are the kubeconfig's addresses, and `given` those from the command line.
pub fn to_examine(inventory: &ServerInventory, entries: &[HostPort], given: &[HostPort]) -> Vec<ServerFacts> {
    let known = inventory.addresses(entries.first().map_or(6443, |entry| entry.port)).into_iter();
    let node = |at| inventory.node_of(at).map(String::from);
    let mut servers: Vec<_> = known.map(|at| ServerFacts { node: node(at), ..ServerFacts::new(at.into()) }).collect();
    for (addresses, is_entry) in [(given, false), (entries, true)] {
        let entry = is_entry && !servers.is_empty();
        for address in addresses {
            if servers.iter().all(|server| server.address != *address) {
                servers.push(ServerFacts { entry, ..ServerFacts::new(address.clone()) });
            }
        }
    }
    servers
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(listed: &[&str], hosts: &[(&str, &str)], entry: &str) -> Vec<String> {
        let inventory = ServerInventory {
            listed: listed.iter().map(|address| address.parse().unwrap()).collect(),
            hosts: hosts.iter().map(|(name, ip)| (name.to_string(), vec![ip.parse().unwrap()])).collect(),
        };
        let servers = to_examine(&inventory, &[entry.parse().unwrap()], &[]);
        servers.iter().map(|server| if server.entry { "entry".into() } else { server.label() }).collect()
    }

    #[test]
    fn a_server_that_has_left_the_list_is_known_by_its_node() {
        let found = labels(&["192.0.2.1:16443"], &[("a", "192.0.2.1"), ("b", "192.0.2.2")], "192.0.2.9:443");
        assert_eq!(found, ["192.0.2.1:16443 (a)", "192.0.2.2:16443 (b)", "entry"]);
    }

    #[test]
    fn no_server_is_counted_twice() {
        assert_eq!(labels(&["192.0.2.1:6443"], &[("a", "198.51.100.1")], "192.0.2.1:6443"), ["192.0.2.1:6443"]);
    }

    #[test]
    fn with_no_list_the_kubeconfigs_server_is_the_server() {
        assert_eq!(labels(&[], &[], "192.0.2.9:443"), ["192.0.2.9:443"]);
    }
}

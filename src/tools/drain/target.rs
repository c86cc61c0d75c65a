//! Works out which API server an operator means. The next step is to stop it, so a near miss is refused.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail};

use crate::k8s::resolve::HostPort;
use crate::tools::cluster::servers::ServerInventory;

const USUAL_PORT: u16 = 6443;

/// `given` is a server's address or its Node's name, with or without the port.
pub fn resolve(given: &str, inventory: &ServerInventory) -> Result<SocketAddr> {
    let (host, port) = match given.parse::<HostPort>() {
        Ok(HostPort { host, port }) => (host, Some(port)),
        Err(_) => (given.trim().to_ascii_lowercase(), None),
    };
    let servers = inventory.addresses(port.unwrap_or(USUAL_PORT));
    let is_meant = |server: &&SocketAddr| {
        let is_host = host.parse::<IpAddr>() == Ok(server.ip()) || inventory.node_of(**server) == Some(&host);
        is_host && port.is_none_or(|port| port == server.port())
    };
    let problem = match servers.iter().filter(is_meant).collect::<Vec<_>>()[..] {
        [server] => return Ok(*server),
        [] => "is no API server of this cluster",
        _ => "has several API servers",
    };
    let label = |server: &SocketAddr| match inventory.node_of(*server) {
        Some(node) => format!("\n  {server} ({node})"),
        None => format!("\n  {server}"),
    };
    let list: String = servers.iter().map(label).collect();
    bail!("{given} {problem}, so nothing was changed. Name one of these, or give HOST:PORT with --force:{list}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_known_by_its_address_or_its_node_even_after_it_has_left_the_list() {
        let inventory = ServerInventory {
            listed: vec!["192.0.2.1:6443".parse().unwrap(), "[fd00::2]:6443".parse().unwrap()],
            hosts: [("cp-1", "192.0.2.1"), ("cp-2", "fd00::2"), ("cp-3", "192.0.2.3")]
                .map(|(name, ip)| (name.into(), vec![ip.parse().unwrap()]))
                .into(),
        };
        let found = |given| resolve(given, &inventory).map(|server| server.to_string());
        for given in ["192.0.2.1:6443", "https://192.0.2.1:6443/", "192.0.2.1", "cp-1", "CP-1:6443"] {
            assert_eq!(found(given).unwrap(), "192.0.2.1:6443");
        }
        assert_eq!([found("fd00::2").unwrap(), found("cp-3").unwrap()], ["[fd00::2]:6443", "192.0.2.3:6443"]);
        for given in ["192.0.2.99:6443", "cp3:6443", "192.0.2.1:443", "cp-1:443", "cp-3:1", ""] {
            assert!(found(given).unwrap_err().to_string().contains("192.0.2.1:6443 (cp-1)"), "{given}");
        }
    }
}

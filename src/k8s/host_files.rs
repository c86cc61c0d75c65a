//! A host's `hosts` and `resolv.conf`, read as leniently as glibc reads them.

#![expect(clippy::disallowed_methods, reason = "`lookup` offloads this")]

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::time::Duration;

use hickory_resolver::config::{NameServerConfig, ResolverConfig, ResolverOpts};
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};

pub const HOSTS: &str = "hosts";
pub const RESOLV_CONF: &str = "resolv.conf";

/// Reads the file `name` from `copies` if it is there, and otherwise from /etc. A missing file reads as empty.
pub(super) fn read(name: &str, copies: Option<&Path>) -> Vec<u8> {
    let dirs = copies.into_iter().chain([Path::new("/etc")]);
    dirs.filter_map(|dir| crate::base::disk::read(&dir.join(name)).ok()).next().unwrap_or_default()
}

/// The addresses that `hosts_file` lists for `host`. Left to the resolver, it would still ask DNS for the address
/// family that the file lacks, and wait when DNS is down.
pub(super) fn listed(hosts_file: &[u8], host: &str) -> Vec<IpAddr> {
    let Ok(name) = Name::from_utf8(host) else { return Vec::new() };
    let mut hosts = hickory_resolver::Hosts::default();
    _ = hosts.read_hosts_conf(String::from_utf8_lossy(hosts_file).as_bytes());
    let found =
        [RecordType::A, RecordType::AAAA].map(|kind| hosts.lookup_static_host(&Query::query(name.clone(), kind)));
    found.iter().flatten().flat_map(|found| found.answers()).filter_map(|record| record.data.ip_addr()).collect()
}

/// A line or a search domain that makes no sense is skipped. With no name server, this host's own is asked.
pub(super) fn resolver(resolv_conf: &[u8]) -> (ResolverConfig, ResolverOpts) {
    let (file, _) = resolv_conf::Config::parse_with_errors(String::from_utf8_lossy(resolv_conf).as_bytes());
    let mut servers: Vec<IpAddr> = file.nameservers.iter().map(Into::into).collect();
    if servers.is_empty() {
        servers.push(Ipv4Addr::LOCALHOST.into());
    }
    let domain = file.get_system_domain().and_then(|domain| domain.parse().ok());
    let search = file.get_last_search_or_domain().filter_map(|domain| Name::from_str_relaxed(domain).ok());
    let mut options = ResolverOpts::default();
    options.ndots = file.ndots as usize;
    options.timeout = Duration::from_secs(file.timeout.into());
    options.attempts = file.attempts as usize;
    options.edns0 = file.edns0;
    let servers = servers.into_iter().map(NameServerConfig::udp_and_tcp).collect();
    (ResolverConfig::from_parts(domain, search.collect(), servers), options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_odd_search_domain_a_latin_1_comment_or_an_unknown_line_costs_nothing_else() {
        let text =
            b"# caf\xe9\r\nsearch a.example\\032b.example c.example\r\nlookup file\nnameserver 192.0.2.53 # \xe9\n\
                     options ndots:3 novel\n";
        let (config, options) = resolver(text);
        assert_eq!((config.name_servers()[0].ip, options.ndots), ([192, 0, 2, 53].into(), 3));
        assert_eq!(config.search().last().unwrap().to_string(), "c.example");
        assert_eq!(resolver(b"search c.example").0.name_servers()[0].ip, Ipv4Addr::LOCALHOST);

        let hosts = b"# caf\xe9\r\nnonsense\n192.0.2.1 other API.example # \xe9\r\n";
        assert_eq!(listed(hosts, "api.example"), [IpAddr::from([192, 0, 2, 1])]);
    }
}

//! A host's `hosts`, `resolv.conf` and `nsswitch.conf`, read as Go and glibc read them.

#![expect(clippy::disallowed_methods, reason = "`lookup` offloads this")]

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use hickory_resolver::config::{NameServerConfig, ResolverConfig, ResolverOpts, ServerOrderingStrategy};
use hickory_resolver::proto::rr::Name;

pub const HOSTS: &str = "hosts";
pub const RESOLV_CONF: &str = "resolv.conf";
pub const NSSWITCH_CONF: &str = "nsswitch.conf";
/// In the form of `hosts`: what the host has found, for a pod that cannot ask the host's other name services.
pub const RESOLVED: &str = "resolved";
const MOST_NAME_SERVERS: usize = 3;

/// Reads the file `name` from `copies` if it is there, and otherwise from /etc. A missing file reads as empty.
pub(super) fn read(name: &str, copies: Option<&Path>) -> Vec<u8> {
    let dirs = copies.into_iter().chain([Path::new("/etc")]);
    dirs.filter_map(|dir| crate::base::disk::read(&dir.join(name)).ok()).next().unwrap_or_default()
}

/// The addresses that `hosts_file` lists for `host`. Left to the resolver, it would still ask DNS for the address
/// family that the file lacks, and wait when DNS is down.
pub(super) fn listed(hosts_file: &[u8], host: &str) -> Vec<IpAddr> {
    let is_host = |name: &str| name.trim_end_matches('.').eq_ignore_ascii_case(host.trim_end_matches('.'));
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        words.next()?.parse().ok().filter(|_| words.any(is_host))
    };
    String::from_utf8_lossy(hosts_file).trim_start_matches('\u{feff}').lines().filter_map(address).collect()
}

/// The `hosts` line of `nsswitch.conf`.
#[derive(Debug, PartialEq)]
pub(super) struct NameSources {
    pub dns_is_first: bool,
    /// It names a module besides `files` and `dns`.
    pub has_others: bool,
}

impl NameSources {
    pub fn parse(nsswitch_conf: &[u8]) -> Self {
        let text = String::from_utf8_lossy(nsswitch_conf);
        let line = text.lines().find_map(|line| line.split('#').next()?.trim().strip_prefix("hosts:"));
        let is_module = |word: &&str| !word.contains(['[', ']', '=']);
        let mut modules = line.unwrap_or_default().split_whitespace().filter(is_module);
        Self {
            has_others: modules.clone().any(|module| !matches!(module, "files" | "dns")),
            // systemd-resolved reads /etc/hosts itself.
            dns_is_first: modules.find(|module| matches!(*module, "files" | "resolve" | "dns")) == Some("dns"),
        }
    }
}

/// Asks the host's own C library, which can load the modules that a static binary cannot. In a pod it finds nothing.
pub(super) fn ask_getent(host: &str) -> Vec<IpAddr> {
    let output = Command::new("timeout").args(["10", "getent", "ahosts", "--", host]).stdin(Stdio::null()).output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    text.lines()
        .filter(|line| line.contains("STREAM"))
        .filter_map(|line| line.split(' ').next()?.parse().ok())
        .collect()
}

/// A line or a search domain that makes no sense is skipped. With no name server, this host's own is asked.
pub(super) fn resolver(resolv_conf: &[u8]) -> (ResolverConfig, ResolverOpts) {
    let (file, _) = resolv_conf::Config::parse_with_errors(String::from_utf8_lossy(resolv_conf).as_bytes());
    let mut servers: Vec<IpAddr> = file.nameservers.iter().take(MOST_NAME_SERVERS).map(Into::into).collect();
    if servers.is_empty() {
        servers.push(Ipv4Addr::LOCALHOST.into());
    }
    let search: Vec<_> =
        file.get_last_search_or_domain().filter_map(|domain| Name::from_str_relaxed(domain).ok()).collect();
    let domain = file.get_system_domain().filter(|_| search.is_empty()).and_then(|domain| domain.parse().ok());
    let mut options = ResolverOpts::default();
    options.ndots = file.ndots as usize;
    options.timeout = Duration::from_secs(file.timeout.max(1).into());
    options.attempts = file.attempts as usize;
    options.edns0 = file.edns0;
    // One at a time and in order: a public server that is listed second would deny a private name sooner.
    options.num_concurrent_reqs = 1;
    options.server_ordering_strategy = ServerOrderingStrategy::UserProvidedOrder;
    let servers =
        servers.into_iter().map(if file.use_vc { NameServerConfig::tcp } else { NameServerConfig::udp_and_tcp });
    (ResolverConfig::from_parts(domain, search, servers.collect()), options)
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

    #[test]
    fn a_name_is_listed_with_an_underscore_or_a_last_dot_and_on_several_lines() {
        let hosts = b"192.0.2.1 k8s_api.example.\n192.0.2.2\tk8s_api.example#note\n#192.0.2.3 k8s_api.example\n";
        for name in ["k8s_api.example", "K8S_API.example."] {
            assert_eq!(listed(hosts, name), [[192, 0, 2, 1], [192, 0, 2, 2]].map(IpAddr::from));
        }
    }

    #[test]
    fn the_order_of_the_sources_is_the_hosts() {
        for (text, dns_is_first, has_others) in [
            ("", false, false),
            ("hosts: dns files # nis", true, false),
            ("#hosts: dns\nhosts:\tfiles mdns4_minimal [NOTFOUND=return] dns", false, true),
            ("hosts: resolve [ !UNAVAIL=return ] dns files", false, true),
        ] {
            assert_eq!(NameSources::parse(text.as_bytes()), NameSources { dns_is_first, has_others }, "{text}");
        }
    }
}

//! A server's name as an operator writes it, and its addresses.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Context;
use hickory_resolver::config::{LookupIpStrategy, ResolveHosts};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use tokio::time::timeout;

use super::credentials::ServerUrl;
use super::host_files::{self, HOSTS, NSSWITCH_CONF, NameSources, RESOLV_CONF, RESOLVED};
use crate::base::disk::offload;
use crate::policy::server_list::MAX_ADDRESSES;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    pub host: String,
    pub port: u16,
}

impl From<&ServerUrl> for HostPort {
    fn from(server: &ServerUrl) -> Self {
        Self { host: server.host.clone(), port: server.port }
    }
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl serde::Serialize for HostPort {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let bare = text.strip_prefix("https://").unwrap_or(text).trim_end_matches('/');
        if let Ok(address) = bare.parse::<SocketAddr>() {
            return Ok(address.into());
        }
        let is_name =
            |host: &str| !host.is_empty() && host.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_".contains(&b));
        match bare.rsplit_once(':').map(|(host, port)| (host, port.parse())) {
            Some((host, Ok(port @ 1..))) if is_name(host) => Ok(Self { host: host.to_ascii_lowercase(), port }),
            _ => Err("write it as HOST:PORT, such as 10.0.0.1:6443 or [fd00::1]:6443".into()),
        }
    }
}

impl std::fmt::Display for HostPort {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// Uses `/etc/hosts` and DNS in the host's order, and then its other name services. glibc's resolver would load those
/// into a static binary, and can crash.
pub async fn lookup(host: &str, port: u16) -> anyhow::Result<Vec<SocketAddr>> {
    lookup_with(None, host, port).await
}

/// Like [`lookup`], but prefers the files in the directory `copies` to those in /etc.
#[expect(clippy::disallowed_methods, reason = "offloaded, and `build` is told to read no file")]
pub async fn lookup_with(copies: Option<PathBuf>, host: &str, port: u16) -> anyhow::Result<Vec<SocketAddr>> {
    if let Ok(ip) = host.parse::<IpAddr>() {
        return Ok(vec![(ip, port).into()]);
    }
    let name = host.to_owned();
    let read = move || {
        let read = |file| host_files::read(file, copies.as_deref());
        let resolved = if copies.is_some() { host_files::listed(&read(RESOLVED), &name) } else { Vec::new() };
        let sources = NameSources::parse(&read(NSSWITCH_CONF));
        (sources, host_files::listed(&read(HOSTS), &name), resolved, host_files::resolver(&read(RESOLV_CONF)))
    };
    let (sources, listed, resolved, (config, mut options)) = offload(read).await;
    options.use_hosts_file = ResolveHosts::Never;
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    let builder = hickory_resolver::Resolver::builder_with_config(config, TokioRuntimeProvider::default());
    let from_dns =
        async { anyhow::Ok(timeout(LOOKUP_TIMEOUT, builder.with_options(options).build()?.lookup_ip(host)).await??) };
    let found = match listed {
        listed if !listed.is_empty() && !sources.dns_is_first => listed,
        listed => match from_dns.await {
            Ok(found) => found.iter().collect(),
            Err(_) if !listed.is_empty() => listed,
            Err(error) => {
                let name = host.to_owned();
                let asked =
                    if sources.has_others { offload(move || host_files::ask_getent(&name)).await } else { vec![] };
                let found = [asked, resolved].into_iter().find(|found| sources.has_others && !found.is_empty());
                found.ok_or(error).with_context(|| format!("cannot resolve {host}; check DNS and /etc/hosts"))?
            }
        },
    };
    Ok(found.into_iter().take(MAX_ADDRESSES).map(|ip| (ip, port).into()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_as_people_write_it() {
        for (text, clean) in
            [("https://CP-1.example:6443/", "cp-1.example:6443"), (" [FD00:0::1]:443", "[fd00::1]:443")]
        {
            assert_eq!(text.parse::<HostPort>().unwrap().to_string(), clean);
        }
        for text in ["10.0.0.1", "fd00::1:6443", ":6443", "cp:0", "cp:70000", "a\nb:1"] {
            assert!(text.parse::<HostPort>().unwrap_err().contains("HOST:PORT"), "{text}");
        }
    }
}

//! How a server is addressed.

use std::net::SocketAddr;

use http::uri::Authority;

use super::Failure;
use crate::health::member::Member;
use crate::k8s::credentials::Credentials;
use crate::k8s::resolve::HostPort;

#[derive(Clone, Debug)]
pub struct DialTarget {
    pub address: SocketAddr,
    pub authority: Authority,
    pub prefix: String,
    pub(super) entry: bool,
}

impl DialTarget {
    pub fn new(address: SocketAddr, member: &Member, credentials: &Credentials) -> Result<Self, Failure> {
        let server = &credentials.server;
        // A gateway may route by this name, and an API server ignores it.
        let authority = HostPort::from(server).to_string();
        // A prefix belongs to a gateway in front of the API servers, never to one that the cluster lists.
        let prefix = if member.is_named() || !member.discovered { server.prefix.clone() } else { String::new() };
        let authority = authority.parse().map_err(Failure::unaddressable)?;
        Ok(Self { address, authority, prefix, entry: member.hides_others() })
    }
}

//! The record of a request that reached a server.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bytes::Bytes;
use http::{HeaderMap, Method, Uri, Version};
use jiff::Timestamp;

#[derive(Clone, Debug)]
pub struct ReceivedRequest {
    pub at: Instant,
    pub server: SocketAddr,
    /// The connection's ID, which is unique in the cluster.
    pub connection: u64,
    /// `None` if it failed to authenticate.
    pub user: Option<String>,
    /// The subject and expiry of the connection's certificate.
    pub certificate: Option<(String, Timestamp)>,
    pub version: Version,
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub(super) body: Arc<OnceLock<Bytes>>,
    /// Set when it ends: the status of the response, or `None` if there was none.
    pub(super) ending: Arc<OnceLock<Option<u16>>>,
}

impl ReceivedRequest {
    /// Whether the proxy made this request for itself.
    pub fn is_own(&self) -> bool {
        self.headers.get("user-agent").is_some_and(|agent| agent.as_bytes().starts_with(b"leasegate/"))
    }

    /// Whether this is a caller's request, with this method and with `part` in its path or query.
    pub fn is(&self, method: &str, part: &str) -> bool {
        !self.is_own() && self.method == method && self.has(part)
    }

    pub fn has(&self, part: &str) -> bool {
        self.uri.path_and_query().is_some_and(|target| target.as_str().contains(part))
    }

    pub fn body(&self) -> Option<&Bytes> {
        self.body.get()
    }

    pub fn status(&self) -> Option<u16> {
        self.ending.get().copied().flatten()
    }

    /// Whether it ended with no answer, as when its sender cancels it.
    pub fn is_abandoned(&self) -> bool {
        self.ending.get() == Some(&None)
    }
}

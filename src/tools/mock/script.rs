//! The log of what reached a server, and scripts that override what it does next.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderMap, Method, Uri, Version};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::Server;

/// A request that arrived.
#[derive(Clone, Debug)]
pub struct ReceivedRequest {
    pub at: Instant,
    pub server: SocketAddr,
    /// Unique in the cluster.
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

#[derive(Clone)]
pub enum Action {
    /// Answers with a `Status` of this code, and these headers. The message is `scripted by ADDRESS`.
    Respond(u16, &'static [(&'static str, &'static str)]),
    /// What a stopping server says to a request that races it, before any handler.
    ShutdownNotice,
    /// What a server says while a watch cache is still filling.
    Initializing,
    /// Answers 200 with exactly this body.
    Body(Bytes),
    Hang,
    Delay(Duration),
    /// Waits for the token to be cancelled, and then goes on.
    Hold(CancellationToken),
    /// Does the work, and keeps the answer until the token is cancelled.
    CommitAndHold(CancellationToken),
    /// Does the work, and resets the connection.
    CommitAndLoseReply,
    ResetConnection,
    /// RST_STREAM with this reason, before any work.
    ResetStream(h2::Reason),
    /// Sends the headers and these bytes, and then RST_STREAM with this reason.
    BreakBody(Bytes, h2::Reason),
}

/// An [`Action`] for the next request that matches, on whichever server it arrives.
pub struct Script {
    matches: Box<dyn Fn(&ReceivedRequest) -> bool + Send>,
    action: Action,
    server: Option<SocketAddr>,
    left: usize,
}

impl Script {
    /// Matches as [`ReceivedRequest::is`] does, so it spares the proxy's own requests.
    pub fn new(method: &'static str, part: &'static str, action: Action) -> Self {
        Self::when(move |request| request.is(method, part), action)
    }

    pub fn when(matches: impl Fn(&ReceivedRequest) -> bool + Send + 'static, action: Action) -> Self {
        Self { matches: Box::new(matches), action, server: None, left: 1 }
    }

    pub fn on(self, server: &Server) -> Self {
        Self { server: Some(server.address()), ..self }
    }

    pub fn always(self) -> Self {
        Self { left: usize::MAX, ..self }
    }

    pub(super) fn take(&mut self, request: &ReceivedRequest) -> Option<Action> {
        let applies = self.left > 0 && self.server.is_none_or(|at| at == request.server) && (self.matches)(request);
        self.left -= usize::from(applies);
        applies.then(|| self.action.clone())
    }
}

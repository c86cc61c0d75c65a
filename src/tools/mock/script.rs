//! Scripts, which override what a server does with some requests.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use tokio_util::sync::CancellationToken;

use super::received::ReceivedRequest;

#[derive(Clone)]
pub enum Action {
    /// Answers with a `Status` of this code, and these headers. The message is `scripted by ADDRESS`.
    Respond(u16, &'static [(&'static str, &'static str)]),
    /// The 503 with which a server that is shutting down refuses a request before any handler.
    ShutdownNotice,
    /// The 429 that a server sends while a watch cache is still filling.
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
    /// Sends the headers and these bytes, and then nothing.
    StallBody(Bytes),
}

/// An [`Action`] for the next request that matches, on whichever server it arrives.
pub struct Script {
    matches: Box<dyn Fn(&ReceivedRequest) -> bool + Send>,
    action: Action,
    server: Option<SocketAddr>,
    remaining: usize,
}

impl Script {
    /// Matches as [`ReceivedRequest::is`] does, so it spares the proxy's own requests.
    pub fn new(method: &'static str, part: &'static str, action: Action) -> Self {
        Self::when(move |request| request.is(method, part), action)
    }

    pub fn when(matches: impl Fn(&ReceivedRequest) -> bool + Send + 'static, action: Action) -> Self {
        Self { matches: Box::new(matches), action, server: None, remaining: 1 }
    }

    /// Applies on this server only.
    pub fn on(self, server: impl Into<SocketAddr>) -> Self {
        Self { server: Some(server.into()), ..self }
    }

    /// Applies to every request that matches, and not only to the next.
    pub fn always(self) -> Self {
        Self { remaining: usize::MAX, ..self }
    }

    pub(super) fn take(&mut self, request: &ReceivedRequest) -> Option<Action> {
        let applies =
            self.remaining > 0 && self.server.is_none_or(|server| server == request.server) && (self.matches)(request);
        if !applies {
            return None;
        }
        self.remaining -= 1;
        Some(self.action.clone())
    }
}

//! Why an attempt got no answer. Whether it may have reached a handler is decided here and nowhere else.

use std::io;

use crate::policy::state::Cause;

/// It has no `source`: hyper would copy an upstream h2 reason into its own reset, and a leaked REFUSED_STREAM
/// tells the caller to send the request again.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Failure {
    pub cause: Cause,
    pub detail: String,
    delivery: Delivery,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Delivery {
    Never,
    Maybe,
}

/// Part of a detail can come from the server, and all of it goes into logs and the journal.
const DETAIL_LIMIT: usize = 300;

impl Failure {
    pub fn never_sent(cause: Cause, detail: impl ToString) -> Self {
        let detail = crate::terminal::plain(&detail.to_string().chars().take(DETAIL_LIMIT).collect::<String>());
        Self { cause, detail, delivery: Delivery::Never }
    }

    pub fn maybe_sent(cause: Cause, detail: impl ToString) -> Self {
        Self { delivery: Delivery::Maybe, ..Self::never_sent(cause, detail) }
    }

    pub fn may_have_run(&self) -> bool {
        self.delivery == Delivery::Maybe
    }

    pub(super) fn connecting(error: &io::Error) -> Self {
        use io::ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::AlertReceived(alert)) => {
                Self::never_sent(Cause::Denied, format!("it refused the TLS handshake ({alert:?})"))
            }
            Some(tls) => Self::never_sent(Cause::Untrusted, format!("it cannot be verified: {tls}")),
            None if matches!(error.kind(), HostUnreachable | NetworkUnreachable | NetworkDown | TimedOut) => {
                Self::never_sent(Cause::Silent, format!("cannot connect: {}", error.kind()))
            }
            None => Self::never_sent(Cause::Refused, format!("cannot connect: {error}")),
        }
    }

    /// For an error while awaiting the response. h2 gives a stream a remote GOAWAY only if it is above the last that
    /// the server will process.
    pub(super) fn awaiting(error: &h2::Error) -> Self {
        if error.is_remote() && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM)) {
            Self::never_sent(Cause::Refused, format!("it did not take the request: {error}"))
        } else {
            Self::broken(error)
        }
    }

    pub(super) fn broken(error: &dyn std::fmt::Display) -> Self {
        Self::maybe_sent(Cause::Refused, format!("the exchange broke off: {error}"))
    }
}

//! Why an attempt got no answer. Whether it may have reached a handler is decided here and nowhere else.

use std::io;
use std::time::Duration;

use crate::health::CheckFailure;
use crate::health::state::{Blame, Cause};

/// An attempt that got no answer.
///
/// It has no `source`: hyper would copy an upstream h2 reason into its own reset, and a leaked REFUSED_STREAM
/// tells the caller to send the request again.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Failure {
    pub blame: Blame,
    pub detail: String,
    delivery: Delivery,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Delivery {
    Never,
    /// Never sent, because the dial got no answer of any kind.
    Unconnected,
    Maybe,
}

/// Part of a detail can come from the server, and all of it goes into logs and the journal.
const DETAIL_LIMIT: usize = 300;

impl Failure {
    pub fn never_sent(blame: impl Into<Blame>, detail: impl ToString) -> Self {
        let detail = crate::base::terminal::plain(&detail.to_string().chars().take(DETAIL_LIMIT).collect::<String>());
        Self { blame: blame.into(), detail, delivery: Delivery::Never }
    }

    pub fn maybe_sent(blame: impl Into<Blame>, detail: impl ToString) -> Self {
        Self { delivery: Delivery::Maybe, ..Self::never_sent(blame, detail) }
    }

    pub fn may_have_run(&self) -> bool {
        self.delivery == Delivery::Maybe
    }

    pub(super) fn unanswered_dial(limit: Duration) -> Self {
        Self {
            delivery: Delivery::Unconnected,
            ..Self::never_sent(Cause::Silent, format!("no connection in {limit:?}"))
        }
    }

    pub(super) fn is_unanswered_dial(&self) -> bool {
        self.delivery == Delivery::Unconnected
    }

    pub(super) fn connecting(error: &io::Error) -> Self {
        use io::ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::AlertReceived(alert)) => {
                Self::never_sent(Cause::Denied, format!("it refused the TLS handshake ({alert:?})"))
            }
            // rustls has no variant for this error, so it is recognised by webpki's text.
            Some(tls) if tls.to_string().contains("CaUsedAsEndEntity") => Self::never_sent(
                Cause::Untrusted,
                "its serving certificate is itself a CA, which is not supported; give it one that a CA has signed",
            ),
            Some(tls) => Self::never_sent(Cause::Untrusted, format!("it cannot be verified: {tls}")),
            None if matches!(error.kind(), HostUnreachable | NetworkUnreachable | NetworkDown | TimedOut) => {
                Self::never_sent(Cause::Silent, format!("cannot connect: {}", error.kind()))
            }
            None if is_our_own(error) => {
                Self::never_sent(Blame::Ourselves, format!("this host cannot open a connection: {error}"))
            }
            // A load balancer with no server behind it accepts, and then closes.
            None => Self::never_sent(Cause::Refused, format!("cannot connect: {error}")),
        }
    }

    /// For an error while awaiting the response. h2 gives a stream a remote GOAWAY only if it is above the last that
    /// the server will process.
    pub(super) fn awaiting(error: &h2::Error) -> Self {
        if error.is_remote() && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM)) {
            Self::never_sent(Blame::Exchange, format!("it did not take the request: {error}"))
        } else {
            Self::broken(error)
        }
    }

    pub(super) fn unaddressable(error: impl std::fmt::Display) -> Self {
        Self::never_sent(Blame::Ourselves, format!("the request cannot be addressed: {error}"))
    }

    pub(super) fn broken(error: &dyn std::fmt::Display) -> Self {
        Self::maybe_sent(Blame::Exchange, format!("the exchange broke off: {error}"))
    }
}

impl From<Failure> for CheckFailure {
    fn from(Failure { blame, detail, .. }: Failure) -> Self {
        Self { blame, detail }
    }
}

/// Out of descriptors or memory. Having no source address is left out: it is also how a host with no IPv6 says so.
fn is_our_own(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn only_the_server_can_refuse() {
        let connecting = |errno: Errno| Failure::connecting(&errno.into()).blame;
        assert_eq!(connecting(Errno::CONNREFUSED), Cause::Refused.into());
        assert_eq!(connecting(Errno::HOSTUNREACH), Cause::Silent.into());
        assert_eq!(connecting(Errno::MFILE), Blame::Ourselves);
        assert_eq!(Failure::awaiting(&h2::Reason::INTERNAL_ERROR.into()).blame, Blame::Exchange);
    }
}

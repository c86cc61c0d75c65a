//! Who is calling, and so which connections may carry the request.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, header};

use super::admission::ConnectionPermit;
use super::errors::ProxyError;
use super::state::ProxyState;
use crate::k8s::budget::Trust;
use crate::k8s::transport::Pool;

/// One connection to the listener.
pub struct Caller {
    pub permit: Arc<ConnectionPermit>,
    /// The key that it proved to hold, which was the client's at the time.
    pub public_key: Option<Vec<u8>>,
    /// Connections with no certificate, for this caller alone.
    pub pool: Pool,
    /// It connected through the probe socket, which only the watchdog uses.
    pub is_watchdog: bool,
    /// Asks it to connect again, once its running requests have finished.
    pub retired: tokio::sync::Notify,
}

pub struct CallerIdentity<'a> {
    pub pool: &'a Pool,
    pub stranger: bool,
    /// Its token is one that an API server must accept or refuse; it cannot pass as anonymous.
    pub has_token: bool,
}

pub fn identify<'a>(
    state: &'a ProxyState,
    caller: &'a Caller,
    headers: &HeaderMap,
) -> Result<CallerIdentity<'a>, ProxyError> {
    let credentials = state.backends.reloader.current();
    let client = CallerIdentity { pool: &state.backends.internal.pool, stranger: false, has_token: false };
    if let Some(key) = &caller.public_key {
        // Checked on every request, as an API server does, because a connection can outlive its certificate.
        if !credentials.is_client_key(key, jiff::Timestamp::now()) {
            caller.retired.notify_one();
            return Err(ProxyError::KeyRetired);
        }
        return match (&credentials.problem, credentials.expires) {
            (Some(problem), None) => Err(ProxyError::NoCertificate(problem.clone())),
            _ => Ok(client),
        };
    }
    let token = bearer(headers).filter(|_| !credentials.uses_certificate);
    if token.is_some_and(|token| credentials.token.is_own(token)) {
        state.promote(&caller.permit, Trust::Client);
        return Ok(client);
    }
    // A plugin gives the client other tokens than it gives us, so any that a server accepts may be the client's.
    // That decides how it is recorded, never what it may do.
    let stranger = !(credentials.runs_plugin && token.is_some() && caller.permit.trust() > Trust::Unknown);
    Ok(CallerIdentity { pool: &caller.pool, stranger, has_token: bearer(headers).is_some() })
}

fn bearer(headers: &HeaderMap) -> Option<&HeaderValue> {
    let value = headers.get(header::AUTHORIZATION)?;
    let (scheme, token) = value.to_str().ok()?.split_once(' ')?;
    (scheme.eq_ignore_ascii_case("bearer") && !token.is_empty() && !token.contains(' ')).then_some(value)
}

//! One request, from its arrival to its response headers.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use http::{Method, Request, Response, StatusCode};
use http_body::Body as _;
use http_body_util::{BodyExt, Either};
use hyper::body::Incoming;
use tokio::time::{Instant, timeout_at};
use tower::Service;

use super::caller::{Caller, CallerIdentity, identify};
use super::errors::ProxyError;
use super::lease::LeaseJournalEntry;
use super::state::ProxyState;
use super::tunnel;
use super::watchdog_probe::answer_watchdog;
use crate::k8s::budget::{Account, SendBody, Trust, Use};
use crate::k8s::transport::{Head, Payload, Upload};
use crate::policy::classify::{Class, Classified, classify};
use crate::upstream::routing::{AttemptLog, Call, DispatchMode, ResponseBody, class_deadline};

/// What a request is taken to cost until it is answered, besides its headers and body.
const REQUEST_BYTES: u64 = 16 << 10;
/// What a response is taken to cost until it has been read, besides its own bytes.
const RESPONSE_BYTES: u64 = 4 << 10;
/// The flow-control window for each request's body. A body that fits is read whole before it is sent.
pub const UPLOAD_WINDOW: u32 = 256 << 10;
/// HTTP/2 counts this much for each header, besides its name and value.
const FIELD_BYTES: u64 = 32;
/// For the fields that a request gains on its way: its method, scheme, authority and prefix, and an `Audit-ID`.
const ADDED_HEADER_BYTES: u64 = 1 << 10;
/// A server closes the whole connection over headers that it finds too large, so a request with more gets its own.
const SHARED_HEADER_BYTES: u64 = 64 << 10;

pub async fn handle(
    state: &ProxyState,
    caller: &Caller,
    request: Request<Incoming>,
) -> Response<SendBody<ResponseBody>> {
    let account = &caller.permit.account;
    if request.uri().path() == crate::k8s::ping::PATH {
        return local_response(Response::new(Bytes::from_static(b"ok\n")), account);
    }
    if caller.is_watchdog && request.uri().path() == crate::base::probe_socket::PATH {
        return local_response(Box::pin(answer_watchdog(state, caller, request.headers())).await, account);
    }
    let kind = classify(request.method(), request.uri(), request.headers());
    let attempt_log = AttemptLog::default();
    let identity = identify(state, caller, request.headers());
    let (stranger, has_token) =
        identity.as_ref().map_or((false, false), |identity| (identity.stranger, identity.has_token));
    // The entry is written when it is dropped, so a request whose caller leaves is on record too.
    let mut entry =
        LeaseJournalEntry::open(&state.leases, &kind, request.method(), stranger || caller.is_watchdog, &attempt_log);
    let result = match identity {
        Ok(identity) => admit(state, caller, identity, request, &kind, &attempt_log).await,
        Err(error) => Err(error),
    };
    let is_accepted = |status: StatusCode| status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS;
    if has_token && result.as_ref().is_ok_and(|response| is_accepted(response.status())) {
        state.promote(&caller.permit, Trust::Authenticated);
    }
    if let Some(entry) = &mut entry {
        entry.close(result.as_ref().map(Response::status));
    }
    match result {
        Ok(response) => {
            // Only a caller that has logged in has a reason to keep thousands of responses open.
            let cost = if account.trust() == Trust::Unknown { REQUEST_BYTES } else { RESPONSE_BYTES };
            let charge = account.charge(Use::Requests, cost);
            response.map(|body| SendBody::new(body, account.clone(), Some(charge)))
        }
        Err(error) => {
            tracing::debug!("{error}");
            local_response(error.response(), account)
        }
    }
}

async fn admit(
    state: &ProxyState,
    caller: &Caller,
    identity: CallerIdentity<'_>,
    mut request: Request<Incoming>,
    kind: &Classified,
    attempt_log: &AttemptLog,
) -> Result<Response<ResponseBody>, ProxyError> {
    if request.method() == Method::CONNECT {
        return Err(ProxyError::Connect);
    }
    let config = state.settings.live.load_full();
    let arrived = Instant::now();
    let is_lease = kind.class == Class::Lease;
    let limit = if is_lease { config.max_lease_body_bytes } else { UPLOAD_WINDOW.into() };
    let declared = if request.body().is_end_stream() { Some(0) } else { request.body().size_hint().exact() };
    let refuse = |reason, error| {
        state.metrics.refused.with_label_values(&[reason]).inc();
        error
    };
    let header_bytes = header_bytes(&request);
    let header_limit = config.max_header_bytes - ADDED_HEADER_BYTES;
    if header_bytes > header_limit {
        return Err(refuse("headers", ProxyError::HeadersTooLarge(header_limit)));
    }
    let account = &caller.permit.account;
    // The headers are held as they came, as they go, and encoded.
    let cost = REQUEST_BYTES + 3 * header_bytes + declared.unwrap_or(limit).min(limit);
    let _charge = account.reserve(Use::Requests, cost).ok_or_else(|| refuse("requests", ProxyError::Busy))?;
    let own_pool = (header_bytes > SHARED_HEADER_BYTES).then(|| Box::new(identity.pool.fresh()));

    let upgrade = (kind.class == Class::Upgrade).then(|| hyper::upgrade::on(&mut request));
    let (parts, body) = request.into_parts();
    let head = Head::forwarded(parts, upgrade.is_some());
    let payload = match declared {
        Some(0) => Payload::EMPTY,
        Some(size) if size > limit && is_lease => return Err(refuse("body", ProxyError::TooLarge(limit))),
        _ if is_lease || declared.is_some_and(|size| size <= limit.min(config.replay_bytes)) => {
            let deadline = class_deadline(kind, &config, arrived);
            Payload::Whole(timeout_at(deadline, read(body, limit)).await.map_err(|_| ProxyError::BodyLate)??)
        }
        _ => Payload::Stream(Upload::new(body, config.replay_bytes, account.clone())),
    };
    let call = Call {
        pool: own_pool.as_deref().unwrap_or(identity.pool),
        head: &head,
        payload,
        kind,
        arrived,
        mode: DispatchMode::ByClass,
        stranger: identity.stranger,
        attempt_log,
    };
    let mut response = (&state.backends.router).call(call).await.map_err(|why| match kind.class {
        Class::Watch => ProxyError::watch_not_taken(attempt_log),
        _ => ProxyError::unanswered(why, attempt_log),
    })?;
    if let Some(upgrade) = upgrade
        && let Some(tunnel) = tunnel::join(upgrade, &mut response)
    {
        state.connections.spawn(caller.permit.closed.clone().run_until_cancelled_owned(tunnel));
    }
    Ok(response)
}

/// Copies frame by frame, so that a body dribbled in single bytes holds no more memory than its size.
async fn read(mut body: Incoming, limit: u64) -> Result<Bytes, ProxyError> {
    let mut bytes = BytesMut::new();
    while let Some(frame) = body.frame().await {
        bytes.extend_from_slice(&frame.map_err(|_| ProxyError::BodyBroken)?.into_data().unwrap_or_default());
        if bytes.len() as u64 > limit {
            return Err(ProxyError::TooLarge(limit));
        }
    }
    Ok(bytes.freeze())
}

/// The size of a request's headers as HTTP/2 counts it, whichever protocol they came by.
fn header_bytes(request: &Request<Incoming>) -> u64 {
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    let fields = request.headers().iter().map(|(name, value)| (name.as_str().len() + value.len()) as u64 + FIELD_BYTES);
    (request.method().as_str().len() + target) as u64 + fields.sum::<u64>()
}

/// An answer of the proxy's own. While strangers leave too many of these unread, they go without a body, which is
/// the only part that a caller can refuse to take.
fn local_response(response: Response<Bytes>, account: &Arc<Account>) -> Response<SendBody<ResponseBody>> {
    let charge = account.reserve(Use::Refusals, RESPONSE_BYTES);
    let response = if charge.is_some() { response } else { response.map(|_| Bytes::new()) };
    response.map(|bytes| SendBody::new(Either::Left(bytes.into()), account.clone(), charge))
}

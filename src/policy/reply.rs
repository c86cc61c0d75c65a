//! What an API server's answer says about trying another server, and about its clock.

use http::{HeaderMap, StatusCode, header};
use jiff::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Success,
    /// 409: the write reached storage and lost, perhaps to another attempt of ours.
    Conflict,
    /// Any other answer that every server would give.
    Definite,
    /// 429: the server is alive and full. Asking elsewhere at once would defeat flow control.
    Throttled,
    /// This server will not serve it; another might.
    Refusal,
    /// No answer at all.
    Broken,
}

impl Reply {
    pub fn of(status: StatusCode) -> Self {
        match status.as_u16() {
            200..300 => Self::Success,
            409 => Self::Conflict,
            429 => Self::Throttled,
            401 | 403 | 500.. => Self::Refusal,
            _ => Self::Definite,
        }
    }

    /// Like [`Self::of`], for an answer whose body has been read.
    pub fn of_whole(answer: &http::Response<bytes::Bytes>) -> Self {
        match Self::of(answer.status()) {
            Self::Throttled if is_initializing_notice(answer.body()) || is_shutdown_notice(answer.body()) => {
                Self::Refusal
            }
            reply => reply,
        }
    }
}

/// Whether the body is worth reading for [`is_shutdown_notice`].
pub fn may_be_shutdown_notice(status: StatusCode, headers: &HeaderMap) -> bool {
    matches!(status.as_u16(), 429 | 503) && headers.contains_key(header::RETRY_AFTER) && !passed_flow_control(headers)
}

/// Whether the server says that it is stopping. No handler has run then, so even a write may be sent elsewhere.
pub fn is_shutdown_notice(body: &[u8]) -> bool {
    String::from_utf8_lossy(body).contains("apiserver is shutting down")
}

/// Whether the server says that a watch cache is still filling. That 429 has flow control's headers, but another
/// server may be able to answer.
pub fn is_initializing_notice(body: &[u8]) -> bool {
    String::from_utf8_lossy(body).contains("storage is (re)initializing")
}

/// Whether a 404 is about the API itself, and not about an object.
pub fn is_unknown_api_notice(body: &[u8]) -> bool {
    let text = String::from_utf8_lossy(body);
    text.contains("the server could not find the requested resource") || text.starts_with("404 page not found")
}

/// The server's time, in whole seconds.
pub fn date(headers: &HeaderMap) -> Option<Timestamp> {
    httpdate::parse_http_date(headers.get(header::DATE)?.to_str().ok()?).ok()?.try_into().ok()
}

fn passed_flow_control(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| name.as_str().starts_with("x-kubernetes-pf-"))
}

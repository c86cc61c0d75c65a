//! What an API server's answer says: about trying another, its readiness and its clock.

use http::{HeaderMap, StatusCode, header};
use jiff::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Success,
    /// 409: storage has spoken, perhaps because our other attempt won.
    Conflict,
    /// Any other answer that every server would give.
    Definite,
    /// Flow control's 429. Asking elsewhere would defeat it.
    Throttled,
    /// This server will not serve it; another might.
    Refusal,
    /// No answer at all.
    Broken,
}

impl Reply {
    pub fn of(status: StatusCode, headers: &HeaderMap) -> Self {
        match status.as_u16() {
            200..300 => Self::Success,
            409 => Self::Conflict,
            429 if passed_flow_control(headers) => Self::Throttled,
            401 | 403 | 429 | 500.. => Self::Refusal,
            _ => Self::Definite,
        }
    }

    /// The same, for an answer whose body has been read.
    pub fn of_whole(answer: &http::Response<bytes::Bytes>) -> Self {
        match Self::of(answer.status(), answer.headers()) {
            Self::Throttled if is_initializing_notice(answer.body()) => Self::Refusal,
            reply => reply,
        }
    }
}

/// Whether the body is worth reading for [`is_shutdown_notice`].
pub fn may_be_shutdown_notice(status: StatusCode, headers: &HeaderMap) -> bool {
    matches!(status.as_u16(), 429 | 503) && headers.contains_key(header::RETRY_AFTER) && !passed_flow_control(headers)
}

/// A stopping server says this before any handler runs, so even a write may be sent elsewhere.
pub fn is_shutdown_notice(body: &[u8]) -> bool {
    String::from_utf8_lossy(body).contains("apiserver is shutting down")
}

/// A server says this, with flow control's headers, while a watch cache is still filling. Another's may be full.
pub fn is_initializing_notice(body: &[u8]) -> bool {
    String::from_utf8_lossy(body).contains("storage is (re)initializing")
}

/// The names of the checks that an answer from `/readyz` lists as failed.
pub fn failing_checks(body: &[u8]) -> Vec<String> {
    let is_name =
        |name: &&str| name.len() < 80 && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-/_.".contains(&b));
    let body = String::from_utf8_lossy(body);
    body.lines()
        .filter_map(|line| line.strip_prefix("[-]")?.split(' ').next())
        .filter(is_name)
        .map(Into::into)
        .collect()
}

/// The server's time, in whole seconds.
pub fn date(headers: &HeaderMap) -> Option<Timestamp> {
    httpdate::parse_http_date(headers.get(header::DATE)?.to_str().ok()?).ok()?.try_into().ok()
}

fn passed_flow_control(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| name.as_str().starts_with("x-kubernetes-pf-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failing_checks_are_picked_from_the_verbose_answer() {
        let body =
            b"[+]ping ok\n[-]etcd failed: withheld\n[-]poststarthook/x failed\n[-]\x1b[2J failed\ncheck failed\n";
        assert_eq!(failing_checks(body), ["etcd", "poststarthook/x"]);
    }
}

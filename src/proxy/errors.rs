//! The proxy's own answers. Never 401, which arms a kubelet's exit timer, and never with `Retry-After`, which has
//! client-go send even a write again.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};

use crate::upstream::routing::{AttemptLog, Unanswered};

#[derive(Debug, thiserror::Error)]
pub enum ProxyError {
    #[error("{0}{1}")]
    Unanswered(Unanswered, String),
    /// client-go resumes a watch after 429, and relists after a 5xx.
    #[error("no API server took the watch{0}")]
    WatchNotTaken(String),
    #[error("this connection's certificate has expired or been replaced; connect again with the current one")]
    KeyRetired,
    #[error("the proxy has no usable client certificate: {0}")]
    NoCertificate(String),
    #[error("too many requests from callers other than the client are in flight; try later, or raise `stranger_bytes`")]
    Busy,
    #[error("a lease request's body may have at most {0} bytes")]
    TooLarge(u64),
    #[error("a request's headers may have at most {0} bytes, counting 32 more for each field")]
    HeadersTooLarge(u64),
    #[error("the request's body broke off")]
    BodyBroken,
    #[error("the request's body did not arrive before its deadline")]
    BodyLate,
    #[error("CONNECT is not supported: this is a reverse proxy for the API servers alone")]
    Connect,
}

impl ProxyError {
    pub fn unanswered(why: Unanswered, attempt_log: &AttemptLog) -> Self {
        Self::Unanswered(why, attempts(attempt_log))
    }

    pub fn watch_not_taken(attempt_log: &AttemptLog) -> Self {
        Self::WatchNotTaken(attempts(attempt_log))
    }

    pub fn status(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Unanswered(Unanswered::TimedOut, _) => (StatusCode::GATEWAY_TIMEOUT, "Timeout"),
            Self::Unanswered(Unanswered::MayHaveRun, _) => (StatusCode::BAD_GATEWAY, "InternalError"),
            Self::Unanswered(..) | Self::NoCertificate(_) => (StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable"),
            Self::WatchNotTaken(_) | Self::Busy => (StatusCode::TOO_MANY_REQUESTS, "TooManyRequests"),
            Self::KeyRetired => (StatusCode::FORBIDDEN, "Forbidden"),
            Self::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge"),
            Self::HeadersTooLarge(_) => (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "BadRequest"),
            Self::BodyBroken => (StatusCode::BAD_REQUEST, "BadRequest"),
            Self::BodyLate => (StatusCode::REQUEST_TIMEOUT, "Timeout"),
            Self::Connect => (StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed"),
        }
    }

    pub fn response(&self) -> Response<Bytes> {
        let (code, reason) = self.status();
        let status = serde_json::json!({
            "kind": "Status",
            "apiVersion": "v1",
            "metadata": {},
            "status": "Failure",
            "message": format!("leasegate: {self}"),
            "reason": reason,
            "code": code.as_u16(),
        });
        let mut response = Response::new(Bytes::from(format!("{status}\n")));
        *response.status_mut() = code;
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response
    }
}

fn attempts(attempt_log: &AttemptLog) -> String {
    Some(attempt_log.describe()).filter(|text| !text.is_empty()).map(|text| format!(" ({text})")).unwrap_or_default()
}

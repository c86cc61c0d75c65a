//! One way to call an API server outside the proxy's request path: requests, probes, time limits and failures.
//!
//! It uses only `kube::Client::send`, which adds no header and never retries. kube's other calls read bodies of any
//! size, and log those that they cannot parse.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;
use tower::BoxError;

use super::credentials::Credentials;
use super::direct::Direct;
use super::transport::{Download, Failure};
use crate::base::terminal::span;
use crate::policy::probe::{ProbeReading, ServerProbe};

/// Above the largest object that etcd stores, in any encoding. A list may need more.
const DEFAULT_BODY_LIMIT: usize = 8 << 20;

/// Its calls have no time limit of their own: wrap them in [`within`].
#[derive(Clone)]
pub struct ApiClient {
    kube: kube::Client,
    body_limit: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    /// The server answered with an error status. `message` is its own sentence, or else the status line.
    #[error("{message}")]
    Refused { status: StatusCode, message: String, retry_after: Option<Duration> },
    #[error("no answer in {}", span(*.0))]
    TimedOut(Duration),
    #[error(transparent)]
    Transport(#[from] Failure),
    #[error("the answer is not what was asked for")]
    Malformed,
    #[error("{0}")]
    Other(String),
}

/// Puts a time limit on one call, or on several together.
pub async fn within<T, E: From<ApiError>>(limit: Duration, calls: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    tokio::time::timeout(limit, calls).await.map_err(|_| ApiError::TimedOut(limit))?
}

/// Repeats `call` for as long as the server says that it is full, at the pace that it asks for. It has no time limit.
pub async fn patiently<T, F: Future<Output = Result<T, ApiError>>>(call: impl Fn() -> F) -> Result<T, ApiError> {
    loop {
        match call().await {
            Err(error) if let Some(pause) = error.throttled_for() => tokio::time::sleep(pause).await,
            result => return result,
        }
    }
}

impl ApiClient {
    /// A client for one server. It never fails over. Like client-go, it sends a request again on a new connection if
    /// the server provably did not take it, as after the GOAWAY that follows a 401.
    pub async fn connect(credentials: Arc<Credentials>, address: SocketAddr) -> Result<Self, ApiError> {
        let current = Arc::new(Mutex::new(Direct::open(credentials.clone(), address).await?));
        Ok(Self::over(move |request| {
            let (current, credentials) = (current.clone(), credentials.clone());
            async move {
                let direct = current.lock().clone();
                match direct.send(request.clone()).await {
                    Err(failure) if !failure.may_have_run() => {}
                    result => return result,
                }
                // Shared only afterwards, so that no other request can draw a second GOAWAY ahead of this one.
                let fresh = Direct::open(credentials, address).await?;
                let response = fresh.send(request).await?;
                *current.lock() = fresh;
                Ok(response)
            }
        }))
    }

    /// A client with one connection, which its first call dials. It never redials: replace it when it breaks.
    pub fn connect_lazily(credentials: Arc<Credentials>, address: SocketAddr) -> Self {
        let connection = Arc::new(OnceCell::new());
        Self::over(move |request| {
            let (connection, credentials) = (connection.clone(), credentials.clone());
            async move { connection.get_or_try_init(|| Direct::open(credentials, address)).await?.send(request).await }
        })
    }

    fn over<F>(send: impl Fn(Request<Bytes>) -> F + Clone + Send + 'static) -> Self
    where
        F: Future<Output = Result<Response<Download>, Failure>> + Send + 'static,
    {
        let service = tower::service_fn(move |request: Request<Body>| {
            let send = send.clone();
            async move {
                let (head, body) = request.into_parts();
                let request = Request::from_parts(head, body.collect_bytes().await?);
                Ok::<_, BoxError>(send(request).await?)
            }
        });
        kube::Client::new(service, "default").into()
    }

    /// A longer answer than this many bytes is an error.
    pub fn with_body_limit(self, body_limit: usize) -> Self {
        Self { body_limit, ..self }
    }

    /// For kube's typed calls, on the same connection.
    pub fn kube(&self) -> &kube::Client {
        &self.kube
    }

    /// Starts a GET whose body the caller reads as it comes, such as a watch. Any status is `Ok`.
    pub async fn stream(&self, path: &str) -> Result<Response<Body>, ApiError> {
        self.start(Request::get(path), Bytes::new()).await
    }

    /// Returns the whole answer. Any status is `Ok`.
    pub async fn send(&self, head: http::request::Builder, body: Bytes) -> Result<Response<Bytes>, ApiError> {
        let (head, body) = self.start(head, body).await?.into_parts();
        let body = Limited::new(body, self.body_limit).collect().await.map_err(ApiError::unwrapped)?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    /// Returns the whole answer. Any status is `Ok`.
    pub async fn get(&self, path: &str) -> Result<Response<Bytes>, ApiError> {
        self.send(Request::get(path), Bytes::new()).await
    }

    /// Returns the body of a successful answer.
    pub async fn get_body(&self, path: &str) -> Result<Bytes, ApiError> {
        success_body(self.get(path).await?)
    }

    /// Returns the parsed body of a successful answer.
    pub async fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        parse_json(&self.get_body(path).await?)
    }

    /// Sends one probe. Returns what its answer means, and the answer itself.
    pub async fn probe(&self, probe: ServerProbe<'_>) -> Result<(ProbeReading, Response<Bytes>), ApiError> {
        let response = self.get(probe.path()).await?;
        Ok((probe.interpret(response.status(), response.body()), response))
    }

    async fn start(&self, head: http::request::Builder, body: Bytes) -> Result<Response<Body>, ApiError> {
        let request = head.body(body.into()).map_err(|error| ApiError::Other(error.to_string()))?;
        self.kube.send(request).await.map_err(|error| ApiError::unwrapped(error.into()))
    }
}

impl From<Direct> for ApiClient {
    fn from(direct: Direct) -> Self {
        Self::over(move |request| {
            let direct = direct.clone();
            async move { direct.send(request).await }
        })
    }
}

impl From<kube::Client> for ApiClient {
    fn from(kube: kube::Client) -> Self {
        Self { kube, body_limit: DEFAULT_BODY_LIMIT }
    }
}

impl ApiError {
    /// The error that an unsuccessful answer stands for.
    pub fn refused(response: &Response<Bytes>) -> Self {
        let status = response.status();
        let message = status_message(response.body()).unwrap_or_else(|| status.to_string());
        let seconds =
            response.headers().get(http::header::RETRY_AFTER).and_then(|text| text.to_str().ok()?.parse().ok());
        Self::Refused { status, message, retry_after: seconds.map(|seconds: u16| Duration::from_secs(seconds.into())) }
    }

    /// How long to wait, if the answer was 429.
    pub fn throttled_for(&self) -> Option<Duration> {
        let Self::Refused { status: StatusCode::TOO_MANY_REQUESTS, retry_after, .. } = self else { return None };
        Some(retry_after.unwrap_or_default().max(Duration::from_secs(1)))
    }

    /// `None` unless the server answered.
    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Refused { status, .. } => Some(*status),
            _ => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.status() == Some(StatusCode::NOT_FOUND)
    }

    /// Whether the server refused the credentials or their rights.
    pub fn is_denial(&self) -> bool {
        matches!(self.status(), Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN))
    }

    /// Words a refusal by its path and status code alone, for a line that has no room for the server's sentence.
    pub fn briefly(self, path: &str) -> Self {
        let Self::Refused { status, retry_after, .. } = self else { return self };
        Self::Refused { status, message: format!("the server answers {path} with {}", status.as_u16()), retry_after }
    }

    /// Takes the cause out of kube's wrapper, which would put "ServiceError" before it.
    pub(super) fn unwrapped(error: BoxError) -> Self {
        let cause = match error.downcast::<kube::Error>().map(|error| *error) {
            Ok(kube::Error::Service(cause)) | Err(cause) => cause,
            Ok(other) => other.into(),
        };
        match cause.downcast::<Failure>() {
            Ok(failure) => Self::Transport(*failure),
            Err(other) => Self::Other(other.to_string()),
        }
    }
}

pub fn success_body(response: Response<Bytes>) -> Result<Bytes, ApiError> {
    if response.status().is_success() { Ok(response.into_body()) } else { Err(ApiError::refused(&response)) }
}

pub fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(body).map_err(|_| ApiError::Malformed)
}

/// The server's own sentence, if `body` is a `Status` that has one.
pub fn status_message(body: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct StatusMessage {
        message: String,
    }
    Some(parse_json::<StatusMessage>(body).ok()?.message).filter(|message| !message.is_empty())
}

#[cfg(test)]
mod tests {
    use http_body_util::Full;

    use super::*;
    use crate::health::state::Cause;

    fn answering(answer: Result<(u16, &'static str), Failure>) -> ApiClient {
        let service = tower::service_fn(move |_: Request<Body>| {
            let response = |(status, body)| Response::builder().status(status).body(Full::<Bytes>::from(body)).unwrap();
            std::future::ready(answer.clone().map(response))
        });
        kube::Client::new(service, "default").into()
    }

    #[tokio::test]
    async fn a_failure_is_worded_by_its_cause_alone() {
        for (answer, expected) in [
            (Ok((403, r#"{"kind":"Status","message":"nodes is forbidden"}"#)), "nodes is forbidden"),
            (Ok((403, r#"{"message":""}"#)), "403 Forbidden"),
            (Ok((502, "<html>")), "502 Bad Gateway"),
            (Ok((200, "<html>")), "the answer is not what was asked for"),
            (Err(Failure::never_sent(Cause::Refused, "cannot connect")), "cannot connect"),
        ] {
            let error = answering(answer).get_json::<serde_json::Value>("/a").await.unwrap_err();
            assert_eq!(format!("{:#}", anyhow::Error::from(error)), expected);
        }
        let error = answering(Ok((403, ""))).get_body("/a").await.unwrap_err().briefly("/a");
        assert!(error.is_denial() && error.to_string() == "the server answers /a with 403");
    }

    #[tokio::test]
    async fn a_transport_failure_keeps_its_blame() {
        let error = answering(Err(Failure::never_sent(Cause::Untrusted, ""))).get("/a").await.unwrap_err();
        assert!(matches!(error, ApiError::Transport(failure) if failure.blame == Cause::Untrusted.into()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_is_bounded_in_size_and_in_time() {
        let client = answering(Ok((200, "1234")));
        assert!(client.clone().with_body_limit(4).get("/a").await.is_ok());
        assert!(client.with_body_limit(3).get("/a").await.is_err());
        let hung = within(Duration::from_secs(3), std::future::pending::<Result<(), ApiError>>()).await;
        assert_eq!(hung.unwrap_err().to_string(), "no answer in 3.0 s");
    }
}

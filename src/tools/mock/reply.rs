//! Bodies and responses.

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::{HeaderValue, Response, StatusCode};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use serde_json::{Value, json};
use tower::BoxError;

pub type MockBody = UnsyncBoxBody<Bytes, BoxError>;
pub type MockResponse = Response<MockBody>;

pub const JSON: &str = "application/json";
pub const TEXT: &str = "text/plain; charset=utf-8";

pub fn full(bytes: impl Into<Bytes>) -> MockBody {
    Full::new(bytes.into()).map_err(BoxError::from).boxed_unsync()
}

pub fn streamed(chunks: impl Stream<Item = Result<Bytes, BoxError>> + Send + 'static) -> MockBody {
    StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()
}

pub fn reply(code: u16, content_type: &'static str, body: MockBody) -> MockResponse {
    let mut reply = Response::new(body);
    *reply.status_mut() = StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    reply.headers_mut().insert("content-type", HeaderValue::from_static(content_type));
    reply
}

pub fn object(code: u16, object: &Value) -> MockResponse {
    reply(code, JSON, full(object.to_string()))
}

pub fn failure(code: u16, reason: &str, message: &str) -> MockResponse {
    object(code, &status(code, reason, message))
}

pub fn status(code: u16, reason: &str, message: &str) -> Value {
    json!({
        "kind": "Status", "apiVersion": "v1", "metadata": {},
        "status": "Failure", "message": message, "reason": reason, "code": code,
    })
}

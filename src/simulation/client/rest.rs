//! client-go's REST layer, which is the same over either transport. It enters each request in the history.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{BoxStream, TryStreamExt};
use http::{Method, Request, Response, StatusCode, header};
use tokio::time::sleep;

use crate::simulation::clock::secs;
use crate::simulation::cluster::LEASE;
use crate::simulation::history::{self, CallerKind, REQUEST_ID, STRANGER_TOKEN};
use crate::simulation::world::World;

const RETRIES: usize = 10;

pub type Body = BoxStream<'static, Result<Bytes, TransportError>>;

/// Why there is no answer from a server, or no more of it.
#[derive(Clone, Debug)]
pub struct TransportError {
    pub why: String,
    /// A reflector resumes after it, where it would otherwise list again.
    pub resumes: bool,
}

pub trait Transport: Send + Sync {
    /// `id` is the request's number in the history.
    fn send(&self, id: usize, request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Body>, TransportError>>;
}

#[derive(Clone)]
pub struct RestClient {
    pub world: Arc<World>,
    pub caller: CallerKind,
    pub transport: Arc<dyn Transport>,
}

impl RestClient {
    /// Any method is sent again after an answer with `Retry-After`.
    pub async fn open(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<(usize, Response<Body>), TransportError> {
        for _ in 0..RETRIES {
            let (id, response) = self.once(&method, path, &body).await?;
            if !response.headers().contains_key(header::RETRY_AFTER) {
                return Ok((id, response));
            }
            sleep(secs(1)).await;
        }
        self.once(&method, path, &body).await
    }

    pub async fn call(&self, method: Method, path: &str, body: Bytes) -> Result<(StatusCode, Bytes), TransportError> {
        let (id, response) = self.open(method, path, body).await?;
        let status = response.status();
        let parts: Vec<Bytes> = response.into_body().try_collect().await.inspect_err(|broken| {
            self.world.clock.trace(format_args!("{:?} request {id} breaks off: {}", self.caller, broken.why));
        })?;
        let body = Bytes::from(parts.concat());
        self.world.history.lock().requests[id].received = Some((status, Some(body.clone())));
        Ok((status, body))
    }

    async fn once(&self, method: &Method, path: &str, body: &Bytes) -> Result<(usize, Response<Body>), TransportError> {
        let Self { world, caller, .. } = self;
        let id = world.history.lock().requests.len();
        world.history.lock().requests.push(history::Request {
            caller: *caller,
            at: world.clock.now(),
            method: method.clone(),
            is_lease: path.starts_with(LEASE),
            body: body.clone(),
            arrivals: Vec::new(),
            received: None,
            attempt_log: None,
        });
        let mut request = Request::builder().method(method).uri(path).header(REQUEST_ID, id);
        request = match caller {
            CallerKind::Stranger => request.header(header::AUTHORIZATION, STRANGER_TOKEN),
            _ => request.header(header::USER_AGENT, "kubelet/v1.34.3 (linux/amd64) kubernetes/df11db1"),
        };
        world.clock.trace(format_args!("{caller:?} request {id}: {method} {path}"));
        let result = self.transport.send(id, request.body(body.clone()).unwrap()).await;
        world.clock.trace(format_args!("{caller:?} request {id} gets {:?}", result.as_ref().map(Response::status)));
        let response = result?;
        world.history.lock().requests[id].received = Some((response.status(), None));
        Ok((id, response))
    }
}

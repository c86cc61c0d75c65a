//! Calls the proxy through its probe socket as its client would: with the client's key, trusting what the client trusts.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http::{HeaderValue, Request, Response, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::setup::Setup;
use crate::base::probe_socket::{self, ProbeAnswer};
use crate::k8s::credentials::{Credentials, serving};
use crate::telemetry::route::WatchdogCounters;

/// Past it, the error is a [`tokio::time::error::Elapsed`].
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_ANSWER: usize = 1 << 20;

/// One connection to the proxy's probe socket.
pub struct ProbeSocketClient {
    sender: http1::SendRequest<Empty<Bytes>>,
    token: Option<HeaderValue>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl ProbeSocketClient {
    pub async fn connect(setup: &Setup, identity: Option<&Credentials>) -> Result<Self> {
        Self::open(probe_socket::connect(setup.listen).await.context("it is not running")?.0, setup, identity).await
    }

    pub async fn open(stream: UnixStream, setup: &Setup, identity: Option<&Credentials>) -> Result<Self> {
        let handshake = serving::connector(&setup.serving_ca, identity)?.connect(setup.listen.ip().into(), stream);
        let tls = timeout(PROBE_TIMEOUT, handshake).await.context("no handshake")??;
        let (sender, connection) = http1::handshake(TokioIo::new(tls)).await?;
        let token = match identity {
            Some(identity) => identity.token.header().await?,
            None => None,
        };
        Ok(Self { sender, token, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }

    /// The proxy serves the `counters` with its own metrics.
    pub async fn probe(&mut self, counters: Option<&WatchdogCounters>) -> Result<ProbeAnswer> {
        let mut request = Request::get(probe_socket::PATH);
        if let Some(counters) = counters {
            request = request.header(probe_socket::TALLY, serde_json::to_vec(counters)?);
        }
        Ok(serde_json::from_slice(self.get(request).await?.body())?)
    }

    pub async fn get(&mut self, request: http::request::Builder) -> Result<Response<Bytes>> {
        let agent = concat!("leasegate/", env!("CARGO_PKG_VERSION"));
        let mut request =
            request.header(header::HOST, "leasegate").header(header::USER_AGENT, agent).body(Empty::new())?;
        request.headers_mut().extend(self.token.clone().map(|token| (header::AUTHORIZATION, token)));
        let exchange = async {
            self.sender.ready().await?;
            let (parts, body) = self.sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, LARGEST_ANSWER).collect().await.map_err(|error| anyhow!(error))?;
            Ok(Response::from_parts(parts, body.to_bytes()))
        };
        timeout(PROBE_TIMEOUT, exchange).await.context("no answer")?
    }
}

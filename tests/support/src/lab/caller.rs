//! One connection to a `kubectl proxy`, and a kubelet's lease calls on it.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use serde_json::Value;

pub const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

pub struct Caller {
    socket: PathBuf,
    connection: Option<SendRequest<Full<Bytes>>>,
    node: String,
    lease: Option<Value>,
    /// A call has got 409 since this was cleared.
    pub conflicted: bool,
}

impl Caller {
    pub fn new(socket: PathBuf, node: String) -> Self {
        Self { socket, connection: None, node, lease: None, conflicted: false }
    }

    /// As a kubelet does: a PUT of the cached Lease, with a GET first if the last PUT met a conflict.
    pub async fn renew(&mut self) -> anyhow::Result<()> {
        if self.lease.is_none() {
            self.fetch_lease().await?;
        }
        let mut lease = self.lease.clone().context("no Lease")?;
        lease["spec"]["renewTime"] = format!("{:.6}", Timestamp::now()).into();
        self.call_lease("PUT", &lease).await
    }

    pub async fn fetch_lease(&mut self) -> anyhow::Result<()> {
        self.call_lease("GET", &Value::Null).await
    }

    async fn call_lease(&mut self, method: &str, lease: &Value) -> anyhow::Result<()> {
        let (status, body) = self.call(method, &format!("{LEASES}/{}?timeout=10s", self.node), lease).await?;
        if status == 409 {
            (self.lease, self.conflicted) = (None, true);
        }
        ensure!(status == 200, "{method} of the Lease got {status}");
        self.lease = Some(serde_json::from_slice(&body)?);
        Ok(())
    }

    pub async fn call(&mut self, method: &str, path: &str, body: &Value) -> anyhow::Result<(u16, Bytes)> {
        let response = self.send(method, path, body).await?;
        Ok((response.status().as_u16(), response.collect().await?.to_bytes()))
    }

    pub async fn send(&mut self, method: &str, path: &str, body: &Value) -> anyhow::Result<http::Response<Incoming>> {
        let mut connection = match self.connection.take().filter(|connection| !connection.is_closed()) {
            Some(connection) => connection,
            None => {
                let socket = tokio::net::UnixStream::connect(&self.socket).await?;
                let (connection, driver) = http1::handshake(TokioIo::new(socket)).await?;
                tokio::spawn(driver);
                connection
            }
        };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("host", "localhost")
            .header("content-type", "application/json")
            .header("accept-encoding", "identity")
            .body(if body.is_null() { Full::default() } else { body.to_string().into() })?;
        connection.ready().await?;
        let response = connection.send_request(request).await?;
        self.connection = Some(connection);
        Ok(response)
    }
}

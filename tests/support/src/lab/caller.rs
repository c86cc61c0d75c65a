//! The mock's caller on the socket of a `kubectl proxy`. It reconnects, and makes one try of a renewal at a time, so
//! that a test can count each failure.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use jiff::Timestamp;
use leasegate::mock::{self, Protocol, full};
use serde_json::Value;
use tokio::net::UnixStream;

pub const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

pub struct Caller {
    socket: PathBuf,
    connection: Option<mock::MockCaller>,
    node: String,
    lease: Option<Value>,
    /// Set when a lease call gets 409. Whoever reads it clears it.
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
            self.lease = None;
            self.conflicted = true;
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
        // Taken out while in use, so that a call which fails or is cancelled closes its connection.
        let connection = match self.connection.take() {
            Some(connection) if !connection.is_closed().await => connection,
            _ => mock::MockCaller::over(UnixStream::connect(&self.socket).await?, "localhost", Protocol::Http1).await?,
        };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", "application/json")
            .header("accept-encoding", "identity")
            .body(full(if body.is_null() { String::new() } else { body.to_string() }))?;
        let response = connection.send(request).await?;
        self.connection = Some(connection);
        Ok(response)
    }
}

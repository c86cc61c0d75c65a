//! A stand-in for a kubelet or any other caller: one connection, with no retries.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::lease::{PROTOBUF, from_protobuf, lease, lease_path, to_protobuf};
use super::pki::Identity;
use super::reply::{MockBody, full};
use super::tls;

#[derive(Clone, Default)]
pub struct Login {
    pub certificate: Option<Identity>,
    pub token: Option<String>,
    /// Offers TLS 1.2 instead of 1.3.
    pub old_tls: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    Http2,
}

#[derive(Clone)]
pub struct MockCaller {
    sender: CallerSender,
    host: String,
    /// Set on each request.
    token: Option<String>,
    /// For requests that name none.
    user_agent: Option<HeaderValue>,
}

#[derive(Clone)]
enum CallerSender {
    Http1(Arc<Mutex<http1::SendRequest<MockBody>>>),
    Http2(http2::SendRequest<MockBody>),
}

impl Login {
    pub fn certificate(identity: &Identity) -> Self {
        Self { certificate: Some(identity.clone()), ..Self::default() }
    }

    pub fn token(token: &str) -> Self {
        Self { token: Some(token.to_owned()), ..Self::default() }
    }

    /// A verified connection to the first cluster in `kubeconfig`, whose own user is ignored.
    pub async fn handshake(&self, kubeconfig: &Path, protocol: Protocol) -> anyhow::Result<TlsStream<TcpStream>> {
        let document: Value = serde_saphyr::from_str(&std::fs::read_to_string(kubeconfig)?)?;
        let field = |key: &str| document["clusters"][0]["cluster"][key].as_str();
        let server: http::Uri = field("server").context("the kubeconfig has no server")?.parse()?;
        let address: SocketAddr = server.authority().context("the server has no address")?.as_str().parse()?;
        anyhow::ensure!(address.ip().is_loopback(), "a mock caller dials loopback only, not {address}");
        let ca = BASE64_STANDARD.decode(field("certificate-authority-data").context("the kubeconfig embeds no CA")?)?;
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&ca).flatten());
        let config = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_protocol_versions(&[tls::version(self.old_tls)])?
            .with_root_certificates(roots);
        let mut config = match &self.certificate {
            Some(identity) => config.with_client_cert_resolver(tls::resolver(identity)?),
            None => config.with_no_client_auth(),
        };
        config.alpn_protocols = vec![if protocol == Protocol::Http2 { "h2" } else { "http/1.1" }.into()];
        let name =
            field("tls-server-name").map_or(Ok(address.ip().into()), |name| ServerName::try_from(name.to_owned()))?;
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        Ok(TlsConnector::from(Arc::new(config)).connect(name, socket).await?)
    }
}

impl MockCaller {
    pub async fn connect(kubeconfig: &Path, login: &Login, protocol: Protocol) -> anyhow::Result<Self> {
        let stream = login.handshake(kubeconfig, protocol).await?;
        let host = stream.get_ref().0.peer_addr()?.to_string();
        let caller = Self::over(stream, &host, protocol).await?;
        Ok(Self { token: login.token.clone(), user_agent: Some(HeaderValue::from_static("mock-caller")), ..caller })
    }

    /// Speaks HTTP on an open stream, with no token and no user agent.
    pub async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        host: &str,
        protocol: Protocol,
    ) -> anyhow::Result<Self> {
        let sender = match protocol {
            Protocol::Http1 => {
                let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
                tokio::spawn(connection.with_upgrades());
                CallerSender::Http1(Arc::new(Mutex::new(sender)))
            }
            Protocol::Http2 => {
                // client-go's windows.
                let mut builder = http2::Builder::new(TokioExecutor::new());
                builder.initial_connection_window_size(1 << 30).initial_stream_window_size(4 << 20);
                let (sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
                tokio::spawn(connection);
                CallerSender::Http2(sender)
            }
        };
        Ok(Self { sender, host: host.to_owned(), token: None, user_agent: None })
    }

    pub async fn is_closed(&self) -> bool {
        match &self.sender {
            CallerSender::Http1(sender) => sender.lock().await.is_closed(),
            CallerSender::Http2(sender) => sender.is_closed(),
        }
    }

    /// Renews a Lease as a kubelet does: in protobuf, five tries, with a GET first if `version` is empty or stale.
    /// `version` keeps the resourceVersion between calls.
    pub async fn renew(&self, namespace: &str, name: &str, version: &mut String) -> anyhow::Result<()> {
        let path = lease_path(namespace, name) + "?timeout=10s";
        let request = |method: &str, body: Vec<u8>| {
            let request = Request::builder().method(method).uri(&path).header("content-type", PROTOBUF);
            request.header("accept", format!("{PROTOBUF},application/json")).body(full(body))
        };
        let version_in = |reply: &Response<Bytes>| {
            let lease =
                from_protobuf(reply.body()).with_context(|| format!("{}: {:?}", reply.status(), reply.body()))?;
            anyhow::Ok(lease["metadata"]["resourceVersion"].as_str().unwrap_or_default().to_owned())
        };
        for _ in 0..5 {
            if version.is_empty() {
                let reply = self.fetch(request("GET", Vec::new())?).await?;
                if reply.status() != StatusCode::NOT_FOUND {
                    *version = version_in(&reply)?;
                }
            }
            let reply = self.fetch(request("PUT", to_protobuf(&lease(namespace, name, version)))?).await?;
            if !matches!(reply.status(), StatusCode::CONFLICT | StatusCode::UNPROCESSABLE_ENTITY) {
                *version = version_in(&reply)?;
                return Ok(());
            }
            version.clear();
        }
        anyhow::bail!("five conflicts in a row")
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<Response<Bytes>> {
        self.fetch(Request::get(path).body(full(""))?).await
    }

    /// Sends `request` and reads the whole answer.
    pub async fn fetch(&self, request: Request<MockBody>) -> anyhow::Result<Response<Bytes>> {
        let (head, body) = self.send(request).await?.into_parts();
        Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
    }

    /// Sends `request`, whose URI is a path and query.
    pub async fn send(&self, mut request: Request<MockBody>) -> anyhow::Result<Response<Incoming>> {
        if let Some(agent) = &self.user_agent {
            request.headers_mut().entry("user-agent").or_insert(agent.clone());
        }
        if let Some(token) = &self.token {
            request.headers_mut().insert("authorization", format!("Bearer {token}").try_into()?);
        }
        match &self.sender {
            CallerSender::Http1(sender) => {
                request.headers_mut().insert("host", self.host.parse()?);
                let mut sender = sender.lock().await;
                sender.ready().await?;
                Ok(sender.send_request(request).await?)
            }
            CallerSender::Http2(sender) => {
                *request.uri_mut() = format!("https://{}{}", self.host, request.uri()).parse()?;
                Ok(sender.clone().send_request(request).await?)
            }
        }
    }
}

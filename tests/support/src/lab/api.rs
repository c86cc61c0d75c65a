//! A small blocking client, one connection a request, that shares no code with the proxy.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::Value;

use super::wait::secs;
use super::{Host, Identity};

#[derive(Clone)]
pub struct Api {
    pub address: SocketAddr,
    pub token: Option<String>,
    /// How long the server may stay silent.
    pub timeout: Duration,
    pub tls: Arc<ClientConfig>,
    from: Host,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Reply {
    /// `Null` if the body is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_default()
    }
}

impl Api {
    pub fn new(from: &Host, address: SocketAddr, ca: &str, user: Option<&Identity>) -> Api {
        let certs = |pem: &str| CertificateDer::pem_slice_iter(pem.as_bytes()).map(Result::unwrap).collect::<Vec<_>>();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certs(ca));
        let tls = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let tls = tls.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let tls = match user {
            Some(user) => {
                let key = PrivateKeyDer::from_pem_slice(user.key.as_bytes()).unwrap();
                tls.with_client_auth_cert(certs(&user.cert), key).unwrap()
            }
            None => tls.with_no_client_auth(),
        };
        Api { address, token: None, timeout: secs(30), tls: Arc::new(tls), from: from.clone() }
    }

    pub fn with_token(self, token: &str) -> Api {
        Api { token: Some(token.to_owned()), ..self }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &Value::Null)
    }

    /// A PATCH is a merge patch.
    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Reply {
        let reply = self.try_send(method, path, body);
        reply.unwrap_or_else(|error| panic!("{method} {path} at {}: {error}", self.address))
    }

    pub fn try_get(&self, path: &str) -> io::Result<Reply> {
        self.try_send("GET", path, &Value::Null)
    }

    pub fn try_send(&self, method: &str, path: &str, body: &Value) -> io::Result<Reply> {
        let socket = self.from.connect(self.address)?;
        socket.set_read_timeout(Some(self.timeout))?;
        socket.set_nodelay(true)?;
        let session = ClientConnection::new(self.tls.clone(), ServerName::from(self.address.ip())).unwrap();
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let token = self.token.as_ref().map(|token| format!("Authorization: Bearer {token}\r\n")).unwrap_or_default();
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: {}\r\nUser-Agent: lab\r\n{token}\
             Content-Type: application/{kind}\r\nContent-Length: {}\r\n\r\n{body}",
            self.address,
            body.len()
        );
        exchange(StreamOwned::new(session, socket), &request)
    }
}

/// In HTTP/1.0 the body is all that follows the head.
pub(super) fn exchange(mut stream: impl Read + Write, request: &str) -> io::Result<Reply> {
    stream.write_all(request.as_bytes())?;
    let mut bytes = Vec::new();
    match stream.read_to_end(&mut bytes) {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
        _ => {}
    }
    let text = String::from_utf8_lossy(&bytes);
    let parse = || {
        let (head, body) = text.split_once("\r\n\r\n")?;
        Some(Reply { status: head.split(' ').nth(1)?.parse().ok()?, head: head.to_owned(), body: body.to_owned() })
    };
    parse().ok_or_else(|| io::Error::other("the connection closed with no answer"))
}
